add_library(lanecheck_process STATIC child_process.cpp)
target_link_libraries(lanecheck_process PUBLIC fmt::fmt)
