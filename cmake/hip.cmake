# Enables the HIP language if LANECHECK_ROCM is set, as `make hip` does.
set(LANECHECK_ROCM "" CACHE PATH "A ROCm tree with which to build the HIP backend")
if(NOT LANECHECK_ROCM)
  return()
endif()

set(CMAKE_HIP_COMPILER ${LANECHECK_ROCM}/llvm/bin/clang++)
set(CMAKE_HIP_COMPILER_ROCM_ROOT ${LANECHECK_ROCM})
set(CMAKE_HIP_ARCHITECTURES gfx90a gfx942 gfx950 gfx1100 gfx1151 gfx1201 CACHE STRING "AMD architectures")
# CMake identifies the compiler with these flags alone, so they must be enough to link.
set(CMAKE_HIP_FLAGS_INIT
  "--rocm-path=${LANECHECK_ROCM} -L${LANECHECK_ROCM}/lib -Wno-unused-command-line-argument")
# Clang's settings would replace GCC's for precompiled headers, which are not kept per language.
set(gcc_pch_extension ${CMAKE_PCH_EXTENSION})
set(gcc_pch_prologue ${CMAKE_PCH_PROLOGUE})
enable_language(HIP)
set(CMAKE_PCH_EXTENSION ${gcc_pch_extension})
set(CMAKE_PCH_PROLOGUE ${gcc_pch_prologue})
if(NOT CMAKE_HIP_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "${CMAKE_HIP_COMPILER} cannot build a HIP program; see CMakeFiles/CMakeError.log")
endif()
set(CMAKE_HIP_STANDARD 20)

# Adds kernel sources to a target, compiled for HIP. Contraction would fuse a product into a sum, even across
# __fmul_rn, and so change bits. The backend amdgcn reports source lines.
function(lanecheck_hip_sources target)
  target_sources(${target} PRIVATE ${ARGN})
  list(FILTER ARGN INCLUDE REGEX "\\.cu$")
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE HIP)
  target_compile_definitions(${target} PRIVATE LANECHECK_BACKEND="hip" __HIP_PLATFORM_AMD__)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:HIP>:-ffp-contract=off;-gline-tables-only;-Wall;-Wextra>")
  target_include_directories(${target} SYSTEM PRIVATE ${LANECHECK_ROCM}/include)
  set_target_properties(${target} PROPERTIES HIP_VISIBILITY_PRESET hidden
    BUILD_RPATH ${LANECHECK_ROCM}/lib INSTALL_RPATH ${LANECHECK_ROCM}/lib)
endfunction()
