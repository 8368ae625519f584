file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(lanecheck_capture STATIC ${sources})
lanecheck_compile_by_folder(lanecheck_capture ${sources})
target_link_libraries(lanecheck_capture PUBLIC lanecheck_golden lanecheck_replay PRIVATE nlohmann_json::nlohmann_json)
