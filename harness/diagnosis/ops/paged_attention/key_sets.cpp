// Attention is linear in V, so the output shows how often each cache row was counted.
#include <fmt/ranges.h>

#include <Eigen/Cholesky>
#include <bit>
#include <ranges>

#include "harness/diagnosis/clusters.h"
#include "harness/diagnosis/ops/paged_attention/rows.h"
#include "harness/text_format.h"

namespace lanecheck::diagnosis::attention {
namespace {

using TokenRows = std::vector<const ObservedRow*>;
constexpr std::array<int64_t, 5> kTileSizes{16, 32, 64, 128, 256};

int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

// 1 for each visible position, and 0 for the others.
ArrayXd get_counts(const Row& row) {
  ArrayXd counts = ArrayXd::Zero(row.dots.size());
  counts.segment(std::min(row.visible.begin, row.visible.end), std::max<int64_t>(row.visible.size(), 0)) = 1;
  return counts;
}

void set_counts(Row& row, const ArrayXd& counts) {
  row.visible = {0, counts.size()};
  row.bias += counts.log();
}

// The weight that each position would have if it were visible, under the correct denominator. 0 for poison.
ArrayXd compute_unmasked_weights(Row row) {
  const double log_sum = row.compute_log_sum();
  row.visible = {0, row.dots.size()};
  const ArrayXd weights = (row.compute_logits() - (std::isfinite(log_sum) ? log_sum : 0)).exp();
  return (weights > 1e-30 && weights.isFinite() && row.block->values.rowwise().sum().array().isFinite())
      .select(weights, 0);
}

// Every `step`-th position of a range, which a kernel leaves out or counts once more.
struct KeyChange {
  Range positions;
  int64_t step;
  double sign;

