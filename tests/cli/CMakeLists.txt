# Debian's own interpreter, which is the one that sees python3-h5py and python3-pytest.
set(LANECHECK_TEST_PYTHON /usr/bin/python3 CACHE FILEPATH "A Python with pytest and h5py")

file(GLOB files CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS files)
  cmake_path(GET file STEM name)
  string(REPLACE test_ cli_ name ${name})
  add_test(NAME ${name} COMMAND ${LANECHECK_TEST_PYTHON} -B -m pytest -q -p no:cacheprovider ${file})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT LANECHECK_BUILD=${PROJECT_BINARY_DIR})
endforeach()
set_tests_properties(cli_run PROPERTIES ENVIRONMENT_MODIFICATION "${LANECHECK_PRELOAD_ENVIRONMENT}")
