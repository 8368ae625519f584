# Tests of the compiled CUDA and HIP backends, `inspect` and `bench --against`, without a GPU. They use the fixtures of tests/cli.
function(add_program_test name)
  add_test(NAME ${name} COMMAND ${LANECHECK_TEST_PYTHON} -B -m pytest -q -p no:cacheprovider
    ${CMAKE_CURRENT_SOURCE_DIR}/${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT
    "LANECHECK_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}")
endfunction()

add_library(fake_timer MODULE fake_timer.cpp)
target_link_libraries(fake_timer PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(fake_timer PROPERTIES OUTPUT_NAME lanecheck_fake_timer)
add_program_test(bench_against test_bench_against.py)

if(LANECHECK_ROCM)
  add_subdirectory(amd)
  add_program_test(amd_probe test_amd_probe.py)
  add_program_test(hip_backend test_hip_backend.py)
  add_program_test(amdgcn_smoke test_amdgcn_backend.py -k smoke)
  add_program_test(amdgcn_backend test_amdgcn_backend.py -k "not smoke")
  add_program_test(inspect_amd test_inspect.py -k "not nvidia")
endif()

find_program(CUOBJDUMP cuobjdump)
if(LANECHECK_HAVE_CUDA AND CUOBJDUMP)
  foreach(library sample_nvidia altered_nvidia)
    add_library(${library} MODULE)
    lanecheck_cuda_sources(${library} sample_kernels.cu)
    set_target_properties(${library} PROPERTIES CUDA_ARCHITECTURES "80-real;90-real")
  endforeach()
  target_compile_definitions(altered_nvidia PRIVATE ALTERED)
  add_program_test(inspect_nvidia test_inspect.py -k nvidia)
else()
  message(STATUS "No CUDA compiler or no cuobjdump: `lanecheck inspect` is not tested on NVIDIA's code")
endif()
