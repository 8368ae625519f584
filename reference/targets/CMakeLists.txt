add_library(lanecheck_targets STATIC target.cpp)
target_link_libraries(lanecheck_targets PUBLIC lanecheck_numerics fmt::fmt)
