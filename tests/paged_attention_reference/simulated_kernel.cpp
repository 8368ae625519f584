#include "tests/paged_attention_reference/simulated_kernel.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "reference/numerics/matrix_unit.h"
#include "reference/numerics/rows.h"
#include "reference/numerics/special_functions.h"
#include "reference/ops/paged_attention/prologue_model.h"
#include "tests/paged_attention_reference/support.h"

namespace lanecheck::test {
namespace {

constexpr int kTileSize = 64;
constexpr float kLog2e = std::numbers::log2e_v<float>;

using Row = std::vector<float>;

void narrow_in_place(DType type, bool truncate, Row& values) {
  if (!truncate) return round_row(type, values.data(), std::ssize(values));
  for (float& x : values) x = std::bit_cast<float>(std::bit_cast<uint32_t>(x) & 0xffff0000);
}

// Logits are in base 2.
struct State {
  float maximum = -1e30F;
  float sum = 0;
  Row output;
};

// The queries of one token and KV head.
struct Group {
  const SimulatedKernel& kernel;
  const Attention& attention;
  const PrologueResult& prologue;
  const Sequence& sequence;
  int64_t token;
  int64_t kv_head;

  float get_deferred_scale(const KvCache& kv_cache) const {
    return kernel.dequantizes_first ? 1 : kv_cache.scales.get_scale(sequence, kv_head, 0);
  }

  // Factors are kept both widened and as bits.
  struct Operand {
    Row values;
    std::vector<uint16_t> bits;
  };

  Operand make_operand(Row values) const {
    std::vector<uint16_t> bits(values.size());
    narrow_row(attention.activation, values.data(), bits.data(), std::ssize(values));
    widen_row(attention.activation, bits.data(), values.data(), std::ssize(values));
    return {std::move(values), std::move(bits)};
  }

  Operand load_tile(const CacheRows& cache, const KvCache& kv_cache,
                    const std::vector<int64_t>& slots) const {
    Row tile(kTileSize * attention.head_dim);
    for (int j = 0; j < kTileSize; ++j) {
      cache.read_row(slots[j], kv_head, &tile[j * attention.head_dim]);
      for (int64_t d = 0; kernel.dequantizes_first && slots[j] >= 0 && d < attention.head_dim; ++d)
        tile[j * attention.head_dim + d] *= kv_cache.scales.get_scale(sequence, kv_head, d, slots[j]);
    }
    return make_operand(std::move(tile));
  }

  Row compute_scores(const Operand& query, const Operand& keys) const {
    const int d = static_cast<int>(attention.head_dim);
    Row scores(kTileSize);
    if (kernel.matrix_unit) {
      accumulate_mma_transposed(attention.matrix_unit, attention.activation, 1, kTileSize, d,
                                query.bits.data(), d, keys.bits.data(), d, scores.data(), kTileSize);
    } else {
      for (int i = 0; i < kTileSize * d; ++i)
        scores[i / d] = std::fma(query.values[i % d], keys.values[i], scores[i / d]);
    }
    for (float& x : scores) {
      x *= attention.scale * get_deferred_scale(attention.keys);
      x = kLog2e * (attention.softcap > 0 ? attention.softcap * std::tanh(x / attention.softcap) : x);
    }
    return scores;
  }

  void accumulate_values(State& state, Row probabilities, const Operand& values) const {
    float maximum = std::max(state.maximum, std::ranges::max(probabilities));
    if (kernel.power_of_two_maximum) maximum = std::ceil(maximum);
    const float alpha = approximate_ex2(state.maximum - maximum);
    state.maximum = maximum;
    for (float& x : state.output) x *= alpha;
    for (float& x : probabilities) x = approximate_ex2(x - maximum);
    Row rounded = probabilities;
    narrow_in_place(kernel.weight_type.value_or(attention.activation), kernel.truncates_weights, rounded);
    state.sum *= alpha;
    for (const float x : kernel.sums_rounded_weights ? rounded : probabilities) state.sum += x;

    const int d = static_cast<int>(attention.head_dim);
    if (kernel.matrix_unit) {
      accumulate_mma(attention.matrix_unit, attention.activation, 1, d, kTileSize,
                     make_operand(rounded).bits.data(), kTileSize, values.bits.data(), d, state.output.data(),
                     d);
    } else {
      for (int i = 0; i < kTileSize * d; ++i)
        state.output[i % d] = std::fma(rounded[i / d], values.values[i], state.output[i % d]);
    }
  }

