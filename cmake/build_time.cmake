# Reduces compile time. Included after every target is defined.
option(LANECHECK_FAST_COMPILE
  "Precompile the libraries' headers, compile larger units, and optimise code off the hot paths less" ON)
if(NOT LANECHECK_FAST_COMPILE)
  return()
endif()

set(kernel_headers <algorithm> <cmath> <functional> <map> <memory> <optional> <span> <string> <tuple> <vector>)
set(host_headers ${kernel_headers} <chrono> <complex> <filesystem> <fstream> <mutex> <numeric> <ranges> <set> <sstream>
  <unordered_map> <variant> <fmt/format.h> <fmt/ranges.h>)
file(CONFIGURE OUTPUT empty.cpp CONTENT "")

# lanecheck_share_pch(NAME [OPTIONS ...] TARGETS ...) compiles C++23 targets with OPTIONS and one precompiled
# header. GCC accepts that only with the same code generation options, so all get -fPIC and OpenMP. A target that
# this configuration lacks is skipped.
function(lanecheck_share_pch name)
  cmake_parse_arguments(ARG "" "" "OPTIONS;TARGETS" ${ARGN})
  set(options -fPIC ${OpenMP_CXX_FLAGS} ${ARG_OPTIONS})
  add_library(${name} OBJECT ${PROJECT_BINARY_DIR}/empty.cpp)
  target_compile_options(${name} PRIVATE ${options})
  target_link_libraries(${name} PRIVATE fmt::fmt)
  target_precompile_headers(${name} PRIVATE ${host_headers})
  foreach(target IN LISTS ARG_TARGETS)
    if(TARGET ${target})
      target_compile_options(${target} PRIVATE ${options})
      target_precompile_headers(${target} REUSE_FROM ${name})
    endif()
  endforeach()
endfunction()

lanecheck_share_pch(lanecheck_pch TARGETS
  lanecheck_golden lanecheck_harness lanecheck_numerics lanecheck_reference lanecheck_replay lanecheck_targets
  bench_numerics test_numerics)
# Optimising code with the sanitizers' checks takes longer than it saves in the tests.
lanecheck_share_pch(lanecheck_cold_pch OPTIONS $<IF:$<BOOL:${LANECHECK_SANITIZE}>,-O0,-O1> TARGETS
  lanecheck_cli lanecheck_driver lanecheck_process lanecheck_protocol lanecheck-hdf5 lanecheck-worker
  lanecheck_capture lanecheck_cudart lanecheck_hip_runtime lanecheck_interpose lanecheck_recorder lanecheck_runtime_api
  lanecheck-matmul ptx_emulator_binding test_amdgcn test_capture test_paged_attention test_paged_attention_reference
  test_ptx test_reference upstream_tests)

# Each of these has code generation options of its own.
target_precompile_headers(lanecheck_emu PRIVATE ${kernel_headers})
target_precompile_headers(lanecheck_emu_traced PRIVATE ${kernel_headers})
target_compile_options(lanecheck-rewrite PRIVATE -O1)
if(BUILD_TESTING)
  target_compile_options(test_emulator PRIVATE -O1)
  target_compile_options(lanecheck_test_main PRIVATE -O1)
endif()

# Compiles the sources of `target` whose path from the project's root matches `pattern` as the unit `group`. Each unit
# costs GCC and clang-tidy seconds for the same templates. Names at file scope must be distinct within a unit.
function(lanecheck_merge_units target group pattern)
  if(NOT TARGET ${target})
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  get_target_property(source_directory ${target} SOURCE_DIR)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${source_directory} NORMALIZE)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE relative_path)
    if(relative_path MATCHES "^${pattern}")
      lanecheck_set_unity_group(${target} ${source} ${group})
    endif()
  endforeach()
endfunction()

lanecheck_merge_units(lanecheck_lanes lanes reference/emulator/)
lanecheck_merge_units(lanecheck_engine engine reference/emulator/engine/)
lanecheck_merge_units(lanecheck_engine ptx reference/emulator/ptx/)
lanecheck_merge_units(lanecheck_engine amdgcn reference/emulator/amdgcn/)
lanecheck_merge_units(lanecheck_engine amdgcn_handlers "reference/emulator/amdgcn/(matrix|vector)/")
lanecheck_merge_units(lanecheck_golden golden "golden/(cases/|files/|inputs/|ops/registry)")
lanecheck_merge_units(lanecheck_harness diagnosis "harness/diagnosis/([^/]*$|hypotheses/|ops/(common/|registry|rope_cache/))")
lanecheck_merge_units(lanecheck_driver driver harness/)
lanecheck_merge_units(lanecheck_cli cli harness/)
lanecheck_merge_units(ptx_emulator_binding binding tests/)
lanecheck_merge_units(lanecheck_python bindings python/)
lanecheck_merge_units(lanecheck_python_ptx ptx_bindings python/)
foreach(name emulator numerics paged_attention paged_attention_reference ptx reference)
  lanecheck_merge_units(test_${name} tests tests/)
endforeach()
