set(runtime_directory ${PROJECT_SOURCE_DIR}/kernels/runtime)
set(backend_tests device_test.cu runtime_test.cpp)
add_compile_definitions(LANECHECK_SKIP_STATUS=${skip_status})

lanecheck_add_test(emulator LIBRARIES lanecheck_emu nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
lanecheck_emu_sources(test_emulator ${backend_tests}
  core_test.cpp emu_runtime_test.cpp memory_passes_test.cpp rules_test.cpp schedule_test.cpp
  ${runtime_directory}/memory_passes.cu)

if(LANECHECK_HAVE_CUDA)
  # The runtime is compiled in, because each library has its own record of a failed launch.
  lanecheck_add_test(device_cuda LIBRARIES lanecheck_numerics)
  lanecheck_cuda_sources(test_device_cuda ${backend_tests}
    ${runtime_directory}/gpu_runtime.cpp ${runtime_directory}/memory_passes.cu)
  # sm75 has neither the matrix unit nor FP8, and the device layer must still compile for it.
  set(architectures 75-real ${CMAKE_CUDA_ARCHITECTURES})
  list(REMOVE_DUPLICATES architectures)
  set_target_properties(test_device_cuda PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  set_tests_properties(device_cuda PROPERTIES SKIP_RETURN_CODE ${skip_status})
endif()
