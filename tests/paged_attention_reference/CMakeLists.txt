lanecheck_add_test(paged_attention_reference
  SOURCES bound_test.cpp conventions_test.cpp definition_test.cpp validation_test.cpp simulated_kernel.cpp
          oracle_math_test.cpp support.cpp upstream_xqa_test.cpp
  LIBRARIES lanecheck_harness Eigen3::Eigen)
