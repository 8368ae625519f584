# A user's project that tests/cli/test_plugins.py builds with each compiler and language standard.
cmake_minimum_required(VERSION 3.25...4.4)
project(standard_library LANGUAGES CXX)

find_package(lanecheck REQUIRED)
lanecheck_add_plugin(standard_library SOURCES kernel.cu)
