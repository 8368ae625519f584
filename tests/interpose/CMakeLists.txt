lanecheck_add_test(capture SOURCES capture_test.cpp LIBRARIES lanecheck_capture nlohmann_json::nlohmann_json)

if(LANECHECK_ROCM)
  add_subdirectory(hip)
endif()

if(NOT LANECHECK_HAVE_CUDA)
  message(STATUS "No CUDA compiler: `lanecheck run` is not tested on CUDA programs")
  return()
endif()

add_library(interpose_abi_test OBJECT abi_test.cpp)
target_include_directories(interpose_abi_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})

# Programs for tests/cli/test_run.py. Their PTX is all that they need, here and on a GPU.
function(lanecheck_add_cuda_program name source architecture runtime)
  add_executable(${name} programs/${source})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES ${architecture} CUDA_RUNTIME_LIBRARY ${runtime}
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} INSTALL_RPATH ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
  target_compile_options(${name} PRIVATE -lineinfo ${ARGN})
endfunction()

lanecheck_add_cuda_program(scenarios scenarios.cu 90-virtual Shared)
lanecheck_add_cuda_program(runtime_calls runtime_calls.cu 90-virtual Shared --compress-mode=speed)
lanecheck_add_cuda_program(machine machine.cu 90-virtual Shared)
lanecheck_add_cuda_program(empty_sm80 empty_kernel.cu 80-virtual Shared --compress-mode=none)
lanecheck_add_cuda_program(empty_no_ptx empty_kernel.cu 90-real Shared)
lanecheck_add_cuda_program(empty_static empty_kernel.cu 90-virtual Static)
