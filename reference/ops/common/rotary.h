#pragma once

#include "reference/ops/params.h"
#include "reference/tensor/tensor.h"

namespace lanecheck {

enum class Pairing { neox, interleaved };

inline ParameterSpec make_pairing_spec() {
  return ParameterSpec::make_choice("pairing", {"neox", "interleaved"}, "which channels form a pair");
}
inline Pairing parse_pairing(std::string_view name) {
  return name == "neox" ? Pairing::neox : Pairing::interleaved;
}
inline Pairing get_pairing(const Params& params) { return parse_pairing(params.get_string("pairing")); }

// A rotation of the first 2·pair_count channels of a head, with its tables in a normalised form.
struct Rotary {
  Pairing pairing = Pairing::neox;
  int64_t pair_count = 0;
  Tensor cos;
  Tensor sin;
  int64_t sin_column = 0;     // column of pair 0, if one table holds both cos and sin
  int64_t column_stride = 1;  // columns from one pair to the next
  Tensor table_errors{};  // if the kernel computes the angles: the largest error of each cos and sin, shaped
                          // as they

  // From one table (positions, R) of cosines, then sines.
  static Rotary make_from_joint_table(Pairing pairing, const Tensor& cos_sin) {
    return {pairing, cos_sin.get_dim(1) / 2, cos_sin, cos_sin, cos_sin.get_dim(1) / 2};
  }

  int64_t get_cos_index(int64_t position, int64_t pair) const {
    return position * cos.get_dim(1) + pair * column_stride;
  }
  int64_t get_sin_index(int64_t position, int64_t pair) const {
    return get_cos_index(position, pair) + sin_column;
  }
};

}  // namespace lanecheck
