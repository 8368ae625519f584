#include <doctest/doctest.h>

#include <stdexcept>

#include "reference/tensor/footprint.h"

namespace lanecheck {
namespace {

TEST_CASE("4-bit elements are packed in pairs, starting at the low bits") {
  const Tensor tensor = Tensor::make_from_integers(DType::e2m1, {3, 3}, {1, 2, 3, 4, 5, 6, 7, 8, 15});
  REQUIRE(tensor.get_byte_count() == 5);
  const auto get_bytes = [](const Tensor& packed) {
    return std::vector(packed.get_data<uint8_t>(), packed.get_data<uint8_t>() + packed.get_byte_count());
  };
  CHECK(get_bytes(tensor) == std::vector<uint8_t>{0x21, 0x43, 0x65, 0x87, 0x0f});

  const Tensor copy = tensor.make_copy();
  copy.set_bits(2, 0xfa);
  CHECK(get_bytes(copy) == std::vector<uint8_t>{0x21, 0x4a, 0x65, 0x87, 0x0f});

  const Footprint footprint({0, 3}, std::vector<Range>{{1, 3}});
  const Tensor gathered = footprint.gather_elements(tensor);
  CHECK(get_bytes(gathered) == std::vector<uint8_t>{0x32, 0x65});
  const Tensor scattered = tensor.make_zeros_like(DType::e2m1);
  footprint.scatter_elements(gathered, scattered);
  CHECK(get_bytes(scattered) == std::vector<uint8_t>{0x20, 0x03, 0x65, 0, 0});

  CHECK_THROWS_AS(tensor.get_element_size(), std::logic_error);
  CHECK_THROWS_AS(tensor.view_with_dtype(DType::uint8), std::logic_error);
}

TEST_CASE("a type's width does not decide whether it is quantised or public") {
  CHECK(is_quantized(DType::e2m1));
  CHECK_FALSE(is_fp8(DType::e2m1));
  for (const DType type : {DType::e8m0, DType::uint8}) {
    CHECK(get_element_bytes(type) == 1);
    CHECK_FALSE(is_quantized(type));
    CHECK_FALSE(is_fp8(type));
  }
  for (const DType type : kPublicDTypes) CHECK(find_dtype(get_name(type)) == type);
  for (const char* name : {"e2m1", "e8m0"}) CHECK_FALSE(find_dtype(name).has_value());
}

}  // namespace
}  // namespace lanecheck
