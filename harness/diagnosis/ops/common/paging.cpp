#include "harness/diagnosis/ops/common/paging.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "harness/diagnosis/clusters.h"
#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "harness/verdict/bound_check.h"
#include "reference/parallel.h"

namespace lanecheck::diagnosis {
namespace {

using Slots = std::vector<int64_t>;

Slots read_slots(const Tensor& mapping) {
  Slots slots(mapping.size());
  for (int64_t token = 0; token < mapping.size(); ++token) slots[token] = mapping.get_integer(token);
  return slots;
}

Call replace_slots(Call call, const std::string& mapping, const Slots& slots) {
  call.inputs[mapping] = Tensor::make_from_integers(DType::int64, {std::ssize(slots)}, slots);
  call.params.erase("padding_slot");
  call.params.erase("padding_slot_mode");
  return call;
}

int64_t get_padding_slot(const Call& call) {
  return call.params.contains("padding_slot") ? call.params.get_integer("padding_slot") : -1;
}

void test_padding(HypothesisTester& tester, const Call& call, const std::string& mapping, int64_t capacity) {
  constexpr size_t kMaxWriterCount = 8;
  const int64_t reserved = get_padding_slot(call);
  const Slots provided = read_slots(call.inputs.at(mapping));
  Slots original = provided;
  std::vector<int64_t> padding;
  for (int64_t token = 0; token < std::ssize(provided); ++token) {
    if (provided[token] >= 0 && provided[token] != reserved) continue;
    original[token] = -1;
    padding.push_back(token);
  }
  // Of several tokens that go to one slot, the last usually stays.
  std::ranges::reverse(padding);
  const auto test_stored_slots = [&](const Slots& slots, const std::string& where) {
    return tester.test_hypothesis(Rank::named, "padding-slot-written",
                                  "padding is stored like a real token: " + where,
                                  replace_slots(call, mapping, slots));
  };

  for (const int64_t slot : std::set<int64_t>{0, capacity - 1, std::max<int64_t>(reserved, 0)}) {
    for (size_t i = 0; i < std::min(padding.size(), kMaxWriterCount); ++i) {
      Slots slots = original;
      slots[padding[i]] = slot;
      if (test_stored_slots(slots, fmt::format("token {} has slot {}, and its row is in slot {}", padding[i],
                                               provided[padding[i]], slot)))
        return;
    }
  }
  Slots wrapped = original;
  for (const int64_t token : padding) {
    const int64_t slot = (provided[token] % capacity + capacity) % capacity;
    if (std::ranges::count(wrapped, slot) == 0) wrapped[token] = slot;
  }
  if (!padding.empty()) test_stored_slots(wrapped, "a negative slot counts from the end of the cache");
}

void test_overflow(HypothesisTester& tester, const Call& call, const KvLayout& layout) {
  const Slots provided = read_slots(call.inputs.at("slot_mapping"));
  const int64_t block_size = layout.key.block_size;
  for (const PageLimit& limit :
       list_page_limits(layout.key, count_storage_bytes(call.inputs.at("key_cache").get_dtype(), 1))) {
    const int64_t first_slot = limit.page * block_size;
    if (std::ranges::none_of(provided, [&](int64_t slot) { return slot >= first_slot; })) continue;
    Slots wrapped = provided;
    for (int64_t& slot : wrapped) slot = slot < 0 ? slot : slot % first_slot;
    const std::string text = fmt::format("the offset into the cache overflows at {}, which is page {}",
                                         limit.description, limit.page);
    if (tester.test_hypothesis(Rank::named, "cache-offset-overflow",
                               text + "\nrows from there on wrap around to the start",
                               replace_slots(call, "slot_mapping", wrapped)))
      return;
    // With no row below the limit, nothing shows that it is one.
    if (std::ranges::none_of(provided, [&](int64_t slot) { return slot >= 0 && slot < first_slot; }))
      continue;
    const auto is_past_limit = [&](const FailingSlice& slice, int64_t i) {
      return provided[slice.row_coordinates[slice.get_row(i)]] >= first_slot;
    };
    const ElementPredictor unwritten = make_unwritten_predictor(tester.context, is_past_limit);
    std::set<int64_t> overwritten;
    for (const int64_t slot : provided) {
      if (slot >= first_slot) overwritten.insert(slot % first_slot);
    }
    tester.test_hypothesis({.kind = "cache-offset-overflow",
                            .text = text + "\nevery row from there on misses its slot",
                            .predictor =
                                [&](const FailingSlice& slice, int64_t i, const CallPrediction& expected) {
                                  return overwritten.contains(
                                             provided[slice.row_coordinates[slice.get_row(i)]])
                                             ? make_unbounded()
                                             : unwritten(slice, i, expected);
                                },
                            .undefined_reason = "lie where such a row wraps around to",
                            .explains_unexpected_writes = true});
  }
}

// The slots of a cache in which something changed.
Slots find_changed_slots(const Tensor& before, const Tensor& after, const CacheLayout& layout) {
  constexpr int64_t kProbeCount = 8;
  Slots changed;
  for (const Range& range : before.get_resident_ranges()) {
    for (int64_t slot = range.begin / layout.count_page_elements() * layout.block_size;
         slot < range.end / layout.count_page_elements() * layout.block_size; ++slot) {
      throw_if_cancelled();
      for (int64_t channel = 0; channel < std::min(kProbeCount, layout.head_dim); ++channel) {
        const int64_t i = layout.get_slot_offset(slot) + layout.get_channel_offset(0, channel);
        if (before.get_bits(i) == after.get_bits(i)) continue;
        changed.push_back(slot);
        break;
      }
    }
  }
  return changed;
}

// Looks for each token's row among the slots that changed.
void test_moved_rows(HypothesisTester& tester, const Call& call, const FailingSlice& slice,
                     const CacheLayout& layout) {
  constexpr int64_t kMaxMissingCount = 4;
  const MismatchContext& context = tester.context;
  const Tensor& after = context.get_tensor_after(slice.output);
  const Slots changed = find_changed_slots(context.get_tensor_before(slice.output), after, layout);
  Slots slots = read_slots(call.inputs.at("slot_mapping"));
  std::ranges::replace(slots, get_padding_slot(call), -1);
  IndexMap moves;
  for (const int64_t row : ErrorCluster(slice).rows) {
    throw_if_cancelled();
    const auto found = std::ranges::find_if(changed, [&](int64_t slot) {
      for (int64_t channel = 0; channel < slice.channel_count; ++channel) {
        if (!is_within_bound(
                slice.get_bound(slice.get_index(row, 0, channel)),
                after.get_value(layout.get_slot_offset(slot) + layout.get_channel_offset(0, channel))))
          return false;
      }
      return true;
    });
    int64_t& slot = slots[slice.row_coordinates[row]];
    if (found == changed.end() && moves.empty() && row > kMaxMissingCount) return;
    if (found != changed.end()) moves[slot] = *found;
    slot = found == changed.end() ? -1 : *found;
  }
  if (moves.empty()) return;
  tester.test_hypothesis(Rank::general, "permuted",
                         fmt::format("whole rows are stored in other slots{}\na page has {} slots",
                                     format_index_map("slot", moves), layout.block_size),
                         replace_slots(call, "slot_mapping", slots));
}

}  // namespace

std::vector<int64_t> list_stored_tokens(const Tensor& mapping, int64_t padding_slot) {
  std::vector<int64_t> tokens = make_indices(mapping.size());
  std::erase_if(tokens, [&](int64_t t) {
    return mapping.get_integer(t) < 0 || mapping.get_integer(t) == padding_slot;
  });
  return tokens;
}

std::vector<NamedLayout> list_other_layouts(const std::string& original, const KvLayout& layout,
                                            DType dtype) {
  std::vector<NamedLayout> layouts;
  if (dtype == DType::e2m1 || layout.key.head_dim != layout.value.head_dim) return layouts;
  for (const std::string name : {"flash", "hnd", "non_flash", "shuffle"}) {
    const bool is_tiled = name == "non_flash" || name == "shuffle";
    for (const int64_t x : is_tiled ? std::vector<int64_t>{4, 8, 16} : std::vector<int64_t>{1}) {
      if ((name == original && x == layout.key.tile_size) || layout.key.head_dim % x != 0) continue;
      if (name == "shuffle" && layout.key.block_size % x != 0) continue;
      KvLayout other = layout;
      other.key.order = get_page_order(name, CacheRole::key);
      other.value.order = get_page_order(name, CacheRole::value);
      other.key.tile_size = other.value.tile_size = x;
      layouts.push_back({other, name,
                         fmt::format("in layout {}{}, and the cache's layout is {}", name,
                                     is_tiled ? fmt::format(" with x = {}", x) : "", original)});
    }
  }
  return layouts;
}

void test_cache_writes(HypothesisTester& tester, const Call& call, const KvLayout& layout) {
  const MismatchContext& context = tester.context;
  const auto& slices = context.get_failing_slices();
  const auto is_stored_by_slot = [&](const FailingSlice& slice) {
    return context.validated_call.find_output(slice.output).kind == Output::Kind::partial_overwrite;
  };
  if (!is_stored_by_slot(slices.front())) return;
  for (const NamedLayout& other : list_other_layouts(call.params.get_string("layout"), layout,
                                                     call.inputs.at("key_cache").get_dtype())) {
    if (!call.inputs.contains("value_cache")) break;
    Call altered = call;
    altered.params["layout"] = other.name;
    altered.inputs["key_cache"] = call.inputs.at("key_cache").view_with_shape(other.key.get_shape());
    altered.inputs["value_cache"] = call.inputs.at("value_cache").view_with_shape(other.value.get_shape());
    tester.test_hypothesis(Rank::named, "cache-layout-mismatch", "pages are written " + other.description,
                           altered);
  }
  if (!std::ranges::all_of(slices, is_stored_by_slot)) return;
  for (const char* mapping : {"slot_mapping", "index_slot_mapping"}) {
    if (call.inputs.contains(mapping) && !context.outputs.corrupted_outputs.empty())
      test_padding(tester, call, mapping, layout.key.count_slots());
  }
  test_overflow(tester, call, layout);
  const FailingSlice& first = slices.front();
  if (tester.accepts_rank(Rank::general) && (first.output == "key_cache" || first.output == "value_cache"))
    test_moved_rows(tester, call, first, first.output == "key_cache" ? layout.key : layout.value);
}

std::vector<PageLimit> list_page_limits(const CacheLayout& layout, int64_t element_bytes) {
  std::vector<PageLimit> limits;
  const auto add_limit = [&](int bits, int64_t per_page, const char* ulp) {
    const int64_t page = ((int64_t{1} << bits) + per_page - 1) / per_page;
    if (page < layout.block_count && std::ranges::count(limits, page, &PageLimit::page) == 0)
      limits.push_back({page, fmt::format("2^{} {}", bits, ulp)});
  };
  for (const int bits : {31, 32}) {
    add_limit(bits, layout.count_page_elements(), "elements");
    add_limit(bits, layout.count_page_elements() * element_bytes, "bytes");
  }
  for (const int bits : {15, 16}) add_limit(bits, 1, "pages");
  return limits;
}

}  // namespace lanecheck::diagnosis
