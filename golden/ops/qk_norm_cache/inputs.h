#pragma once

#include "golden/inputs/cache_pool.h"

namespace lanecheck {

struct QkNormConfig : SlotWriteConfig {
  int64_t q_heads;
  int64_t index_heads;
  std::string pairing;
  DType dtype;
  double eps;
  int64_t weight_offset;
  std::string data;
  bool has_caches;
  bool in_place;
  DType index_cache_dtype;
  std::string index_cache_form;
  std::string sizes;
  std::string table;
  DType weight_dtype;
  std::string storage;
  std::string index_slots;
};

int64_t count_packed_heads(const QkNormConfig& config);

Call make_qk_norm_call(const QkNormConfig& config, InputSeed input_seed);

}  // namespace lanecheck
