# The kernels are built when the tests run, with LLVM alone.
find_program(LANECHECK_LLVM_MC llvm-mc-22)
find_program(LANECHECK_LLD ld.lld-22)
find_program(LANECHECK_CLANG clang-22)
if(NOT LANECHECK_LLVM_MC OR NOT LANECHECK_LLD OR NOT LANECHECK_CLANG)
  message(STATUS "No llvm-22, lld-22 or clang-22: the amdgcn front end is not tested")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
lanecheck_add_test(amdgcn SOURCES ${sources} ../ptx/support.cpp LIBRARIES lanecheck_engine lanecheck_process)
set_target_properties(test_amdgcn PROPERTIES UNITY_BUILD ON)
