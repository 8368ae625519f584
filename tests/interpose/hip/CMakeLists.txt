# A separate directory, because a source file's LANGUAGE property is per directory.
add_library(hip_abi_test OBJECT abi_test.cpp)
target_compile_definitions(hip_abi_test PRIVATE __HIP_PLATFORM_AMD__)
target_include_directories(hip_abi_test SYSTEM PRIVATE ${LANECHECK_ROCM}/include)

add_executable(hip_scenarios)
lanecheck_hip_sources(hip_scenarios scenarios.cu)
set_target_properties(hip_scenarios PROPERTIES
  HIP_ARCHITECTURES "gfx942;gfx1151" RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
# ROCm's runtime, which it never loads, may need a newer C++ library than the linker finds.
target_link_options(hip_scenarios PRIVATE LINKER:--allow-shlib-undefined)

lanecheck_add_plugin_library(hip_copy_plugin)
lanecheck_hip_sources(hip_copy_plugin copy_plugin.cu)
set_target_properties(hip_copy_plugin PROPERTIES HIP_ARCHITECTURES gfx942)
target_compile_options(hip_copy_plugin PRIVATE --offload-compress)
