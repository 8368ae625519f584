# How kernels are compiled and linked, in this project and in a user's.

# A file has one language per directory, so each language gets a generated file that includes the source.
function(lanecheck_add_source_as target source extension)
  cmake_path(GET source STEM name)
  string(MD5 digest ${source})
  set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/wrapped/${digest}/${name}.${extension})
  list(TRANSFORM ARGN REPLACE ".+" "#include <\\0>\n" OUTPUT_VARIABLE preludes)
  string(JOIN "" content ${preludes} "#include \"${source}\"\n")
  file(CONFIGURE OUTPUT ${wrapper} CONTENT "${content}" @ONLY)
  # Listing the original runs the rule that generates it, if there is one.
  set_source_files_properties(${wrapper} PROPERTIES OBJECT_DEPENDS ${source})
  target_sources(${target} PRIVATE ${wrapper})
endfunction()

function(lanecheck_emulate target)
  target_compile_definitions(${target} PRIVATE LANECHECK_EMULATOR)
  # Kernels use no C++ modules, and scanning for them would preprocess each file twice.
  set_target_properties(${target} PROPERTIES CXX_SCAN_FOR_MODULES OFF)
  # Kernels read memory through vector types, and carry #pragma unroll.
  target_compile_options(${target} PRIVATE -fno-strict-aliasing -Wno-unknown-pragmas)
endfunction()

# The compiler calls a hook at each load and store, and liblanecheck_lanes supplies the hooks.
function(lanecheck_trace_accesses target)
  target_compile_definitions(${target} PRIVATE LANECHECK_TRACED)
  target_compile_options(${target} PRIVATE -O1 -g1 -fsanitize=thread,alignment
    --param=tsan-instrument-func-entry-exit=0 -fno-builtin-memcpy -fno-builtin-memmove -fno-builtin-memset
    -U_FORTIFY_SOURCE
    # A load that is hoisted out of its condition could seem to race.
    -fno-tree-loop-im)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    # So that a misaligned access is a finding rather than a crash.
    target_compile_options(${target} PRIVATE -Wa,-muse-unaligned-vector-move)
  endif()
  # Clang's tools would reject these options.
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_options(${target} PRIVATE LINKER:--wrap=memcpy,--wrap=memmove,--wrap=memset)
endfunction()

function(lanecheck_add_plugin_library target)
  add_library(${target} SHARED)
  set_target_properties(${target} PROPERTIES
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden HIP_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON)
  # A captured graph may outlive dlclose(), and refers to the plugin's code.
  target_link_options(${target} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
endfunction()
