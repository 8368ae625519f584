lanecheck_add_test(numerics
  SOURCES amd_test.cpp checksum_test.cpp convert_test.cpp matrix_unit_test.cpp rows_test.cpp simd_test.cpp
  LIBRARIES lanecheck_numerics hdf5::hdf5 hdf5::hdf5_cpp OpenMP::OpenMP_CXX)
