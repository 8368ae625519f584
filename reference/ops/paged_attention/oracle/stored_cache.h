#pragma once

#include "reference/ops/paged_attention/cache_rows.h"
#include "reference/ops/paged_attention/oracle/matrix.h"

namespace lanecheck::attention_oracle {

// A cache after the call, as the values that a kernel attends to.
class StoredCache {
 public:
  // The maximum difference between the kernel's rows and those from read_rows(). Empty if they are equal.
  struct Uncertainty {
    Matrix maximum;
    Matrix deviation;  // for adding as variances: larger where equal values round alike
  };

  // The appended rows are `observed`, if that is not null, and otherwise whatever `bounds` allows.
  StoredCache(const Attention& attention, CacheRole role, const std::vector<Bound>& bounds,
              const Tensor* observed);

  // A row of code × scale for each position, and zeros where it is unmapped.
  Matrix read_rows(const Sequence& sequence, int64_t kv_head, Range positions) const;
  // The same, with zero in place of each NaN and infinity.
  Matrix read_finite_rows(const Sequence& sequence, int64_t kv_head, Range positions) const;
  Uncertainty read_uncertainty(const Sequence& sequence, int64_t kv_head, Range positions) const;

  // For a kernel that rounds each dequantised value to the activation type.
  StoredCache make_rounded_view() const;

 private:
  void apply_scales(const Sequence& sequence, int64_t kv_head, int64_t slot, double* row) const;

  const Attention& attention_;
  const KvCache& kv_cache_;
  int64_t width_;  // the channels that are read, of each head's layout.head_dim
  CacheRows rows_;
  std::unordered_map<int64_t, int64_t> unobserved_row_by_slot_;  // from a slot to its row of `uncertainty_`
  std::shared_ptr<const Uncertainty> uncertainty_;  // in codes, with a row for each appended token
  bool rounds_values_ = false;
};

}  // namespace lanecheck::attention_oracle
