#include "harness/diagnosis/ops/paged_attention/rows.h"

#include <fmt/format.h>

#include "reference/numerics/convert.h"
#include "reference/numerics/rows.h"
#include "reference/ops/paged_attention/oracle/prologue.h"
#include "reference/ops/paged_attention/prologue_model.h"
#include "reference/ops/paged_attention/spec.h"

namespace lanecheck::diagnosis::attention {
namespace {

// `context` supplies the observed caches, if it is not null.
Attention make_stored_attention(const ValidatedCall& call, const MismatchContext* context) {
  constexpr int64_t kMaxExtraKeyCount = 512;
  Attention attention = get_attention(call);
  if (attention.appends_rows()) {
    const PrologueResult prepared = run_prologue(get_attention(call));
    for (const auto& [name, cache, rows] : {std::tuple{"key_cache", &attention.keys, &prepared.keys},
                                            {"value_cache", &attention.values, &prepared.values}}) {
      if (!std::ranges::contains(call.get_outputs(), name, &Output::name)) continue;
      const bool is_observed = context != nullptr && context->outputs.written.contains(name);
      cache->cache =
          call.make_full_output(call.find_output(name),
                                is_observed ? context->outputs.written.at(name) : rows->get_appended_rows());
    }
    attention.writes = {};
    if (attention.is_latent) attention.values.cache = attention.keys.cache;
  }
  const auto table = call.get_inputs().find("block_table");
  if (table == call.get_inputs().end() || call.get_forms().contains("sparse_indices") ||
      attention.block_size != attention.keys.layout.block_size)
    return attention;
  for (Sequence& sequence : attention.sequences) {
    const int64_t end =
        std::min(table->second.get_dim(-1), (sequence.length + kMaxExtraKeyCount) / attention.block_size + 1);
    for (int64_t page = std::ssize(sequence.pages); page < end; ++page)
      sequence.pages.push_back(table->second.get_integer(sequence.index * table->second.get_dim(-1) + page));
  }
  return attention;
}

// exp(logits − the maximum with the sink's), and that maximum.
std::pair<ArrayXd, double> compute_exponentials(const Row& row) {
  const ArrayXd logits = row.compute_logits();
  const double maximum = std::max(
      {row.sink, logits.size() > 0 ? logits.maxCoeff() : row.sink, std::numeric_limits<double>::lowest()});
  const Eigen::ArrayXf exponentials = (logits - maximum).cast<float>().exp();
  return {(logits == -INFINITY).select(0, exponentials.cast<double>()), maximum};
}

// Whether `predicted` is within the roundings of the row's observed values, and NaN just where they are.
bool is_within_tolerance(const RowTester& tester, const ObservedRow& row, const ArrayXd& actual,
                         const ArrayXd& predicted) {
  const DType dtype = tester.attention.activation;
  const int64_t first = tester.slice.get_index(row.token, row.head, 0);
  const double rms = std::sqrt(predicted.isFinite().select(predicted.square(), 0).mean());
  for (int64_t c = 0; c < predicted.size(); ++c) {
    const double tolerance = get_radius(tester.slice.get_bound(first + c), dtype) +
                             get_ulp(dtype, 1) * (std::abs(predicted[c]) + rms);
    if (std::isfinite(actual[c]) ? !(std::abs(actual[c] - predicted[c]) <= tolerance)
                                 : std::isfinite(predicted[c]))
      return false;
  }
  return true;
}

}  // namespace

ArrayXd Row::compute_logits() const {
  ArrayXd logits = ArrayXd::Constant(dots.size(), -INFINITY);
  for (int64_t j = std::max<int64_t>(visible.begin, 0); j < std::min(visible.end, dots.size()); ++j) {
    if (bias[j] != -INFINITY)
      logits[j] = bias[j] + (softcap > 0 ? softcap * std::tanh(scale * dots[j] / softcap) : scale * dots[j]);
  }
  return logits;
}

double Row::compute_log_sum() const {
  const auto [exponentials, maximum] = compute_exponentials(*this);
  return maximum + std::log(exponentials.sum() + std::exp(sink - maximum));
}

ArrayXd Row::compute_weights() const {
  const auto [exponentials, maximum] = compute_exponentials(*this);
  const double sum = exponentials.sum() + std::exp(sink - maximum);
  return exponentials * (sum == 0 ? 0 : 1 / sum);
}

ArrayXd Row::mix_values(const ArrayXd& weights) const {
  Eigen::RowVectorXf sum = Eigen::RowVectorXf::Zero(channel_count);
  for (int64_t j = 0; j < weights.size(); ++j) {
    if (weights[j] != 0) sum += static_cast<float>(weights[j]) * block->values.row(j).head(channel_count);
  }
  return sum.transpose().cast<double>();
}

RowLoader::RowLoader(Attention attention, const AttentionEdit& edit, Decoder key_decoder,
                     Decoder value_decoder)
    : attention_(std::move(attention)),
      key_decoder_(std::move(key_decoder)),
      value_decoder_(std::move(value_decoder)) {
  if (edit) edit(attention_);
  for (Sequence& sequence : attention_.sequences) {
    for (int64_t& block : sequence.pages)
      block = block * attention_.block_size < attention_.keys.layout.count_slots() ? block : -1;
  }
}

FloatMatrix RowLoader::read_rows(const KvCache& cache, const Decoder& decoder, const Sequence& sequence,
                                 int64_t kv_head) const {
  const CacheRows cache_rows(attention_, cache, {});
  FloatMatrix rows(std::ssize(sequence.pages) * attention_.block_size, cache.layout.head_dim);
  for (int64_t j = 0; j < rows.rows(); ++j) {
    const int64_t slot = attention_.get_slot(sequence, j);
    cache_rows.read_row(slot, kv_head, &rows(j, 0));
    if (slot < 0 || !attention_.is_quantized()) continue;
    if (decoder) rows.row(j) = rows.row(j).unaryExpr(std::cref(decoder));
    if (cache.scales.channel_stride == 0) rows.row(j) *= cache.scales.get_scale(sequence, kv_head, 0, slot);
    for (int64_t c = 0; cache.scales.channel_stride != 0 && c < rows.cols(); ++c)
      rows(j, c) *= cache.scales.get_scale(sequence, kv_head, c, slot);
  }
  return rows;
}

Row RowLoader::load_row(int64_t token, int64_t head, int64_t kv_head) {
  throw_if_cancelled();
  const Sequence& sequence = find_sequence(attention_, token);
  if (kv_head < 0) kv_head = head / attention_.get_group_size();
  std::shared_ptr<const KeyBlock>& block = blocks_[{sequence.index, kv_head}];
  if (!block)
    block = std::make_shared<const KeyBlock>(read_rows(attention_.keys, key_decoder_, sequence, kv_head),
                                             read_rows(attention_.values, value_decoder_, sequence, kv_head));
  Row row{token,
          head,
          &sequence,
          block,
          {},
          {},
          ArrayXd(block->keys.rows()),
          attention_.get_visible_range(sequence, token),
          attention_.scale,
          attention_.softcap,
          attention_.sinks.empty() ? -INFINITY : attention_.sinks[head],
          attention_.value_dim};
  const std::vector<Interval> query = attention_oracle::prepare_query(attention_, sequence, token, head);
  row.set_query(Eigen::VectorXf::NullaryExpr(std::ssize(query),
                                             [&](int64_t c) { return static_cast<float>(query[c].value); }));
  for (int64_t j = 0; j < row.bias.size(); ++j)
    row.bias[j] = attention_.get_slot(sequence, j) < 0 ? -INFINITY
                  : attention_.has_logit_bias()        ? attention_.get_logit_bias(sequence, token, head, j)
                                                       : 0;
  return row;
}

RowTester::RowTester(HypothesisTester& hypothesis_tester, const FailingSlice& failing_slice)
    : tester(hypothesis_tester),
      slice(failing_slice),
      attention(make_stored_attention(tester.context.validated_call, &tester.context)),
      loader(attention) {
  constexpr int64_t kMaxLogitCount = 1 << 19;
  constexpr int64_t kMinRowCount = 8;
  constexpr int64_t kMaxSmallLength = 8191;
  const int64_t length = std::ranges::max(attention.sequences, {}, &Sequence::length).length;
  max_row_count = std::max(kMaxLogitCount / (length + 256), kMinRowCount);
  is_large = length > kMaxSmallLength || length * attention.token_count > 4 * kMaxLogitCount;
  if (slice.output != "output") return;
  // Runs of adjacent rows, which share their token and keys.
  const int64_t wrong_count = std::ssize(slice.wrong_segments);
  const int64_t stride = ((wrong_count + max_row_count - 1) / max_row_count - 1) | 1;
  double errors = 0;
  double squares = 0;
  for (int64_t k = 0; k < wrong_count; ++k) {
    if (wrong_count > max_row_count && (k / kMinRowCount % stride != 0 || std::ssize(rows) == max_row_count))
      continue;
    const int64_t first = slice.wrong_segments[k] * slice.channel_count;
    const auto read_row = [&](const auto& get_value) -> ArrayXd {
      return ArrayXd::NullaryExpr(slice.channel_count, [&](int64_t c) { return get_value(first + c); });
    };
    ObservedRow row{loader.load_row(slice.get_row(first), slice.get_segment(first)),
                    read_row([&](int64_t i) { return slice.actual.get_value(i); }),
                    read_row([&](int64_t i) { return slice.get_bound(i).value; }), 1};
    const ArrayXd weights = row.compute_weights();
    // No conclusion may rest on a row that this arithmetic does not reproduce.
    if (!row.expected.allFinite() || !is_within_tolerance(*this, row, row.expected, row.mix_values(weights)))
      continue;
    row.independence = std::fmin(
        2 * std::pow(weights.sum(), 2) / weights.square().sum() / static_cast<double>(slice.channel_count),
        1);
    errors += std::fmin((row.actual - row.expected).square().sum(), row.expected.square().sum());
    squares += row.expected.square().sum();
    rows.push_back(std::move(row));
  }
  relative_error = std::sqrt(errors / squares);
}

void RowTester::test_model(Hypothesis hypothesis, const RowModel& model) {
  constexpr int64_t kScreenedChannelCount = 8;
  constexpr int64_t kScreenedRowCount = 8;
  if (rows.empty()) return;
  Row screened = rows.front();
  screened.channel_count = std::min(kScreenedChannelCount, screened.channel_count);
  if (!is_within_tolerance(*this, rows.front(), rows.front().actual, model(std::move(screened)))) return;
  MatchResult match;
  ErrorFit fit;
  for (const ObservedRow& row : rows) {
    throw_if_cancelled();
    const ArrayXd predicted = model(row);
    if (!is_within_tolerance(*this, row, row.actual, predicted)) return;
    for (int64_t c = 0, i = slice.get_index(row.token, row.head, 0); c < predicted.size(); ++c, ++i) {
      fit.add_element(slice, i, predicted[c], row.independence);
      if (slice.is_wrong[i]) ++(std::isfinite(predicted[c]) ? match.reproduced_count : match.undefined_count);
    }
    if (&row >= rows.data() + std::min(kScreenedRowCount, std::ssize(rows)) && match.undefined_count == 0 &&
        !(fit.get_evidence() > 0))
      return;
  }
  if (match.reproduced_count == 0 && !hypothesis.undefined_reason.empty())
    return tester.add_match(hypothesis, match);
  match.evidence = fit.get_evidence();
  hypothesis.undefined_reason = "are NaN, as it predicts";
  if (rows.size() < slice.wrong_segments.size())
    hypothesis.text +=
        fmt::format("\ntested on {} of the {} wrong heads", rows.size(), slice.wrong_segments.size());
  selector.add_candidate(hypothesis, match);
}

void RowTester::test_change(const Hypothesis& hypothesis, const std::function<void(Row&)>& change_row) {
  test_model(hypothesis, [&](Row row) {
    change_row(row);
    return row.compute_output();
  });
}

std::map<int64_t, std::vector<const ObservedRow*>> RowTester::group_by_token() const {
  std::map<int64_t, std::vector<const ObservedRow*>> tokens;
  for (const ObservedRow& row : rows) {
    if (row.actual.allFinite()) tokens[row.token].push_back(&row);
  }
  return tokens;
}

std::vector<int64_t> RowTester::sample_all_rows(int64_t max_count) const {
  const int64_t row_count = attention.token_count * attention.q_head_count;
  std::vector<int64_t> indices;
  // An odd stride covers every head.
  for (int64_t index = 0; index < row_count; index += (row_count / std::min(max_count, max_row_count)) | 1)
    indices.push_back(index);
  return indices;
}

const Attention& get_attention(const ValidatedCall& validated_call) {
  return dynamic_cast<const PagedAttention&>(validated_call).attention;
}

const Sequence& find_sequence(const Attention& attention, int64_t token) {
  return *std::prev(std::ranges::upper_bound(attention.sequences, token, {}, &Sequence::first_token));
}

ApproximateModel make_approximate_model(const ValidatedCall& validated_call) {
  const Attention stored = make_stored_attention(validated_call, nullptr);
  return [&validated_call, stored, loader = RowLoader(stored), outputs = std::map<int64_t, ArrayXd>()](
             const std::string& output, int64_t index) mutable -> double {
    if (output.ends_with("cache"))
      return (output == "key_cache" ? stored.keys : stored.values)
          .cache.get_value(validated_call.find_output(output).written.get_flat_index(index));
    if (output == "lse")
      return loader.load_row(index / stored.q_head_count, index % stored.q_head_count).compute_log_sum() /
             std::log(stored.lse_base.value_or(0));
    const int64_t row = index / stored.value_dim;
    if (!outputs.contains(row))
      outputs[row] = loader.load_row(row / stored.q_head_count, row % stored.q_head_count).compute_output();
    return outputs.at(row)[index % stored.value_dim];
  };
}

ArrayXd round_array(DType dtype, const ArrayXd& values) {
  Eigen::ArrayXf rounded = values.cast<float>();
  if (is_fp8(dtype)) {
    const auto limit = static_cast<float>(get_max_finite(dtype));
    rounded = rounded.min(limit).max(-limit);
  }
  round_row(dtype, rounded.data(), rounded.size());
  return rounded.cast<double>();
}

}  // namespace lanecheck::diagnosis::attention
