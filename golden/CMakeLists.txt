file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/files/hdf5_helper/")

# The only program that links HDF5. Debian's shared library would bring curl, OpenSSL, Kerberos and LDAP. The
# static one does not, but cannot be linked into the Python module.
file(GLOB helper_sources CONFIGURE_DEPENDS files/hdf5_helper/*.cpp)
add_executable(lanecheck-hdf5 ${helper_sources} files/hdf5_channel.cpp)
lanecheck_compile_by_folder(lanecheck-hdf5 ${helper_sources})
target_include_directories(lanecheck-hdf5 SYSTEM PRIVATE ${HDF5_INCLUDE_DIRS})
target_link_libraries(lanecheck-hdf5 PRIVATE ${HDF5_CXX_STATIC_LIBRARY} ${HDF5_C_STATIC_LIBRARY} ${SZIP_LIBRARY}
  ZLIB::ZLIB liblzf::liblzf cereal::cereal fmt::fmt)
install(TARGETS lanecheck-hdf5 DESTINATION bin)

file(GLOB_RECURSE model_sources CONFIGURE_DEPENDS *.h *.cpp ${PROJECT_SOURCE_DIR}/reference/*)
list(FILTER model_sources EXCLUDE REGEX "/reference/(lanes|emulator)/")
add_custom_command(
  OUTPUT model_build.cpp
  COMMAND ${CMAKE_COMMAND} "-DSOURCES=${model_sources}" -P ${PROJECT_SOURCE_DIR}/cmake/model_build.cmake
  DEPENDS ${model_sources} ${PROJECT_SOURCE_DIR}/cmake/model_build.cmake
  VERBATIM)

add_library(lanecheck_golden STATIC ${sources} model_build.cpp)
lanecheck_compile_by_folder(lanecheck_golden ${sources})
target_include_directories(lanecheck_golden SYSTEM PRIVATE ${RANDOM123_INCLUDE_DIR})
target_link_libraries(lanecheck_golden
  PUBLIC lanecheck_process lanecheck_reference
  PRIVATE cereal::cereal nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus ZLIB::ZLIB ${XXHASH_LIBRARY})
add_dependencies(lanecheck_golden lanecheck-hdf5)

# Links, so that the build tree sees an edited matrix at once and `golden --record` updates the checkout.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/lanecheck)
foreach(folder matrix digests)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${folder} ${PROJECT_BINARY_DIR}/share/lanecheck/${folder} SYMBOLIC)
endforeach()
install(DIRECTORY matrix digests DESTINATION share/lanecheck)
