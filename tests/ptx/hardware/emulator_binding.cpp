// The C functions that run_on_emulator.py calls.
#include <algorithm>
#include <cstring>

#include "reference/emulator/ptx/matrix/tensor_map.h"
#include "reference/error.h"
#include "tests/ptx/support.h"

namespace lanecheck::emulator::ptx {

// As cuTensorMapEncodeTiled, except that every array has five elements.
extern "C" int encode_map(void* map, uint32_t element_type, uint32_t rank, uint64_t address,
                          const uint64_t* sizes, const uint64_t* strides, const uint32_t* box_sizes,
                          const uint32_t* element_strides, uint32_t interleave, uint32_t swizzle,
                          uint32_t l2_promotion, uint32_t out_of_bounds_fill) {
  TensorMapDescription description{.element_type = TensorElementType{element_type},
                                   .rank = rank,
                                   .address = address,
                                   .interleave = interleave,
                                   .swizzle = swizzle,
                                   .l2_promotion = l2_promotion,
                                   .out_of_bounds_fill = out_of_bounds_fill};
  std::copy_n(sizes, description.sizes.size(), description.sizes.begin());
  std::copy_n(strides, description.strides.size(), description.strides.begin());
  std::copy_n(box_sizes, description.box_sizes.size(), description.box_sizes.begin());
  std::copy_n(element_strides, description.element_strides.size(), description.element_strides.begin());
  if (description.find_error()) return 1;
  std::memcpy(map, encode_tensor_map(description).data(), sizeof(EncodedTensorMap));
  return 0;
}

// Returns 1 and the text of the findings, or 0 and the reason that the kernel was refused.
extern "C" int run_kernel(const char* ptx, const uint64_t* addresses, const int64_t* sizes,
                          unsigned block_count, unsigned thread_count, unsigned cluster_size,
                          const char** text) {
  static std::string last_text;
  int has_run = 0;
  try {
    const TestBuffer input(DeviceTensor{"input", addresses[0], 1, {sizes[0]}, {1}, true});
    const TestBuffer output(DeviceTensor{"output", addresses[1], 1, {sizes[1]}, {1}, true});
    const LaunchConfig config{
        .grid = {block_count, 1, 1}, .block = {thread_count, 1, 1}, .cluster = {cluster_size, 1, 1}};
    last_text = run_ptx(ptx, {input, output}, {.config = config}).text;
    has_run = 1;
  } catch (const InvalidInputError& error) {
    last_text = error.what();
  }
  *text = last_text.c_str();
  return has_run;
}

}  // namespace lanecheck::emulator::ptx
