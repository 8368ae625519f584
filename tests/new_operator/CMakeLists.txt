# The unchanged program, linked with one more operator.
add_executable(lanecheck-matmul scaled_matmul.cpp)
target_link_libraries(lanecheck-matmul PRIVATE lanecheck_cli)
add_library(matmul_plugin MODULE matmul_plugin.cpp)
