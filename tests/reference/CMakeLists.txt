lanecheck_add_test(reference
  SOURCES bound_test.cpp coverage_test.cpp diagnosis_test.cpp digest_test.cpp float_mode_test.cpp fuzz_test.cpp qk_norm_cache_test.cpp rope_cache_test.cpp target_test.cpp tensor_test.cpp
  LIBRARIES lanecheck_harness)
target_compile_definitions(test_reference PRIVATE LANECHECK_MATRICES="${PROJECT_SOURCE_DIR}/golden/matrix")
