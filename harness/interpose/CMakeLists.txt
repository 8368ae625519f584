# Libraries that are loaded into CUDA and HIP programs. Each has a directory of its own below lib/interpose, since
# LD_LIBRARY_PATH must expose no other library.
function(lanecheck_add_interposer target directory file_name)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES PREFIX "" SUFFIX "" OUTPUT_NAME ${file_name}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/interpose/${directory} INSTALL_RPATH "$ORIGIN;$ORIGIN/../..")
  install(TARGETS ${target} DESTINATION lib/interpose/${directory})
endfunction()

function(lanecheck_export_symbols target script)
  cmake_path(ABSOLUTE_PATH script)
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${script})
  # Calls between its functions must not reach another library's function of the same name.
  target_link_options(${target} PRIVATE LINKER:--version-script=${script},-Bsymbolic,--no-undefined)
endfunction()

find_library(LZ4_LIBRARY lz4 REQUIRED)
find_library(ZSTD_LIBRARY zstd REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(lanecheck_interpose STATIC ${sources})
lanecheck_compile_by_folder(lanecheck_interpose ${sources})
target_link_libraries(lanecheck_interpose PUBLIC lanecheck_replay PRIVATE ${LZ4_LIBRARY} ${ZSTD_LIBRARY})

file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp)
add_library(lanecheck_runtime_api OBJECT ${sources})
lanecheck_compile_by_folder(lanecheck_runtime_api ${sources})
target_link_libraries(lanecheck_runtime_api PUBLIC lanecheck_interpose)

# The sources in `api` add one vendor's functions to those in runtime.
function(lanecheck_add_runtime target api directory file_name)
  file(GLOB sources CONFIGURE_DEPENDS ${api}/*.cpp)
  lanecheck_add_interposer(${target} ${directory} ${file_name} ${sources})
  lanecheck_compile_by_folder(${target} ${sources})
  target_link_libraries(${target} PRIVATE lanecheck_runtime_api)
  lanecheck_export_symbols(${target} ${api}/exports.map)
endfunction()

lanecheck_add_runtime(lanecheck_cudart cuda emulator libcudart.so.13)
lanecheck_add_runtime(lanecheck_hip_runtime hip hip liblanecheck_hip_runtime.so)
target_link_options(lanecheck_hip_runtime PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/hip/aliases.ld)
set_property(TARGET lanecheck_hip_runtime APPEND PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/hip/aliases.ld)

# These libraries' functions are in a runtime, where the dynamic loader finds them.
file(CONFIGURE OUTPUT empty.c CONTENT "")
lanecheck_add_interposer(lanecheck_cuda_driver emulator libcuda.so.1 ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
target_link_libraries(lanecheck_cuda_driver PRIVATE lanecheck_cudart)
target_link_options(lanecheck_cuda_driver PRIVATE LINKER:--no-as-needed)
foreach(version 6 7)
  set(target lanecheck_amdhip${version})
  lanecheck_add_interposer(${target} hip libamdhip64.so.${version} ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
  target_link_libraries(${target} PRIVATE lanecheck_hip_runtime)
  target_link_options(${target} PRIVATE LINKER:--no-as-needed)
  lanecheck_export_symbols(${target} hip/versions.map)
endforeach()

lanecheck_add_interposer(lanecheck_recorder recorder liblanecheck_recorder.so recorder/recorder.cpp)
target_link_libraries(lanecheck_recorder PRIVATE lanecheck_interpose)
lanecheck_export_symbols(lanecheck_recorder recorder/exports.map)