  ArrayXd apply_to(ArrayXd counts, bool may_add_keys) const {
    for (int64_t j = positions.begin; j < positions.end; j += step)
      counts[j] += counts[j] > 0 || may_add_keys ? sign : 0;
    return counts.max(0);
  }
};

// Calls visit(positions, step, sum) for each single key, prefix, suffix and extension, for ranges between
// aligned boundaries, and for the first or last key of every tile. A sum has Σ weight·(value − actual), then
// Σ weight.
template <class Visit>
void for_each_key_set(const ObservedRow& row, Visit visit) {
  constexpr int64_t kMaxBoundaryCount = 128;
  const Range visible = row.visible;
  const auto granule =
      std::max<int64_t>(std::bit_ceil<uint64_t>(visible.size() / kMaxBoundaryCount), kTileSizes.front());
  const ArrayXd weights = compute_unmasked_weights(row);
  const ArrayXd zero = ArrayXd::Zero(row.channel_count + 1);
  const double visible_weight = (weights * get_counts(row)).sum();
  ArrayXd total = zero, prefix = zero, key_sum = zero, difference = zero;
  total << row.expected - visible_weight * row.actual, visible_weight;
  std::vector<std::pair<int64_t, ArrayXd>> boundaries;
  std::map<int64_t, ArrayXd> tile_starts;                   // the prefix there, by the tile's size
  std::map<std::pair<int64_t, int64_t>, ArrayXd> periodic;  // by the tile's size and the offset in it
  for (int64_t j = visible.begin, end = j + 1; j < weights.size(); j = end++) {
    key_sum << weights[j] *
                   (row.block->values.row(j).head(row.channel_count).transpose().array().cast<double>() -
                    row.actual),
        weights[j];
    if (weights[j] == 0) key_sum = zero;
    if (j == visible.end) prefix = zero;
    prefix += key_sum;
    visit(Range{j, end}, 1, key_sum);
    visit(Range{j < visible.end ? visible.begin : visible.end, end}, 1, prefix);
    if (j >= visible.end) continue;
    visit(Range{end, visible.end}, 1, difference = total - prefix);
    for (const int64_t tile : kTileSizes) {
      if (j % tile == 0 || end % tile == 0)
        periodic.try_emplace({tile, j % tile}, zero).first->second += key_sum;
      if (end % tile != 0 || tile >= granule) continue;
      if (tile_starts.contains(tile))
        visit(Range{end - tile, end}, 1, difference = prefix - tile_starts.at(tile));
      tile_starts[tile] = prefix;
    }
    if (end % granule != 0) continue;
    for (const auto& [begin, before] : boundaries) visit(Range{begin, end}, 1, difference = prefix - before);
    boundaries.emplace_back(end, prefix);
  }
  for (const auto& [pattern, sum] : periodic) visit(Range{pattern.second, visible.end}, pattern.first, sum);
}

// The change that best explains some rows of one token, if any explains a good part of their error.
std::optional<KeyChange> search_key_change(const TokenRows& rows) {
  constexpr int64_t kMaxLogitCount = 1 << 17;
  std::vector<KeyChange> changes;
  std::vector<double> errors;
  double total_error = 0;
  for (const ObservedRow* row :
       rows | std::views::take(std::clamp<int64_t>(kMaxLogitCount / (rows[0]->dots.size() + 1), 2, 8))) {
    throw_if_cancelled();
    const ArrayXd error = row->actual - row->expected;
    const double error_squares = error.square().sum();
    const double weight = row->visible.size() > 0 || std::isfinite(row->sink) ? 1 : 0;
    total_error += error_squares;
    size_t next = 0;
    for_each_key_set(*row, [&](Range positions, int64_t step, const ArrayXd& sum) {
      const double product = (error * sum.head(error.size())).sum() * weight;
      const double squares = sum.head(error.size()).square().sum();
      for (const double sign : {-1.0, 1.0}) {
        if (sign < 0 && positions.begin >= row->visible.end) continue;
        if (next == changes.size()) {
          changes.push_back({positions, step, sign});
          errors.push_back(0);
        }
        // With every key gone the output is zero, not 0 / 0.
        const double new_weight = weight + sign * sum[error.size()];
        errors[next++] += new_weight > 1e-4 ? (weight * error_squares - 2 * sign * product + squares) /
                                                  (new_weight * new_weight)
                                            : row->actual.square().sum();
      }
    });
  }
  const auto best = std::ranges::min_element(errors);
  if (best == errors.end() || !(*best < 0.98 * total_error)) return std::nullopt;
  return changes[best - errors.begin()];
}

// Solves Σ count·weight·(value − actual) = 0 over the rows, for one count in each unit of positions. The unit
// of a position is negative if it is left out. Empty if the counts are not determined.
ArrayXd solve_counts(const std::vector<ObservedRow>& rows,
                     const std::function<int64_t(int64_t position)>& get_unit) {
  constexpr int64_t kMaxUnitCount = 256;
  const int64_t width = rows[0].channel_count;
  const ArrayXd base_counts = get_counts(rows[0]);
  std::map<int64_t, int64_t> units;  // the index of each
  std::vector<int64_t> unit_indices;
  for (int64_t j = 0; j < base_counts.size(); ++j) {
    const int64_t unit = 2 * get_unit(j) + static_cast<int64_t>(base_counts[j]);
    unit_indices.push_back(unit < 0 ? -1 : units.try_emplace(unit, std::ssize(units)).first->second);
  }
  const int64_t count = std::ssize(units);
  if (count == 0 || count > std::min(kMaxUnitCount, std::ssize(rows) * width * 3 / 4)) return {};
  // The last unknown is the sink's count. The last equation keeps the total weight, since any multiple solves
  // the others.
  Eigen::MatrixXd system = Eigen::MatrixXd::Zero(std::ssize(rows) * width + 1, count + 1);
  Eigen::VectorXd base = Eigen::VectorXd::Ones(count + 1);
  for (const auto& [r, row] : std::views::enumerate(rows)) {
    const ArrayXd weights = compute_unmasked_weights(row);
    const double norm = 1 / std::sqrt(row.actual.square().mean() + row.expected.square().mean());
    for (int64_t j = 0; j < weights.size(); ++j) {
      if (unit_indices[j] < 0) continue;
      base[unit_indices[j]] = base_counts[j];
      if (weights[j] == 0) continue;
      system.col(unit_indices[j]).segment(r * width, width).array() +=
          norm * weights[j] *
          (row.block->values.row(j).head(width).transpose().array().cast<double>() - row.actual);
      system(system.rows() - 1, unit_indices[j]) += weights[j];
    }
    system.col(count).segment(r * width, width) =
        -norm * std::exp(row.sink - row.compute_log_sum()) * row.actual;
  }
  Eigen::VectorXd residual = system * base;
  residual[system.rows() - 1] = 0;
  // A unit of negligible weight keeps its count.
  constexpr double kRidge = 1e-4;
  const Eigen::MatrixXd normal =
      system.transpose().lazyProduct(system) + kRidge * Eigen::MatrixXd::Identity(count + 1, count + 1);
  const ArrayXd solution = base - normal.ldlt().solve(system.transpose() * residual);
  // The unit that holds the most weight defines a count of 1.
  int64_t heaviest = 0;
  (solution * system.bottomRows<1>().transpose().array()).maxCoeff(&heaviest);
  if (!(solution[heaviest] > 0)) return {};
  return ArrayXd::NullaryExpr(base_counts.size(), [&](int64_t j) {
    return unit_indices[j] < 0 ? 0
                               : std::max(std::round(solution[unit_indices[j]] / solution[heaviest]), 0.0);
  });
}

// Positions from `own_count` lie in blocks that are not the sequence's.
std::string format_counts(const Row& row, const ArrayXd& counts, int64_t block_size, int64_t own_count) {
  const ArrayXd base = get_counts(row);
  std::map<std::string, std::vector<int64_t>> groups;
  std::vector<int64_t> blocks;
  for (int64_t j = 0; j < counts.size(); ++j) {
    if (counts[j] == base[j]) continue;
    if (j < own_count)
      groups[counts[j] == 0 ? "missing" : base[j] == 0 ? "not masked" : "counted twice"].push_back(j);
    if (j >= own_count && !std::ranges::contains(blocks, row.sequence->pages[j / block_size]))
      blocks.push_back(row.sequence->pages[j / block_size]);
  }
  std::vector<std::string> items;
  for (const auto& [change, positions] : groups) {
    std::vector<int64_t> pages;
    for (const int64_t j : positions) {
      if (pages.empty() || pages.back() != j / block_size) pages.push_back(j / block_size);
    }
    const bool has_whole_pages = block_size > 1 && std::ssize(pages) * block_size == std::ssize(positions);
    items.push_back(fmt::format("{}{} {}", format_index_set("key", positions),
                                has_whole_pages ? " (" + format_index_set("page", pages) + ")" : "", change));
  }
  if (!blocks.empty())
    items.push_back(format_index_set("block", blocks) + " read, which the block table does not give it");
  return fmt::format("token {} (sequence {}, keys {}): {}", row.token, row.sequence->index,
                     format_range(row.visible), fmt::join(items, "; "));
}

// Kernels often mask their loads as well, so in each row the extra keys may have V, or K and V, read as
// zeros.
void test_range(RowTester& tester, const Hypothesis& hypothesis,
                const std::function<Range(const Row&)>& get_range) {
  tester.test_model(hypothesis, [&](Row row) {
    const ArrayXd counts = get_counts(row);
    const Range correct = std::exchange(row.visible, get_range(row));
    ArrayXd best = row.compute_output();
    if (row.visible.begin >= correct.begin && row.visible.end <= correct.end) return best;
    const ArrayXd actual = ArrayXd::NullaryExpr(row.channel_count, [&](int64_t c) {
      return tester.slice.actual.get_value(tester.slice.get_index(row.token, row.head, c));
    });
    for (const bool has_zero_keys : {false, true}) {
      if (has_zero_keys) row.dots = (counts > 0).select(row.dots, 0);
      const ArrayXd output = row.mix_values(row.compute_weights() * counts);
      if ((output - actual).square().sum() < std::fmin((best - actual).square().sum(), INFINITY))
        best = output;
    }
    return best;
  });
}

// Moves the end of the visible range, with and without the window's start.
void test_end(RowTester& tester, Hypothesis hypothesis, const std::function<int64_t(const Row&)>& get_end) {
  test_range(tester, hypothesis, [&](const Row& row) { return Range{row.visible.begin, get_end(row)}; });
  hypothesis.text += ", which moves the window too";
  if (tester.attention.window > 0)
    test_range(tester, hypothesis,
               [&](const Row& row) { return Range{get_end(row) - tester.attention.window, get_end(row)}; });
}

Hypothesis make_wrong_keys(std::string text, int64_t parameter_count = 0) {
  return {.kind = "wrong-keys",
          .text = std::move(text),
          .rank = parameter_count > 0 ? Rank::fitted : Rank::parameter,
          .parameter_count = parameter_count};
}

// The visible range as a formula of the query's index, the length, the window and a tile's size.
void test_range_formulas(RowTester& tester) {
  const Attention& attention = tester.attention;
  const int64_t window = attention.window;
  const auto test_formula = [&](const std::string& text, const std::function<int64_t(const Row&)>& get_end) {
    test_end(tester, make_wrong_keys(text), get_end);
  };
  const auto test_begin = [&](const Hypothesis& hypothesis,
                              const std::function<int64_t(const Row&)>& get_begin) {
    test_range(tester, hypothesis, [&](const Row& row) { return Range{get_begin(row), row.visible.end}; });
  };
  const auto get_past_length = [](const Row& row) {
    return row.sequence->length - row.sequence->new_token_count;
  };
  // If the extra slot holds NaN, these look like masked-value-leak, and must tie with it.
  test_end(tester,
           {.kind = "wrong-keys",
            .text = "each token also sees the key after its own: the length acts as 1 more",
            .undefined_reason = "read NaN"},
           [](const Row& row) { return row.visible.end + 1; });
  for (const int64_t used : window > 0 ? std::vector{window - 1, window + 1} : std::vector<int64_t>()) {
    test_begin({.kind = "window-off-by-one",
                .text = fmt::format(
                    "the window acts as {} keys, and is {}, counting the query's own position", used, window),
                .undefined_reason = "read NaN"},
               [&](const Row& row) { return row.sequence->get_position(row.token) + 1 - used; });
  }
  test_formula("each token misses its own key: the length acts as 1 less",
               [](const Row& row) { return row.visible.end - 1; });
  test_formula(
      "the causal mask is aligned top-left: query i sees keys 0 to i, without the offset of the cached "
      "prefix",
      [](const Row& row) { return row.token - row.sequence->first_token + 1; });
  test_formula("tokens see later tokens: there is no causal mask",
               [](const Row& row) { return row.sequence->length; });
  test_formula("tokens do not see later tokens, though is_causal is 0",
               [](const Row& row) { return row.sequence->get_position(row.token) + 1; });
  test_formula("every token has the mask of its sequence's first new token",
               [&](const Row& row) { return get_past_length(row) + 1; });
  test_formula("tokens see only the cached prefix, not the new tokens", get_past_length);
  test_formula("the mask follows the token's index in the batch, not in its sequence", [&](const Row& row) {
    return std::min(get_past_length(row) + row.token + 1, row.sequence->length);
  });
  test_formula("every sequence has the length of the longest", [&](const Row&) {
    return std::ranges::max(attention.sequences, {}, &Sequence::length).length;
  });
  test_begin(make_wrong_keys("tokens see only the new tokens, not the cached prefix"), get_past_length);
  test_begin(make_wrong_keys("the window is ignored"), [](const Row&) { return 0; });
  if (window > 0) {
    test_begin(make_wrong_keys("every token has the window of its sequence's last token"),
               [&](const Row& row) { return row.sequence->length - window; });
    test_begin(make_wrong_keys("every token has the window of its sequence's first new token"),
               [&](const Row& row) { return get_past_length(row) + 1 - window; });
    test_begin(
        make_wrong_keys("the window follows the query's index, without the offset of the cached prefix"),
        [&](const Row& row) { return row.token - row.sequence->first_token + 1 - window; });
  }
  tester.test_change(make_wrong_keys("unmapped pages and masked keys are not masked"),
                     [](Row& row) { row.bias = row.bias.isFinite().select(row.bias, 0); });
  std::set<int64_t> tiles(kTileSizes.begin(), kTileSizes.end());
  tiles.insert({8, attention.block_size});
  for (const int64_t tile : tiles) {
    test_formula(fmt::format("the last tile of {} keys is not masked", tile),
                 [&](const Row& row) { return round_up(row.visible.end, tile); });
    test_formula(fmt::format("the last tile of {} keys is lost unless it is full", tile),
                 [&](const Row& row) { return row.visible.end / tile * tile; });
    if (window > 0) {
      test_begin(make_wrong_keys(fmt::format("the window's start is rounded down to a tile of {}", tile)),
                 [&](const Row& row) { return row.visible.begin / tile * tile; });
      test_begin(make_wrong_keys(fmt::format("the window's start is rounded up to a tile of {}", tile)),
                 [&](const Row& row) { return round_up(row.visible.begin, tile); });
    }
    for (const double logit : std::set{0.0, -attention.softcap * 1.0, -1e4, -5e4}) {
      const bool is_capped = logit < 0 && logit == -attention.softcap;
      tester.test_change(make_wrong_keys(fmt::format(
                             "masked keys, up to a multiple of {}, get the logit {}, not -inf{}", tile, logit,
                             is_capped ? ": the mask is applied before the soft cap" : "")),
                         [&](Row& row) {
                           const ArrayXd counts = get_counts(row);
                           row.dots = (counts > 0).select(row.dots, 0);
                           row.bias = (counts > 0).select(row.bias, logit);
                           row.visible = {0, round_up(row.sequence->length, tile)};
                         });
    }
  }
}

// One change for each sequence, or else for each token, or else for each head of a token.
void test_key_changes(RowTester& tester) {
  constexpr size_t kMaxListedCount = 4;
  enum class Scope { sequence, token, head };
  const int64_t head_count = tester.attention.q_head_count;
  for (const Scope scope : {Scope::sequence, Scope::token, Scope::head}) {
    const auto get_group = [&](const Row& row) {
      return scope == Scope::sequence ? row.sequence->index
                                      : row.token * head_count + (scope == Scope::head ? row.head : 0);
    };
    std::map<int64_t, TokenRows> groups;  // with the rows of its last token
    for (const ObservedRow& row : tester.rows) {
      if (!row.actual.allFinite()) continue;
      TokenRows& rows = groups[get_group(row)];
      if (!rows.empty() && rows[0]->token != row.token) rows.clear();
      rows.push_back(&row);
    }
    std::map<int64_t, KeyChange> changes;
    std::string text = "the softmax runs over the wrong keys";
    for (const auto& [group, rows] : groups) {
      const std::optional<KeyChange> change = search_key_change(rows);
      if (!change) break;
      const int64_t end = change->sign > 0 ? change->positions.end : change->positions.begin;
      const int64_t offset = end - rows[0]->visible.end;
      if (changes.empty() && scope == Scope::sequence && std::abs(offset) > 1) {
        test_end(
            tester,
            make_wrong_keys(
                fmt::format("the length acts as {} {}", std::abs(offset), offset > 0 ? "more" : "less"), 1),
            [&](const Row& row) { return row.visible.end + offset; });
        test_end(tester, make_wrong_keys(fmt::format("only the first {} keys are read", end), 1),
                 [&](const Row& row) { return std::min(row.visible.end, end); });
      }
      changes.emplace(group, *change);
      if (changes.size() > kMaxListedCount) continue;
      text += (scope == Scope::head ? fmt::format("\nhead {} of ", rows[0]->head) : "\n") +
              format_counts(*rows[0], change->apply_to(get_counts(*rows[0]), true),
                            tester.attention.block_size, INT64_MAX);
    }
    tester.test_change(make_wrong_keys(text, 3 * std::ssize(changes)), [&](Row& row) {
      if (!changes.contains(get_group(row))) return;
      const KeyChange& change = changes.at(get_group(row));
      set_counts(row, change.apply_to(get_counts(row), scope != Scope::sequence ||
                                                           change.positions.end > row.sequence->length));
    });
    if (tester.selector.has_candidate() || tester.is_large) return;
  }
}

// The weights are right, and multiply other rows of V.
void test_value_rows(RowTester& tester) {
  const auto test_map = [&](const std::string& formula,
                            const std::function<int64_t(int64_t)>& get_value_row) {
    tester.test_model(
        {"wrong-index", "the weight of key j multiplies the value of key " + formula, Rank::parameter},
        [&](const Row& row) {
          const ArrayXd weights = row.compute_weights();
          ArrayXd moved = ArrayXd::Zero(weights.size());
          for (int64_t j = 0; j < weights.size(); ++j)
            moved[std::clamp<int64_t>(get_value_row(j), 0, weights.size() - 1)] += weights[j];
          return row.mix_values(moved);
        });
  };
  for (int64_t k = 1; k <= kTileSizes.back(); k *= 2) {
    test_map(fmt::format("j + {}", k), [&](int64_t j) { return j + k; });
    test_map(fmt::format("j - {}", k), [&](int64_t j) { return j - k; });
    test_map(fmt::format("j XOR {}", k), [&](int64_t j) { return j ^ k; });
    test_map(fmt::format("j % {}", k), [&](int64_t j) { return j % k; });
  }
}

// Any counts, for each key where the heads of a token determine them, and otherwise for each page or residue.
void test_solved_counts(RowTester& tester) {
  constexpr int64_t kMaxBlockCount = 128;
  constexpr size_t kMaxListedCount = 4;
  const int64_t block_size = tester.attention.block_size;
  const int64_t block_count = tester.attention.keys.layout.count_slots() / block_size;
  RowLoader loader(tester.attention, [&](Attention& attention) {
    for (Sequence& sequence : attention.sequences) {
      for (int64_t block = 0; block < block_count && block_count * block_size <= 16 * kMaxBlockCount;
           ++block) {
        if (!std::ranges::contains(sequence.pages, block)) sequence.pages.push_back(block);
      }
    }
  });
  std::map<int64_t, ArrayXd> counts;  // by token
  std::string text = "the softmax runs over the wrong keys";
  int64_t parameter_count = 0;
  for (const auto& [token, token_rows] : tester.group_by_token()) {
    std::vector<ObservedRow> rows;
    for (const ObservedRow* row : token_rows)
      rows.push_back({loader.load_row(token, row->head), row->actual, row->expected, 1});
    const int64_t own_count = token_rows[0]->dots.size();
    const Range visible = rows[0].visible;
    double minimum = 0.1;  // of the error that remains in a row, as a share
    for (const auto& get_unit : std::array<std::function<int64_t(int64_t)>, 4>{
             [&](int64_t j) { return j < visible.end ? j % 32 : -1; },
             [&](int64_t j) {
               return 2 * (j / block_size) + (j % block_size < visible.end % block_size ? 0 : 1);
             },
             [&](int64_t j) {
               return j < std::min(own_count, round_up(rows[0].sequence->length + 1, 16)) ? j : -1;
             },
             [](int64_t j) { return j; }}) {
      const ArrayXd solution = solve_counts(rows, get_unit);
      if (solution.size() == 0) continue;
      double share = 0;
      for (ObservedRow row : rows) {
        set_counts(row, solution);
        share += (row.compute_output() - row.actual).square().sum() /
                 (row.expected - row.actual).square().sum() / static_cast<double>(rows.size());
      }
      if (share < 0.9 * minimum) std::tie(minimum, counts[token]) = std::pair(share, solution);
    }
    if (!counts.contains(token)) return;
    const ArrayXd changes = counts.at(token) - get_counts(rows[0]);
    parameter_count +=
        std::min<int64_t>((changes.head(changes.size() - 1) != changes.tail(changes.size() - 1)).count(), 16);
    if (counts.size() <= kMaxListedCount)
      text += "\n" + format_counts(rows[0], counts.at(token), block_size, own_count);
  }
  tester.test_change(make_wrong_keys(text, parameter_count + 1), [&](Row& row) {
    if (counts.contains(row.token))
      set_counts(row = loader.load_row(row.token, row.head), counts.at(row.token));
  });
}

}  // namespace

void test_key_sets(RowTester& tester) {
  // If the case passes without NaN in its unseen slots or its workspace, the set of keys is right.
  const MismatchContext& context = tester.tester.context;
  if (tester.group_by_token().empty() && (context.passes_with("poison", int64_t{0}) == true ||
                                          context.passes_with("splits", int64_t{1}) == true))
    return;
  test_range_formulas(tester);
  if (tester.needs_search()) test_key_changes(tester);
  if (tester.is_large) return;
  test_value_rows(tester);
  if (!tester.selector.has_candidate()) test_solved_counts(tester);
}

}  // namespace lanecheck::diagnosis::attention
