if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR " lanecheck requires GCC 16 or later, but ${CMAKE_CXX_COMPILER} is "
    "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}; set CXX to GCC 16's g++ and delete the build directory")
endif()

# Targets that compile kernels or installed headers select C++20, the newest standard that nvcc accepts.
set(CMAKE_CXX_STANDARD 23)
# Module scanning would disable unity builds.
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")

# The build tree has the layout of an install tree, so the program finds its plugins the same way in both.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib")
# Otherwise CMake pads the path with empty entries, which mean the working directory.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)

include_directories(${PROJECT_SOURCE_DIR})

# Contraction would fuse a product into a sum and so change bits.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra;-Wshadow>")

# GPU hosts have an older C++ runtime than GCC 16's. tests/cli/test_install.py checks the symbol versions.
add_link_options(-static-libstdc++ LINKER:--exclude-libs,libstdc++.a LINKER:--gc-sections LINKER:--as-needed)

# Compiles a target's source in the unit named `group`, since most of a file's time goes to the libraries' templates.
function(lanecheck_set_unity_group target source group)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # Highway includes such a file again for each instruction set.
  file(STRINGS ${source} includes_itself REGEX "^#define HWY_TARGET_INCLUDE")
  if(NOT includes_itself)
    set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
  endif()
endfunction()

# Compiles each directory of a target as one unit.
function(lanecheck_compile_by_folder target)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH directory)
    cmake_path(RELATIVE_PATH directory)
    string(MAKE_C_IDENTIFIER ${directory} group)
    lanecheck_set_unity_group(${target} ${source} ${group})
  endforeach()
endfunction()
