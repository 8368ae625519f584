find_package(doctest REQUIRED)

add_library(lanecheck_test_main OBJECT support/main.cpp)
target_link_libraries(lanecheck_test_main PUBLIC doctest::doctest)
target_compile_definitions(lanecheck_test_main PUBLIC LANECHECK_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")

set(skip_status 77)  # of a test that needs a GPU and finds none

# lanecheck_add_test(NAME SOURCES ... LIBRARIES ...) builds one doctest program and registers it.
function(lanecheck_add_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(test_${name} ${ARG_SOURCES})
  target_link_libraries(test_${name} PRIVATE lanecheck_test_main ${ARG_LIBRARIES})
  add_test(NAME ${name} COMMAND test_${name})
endfunction()

add_subdirectory(numerics)
add_subdirectory(emulator)
add_subdirectory(reference)
add_subdirectory(paged_attention)
add_subdirectory(paged_attention_reference)
add_subdirectory(new_operator)
add_subdirectory(plugins)
add_subdirectory(cli)
add_subdirectory(ptx)
add_subdirectory(amdgcn)
add_subdirectory(interpose)
add_subdirectory(gpu_backends)
add_subdirectory(zoo)
if(LANECHECK_PYTHON)
  add_subdirectory(python)
endif()
