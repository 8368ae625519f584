# lanecheck_add_patched_copy(TARGET SCRIPT [ARGUMENTS...]) makes TARGET compile against the copy of the kernels that
# SCRIPT writes to TARGET_sources.
function(lanecheck_add_patched_copy target script)
  set(directory ${CMAKE_CURRENT_BINARY_DIR}/${target}_sources)
  file(GLOB_RECURSE originals CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/kernels/*)
  file(GLOB_RECURSE scripts CONFIGURE_DEPENDS *.py *.toml)
  list(TRANSFORM originals PREPEND ${directory}/ OUTPUT_VARIABLE copies)
  list(TRANSFORM originals PREPEND ${PROJECT_SOURCE_DIR}/)
  add_custom_command(OUTPUT ${copies}
    COMMAND ${LANECHECK_TEST_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} --write ${directory} ${ARGN}
    DEPENDS ${originals} ${scripts} COMMENT "Patching the kernels of ${target}")
  add_custom_target(${target}_copy DEPENDS ${copies})
  add_dependencies(${target} ${target}_copy)
  target_include_directories(${target} BEFORE PRIVATE ${directory})
  # Faults are not for clang-tidy.
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

# lanecheck_add_patched_plugin(TARGET SCRIPT HEADER SOURCES...) builds the copies of SOURCES for the emulator.
function(lanecheck_add_patched_plugin target script header)
  string(REPLACE ${PROJECT_SOURCE_DIR}/kernels/ ${CMAKE_CURRENT_BINARY_DIR}/${target}_sources/kernels/ sources "${ARGN}")
  lanecheck_add_emu_plugin(${target} SOURCES ${sources})
  lanecheck_add_patched_copy(${target} ${script})
  target_compile_options(${target} PRIVATE -w -O1 -include ${CMAKE_CURRENT_SOURCE_DIR}/${header})
endfunction()

list(TRANSFORM LANECHECK_KERNEL_SOURCES REPLACE ".*/(flash|xqa[^/]*)\\.cu$" "" OUTPUT_VARIABLE zoo_sources)
lanecheck_add_patched_plugin(lanecheck_zoo zoo.py selector.h ${zoo_sources})

lanecheck_add_patched_plugin(lanecheck_mutants mutants.py mutation.h ${LANECHECK_KERNEL_SOURCES})
set_target_properties(lanecheck_mutants PROPERTIES EXCLUDE_FROM_ALL ON)
# The replacement operator is evaluated even when its mutant is not selected.
target_compile_options(lanecheck_mutants PRIVATE -fwrapv)

if(LANECHECK_HAVE_CUDA)
  # The CUDA backend's objects, with a mutated Hopper kernel that only the backend ptx runs.
  lanecheck_add_plugin_library(lanecheck_hopper_mutants)
  lanecheck_add_patched_copy(lanecheck_hopper_mutants mutants.py --hopper)
  lanecheck_cuda_sources(lanecheck_hopper_mutants
    ${CMAKE_CURRENT_BINARY_DIR}/lanecheck_hopper_mutants_sources/kernels/paged_attention/hopper/flash_hopper.cu
    $<TARGET_OBJECTS:lanecheck_cuda> $<FILTER:$<TARGET_OBJECTS:lanecheck_wgmma>,EXCLUDE,flash_hopper>)
  target_compile_options(lanecheck_hopper_mutants PRIVATE -w "SHELL:-include ${CMAKE_CURRENT_SOURCE_DIR}/mutation.h")
  set_target_properties(lanecheck_hopper_mutants PROPERTIES CUDA_ARCHITECTURES 90a-virtual EXCLUDE_FROM_ALL ON)
  add_dependencies(lanecheck_hopper_mutants lanecheck_cuda)
  add_dependencies(lanecheck_mutants lanecheck_hopper_mutants)
endif()

add_executable(upstream_tests upstream_tests.cpp)
target_link_libraries(upstream_tests PRIVATE lanecheck_harness)
