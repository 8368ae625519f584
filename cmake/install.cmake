install(FILES kernels/plugin.h kernels/plugin_helpers.h DESTINATION include/lanecheck)
install(DIRECTORY cmake/package/ DESTINATION lib/cmake/lanecheck)
include(cmake/install_shim.cmake)

find_program(PATCHELF patchelf REQUIRED)
install(CODE "set(PATCHELF \"${PATCHELF}\")")
install(CODE "set(STRIP \"${CMAKE_STRIP}\")")
install(CODE "set(BUILD_DIRECTORY \"${PROJECT_BINARY_DIR}\")")
install(SCRIPT cmake/finish_install.cmake)
