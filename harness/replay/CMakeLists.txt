file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(lanecheck_replay STATIC ${sources})
lanecheck_compile_by_folder(lanecheck_replay ${sources})
target_link_libraries(lanecheck_replay PUBLIC lanecheck_engine PRIVATE Boost::headers cereal::cereal)
