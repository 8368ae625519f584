#pragma once

#include "golden/inputs/cache_pool.h"

namespace lanecheck {

struct RopeConfig : SlotWriteConfig {
  int64_t q_heads;
  std::string pairing;
  DType dtype;
  std::string form;
  std::string rotates;
  std::string table;
  bool in_place;
  std::string data;
  bool has_caches;
  double k_scale;
  double v_scale;
  std::string axes;
  int64_t batch_size;
  std::string cache_form;
  int64_t padding_slot;
  int64_t unmapped_tokens;
  std::string padding_slot_mode;
};

Call make_rope_call(const RopeConfig& config, InputSeed input_seed);

}  // namespace lanecheck
