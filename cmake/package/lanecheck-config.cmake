# find_package(lanecheck) gives the targets lanecheck::lanecheck, the program, and lanecheck::headers, and this:
#
#   lanecheck_add_plugin(NAME SOURCES ... [BACKENDS emu cuda hip])
#
# It builds libNAME_BACKEND.so from .cu, .hip and .cpp files. Without BACKENDS, those are the emulator and each
# of CUDA and HIP that the project has enabled. NAME is an interface library for the settings that they share.
if(TARGET lanecheck::headers)
  return()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/plugin_options.cmake)
get_filename_component(lanecheck_prefix ${CMAKE_CURRENT_LIST_DIR}/../../.. ABSOLUTE)

add_executable(lanecheck::lanecheck IMPORTED GLOBAL)
set_target_properties(lanecheck::lanecheck PROPERTIES IMPORTED_LOCATION ${lanecheck_prefix}/bin/lanecheck)

add_library(lanecheck::headers INTERFACE IMPORTED GLOBAL)
target_include_directories(lanecheck::headers INTERFACE ${lanecheck_prefix}/include)

add_library(lanecheck::emulator SHARED IMPORTED GLOBAL)
set_target_properties(lanecheck::emulator PROPERTIES IMPORTED_LOCATION ${lanecheck_prefix}/lib/liblanecheck_lanes.so)
target_include_directories(lanecheck::emulator INTERFACE
  ${lanecheck_prefix}/include/lanecheck/emulator
  ${lanecheck_prefix}/include/lanecheck/emulator/kernels/device/emu/include)
target_compile_features(lanecheck::emulator INTERFACE cxx_std_20)
target_compile_options(lanecheck::emulator INTERFACE -ffp-contract=off -fno-fast-math -fno-math-errno
  -no-integrated-cpp "SHELL:-wrapper \"${lanecheck_prefix}/bin/lanecheck-rewrite\"")

function(lanecheck_add_backend target backend)
  lanecheck_add_plugin_library(${target})
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    if(NOT source MATCHES "\\.(cu|hip)$")
      target_sources(${target} PRIVATE ${source})
    elseif(backend STREQUAL "cuda")
      lanecheck_add_source_as(${target} ${source} cu)
    elseif(backend STREQUAL "hip")
      lanecheck_add_source_as(${target} ${source} hip)
    elseif(source MATCHES "\\.cu$")
      lanecheck_add_source_as(${target} ${source} cpp cuda_runtime.h)
    else()
      lanecheck_add_source_as(${target} ${source} cpp hip/hip_runtime.h)
    endif()
  endforeach()
  # The backend ptx substitutes its own library for CUDA 13's runtime, and takes source lines from the PTX.
  if(backend STREQUAL "cuda" AND CMAKE_CUDA_COMPILER_VERSION MATCHES "^13\\.")
    set_target_properties(${target} PROPERTIES CUDA_RUNTIME_LIBRARY Shared)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:-lineinfo>)
  endif()
  # The backend amdgcn takes source lines from the code object.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:HIP,Clang>:-gline-tables-only>)
  if(backend STREQUAL "emu")
    if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
      message(FATAL_ERROR "The emulator's plugins need the language CXX, with GCC as its compiler")
    endif()
    lanecheck_emulate(${target})
    lanecheck_trace_accesses(${target})
    target_link_libraries(${target} PRIVATE lanecheck::emulator)
  endif()
endfunction()

function(lanecheck_add_plugin name)
  cmake_parse_arguments(ARG "" "" "SOURCES;BACKENDS" ${ARGN})
  set(available emu)
  if(CMAKE_CUDA_COMPILER_LOADED)
    list(APPEND available cuda)
  endif()
  if(CMAKE_HIP_COMPILER_LOADED)
    list(APPEND available hip)
  endif()
  if(NOT ARG_BACKENDS)
    set(ARG_BACKENDS ${available})
  endif()

  add_library(${name} INTERFACE)
  target_link_libraries(${name} INTERFACE lanecheck::headers)
  foreach(backend IN LISTS ARG_BACKENDS)
    if(NOT backend IN_LIST available)
      message(FATAL_ERROR "Cannot build ${name} for ${backend}; the project's languages allow: ${available}")
    endif()
    lanecheck_add_backend(${name}_${backend} ${backend} ${ARG_SOURCES})
    target_link_libraries(${name}_${backend} PRIVATE ${name})
  endforeach()
endfunction()
