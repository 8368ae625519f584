# A process holds one library of each name. Under their own names, the wheel's copies of zlib or libgomp
# would shadow those that Python or PyTorch load later.
set(root "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}")
file(GLOB bundled_libraries RELATIVE ${root}/lib ${root}/lib/*.so.*)
# Users' plugins need this name, and only the worker loads it.
list(REMOVE_ITEM bundled_libraries libcudart.so.13)
set(patchelf_arguments)
foreach(name IN LISTS bundled_libraries)
  file(RENAME ${root}/lib/${name} ${root}/lib/lanecheck-${name})
  execute_process(COMMAND ${PATCHELF} --set-soname lanecheck-${name} ${root}/lib/lanecheck-${name}
    COMMAND_ERROR_IS_FATAL ANY)
  list(APPEND patchelf_arguments --replace-needed ${name} lanecheck-${name})
endforeach()

file(GLOB binaries ${root}/bin/* ${root}/lib/*.so* ${root}/lib/interpose/*/* ${root}/_*.so)
list(REMOVE_ITEM binaries ${root}/lib/libcudart.so.13)
foreach(binary IN LISTS binaries)
  execute_process(COMMAND ${PATCHELF} ${patchelf_arguments} ${binary} COMMAND_ERROR_IS_FATAL ANY)
endforeach()
