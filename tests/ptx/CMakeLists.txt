file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(APPEND sources scalar/forms.cpp scalar/kernels.cpp scalar/operands.cpp)
lanecheck_add_test(ptx SOURCES ${sources} LIBRARIES lanecheck_engine)
add_subdirectory(hardware)

find_program(PTXAS ptxas)
find_program(NVDISASM nvdisasm)
target_compile_definitions(test_ptx PRIVATE LANECHECK_PTXAS="${PTXAS}" LANECHECK_NVDISASM="${NVDISASM}")
