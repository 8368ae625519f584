# Shared, so that the runtime and every plugin in a process use one emulated device.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS amdgcn/*.cpp engine/*.cpp ptx/*.cpp)
list(REMOVE_ITEM sources ${engine_sources})
add_library(lanecheck_lanes SHARED ${sources})
lanecheck_compile_by_folder(lanecheck_lanes ${sources})

# Users' kernels need the special functions, and link to no other library.
set(shared_sources ../numerics/special_functions.cpp ../parallel.cpp)
target_sources(lanecheck_lanes PRIVATE ${shared_sources})
set_source_files_properties(../parallel.cpp PROPERTIES COMPILE_OPTIONS ${OpenMP_CXX_FLAGS})
target_link_libraries(lanecheck_lanes PUBLIC lanecheck_targets
  PRIVATE ${DW_LIBRARY} ${ELF_LIBRARY} Boost::context nlohmann_json::nlohmann_json $<LINK_ONLY:OpenMP::OpenMP_CXX>)

# A memory access passes through the front end, the core and the checkers, so inline across them.
set_target_properties(lanecheck_lanes PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_compile_options(lanecheck_lanes PRIVATE -fno-semantic-interposition -ftls-model=initial-exec)
target_link_options(lanecheck_lanes PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
install(TARGETS lanecheck_lanes DESTINATION lib)

# The engine and the two front ends for compiled kernels.
add_library(lanecheck_engine SHARED ${engine_sources})
lanecheck_compile_by_folder(lanecheck_engine ${engine_sources})
target_link_libraries(lanecheck_engine PUBLIC lanecheck_lanes
  PRIVATE lanecheck_process ${DW_LIBRARY} ${ELF_LIBRARY} ${XXHASH_LIBRARY} nlohmann_json::nlohmann_json)
# Handlers are loops over 32 lanes. They never read the floating-point status flags.
# Jump threading would turn their selections into branches, which do not vectorise.
target_compile_options(lanecheck_engine PRIVATE -fno-semantic-interposition -fno-trapping-math
  -fvect-cost-model=dynamic -fno-thread-jumps -fno-strict-aliasing)
target_link_options(lanecheck_engine PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
install(TARGETS lanecheck_engine DESTINATION lib)

# A cached fusion record is valid only for the code that derived it.
file(GLOB fusion_files CONFIGURE_DEPENDS ptx/fusion/* ptx/analysis/definitions.*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${fusion_files})
set(fusion_digest "")
foreach(path IN LISTS fusion_files)
  file(SHA1 ${path} file_digest)
  string(SHA1 fusion_digest "${fusion_digest}${file_digest}")
endforeach()
file(CONFIGURE OUTPUT generated/fusion_digest.h CONTENT "#define LANECHECK_FUSION_DIGEST \"${fusion_digest}\"\n")
target_include_directories(lanecheck_engine PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
