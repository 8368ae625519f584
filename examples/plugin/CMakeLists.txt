cmake_minimum_required(VERSION 3.25)
project(my_kernels LANGUAGES CXX)

# Without a CUDA compiler, the kernels are built for the emulator alone.
include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "CUDA architectures")
  enable_language(CUDA)
  # The emulator fuses a product into a sum only where the source says fmaf, so ask the same of nvcc.
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>)
endif()

find_package(lanecheck REQUIRED)
lanecheck_add_plugin(rope_cache SOURCES rope_cache.cu)
lanecheck_add_plugin(qk_norm_cache SOURCES qk_norm_cache.cu)
lanecheck_add_plugin(paged_attention SOURCES paged_attention.cu)