  std::vector<State> run_split(Range tiles, const std::vector<Operand>& queries) const {
    const Range visible = attention.get_visible_range(sequence, token);
    std::vector<State> states(attention.get_group_size(), {.output = Row(attention.head_dim)});
    for (int64_t step = 0; step < tiles.size(); ++step) {
      const int64_t start = (kernel.is_backward ? tiles.end - 1 - step : tiles.begin + step) * kTileSize;
      std::vector<int64_t> slots;
      for (int64_t j = start; j < start + kTileSize; ++j)
        slots.push_back(j >= visible.begin && j < visible.end ? attention.get_slot(sequence, j) : -1);
      const Operand keys = load_tile(prologue.keys, attention.keys, slots);
      const Operand values = load_tile(prologue.values, attention.values, slots);
      for (int64_t row = 0; row < attention.get_group_size(); ++row) {
        Row scores = compute_scores(queries[row], keys);
        for (int j = 0; j < kTileSize; ++j) scores[j] = slots[j] < 0 ? -INFINITY : scores[j];
        accumulate_values(states[row], std::move(scores), values);
      }
    }
    return states;
  }

  void merge_state(State& total, State part) const {
    if (part.sum == 0) return;
    for (float& x : part.output) x /= part.sum;
    if (kernel.split_count > 1) narrow_in_place(attention.activation, kernel.truncates_output, part.output);
    const float maximum = std::max(total.maximum, part.maximum);
    const float alpha = approximate_ex2(total.maximum - maximum);
    const float weight = part.sum * approximate_ex2(part.maximum - maximum);
    for (int64_t d = 0; d < attention.head_dim; ++d)
      total.output[d] = total.output[d] * alpha + part.output[d] * weight;
    total.sum = total.sum * alpha + weight;
    total.maximum = maximum;
  }

  void compute_outputs(const Tensor& output, const Tensor& lse) const {
    const int64_t first_row = token * attention.q_head_count + kv_head * attention.get_group_size();
    std::vector<Operand> queries;
    std::vector<State> totals;
    for (int64_t row = first_row; row < first_row + attention.get_group_size(); ++row) {
      Row query(attention.head_dim);
      widen_row(attention.activation, prologue.query.get_address(row * attention.head_dim), query.data(),
                attention.head_dim);
      queries.push_back(make_operand(query));
      totals.push_back({.output = Row(attention.head_dim)});
      if (!attention.sinks.empty())
        totals.back() = {attention.sinks[row % attention.q_head_count] * kLog2e, 1, Row(attention.head_dim)};
    }
    const Range visible = attention.get_visible_range(sequence, token);
    const Range tiles{visible.begin / kTileSize, (visible.end + kTileSize - 1) / kTileSize};
    const int64_t step = (tiles.size() + kernel.split_count - 1) / kernel.split_count;
    for (int64_t tile = tiles.begin; tile < tiles.end; tile += step) {
      const std::vector<State> parts = run_split({tile, std::min(tile + step, tiles.end)}, queries);
      for (int64_t row = 0; row < attention.get_group_size(); ++row) merge_state(totals[row], parts[row]);
    }
    for (int64_t row = 0; row < attention.get_group_size(); ++row) {
      State& total = totals[row];
      for (float& x : total.output)
        x *= total.sum == 0 ? 0 : approximate_rcp(total.sum) * get_deferred_scale(attention.values);
      narrow_in_place(attention.activation, kernel.truncates_output, total.output);
      narrow_row(attention.activation, total.output.data(),
                 output.get_address((first_row + row) * attention.head_dim), attention.head_dim);
      set_element(lse, first_row + row,
                  (total.maximum + std::log2(total.sum)) / std::log2(attention.lse_base.value_or(2)));
    }
  }
};

}  // namespace

Tensors SimulatedKernel::compute_outputs(const Call& call) const {
  const PagedAttention validated_call = validate_attention(call);
  const Attention& attention = validated_call.attention;
  const PrologueResult prologue = run_prologue(attention);
  const Tensor output(attention.activation,
                      {attention.token_count, attention.q_head_count * attention.head_dim});
  const Tensor lse(DType::f32, {attention.token_count, attention.q_head_count});
  for (const Sequence& sequence : attention.sequences) {
#pragma omp parallel for if (sequence.length > 4096)
    for (int64_t i = 0; i < sequence.new_token_count * attention.kv_head_count; ++i)
      Group{*this,
            attention,
            prologue,
            sequence,
            sequence.first_token + i / attention.kv_head_count,
            i % attention.kv_head_count}
          .compute_outputs(output, lse);
  }

  Tensors results{{"output", output}};
  if (attention.lse_base) results["lse"] = lse;
  if (attention.appends_rows()) {
    results["key_cache"] = prologue.keys.get_appended_rows();
    results["value_cache"] = prologue.values.get_appended_rows();
  }
  return results;
}

}  // namespace lanecheck::test
