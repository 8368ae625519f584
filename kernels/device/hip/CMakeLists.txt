# A separate directory, because a source file's LANGUAGE property is per directory.
set(runtime_dir ${PROJECT_SOURCE_DIR}/kernels/runtime)
set(sources ${LANECHECK_KERNEL_SOURCES} ${runtime_dir}/gpu_runtime.cpp ${runtime_dir}/memory_passes.cu)
list(TRANSFORM LANECHECK_MMA_KERNEL_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/kernels/)
list(REMOVE_ITEM sources ${LANECHECK_MMA_KERNEL_SOURCES})

# CMake has no unity builds for HIP.
set(groups)
foreach(source IN LISTS sources)
  get_source_file_property(group ${source} DIRECTORY ${PROJECT_SOURCE_DIR}/kernels UNITY_GROUP)
  if(group)
    list(APPEND groups ${group})
    string(APPEND ${group}_includes "#include \"${source}\"\n")
    list(REMOVE_ITEM sources ${source})
  endif()
endforeach()
list(REMOVE_DUPLICATES groups)
foreach(group IN LISTS groups)
  file(CONFIGURE OUTPUT ${group}.cu CONTENT "${${group}_includes}" @ONLY)
  list(APPEND sources ${CMAKE_CURRENT_BINARY_DIR}/${group}.cu)
endforeach()

lanecheck_add_plugin_library(lanecheck_hip)
lanecheck_hip_sources(lanecheck_hip ${sources})
install(TARGETS lanecheck_hip DESTINATION lib)

lanecheck_add_plugin_library(lanecheck_amd_probe)
lanecheck_hip_sources(lanecheck_amd_probe ${PROJECT_SOURCE_DIR}/kernels/probe/amd_forms.cu)
install(TARGETS lanecheck_amd_probe DESTINATION lib)
