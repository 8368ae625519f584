#include <fmt/ranges.h>

#include <numbers>
#include <ranges>

#include "harness/diagnosis/ops/paged_attention/rows.h"
#include "harness/text_format.h"

namespace lanecheck::diagnosis::attention {
namespace {

using std::numbers::ln2;
using std::numbers::log2e;

Hypothesis make_wrong_parameter(std::string text, int64_t parameter_count = 0) {
  return {.kind = "wrong-parameter",
          .text = std::move(text),
          .rank = parameter_count > 0 ? Rank::fitted : Rank::parameter,
          .parameter_count = parameter_count};
}

// The value of a field that best explains some rows, by a search in octaves and then by bisection.
double fit_field(const RowTester& tester, double Row::* field, double center) {
  constexpr int64_t kMaxChannelCount = 64;
  constexpr int kOctaveCount = 8;
  constexpr int kBisectionCount = 13;
  const auto compute_residual = [&](double value, int64_t row_count) {
    double sum = 0;
    for (const ObservedRow& observed : tester.rows | std::views::reverse | std::views::take(row_count)) {
      throw_if_cancelled();
      Row row = observed;
      row.*field = value;
      if (tester.is_large) row.channel_count = std::min(row.channel_count, kMaxChannelCount);
      sum += std::fmin((row.compute_output() - observed.actual.head(row.channel_count)).square().sum(), 1e30);
    }
    return sum;
  };
  for (int round = 0; round <= kBisectionCount; ++round) {
    std::pair<double, double> best{INFINITY, center};
    for (int step = round == 0 ? -kOctaveCount : -1; step <= (round == 0 ? kOctaveCount : 1); ++step) {
      const double value = center * std::exp2(step * std::exp2(-round));
      best = std::min(best, {compute_residual(value, tester.is_large ? 1 : 32), value});
    }
    center = best.second;
  }
  return center;
}

void test_logits(RowTester& tester) {
  const Attention& attention = tester.attention;
  const auto head_dim = static_cast<double>(attention.head_dim);
  const double scale = attention.scale;
  const auto test_scale = [&](double used, const std::string& meaning, int64_t parameter_count) {
    tester.test_change(
        make_wrong_parameter(fmt::format("scale acts as {:.4g}, which is {:.4g} times its value{}", used,
                                         used / scale, meaning),
                             parameter_count),
        [&](Row& row) { row.scale = used; });
  };
  for (const auto& [used, meaning] : std::initializer_list<std::pair<double, const char*>>{
           {1, ": it is not applied"},
           {scale * scale, ": it is applied twice"},
           {0, ": every key has the same weight"},
           {1 / std::sqrt(head_dim), ": the default 1/sqrt(head_dim)"},
           {1 / std::sqrt(std::exp2(std::ceil(std::log2(head_dim)))),
            ": that of a head padded to a power of two"},
           {scale * log2e, ": log2(e) is applied for exp2, and exp is used"},
           {scale * ln2, ": exp2 is used without log2(e)"}})
    test_scale(used, meaning, 0);
  const double estimate = fit_field(tester, &Row::scale, scale);
  test_scale(round_to_digits(estimate, 2), "", 1);
  test_scale(estimate, "", 2);

  if (attention.softcap > 0) {
    tester.test_change(make_wrong_parameter("softcap is ignored"), [](Row& row) { row.softcap = 0; });
    tester.test_change(make_wrong_parameter("softcap is applied before scale, not after it"),
                       [](Row& row) { row.softcap *= row.scale; });
    tester.test_change(make_wrong_parameter("the result of tanh is not multiplied by softcap"),
                       [](Row& row) { row.scale /= std::exchange(row.softcap, 1); });
    tester.test_change(make_wrong_parameter("the capped logits go to exp2 without log2(e)"),
                       [](Row& row) { row.scale *= ln2, row.softcap *= ln2; });
  }
  if (tester.is_large) return;
  const double softcap = fit_field(tester, &Row::softcap, 16);
  tester.test_change(
      make_wrong_parameter(fmt::format("softcap acts as {:.4g}, and is {}", softcap, attention.softcap), 2),
      [&](Row& row) { row.softcap = softcap; });
  for (int64_t count = 8; count < attention.head_dim; count += 8) {
    tester.test_change({"wrong-softmax",
                        fmt::format("q.k covers only the first {} of {} channels", count, attention.head_dim),
                        Rank::parameter},
                       [&](Row& row) {
                         row.set_query((Eigen::VectorXf(row.query.size()) << row.query.head(count),
                                        Eigen::VectorXf::Zero(row.query.size() - count))
                                           .finished());
                       });
  }
}

// A factor on a row is an extra term in its denominator. This solves for that term as a multiple of
// `get_unit`, which is relative to the correct denominator, with one multiple for all rows or for each token.
void test_extra_term(RowTester& tester, const char* kind, const char* text,
                     const std::function<double(const Row&)>& get_unit,
                     const std::function<std::string(const Row&, double)>& format_count,
                     bool is_integer = true) {
  constexpr size_t kMaxListedCount = 4;
  for (const bool is_per_token : {false, true}) {
    std::map<int64_t, std::tuple<double, double, const Row*>> sums;
    for (const ObservedRow& row : tester.rows) {
      const double factor = (row.actual * row.expected).sum() / row.expected.square().sum();
      const double unit = get_unit(row) * factor;
      if (!std::isfinite(unit)) continue;
      auto& [products, squares, example] = sums[is_per_token ? row.token : 0];
      products += (1 - factor) * unit;
      squares += unit * unit;
      example = &row;
    }
    std::map<int64_t, double> counts;
    std::vector<std::string> items;
    for (const auto& [token, sum] : sums) {
      const auto& [products, squares, example] = sum;
      counts[token] = is_integer ? std::round(products / squares) : products / squares;
      items.push_back(
          (is_per_token ? fmt::format("token {} with {} keys: ", token, example->visible.size()) : "") +
          format_count(*example, counts[token]));
    }
    tester.test_model({.kind = kind,
                       .text = fmt::format("{}\n{}", text, join_truncated(items, kMaxListedCount)),
                       .rank = Rank::fitted,
                       .parameter_count = std::ssize(counts)},
                      [&](const Row& row) -> ArrayXd {
                        return row.compute_output() /
                               (1 + counts[is_per_token ? row.token : 0] * get_unit(row));
                      });
  }
}

void test_denominator(RowTester& tester) {
  // The share of the denominator that a logit has, or would have.
  const auto get_share = [](const Row& row, double logit) { return std::exp(logit - row.compute_log_sum()); };
  const auto get_maximum = [](const Row& row) {
    return row.dots.size() > 0 ? row.compute_logits().maxCoeff() : 0;
  };
  const auto format_real = [](const Row&, double value) { return fmt::format("{:.3g}", value); };
  test_extra_term(
      tester, "wrong-keys",
      "the denominator counts extra keys of logit 0 whose values are 0, as unmasked padding has",
      [&](const Row& row) { return get_share(row, 0); },
      [](const Row&, double count) { return fmt::format("{} extra", count); });
  test_extra_term(
      tester, "wrong-softmax", "a constant, such as an epsilon, is added to the sum of exp(logit - maximum)",
      [&](const Row& row) { return get_share(row, get_maximum(row)); }, format_real, false);
  tester.test_model(
      {"wrong-softmax", "the output is not divided by the denominator", Rank::parameter},
      [&](const Row& row) -> ArrayXd { return row.compute_output() / get_share(row, get_maximum(row)); });
  tester.test_model(
      {"wrong-softmax", "the denominator includes the masked keys: the mask is applied after the softmax",
       Rank::parameter},
      [&](Row row) -> ArrayXd {
        const Range visible = std::exchange(row.visible, {0, row.sequence->length});
        const double log_sum = row.compute_log_sum();
        row.visible = visible;
        return row.compute_output() / get_share(row, log_sum);
      });
  // Any of those must do better than a free factor.
  test_extra_term(tester, "", "", [](const Row&) { return 1.0; }, format_real, false);
  std::map<std::pair<int64_t, int64_t>, double> factors;
  for (const ObservedRow& row : tester.rows)
    factors[{row.token, row.head}] = (row.actual * row.expected).sum() / row.expected.square().sum();
  tester.test_model(
      {.kind = "", .text = "", .parameter_count = std::ssize(factors)},
      [&](const Row& row) -> ArrayXd { return row.compute_output() * factors.at({row.token, row.head}); });

  if (tester.attention.sinks.empty()) return;
  test_extra_term(
      tester, "wrong-softmax", "the sink is counted more than once, as when every split adds it",
      [&](const Row& row) { return get_share(row, row.sink); },
      [](const Row&, double count) { return fmt::format("{} times", count + 1); });
  tester.test_change(make_wrong_parameter("head_sink is ignored"), [](Row& row) { row.sink = -INFINITY; });
  tester.test_change(make_wrong_parameter("head_sink is multiplied by the logits' scale"),
                     [](Row& row) { row.sink *= row.scale; });
  tester.test_change(make_wrong_parameter("head_sink is taken as a power of 2, not of e"),
                     [](Row& row) { row.sink *= ln2; });
  tester.test_change(make_wrong_parameter("head_sink is multiplied by log2(e) once too often"),
                     [](Row& row) { row.sink *= log2e; });
  tester.test_change(make_wrong_parameter("the maximum is not subtracted from head_sink"),
                     [&](Row& row) { row.sink += get_maximum(row); });
}

// A part has the maximum m and the sum l of exp(logit − m). Its terms are weighted by
// exp(m − M)^maximum_power · l^sum_power, where M is the row's maximum, or the maximum so far.
struct PartWeight {
  double maximum_power;
  double sum_power = 0;
  bool is_running = false;
};

struct Merge {
  const char* text;
  PartWeight numerator;
  PartWeight denominator;
};

constexpr PartWeight kCorrect{1};
constexpr PartWeight kRunning{1, 0, true};
constexpr std::array<Merge, 13> kMerges{{
    {"neither the accumulator nor the denominator is rescaled when the running maximum grows", kRunning,
     kRunning},
    {"the accumulator is not rescaled when the running maximum grows", kRunning, kCorrect},
    {"the denominator is not rescaled when the running maximum grows", kCorrect, kRunning},
    {"partial results are merged without the factor exp(their maximum - the common maximum)", {0}, {0}},
    {"partial outputs are merged without the factor exp(their maximum - the common maximum)", {0}, kCorrect},
    {"partial denominators are merged without the factor exp(their maximum - the common maximum)",
     kCorrect,
     {0}},
    {"normalised partial outputs are averaged, not weighted by their lse", {0, -1}, {0, -1}},
    {"normalised partial outputs are weighted by their maxima alone, without their sums", {1, -1}, {1, -1}},
    {"normalised partial outputs are not multiplied by their sums", {1, -1}, kCorrect},
    {"the merge takes a natural lse as one of base 2", {ln2, ln2 - 1}, {ln2, ln2 - 1}},
    {"the merge takes an lse of base 2 as a natural one", {log2e, log2e - 1}, {log2e, log2e - 1}},
    {"the rescaling factor uses exp2 on natural maxima", {ln2}, {ln2}},
    {"the rescaling factor uses exp on maxima of base 2", {log2e}, {log2e}},
}};

ArrayXd merge_parts(const Row& row, const Merge& merge, int64_t first, int64_t part_size) {
  ArrayXd weights = row.compute_logits();
  const double maximum = std::max(row.sink, weights.size() > 0 ? weights.maxCoeff() : 0);
  double running = row.sink;
  double denominator = std::exp(row.sink - maximum);
  weights.head(first) = 0;
  for (int64_t begin = first; begin < weights.size(); begin += part_size) {
    auto part = weights.segment(begin, std::min(part_size, weights.size() - begin));
    const double part_maximum = part.maxCoeff();
    running = std::max(running, part_maximum);
    part = (part == -INFINITY).select(0, (part - part_maximum).cast<float>().exp().cast<double>());
    if (part_maximum == -INFINITY) continue;
    const double sum = part.sum();
    const auto get_factor = [&](const PartWeight& weight) {
      return std::exp(weight.maximum_power * (part_maximum - (weight.is_running ? running : maximum))) *
             std::pow(sum, weight.sum_power);
    };
    part *= get_factor(merge.numerator);
    denominator += sum * get_factor(merge.denominator);
  }
  return row.mix_values(weights / denominator);
}

void test_merges(RowTester& tester) {
  for (const Merge& merge : kMerges) {
    const auto test_parts = [&](const std::string& parts, const RowModel& model) {
      tester.test_model(
          {"wrong-softmax", fmt::format("{}\nthe keys are taken in {}", merge.text, parts), Rank::parameter},
          model);
    };
    const bool is_online = merge.numerator.is_running || merge.denominator.is_running;
    for (int64_t size = is_online ? 1 : 4; size < std::max<int64_t>(tester.rows.front().visible.end, 2);
         size *= 2)
      test_parts(fmt::format("tiles of {}", size),
                 [&](const Row& row) { return merge_parts(row, merge, 0, size); });
    for (const auto& [count, step] : std::views::cartesian_product(std::array<int64_t, 5>{2, 3, 4, 8, 16},
                                                                   std::array<int64_t, 4>{1, 16, 32, 64})) {
      if (is_online || (tester.is_large && step != 16)) continue;
      test_parts(fmt::format("{} splits, each a multiple of {}", count, step), [&](const Row& row) {
        return merge_parts(
            row, merge, row.visible.begin,
            std::max<int64_t>((row.visible.size() + count * step - 1) / (count * step), 1) * step);
      });
    }
  }
}

}  // namespace

void test_softmax(RowTester& tester) {
  for (const auto test_step : {test_denominator, test_logits, test_merges}) {
    if (tester.needs_search()) test_step(tester);
  }
}

}  // namespace lanecheck::diagnosis::attention
