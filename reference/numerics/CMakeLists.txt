add_library(lanecheck_numerics STATIC
  amd_matrix_unit.cpp checksum.cpp convert.cpp dtype.cpp mma_accumulate.cpp mma_dot.cpp mma_fragments.cpp
  rounded_arithmetic.cpp rows.cpp special_function_rows.cpp special_functions.cpp)
# Their loops vectorise only if selections stay selections and floor() need not preserve the status flags.
set_source_files_properties(amd_matrix_unit.cpp special_function_rows.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-fno-trapping-math;-fno-thread-jumps;-fvect-cost-model=dynamic")
target_link_libraries(lanecheck_numerics PUBLIC fmt::fmt hwy::hwy)

# AVX-512, AVX2 and the baseline remain. Every further target would add a compilation of each model.
target_compile_definitions(lanecheck_numerics PUBLIC "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4)")
