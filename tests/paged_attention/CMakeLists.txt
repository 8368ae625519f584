lanecheck_add_test(paged_attention
  SOURCES dispatch_test.cpp greedy_decode_test.cpp invariance_test.cpp models_test.cpp support.cpp
  LIBRARIES lanecheck_harness)
add_dependencies(test_paged_attention lanecheck-worker lanecheck_emu)

if(LANECHECK_HAVE_CUDA)
  lanecheck_add_test(xqa_overlap)
  lanecheck_cuda_sources(test_xqa_overlap overlap_test.cu
    "$<FILTER:$<TARGET_OBJECTS:lanecheck_cuda>,INCLUDE,/(xqa|gpu_runtime|memory_passes)[^/]*$>")
  target_compile_definitions(test_xqa_overlap PRIVATE LANECHECK_SKIP_STATUS=${skip_status})
  set_target_properties(test_xqa_overlap PROPERTIES CUDA_ARCHITECTURES 90)
  set_tests_properties(xqa_overlap PROPERTIES SKIP_RETURN_CODE ${skip_status})
endif()
