# A separate directory, because a source file's LANGUAGE property is per directory.
foreach(library sample_amd altered_amd flushing_amd)
  add_library(${library} MODULE)
  lanecheck_hip_sources(${library} ${CMAKE_CURRENT_SOURCE_DIR}/../sample_kernels.cu)
  set_target_properties(${library} PROPERTIES HIP_ARCHITECTURES "gfx942;gfx1151")
endforeach()
target_compile_definitions(altered_amd PRIVATE ALTERED)
target_compile_options(flushing_amd PRIVATE -fgpu-flush-denormals-to-zero)
