add_subdirectory(numerics)
add_subdirectory(targets)
add_subdirectory(emulator)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS parallel.cpp tensor/*.cpp ops/*.cpp)
add_library(lanecheck_reference STATIC ${sources})
lanecheck_compile_by_folder(lanecheck_reference ${sources})
target_include_directories(lanecheck_reference SYSTEM PRIVATE ${Boost_INCLUDE_DIRS} ${RANDOM123_INCLUDE_DIR})
target_link_libraries(lanecheck_reference PUBLIC lanecheck_targets OpenMP::OpenMP_CXX PRIVATE Eigen3::Eigen)
