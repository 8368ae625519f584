# What the harness and the worker share.
set(protocol_sources worker/buffer_device.cpp worker/channel.cpp worker/protocol.cpp)
add_library(lanecheck_protocol STATIC ${protocol_sources})
set_target_properties(lanecheck_protocol PROPERTIES UNITY_BUILD ON)
target_link_libraries(lanecheck_protocol PUBLIC lanecheck_reference PRIVATE nlohmann_json::nlohmann_json)

add_executable(lanecheck-worker worker/device.cpp worker/main.cpp worker/runtime_buffers.cpp worker/timing.cpp)
set_target_properties(lanecheck-worker PROPERTIES UNITY_BUILD ON)
target_link_libraries(lanecheck-worker PRIVATE lanecheck_protocol ${CMAKE_DL_LIBS})
if(LANECHECK_ROCM AND EXISTS ${LANECHECK_ROCM}/cxx)
  # A process has one C++ runtime, and this toolchain's HIP runtime needs its own.
  set_property(TARGET lanecheck-worker APPEND PROPERTY BUILD_RPATH ${LANECHECK_ROCM}/cxx)
  set_property(TARGET lanecheck-worker APPEND PROPERTY INSTALL_RPATH ${LANECHECK_ROCM}/cxx)
  # Unlike RUNPATH, RPATH also applies to the C++ runtime that libfmt loads.
  target_link_options(lanecheck-worker PRIVATE LINKER:--disable-new-dtags)
endif()

add_subdirectory(replay)
add_subdirectory(capture)
add_subdirectory(interpose)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/harness/(capture|cli|interpose|program|replay|worker)/")
# The code that loops over tensors' elements. The rest is a separate target, which is optimised less.
set(hot_pattern "/harness/(diagnosis/|verdict/|run/memory_image)")
set(driver_sources ${sources})
list(FILTER driver_sources EXCLUDE REGEX ${hot_pattern})
list(FILTER sources INCLUDE REGEX ${hot_pattern})

add_library(lanecheck_driver OBJECT ${driver_sources})
lanecheck_compile_by_folder(lanecheck_driver ${driver_sources})
target_link_libraries(lanecheck_driver PRIVATE lanecheck_golden nlohmann_json::nlohmann_json)

add_library(lanecheck_harness STATIC ${sources} $<TARGET_OBJECTS:lanecheck_driver>)
lanecheck_compile_by_folder(lanecheck_harness ${sources})
target_link_libraries(lanecheck_harness PUBLIC lanecheck_golden lanecheck_protocol PRIVATE Eigen3::Eigen)

# An object library, so that a test can link the command line with an operator of its own.
file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.cpp program/*.cpp)
add_library(lanecheck_cli OBJECT ${cli_sources})
lanecheck_compile_by_folder(lanecheck_cli ${cli_sources})
target_compile_definitions(lanecheck_cli PRIVATE LANECHECK_VERSION="${PROJECT_VERSION}")
target_link_libraries(lanecheck_cli PUBLIC lanecheck_harness lanecheck_capture PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)

add_executable(lanecheck)
target_link_libraries(lanecheck PRIVATE lanecheck_cli)

install(TARGETS lanecheck lanecheck-worker DESTINATION bin)

# The command with everything that it loads at run time, and no tests.
add_custom_target(program DEPENDS lanecheck lanecheck-worker lanecheck-rewrite lanecheck_emu
  lanecheck_cuda_driver lanecheck_amdhip6 lanecheck_amdhip7 lanecheck_recorder
  $<TARGET_NAME_IF_EXISTS:lanecheck_cuda> $<TARGET_NAME_IF_EXISTS:lanecheck_hip>)
