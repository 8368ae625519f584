option(LANECHECK_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
if(NOT LANECHECK_SANITIZE)
  return()
endif()

# Undefined behaviour traps, and ASan reports the trap. GCC's libubsan would ignore log_path beside libasan, and
# would take the alignment hooks that traced kernels expect of the emulator.
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
  -fsanitize-undefined-trap-on-error)

# Traced kernels have -fsanitize=thread, which excludes ASan. The emulator checks their accesses.
set(traced "$<IN_LIST:LANECHECK_TRACED,$<TARGET_PROPERTY:COMPILE_DEFINITIONS>>")
# nvcc's host compiler has an older ASan, so its code is not instrumented.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-O1;-g1;-fno-omit-frame-pointer;$<$<NOT:${traced}>:${sanitizers}>>")
add_link_options("$<$<LINK_LANGUAGE:C,CXX>:${sanitizers}>")

# For tests that load our libraries into other programs, which may leak. ASan must precede the C and C++ runtimes,
# but `lanecheck run` puts its substitute runtime first.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libasan.so
  OUTPUT_VARIABLE libasan OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(LANECHECK_PRELOAD_ENVIRONMENT LD_PRELOAD=set:${libasan}:libstdc++.so.6
  ASAN_OPTIONS=string_append::detect_leaks=0:verify_asan_link_order=0)
