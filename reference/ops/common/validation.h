#pragma once

#include "reference/ops/operator.h"

namespace lanecheck {

using DTypes = std::vector<DType>;

inline const DTypes kActivationTypes{DType::bf16, DType::f16};
inline const DTypes kIndexTypes{DType::int32, DType::int64};
inline const DTypes kFp8Types{DType::e4m3fn, DType::e5m2, DType::e4m3fnuz, DType::e5m2fnuz};
inline const DTypes kCacheCodeTypes{DType::int8, DType::e4m3fn, DType::e5m2, DType::e4m3fnuz,
                                    DType::e5m2fnuz};

constexpr int64_t kAnySize = -1;

// Provides the inputs of a call. Throws InvalidInputError for one that is missing, or has the wrong type or
// shape.
class InputReader {
 public:
  explicit InputReader(ValidatedCall& call) : call_(call) {}

  bool has_input(const std::string& name) const { return call_.get_inputs().contains(name); }

  Tensor read_input(const std::string& name, const DTypes& types) const;
  Tensor read_input(const std::string& name, const DTypes& types, const Shape& pattern) const;
  // The activation type or one of `quantized_types`. Plain uint8 becomes the target's E4M3.
  Tensor read_cache(const std::string& name, DType activation, const DTypes& quantized_types,
                    const Target& target);

  // key_cache and value_cache, or another pair of names; an empty name gives no tensor. They are read as
  // by read_cache(), but uint8 holds pairs of E2M1 codes if the keys' rows have half of their channels.
  std::pair<Tensor, Tensor> read_kv_caches(const std::pair<std::string, std::string>& names, DType activation,
                                           int64_t head_count, int64_t head_dim, const Target& target);

  void require_absent(const std::vector<std::string>& names, std::string_view reason) const;

 private:
  ValidatedCall& call_;
};

void require_shape(const std::string& name, const Tensor& tensor, const Shape& pattern);

// Throws InvalidInputError for a position outside [0, row_count).
std::vector<int64_t> read_positions(const Tensor& positions, int64_t row_count);

// Which tokens a slot mapping stores, and where.
struct SlotWrites {
  std::vector<int64_t> slots;         // of the stored tokens, in token order
  std::vector<int64_t> row_of_token;  // index into `slots`, or -1

  int64_t count_rows() const { return std::ssize(slots); }
};

// Skips negative slots and `padding_slot`. Throws InvalidInputError for a slot that is out of range or
// assigned to two tokens.
SlotWrites read_slot_writes(const std::string& name, const Tensor& mapping, int64_t capacity,
                            int64_t padding_slot = -1);

}  // namespace lanecheck
