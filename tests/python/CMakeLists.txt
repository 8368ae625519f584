set(environment PYTHONPATH=set:${PROJECT_BINARY_DIR}/python ${LANECHECK_PRELOAD_ENVIRONMENT})

file(GLOB files CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS files)
  cmake_path(GET file STEM name)
  string(REPLACE test_ python_ name ${name})
  add_test(NAME ${name} COMMAND ${Python_EXECUTABLE} -B -m pytest -q -p no:cacheprovider ${file})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT_MODIFICATION "${environment}")
endforeach()

# PyTorch is optional, and pytest exits with 5 when a whole file is skipped.
set_tests_properties(python_torch PROPERTIES SKIP_RETURN_CODE 5)
