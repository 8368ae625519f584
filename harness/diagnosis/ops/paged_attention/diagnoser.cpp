#include <fmt/format.h>

#include <numbers>
#include <ranges>

#include "harness/diagnosis/ops/common/heads.h"
#include "harness/diagnosis/ops/common/paging.h"
#include "harness/diagnosis/ops/common/rotation.h"
#include "harness/diagnosis/ops/paged_attention/rows.h"

namespace lanecheck::diagnosis {
namespace {

using namespace attention;

std::vector<OutputSlice> list_slices(const ValidatedCall& validated_call) {
  const Attention& attention = get_attention(validated_call);
  // The probabilities and a partial result.
  constexpr int kOutputRoundingCount = 2;
  std::vector<OutputSlice> slices;
  const auto add_slice = [&](const char* name, const std::vector<int64_t>& tokens, int64_t head_count,
                             int64_t channel_count, int rounding_count) {
    slices.push_back({.output = name,
                      .axes = kHeadAxes,
                      .row_coordinates = tokens,
                      .segment_count = head_count,
                      .channel_count = channel_count,
                      .is_rotated = std::string_view(name) == "key_cache" && attention.rotary.pair_count > 0,
                      .intermediate_rounding_count = rounding_count});
  };
  const std::vector<int64_t> all_tokens = make_indices(attention.token_count);
  if (attention.appends_rows()) {
    std::vector<int64_t> stored_tokens = all_tokens;
    std::erase_if(stored_tokens, [&](int64_t token) { return attention.writes.row_of_token[token] < 0; });
    add_slice("key_cache", stored_tokens, attention.kv_head_count, attention.head_dim,
              kPrologueRoundingCount);
    if (!attention.is_latent)
      add_slice("value_cache", stored_tokens, attention.kv_head_count, attention.value_dim,
                kPrologueRoundingCount);
  }
  add_slice("output", all_tokens, attention.q_head_count, attention.value_dim, kOutputRoundingCount);
  if (attention.lse_base) add_slice("lse", all_tokens, attention.q_head_count, 1, 0);
  return slices;
}

void test_prologue(HypothesisTester& tester, const Attention& attention) {
  const Call original = tester.context.copy_call();
  if (attention.rotary.pair_count > 0) {
    Call call = original;
    const bool neox = attention.rotary.pairing == Pairing::neox;
    call.params["rotary_interleaved"] = int64_t{neox ? 1 : 0};
    tester.test_hypothesis(
        Rank::named, "rope-pairing-swapped",
        fmt::format("channels are paired as {}, against rotary_interleaved", neox ? "interleaved" : "neox"),
        call);
  }
  for (const char* name : {"do_rotary", "rotary_offset"}) {
    Call call = original;
    if (std::exchange(call.params[name], int64_t{0}) != Value(int64_t{0}))
      tester.test_hypothesis(Rank::parameter, "wrong-parameter", fmt::format("{} is ignored", name), call);
  }
}

void test_append(HypothesisTester& tester, const Attention& attention) {
  Call call = tester.context.copy_call();
  if (!call.inputs.contains("slot_mapping")) {
    std::vector<int64_t> slots = attention.writes.row_of_token;
    for (int64_t& slot : slots) slot = slot < 0 ? slot : attention.writes.slots[slot];
    call.inputs["slot_mapping"] = Tensor::make_from_integers(DType::int64, {attention.token_count}, slots);
  }
  test_cache_writes(tester, call, {attention.keys.layout, attention.values.layout});
  if (attention.rotary_offset != 0) return;
  std::vector<int64_t> positions = make_indices(attention.token_count);
  for (int64_t& token : positions) token = find_sequence(attention, token).get_position(token);
  RotationTester rotation(tester, attention.rotary, positions, attention.activation);
  test_rotation(rotation);
  rotation.selector.submit_best(tester);
}

// lse is maximum + ln(sum). With a correct output, only the formula that stores it can be wrong.
void test_lse(RowTester& tester) {
  using std::numbers::ln2;
  using std::numbers::log2e;
  const FailingSlice& slice = tester.slice;
  std::map<int64_t, std::array<double, 3>>
      terms;  // by row: the maximum, and ln(sum) with and without the sink
  double impossible_count = 0;
  for (const int64_t i :
       slice.wrong_indices | std::views::stride(std::ssize(slice.wrong_indices) / tester.max_row_count + 1)) {
    Row row = tester.loader.load_row(slice.get_row(i), slice.get_segment(i));
    if (row.visible.size() <= 0) continue;
    const double maximum = row.compute_logits().maxCoeff();
    const double log_sum = row.compute_log_sum();
    row.sink = -INFINITY;
    terms[i] = {maximum, log_sum - maximum, row.compute_log_sum() - maximum};
    if (!(slice.actual.get_value(i) >= maximum && slice.actual.get_value(i) < 2 * std::abs(log_sum) + 1))
      ++impossible_count;
  }
  const double base = 1 / std::log(tester.attention.lse_base.value_or(0));
  const std::array<std::pair<double, const char*>, 6> factors{{{1, ""},
                                                               {log2e, " * log2(e)"},
                                                               {0, " * 0"},
                                                               {ln2, " * ln(2)"},
                                                               {-1, " * -1"},
                                                               {1 / tester.attention.scale, " / scale"}}};
  for (const auto& [term, maximum, sum] : std::views::cartesian_product(std::array{1, 2}, factors, factors)) {
    const bool is_other_base =
        maximum.first == sum.first && (sum.first == 1 || sum.first == log2e) && term == 1;
    const auto predictor = [&](const FailingSlice&, int64_t i, const CallPrediction&) {
      if (!terms.contains(i)) return make_unbounded();
      const double radius =
          get_radius(slice.get_bound(i), DType::f32) / base * (std::abs(maximum.first) + std::abs(sum.first));
      return make_bound_around(maximum.first * terms.at(i)[0] + sum.first * terms.at(i)[term], radius + 1e-5,
                               DType::f32);
    };
    if (tester.tester.test_hypothesis(
            {.kind = "wrong-parameter",
             .text = is_other_base ? fmt::format("lse_base acts as {}", sum.first == 1 ? "e" : "2")
                                   : fmt::format("lse is stored as maximum{} + ln(sum){}{}", maximum.second,
                                                 sum.second, term == 2 ? ", without the sink" : ""),
             .rank = Rank::parameter,
             .predictor = predictor,
             .undefined_reason = "were not sampled",
             .needs_evidence = true}))
      return;
  }
  if (terms.size() >= 4 && 4 * impossible_count >= 3 * static_cast<double>(terms.size()) &&
      tester.tester.context.outputs.written.contains("output"))
    tester.tester.set_likely_cause(
        "not-written", "the output is right, but lse has values that no softmax over these logits gives");
}

void test_hypotheses(HypothesisTester& tester) {
  // Larger errors come from no rounding, and each simulation computes a sample of rows.
  constexpr double kMaxRoundingError = 0.5;
  const MismatchContext& context = tester.context;
  const Attention& attention = get_attention(context.validated_call);
  const FailingSlice& first = context.get_failing_slices().front();
  test_prologue(tester, attention);
  test_form_options(tester);
  test_operand_rounding(tester, attention.activation);
  // A head has one lse, which some factor always fits.
  if (context.get_failing_slices().back().output == "lse") tester.tests_generic_factors = false;
  if (has_role(context, first.output, TensorRole::cache)) return test_append(tester, attention);
  if (!context.violates_bound() || first.wrong_indices.empty()) return;

  RowTester rows(tester, first);
  test_nonfinite_rows(rows);
  if (first.output == "lse") return test_lse(rows);
  test_key_sets(rows);
  test_softmax(rows);
  test_cache_reads(rows);
  const bool may_be_rounding = rows.relative_error < kMaxRoundingError && !rows.selector.has_candidate();
  if (may_be_rounding && !rows.is_large) test_accumulators(rows);
  rows.selector.submit_best(tester);
  if (may_be_rounding) test_declarable_arithmetic(rows);
  tester.tests_misread_inputs = !rows.is_large && tester.accepts_rank(Rank::fitted);
}

}  // namespace

OperatorDiagnoser make_paged_attention_diagnoser() {
  return {.list_slices = list_slices,
          .test_hypotheses = test_hypotheses,
          .ablations = {kPoolAblation,
                        {"slots", "padded", "mapped", kPaddingAblation.kind, kPaddingAblation.text},
                        {"poison", int64_t{1}, int64_t{0}, "masked-value-leak",
                         "masked slots or table entries are probably used"}},
          .debug_settings = {{"data", "normal"}, {"poison", int64_t{0}}},
          .cache_dtype_parameters = {"k_cache_dtype", "v_cache_dtype"},
          .make_approximate_model = make_approximate_model};
}

}  // namespace lanecheck::diagnosis
