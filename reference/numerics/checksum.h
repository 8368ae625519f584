#pragma once

// Checksums that compare a function of one f32 with a GPU's on all 2^32 inputs, without moving the results.

#include <cstdint>
#include <span>
#include <string_view>

namespace lanecheck {

// The special functions, and the conversions from f32. FP8 saturates; f16 and bf16 overflow to infinity.
// A function of f16 or bf16 takes the upper half of the input as its code.
enum class UnaryUnit {
  ex2,
  rcp,
  rsqrt,
  e4m3fn,
  e5m2,
  f16,
  bf16,
  e4m3fnuz,
  e5m2fnuz,
  sqrt,
  lg2,
  sin,
  cos,
  tanh,
  ex2_f16,
  ex2_bf16,
  tanh_f16,
  tanh_bf16
};

// A bucket holds the inputs that share a sign and an exponent.
inline constexpr int kBucketCount = 512;
inline constexpr uint32_t kBucketSize = 1U << 23;

std::string_view get_name(UnaryUnit unit);
std::span<const UnaryUnit> get_all_unary_units();

// The distance between a bucket's inputs: 2^16 for a function of f16 or bf16, else 1.
uint32_t get_input_step(UnaryUnit unit);

// The first NVIDIA generation that has the unit, or 0 if the GPUs of every vendor have it.
int get_required_generation(UnaryUnit unit);

// The result's bits, from the scalar definition.
uint32_t apply_unary_unit(UnaryUnit unit, uint32_t input_bits);

// The sum of result bits * (2 * fraction + 1) over the bucket, modulo 2^64. Runs on the calling thread.
// The weights sum to 2^46, so an f32 sign or exponent that is wrong throughout a bucket does not show.
uint64_t compute_bucket_checksum(UnaryUnit unit, int bucket);

}  // namespace lanecheck
