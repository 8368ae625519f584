# The headers that a user's kernels include when they are built for the emulator. They need no other library.
set(shim include/lanecheck/emulator)
install(DIRECTORY kernels/device/emu DESTINATION ${shim}/kernels/device
  PATTERN rewrite EXCLUDE PATTERN arithmetic.h EXCLUDE PATTERN matrix.h EXCLUDE)
foreach(header
    kernels/device/launch_shape.h kernels/device/cuda_compat.h
    reference/emulator/core/types.h reference/emulator/source/amd_api.h
    reference/emulator/source/kernel_api.h reference/emulator/source/launch_api.h
    reference/numerics/dtype.h reference/numerics/minifloat.h reference/numerics/special_functions.h)
  cmake_path(GET header PARENT_PATH directory)
  install(FILES ${header} DESTINATION ${shim}/${directory})
endforeach()
