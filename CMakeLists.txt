cmake_minimum_required(VERSION 4.4)
project(lanecheck VERSION 0.3.0 LANGUAGES C CXX)

include(cmake/toolchain.cmake)
include(cmake/sanitize.cmake)
include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/hip.cmake)

add_subdirectory(reference)
add_subdirectory(kernels)
add_subdirectory(golden)
add_subdirectory(harness)
include(cmake/install.cmake)

option(LANECHECK_PYTHON "Build the Python module, for a Python_EXECUTABLE that has nanobind" OFF)
if(LANECHECK_PYTHON)
  add_subdirectory(python)
endif()

include(CTest)
if(BUILD_TESTING)
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()

include(cmake/build_time.cmake)
