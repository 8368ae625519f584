add_library(ptx_emulator_binding MODULE emulator_binding.cpp ../support.cpp)
target_link_libraries(ptx_emulator_binding PRIVATE lanecheck_engine)
add_test(NAME ptx_matrix_digests COMMAND ${LANECHECK_TEST_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/run_on_emulator.py
  $<TARGET_FILE:ptx_emulator_binding> ${PROJECT_SOURCE_DIR}/tests/data/h100/ptx_matrix.txt)
set_tests_properties(ptx_matrix_digests PROPERTIES ENVIRONMENT_MODIFICATION "${LANECHECK_PRELOAD_ENVIRONMENT}")
