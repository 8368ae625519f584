# The package holds an install tree of its own: bin, lib and share are next to the module.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(lanecheck_python STABLE_ABI NB_SUPPRESS_WARNINGS module.cpp capture_bindings.cpp)
target_compile_definitions(lanecheck_python PRIVATE LANECHECK_VERSION="${PROJECT_VERSION}")
target_link_libraries(lanecheck_python PRIVATE lanecheck_harness lanecheck_capture)

nanobind_add_module(lanecheck_python_ptx STABLE_ABI NB_SUPPRESS_WARNINGS ptx_module.cpp shadow_bindings.cpp)
target_link_libraries(lanecheck_python_ptx PRIVATE lanecheck_engine)
add_dependencies(lanecheck_python lanecheck_python_ptx lanecheck_amdhip6 lanecheck_amdhip7)

set(modules lanecheck_python lanecheck_python_ptx)
foreach(module IN LISTS modules)
  # RPATH, unlike RUNPATH, lets conda's Python supply its newer libstdc++, which its PyTorch will need.
  target_link_options(${module} PRIVATE LINKER:--exclude-libs,ALL LINKER:--disable-new-dtags)
endforeach()

# nanobind's own sources are exempt from our warnings or lint.
get_directory_property(nanobind_targets BUILDSYSTEM_TARGETS)
list(REMOVE_ITEM nanobind_targets ${modules})
target_compile_options(${nanobind_targets} PRIVATE -w)
set_target_properties(${nanobind_targets} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

set(package ${CMAKE_CURRENT_BINARY_DIR}/lanecheck)
set_target_properties(${modules} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH "$ORIGIN/lib")
set_target_properties(lanecheck_python PROPERTIES OUTPUT_NAME _core)
set_target_properties(lanecheck_python_ptx PROPERTIES OUTPUT_NAME _ptx)

if(SKBUILD)
  install(TARGETS ${modules} DESTINATION .)
  install(SCRIPT rename_libraries.cmake)
else()
  # With these links, PYTHONPATH=build/python imports the package from the checkout.
  file(MAKE_DIRECTORY ${package})
  file(GLOB sources CONFIGURE_DEPENDS lanecheck/*.py lanecheck/*.pyi lanecheck/py.typed lanecheck/_gpu
    lanecheck/_equivalence)
  foreach(part ${sources} ${PROJECT_BINARY_DIR}/bin ${PROJECT_BINARY_DIR}/lib ${PROJECT_BINARY_DIR}/share)
    cmake_path(GET part FILENAME name)
    file(CREATE_LINK ${part} ${package}/${name} SYMBOLIC)
  endforeach()
endif()
