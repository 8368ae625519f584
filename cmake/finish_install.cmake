# Runs at the end of `cmake --install`: strips the binaries and copies the libraries that they need.
set(root "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}")

function(strip_binary path)
  execute_process(COMMAND "${STRIP}" --strip-unneeded "${path}" COMMAND_ERROR_IS_FATAL ANY)
endfunction()

# The prefix may hold other software, so the manifest selects the files.
set(build_outputs)
foreach(path IN LISTS CMAKE_INSTALL_MANIFEST_FILES)
  if(NOT path MATCHES "/(bin/lanecheck[^/]*|lib/liblanecheck_[^/]*\\.so|lib/interpose/.*)$")
    continue()
  endif()
  set(binary ${CMAKE_MATCH_1})
  # Findings in traced kernels need line tables and symbols.
  if(binary MATCHES "_traced")
    execute_process(COMMAND "${OBJCOPY}" --compress-debug-sections=zlib --remove-section=.debug_loclists
      "${root}/${binary}" COMMAND_ERROR_IS_FATAL ANY)
  else()
    strip_binary("${root}/${binary}")
  endif()
  # ROCm's libraries must match the host's driver.
  if(NOT binary MATCHES "_(hip|amd_probe)\\.so$")
    list(APPEND build_outputs "${BUILD_DIRECTORY}/${binary}")
  endif()
endforeach()

# GPU hosts often cannot install packages, so the tree carries every library but the C and C++ runtimes,
# which a GPU's driver shares with it.
file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${build_outputs} RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so" "^liblanecheck_"
  "^libcudart\\.")
foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  set(copy "${root}/lib/${name}")
  file(COPY_FILE "${library}" "${copy}")
  strip_binary("${copy}")
  execute_process(COMMAND "${PATCHELF}" --set-rpath "$ORIGIN" "${copy}" COMMAND_ERROR_IS_FATAL ANY)
endforeach()
