# Enables the CUDA language if there is a compiler, and then sets LANECHECK_HAVE_CUDA.
option(LANECHECK_CUDA "Build the CUDA backend if a CUDA compiler is found" ON)
if(NOT LANECHECK_CUDA)
  return()
endif()

# nvcc 13.0 rejects host compilers newer than GCC 15.
if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
  find_program(nvcc_host_compiler NAMES g++-15 g++-14 g++-13 g++-12 NO_CACHE)
  if(nvcc_host_compiler)
    set(CMAKE_CUDA_HOST_COMPILER ${nvcc_host_compiler} CACHE FILEPATH "The host compiler of nvcc")
  endif()
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No CUDA compiler: building without the CUDA backend")
  return()
endif()

set(requested_architectures ${CMAKE_CUDA_ARCHITECTURES} $ENV{CUDAARCHS})
# The backend ptx substitutes its own library for the runtime, which static linking would prevent.
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(LANECHECK_HAVE_CUDA ON)
# For GPU hosts without the toolkit.
file(REAL_PATH ${CUDA_cudart_LIBRARY} cuda_runtime)
configure_file(${cuda_runtime} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libcudart.so.13 COPYONLY)
install(FILES ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libcudart.so.13 DESTINATION lib)
# The directories of nvcc's older host compiler hold a libstdc++ that cannot link GCC 16's objects.
list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX "/lib/gcc/")

if(NOT requested_architectures)
  # The code for sm80 also runs on sm86 to sm89. Without a GPU, the native list holds an error message instead.
  set(architectures 80-real 90-real ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  list(FILTER architectures INCLUDE REGEX "^[0-9]+-real$")
  list(REMOVE_DUPLICATES architectures)
  # PTX costs no further compilation, and serves later GPUs and the backend ptx.
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} 80-virtual 90-virtual CACHE STRING "CUDA architectures" FORCE)
endif()

set(CMAKE_CUDA_STANDARD 20)

# Adds kernel sources to a target, compiled for CUDA. Contraction would fuse a product into a sum and so
# change bits.
function(lanecheck_cuda_sources target)
  target_sources(${target} PRIVATE ${ARGN})
  set_target_properties(${target} PROPERTIES CXX_STANDARD 20)
  target_compile_definitions(${target} PRIVATE LANECHECK_BACKEND="cuda")
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;-lineinfo;--compress-mode=size;-Xcompiler=-ffp-contract=off,-Wall,-Wextra>")
  target_link_libraries(${target} PRIVATE CUDA::cudart)
endfunction()
