# Compiled for every backend. Paths are relative to this folder.
set(LANECHECK_KERNEL_SOURCES
  plugin.cpp
  common/paged_cache.cu
  paged_attention/dispatch.cu paged_attention/entry.cu paged_attention/portable.cu paged_attention/prologue.cu
  probe/probe.cu
  qk_norm_cache/entry.cu qk_norm_cache/group_per_head.cu
  rope_cache/entry.cu rope_cache/pair_per_lane.cu rope_cache/wave_per_head.cu
)

# For NVIDIA's matrix unit. A backend whose LANECHECK_HAS_MMA is 0 leaves them out.
set(LANECHECK_MMA_KERNEL_SOURCES paged_attention/flash.cu paged_attention/xqa.cu)
list(APPEND LANECHECK_KERNEL_SOURCES ${LANECHECK_MMA_KERNEL_SOURCES})

# For the tests that build altered copies.
list(TRANSFORM LANECHECK_KERNEL_SOURCES PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(LANECHECK_KERNEL_SOURCES ${LANECHECK_KERNEL_SOURCES} PARENT_SCOPE)

include(${PROJECT_SOURCE_DIR}/cmake/package/plugin_options.cmake)

# Adds kernel sources to a target, compiled for the emulator.
function(lanecheck_emu_sources target)
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    if(source MATCHES "\\.cu$")
      lanecheck_add_source_as(${target} ${source} cpp)
    else()
      target_sources(${target} PRIVATE ${source})
    endif()
  endforeach()
  lanecheck_emulate(${target})
  set_target_properties(${target} PROPERTIES CXX_STANDARD 20)
  target_compile_definitions(${target} PRIVATE LANECHECK_BACKEND="emu")
  target_link_libraries(${target} PRIVATE lanecheck_lanes)
endfunction()

# lanecheck_add_emu_plugin(TARGET [PLAIN] SOURCES ...) builds kernel sources as a plugin for the emulator.
function(lanecheck_add_emu_plugin target)
  cmake_parse_arguments(ARG "PLAIN" "" "SOURCES" ${ARGN})
  lanecheck_add_plugin_library(${target})
  lanecheck_emu_sources(${target} ${ARG_SOURCES} ${ARG_UNPARSED_ARGUMENTS})
  if(NOT ARG_PLAIN)
    lanecheck_trace_accesses(${target})
  endif()
endfunction()

lanecheck_add_emu_plugin(lanecheck_emu PLAIN SOURCES
  ${LANECHECK_KERNEL_SOURCES} runtime/emu_runtime.cpp runtime/memory_passes.cu runtime/sparse_memory.cpp)
target_link_libraries(lanecheck_emu PRIVATE Boost::headers)
lanecheck_add_emu_plugin(lanecheck_emu_traced SOURCES ${LANECHECK_KERNEL_SOURCES})
# Alignment checks would be half of xqa's 24 kernels, in size and compile time. The backend ptx makes them.
get_target_property(xqa_source lanecheck_emu_traced SOURCES)
list(FILTER xqa_source INCLUDE REGEX "/xqa\\.cpp$")
set_source_files_properties(${xqa_source} PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "$<$<STREQUAL:$<TARGET_PROPERTY:NAME>,lanecheck_emu_traced>:-fno-sanitize=alignment>")
# The backend is whole only with both.
add_dependencies(lanecheck_emu lanecheck_emu_traced)
install(TARGETS lanecheck_emu lanecheck_emu_traced DESTINATION lib)

add_executable(lanecheck-rewrite device/emu/rewrite/main.cpp device/emu/rewrite/rewrite.cpp)
install(TARGETS lanecheck-rewrite DESTINATION bin)

# A GPU compiler spends as long on the headers of any file as on a small kernel, so small files share a unit.
set_source_files_properties(common/paged_cache.cu paged_attention/dispatch.cu paged_attention/entry.cu
  qk_norm_cache/entry.cu qk_norm_cache/group_per_head.cu PROPERTIES UNITY_GROUP small_files)
set_source_files_properties(rope_cache/entry.cu rope_cache/pair_per_lane.cu rope_cache/wave_per_head.cu
  PROPERTIES UNITY_GROUP rope_cache)

if(LANECHECK_HAVE_CUDA)
  lanecheck_add_plugin_library(lanecheck_cuda)
  lanecheck_cuda_sources(lanecheck_cuda
    ${LANECHECK_KERNEL_SOURCES} runtime/gpu_runtime.cpp runtime/memory_passes.cu)
  set_target_properties(lanecheck_cuda PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # wgmma exists only in sm_90a, and CMake sets architectures by target.
  add_library(lanecheck_wgmma OBJECT)
  lanecheck_cuda_sources(lanecheck_wgmma paged_attention/hopper/flash_hopper.cu probe/wgmma.cu)
  set_target_properties(lanecheck_wgmma PROPERTIES CUDA_ARCHITECTURES 90a CUDA_VISIBILITY_PRESET hidden)
  target_link_libraries(lanecheck_cuda PRIVATE lanecheck_wgmma)
  target_compile_definitions(lanecheck_cuda PRIVATE LANECHECK_HAS_WGMMA)
  install(TARGETS lanecheck_cuda DESTINATION lib)
endif()

if(LANECHECK_ROCM)
  add_subdirectory(device/hip)
endif()
