cmake_minimum_required(VERSION 3.25)
project(wave64 LANGUAGES CXX)

find_package(lanecheck REQUIRED)
lanecheck_add_plugin(qk_norm SOURCES qk_norm.cu)
