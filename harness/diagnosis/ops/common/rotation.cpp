#include "harness/diagnosis/ops/common/rotation.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <ranges>

#include "harness/diagnosis/clusters.h"
#include "reference/numerics/convert.h"

namespace lanecheck::diagnosis {
namespace {

using AngleFunction = std::function<Angle(const Head& head, int64_t channel)>;
using Elements = std::vector<std::pair<const Head*, int64_t>>;  // with the channel

Terms rotate_channel(const PairLayout& layout, const Head& head, int64_t c, Angle angle) {
  if (!layout.is_rotated(c)) return {head.inputs[c]};
  return {head.inputs[c] * angle.real(),
          head.inputs[layout.get_partner(c)] * angle.imag() * (layout.is_first_in_pair(c) ? -1 : 1)};
}

HeadModel make_angle_model(const PairLayout& layout, const AngleFunction& get_angle) {
  return [layout, get_angle](const Head& head, int64_t c) {
    return rotate_channel(layout, head, c, layout.is_rotated(c) ? get_angle(head, c) : Angle());
  };
}

// The index in `range` whose terms are nearest to the elements' values, if any is near. `preferred` wins a
// tie.
std::optional<int64_t> solve_index(
    const Elements& elements, Range range, int64_t preferred,
    const std::function<Terms(const Head&, int64_t channel, int64_t index)>& get_terms) {
  constexpr double kMaxMeanError = 0.01;  // squared, and relative to the terms
  constexpr double kMaxError = 0.25;
  double minimum = kMaxMeanError * static_cast<double>(elements.size());
  std::optional<int64_t> best;
  throw_if_cancelled();
  for (int64_t next = range.begin - 1; next < range.end; ++next) {
    const int64_t index = next < range.begin ? preferred : next;
    double sum = 0;
    for (auto element = elements.begin(); element != elements.end() && sum < minimum; ++element) {
      const auto [own, partner] = get_terms(*element->first, element->second, index);
      const double actual = element->first->get_actual(element->second);
      const double squares = own * own + partner * partner + actual * actual +
                             std::pow(element->first->inputs[element->second], 2);
      if (actual != own + partner) sum += std::fmin(std::pow(actual - own - partner, 2) / squares, kMaxError);
    }
    if (sum < minimum) std::tie(minimum, best) = std::pair(sum, index);
  }
  return best;
}

// One channel of some heads, spread over the tokens.
Elements sample_channel(const RotationTester& rotation, int64_t channel) {
  constexpr size_t kMaxCount = 48;
  Elements elements;
  for (const Head& head : rotation.heads | std::views::stride(rotation.heads.size() / kMaxCount + 1)) {
    if (std::isfinite(head.inputs[channel])) elements.emplace_back(&head, channel);
  }
  return elements;
}

// The channels in a lane when one wave holds a head.
int64_t get_channels_per_lane(const RotationTester& rotation, int64_t wave_size) {
  int64_t width = 1;
  while (rotation.head_dim > width * wave_size && rotation.layout.pair_count % (2 * width) == 0) width *= 2;
  return width;
}

Terms replace_partner(const RotationTester& rotation, const Head& head, int64_t c, double value) {
  const PairLayout& layout = rotation.layout;
  if (!layout.is_rotated(c)) return {head.inputs[c]};
  const Angle angle = rotation.get_angle(head.position, layout.get_pair(c));
  return {head.inputs[c] * angle.real(), value * angle.imag() * (layout.is_first_in_pair(c) ? -1 : 1)};
}

// Tests that each rotated channel c has the partner get_partner(c). Lanes of `width` channels that lie past
// `supplied_count` channels do not execute the shuffle, so a read from them is undefined.
void test_partner_map(RotationTester& rotation, Hypothesis hypothesis, int64_t width, int64_t supplied_count,
                      const std::function<int64_t(int64_t)>& get_partner) {
  for (int64_t c = 0; rotation.layout.pairing == Pairing::neox && c < 2 * rotation.layout.pair_count;
       c += width) {
    if (get_partner(c) / width != rotation.layout.get_partner(c) / width)
      hypothesis.exchanges.push_back(
          {c / width, get_partner(c) / width, rotation.layout.get_partner(c) / width});
  }
  if (!hypothesis.exchanges.empty()) {
    const LaneExchange& first = hypothesis.exchanges.front();
    hypothesis.text += fmt::format(
        "\nlane {} holds {}; it read lane {} and should read lane {}", first.lane,
        format_index_set("channel", std::views::iota(first.lane * width, (first.lane + 1) * width) |
                                        std::ranges::to<std::vector>()),
        first.source_lane, first.expected_source_lane);
  }
  hypothesis.undefined_reason = "came from idle lanes";
  rotation.test_model(hypothesis, [&](const Head& head, int64_t c) {
    const int64_t partner = rotation.layout.is_rotated(c) ? get_partner(c) : c;
    return replace_partner(rotation, head, c, partner < supplied_count ? head.inputs[partner] : NAN);
  });
}

void test_partners(RotationTester& rotation) {
  constexpr int64_t kNarrowWaveSize = 32;
  const PairLayout& layout = rotation.layout;
  const int64_t rotary_dim = 2 * layout.pair_count;
  const int64_t wave_size = rotation.tester.context.criteria.target.wave_size;
  const int64_t width = get_channels_per_lane(rotation, wave_size);
  const int64_t wide_width = get_channels_per_lane(rotation, 2 * kNarrowWaveSize);
  const int64_t lower_count = kNarrowWaveSize * wide_width;  // the channels in the lower half of a wave of 64
  if (layout.pairing == Pairing::neox && !std::has_single_bit<uint64_t>(layout.pair_count)) {
    const Hypothesis hypothesis{"xor-partner-non-pow2",
                                fmt::format("partner lane found by XOR with {}, which is not a power of two",
                                            layout.pair_count / width)};
    for (const int64_t supplied_count : std::set{rotary_dim, rotation.head_dim})
      test_partner_map(rotation, hypothesis, width, supplied_count,
                       [&](int64_t c) { return c ^ layout.pair_count; });
  }
  if (rotation.head_dim > lower_count) {
    const std::string kind = "wave-size-mismatch";
    test_partner_map(rotation, {kind, "a lane's partner is taken modulo 32, in a wave of 64"}, wide_width,
                     rotation.head_dim, [&](int64_t c) { return layout.get_partner(c) % lower_count; });
    if (wave_size > kNarrowWaveSize) {
      test_partner_map(
          rotation, {kind, "the shuffle is 32 lanes wide, in a wave of 64"}, wide_width, rotation.head_dim,
          [&](int64_t c) { return c / lower_count * lower_count + layout.get_partner(c) % lower_count; });
    }
    rotation.test_model(
        {kind,
         fmt::format("lanes from 32, which hold the channels from {}, store the results of the lanes below",
                     lower_count)},
        [&](const Head& head, int64_t c) { return rotation.get_correct_terms(head, c % lower_count); });
  }
  rotation.test_model(
      {"missing-barrier-race",
       "the wrong elements were rotated with a partner that had already been rotated in place"},
      [&](const Head& head, int64_t c) {
        if (!head.slice->is_wrong[head.first_index + c] || !layout.is_rotated(c))
          return rotation.get_correct_terms(head, c);
        return replace_partner(
            rotation, head, c,
            is_quantized(head.slice->actual.get_dtype()) ? NAN : head.get_actual(layout.get_partner(c)));
      });
  rotation.test_model(
      {"wrong-parameter", "the partner's term is missing, as if a shuffle gave 0", Rank::fitted},
      [&](const Head& head, int64_t c) { return replace_partner(rotation, head, c, 0); });

  IndexMap partners;
  IndexMap changes;  // from the correct partner
  for (int64_t c = 0; c < rotary_dim; ++c) {
    const auto partner = solve_index(sample_channel(rotation, c), {0, rotation.head_dim},
                                     layout.get_partner(c), [&](const Head& head, int64_t, int64_t p) {
                                       return replace_partner(rotation, head, c, head.inputs[p]);
                                     });
    partners[c] = partner.value_or(rotation.head_dim);
    if (partner) changes[layout.get_partner(c)] = *partner;
    if (c + 1 - std::ssize(changes) > layout.pair_count) return;
  }
  test_partner_map(
      rotation,
      {.kind = "permuted",
       .text = "channels are rotated with the wrong partners" + format_index_map("partner", changes),
       .rank = Rank::general,
       .parameter_count = rotary_dim},
      width, rotation.head_dim, [&](int64_t c) { return partners.at(c); });
}

void test_signs(RotationTester& rotation) {
  const PairLayout& layout = rotation.layout;
  const auto test_variant = [&](const char* kind, const char* text,
                                Angle (*transform)(Angle, bool is_first)) {
    rotation.test_model(
        {kind, text, Rank::parameter}, make_angle_model(layout, [&](const Head& head, int64_t c) {
          return transform(rotation.get_angle(head.position, layout.get_pair(c)), layout.is_first_in_pair(c));
        }));
  };
  const char* const kind = "wrong-parameter";
  test_variant(rotation.heads.front().slice->weight.empty() ? "not-written" : kind,
               "the values equal their input, not rotated", [](Angle, bool) { return Angle(1); });
  test_variant(kind, "the sine has the wrong sign, so the rotation is reversed",
               [](Angle a, bool) { return std::conj(a); });
  test_variant(kind, "the sine has the wrong sign in the first channel of each pair: a*cos + b*sin",
               [](Angle a, bool is_first) { return is_first ? std::conj(a) : a; });
  test_variant(kind, "the sine has the wrong sign in the second channel of each pair: b*cos - a*sin",
               [](Angle a, bool is_first) { return is_first ? a : std::conj(a); });
  test_variant(kind, "cosines and sines are swapped",
               [](Angle a, bool) { return Angle(a.imag(), a.real()); });
  test_variant(kind, "cosines and sines are swapped in the second channel of each pair",
               [](Angle a, bool is_first) { return is_first ? a : Angle(a.imag(), a.real()); });
  test_variant(kind, "the rotation is applied twice", [](Angle a, bool) { return a * a; });
}

// Solves for the table row of each token.
void test_positions(RotationTester& rotation) {
  constexpr size_t kMaxElementCount = 256;
  int64_t row_budget = int64_t{1} << 24;
  const PairLayout& layout = rotation.layout;
  std::map<int64_t, Elements> tokens;
  for (const Head& head : rotation.heads) {
    for (int64_t c = 0; c < 2 * layout.pair_count && tokens[head.token].size() < kMaxElementCount; ++c) {
      if (std::isfinite(head.inputs[c])) tokens[head.token].emplace_back(&head, c);
    }
  }
  IndexMap rows;  // by token
  IndexMap positions;
  int64_t offset = 0;
  const int64_t row_count = rotation.rotary.cos.get_dim(0);
  for (const auto& [token, elements] : tokens) {
    const int64_t position = elements.empty() ? 0 : elements.front().first->position;
    // In a call too large to search, one offset must hold for the rest.
    const auto row =
        solve_index(elements, {0, (row_budget -= row_count) > 0 ? row_count : 0}, position + offset,
                    [&](const Head& head, int64_t c, int64_t index) {
                      return rotate_channel(layout, head, c, rotation.get_angle(index, layout.get_pair(c)));
                    });
    if (!row && rows.size() > 2 * positions.size() + 2) return;
    if (row) offset = (positions[position] = *row) - position;
    rows[token] = row.value_or(-1);
  }
  // A token without a solution must be one whose row is outside the table.
  for (auto& [token, row] : rows) {
    if (row < 0 && !tokens.at(token).empty()) row = tokens.at(token).front().first->position + offset;
  }
  std::string text = "the rotation is by the wrong position" + format_index_map("position", positions);
  bool has_formula = !format_index_formula(positions).empty();
  const bool is_token_index =
      std::ranges::all_of(rows, [](const auto& entry) { return entry.first == entry.second; });
  if (!has_formula && rows.size() > 1 && (is_token_index || !format_index_formula(rows).empty())) {
    text += "\nthe row is the token's index" + format_index_formula(rows);
    has_formula = true;
  }
  rotation.test_model({.kind = "wrong-parameter",
                       .text = text,
                       .rank = has_formula ? Rank::parameter : Rank::fitted,
                       .undefined_reason = "would take a row outside the table",
                       .parameter_count = has_formula ? 1 : std::ssize(rows)},
                      make_angle_model(layout, [&](const Head& head, int64_t c) {
                        return rotation.get_angle(rows.at(head.token), layout.get_pair(c));
                      }));
}

// Solves for the table column of each channel, for the cosine, the sine or both. It may lie in another row.
void test_columns(RotationTester& rotation, const PairLayout& layout, const Hypothesis& layout_fault) {
  const Rotary& rotary = rotation.rotary;
  const int64_t width = rotary.cos.get_dim(1);
  for (const auto& [moves_cos, moves_sin] : {std::pair{true, true}, {false, true}, {true, false}}) {
    const auto read_angle = [&](const Head& head, int64_t c, int64_t column) {
      const int64_t correct = layout.get_pair(c) * rotary.column_stride;
      return rotation.read_angle(head.position * width + (moves_cos ? column : correct),
                                 head.position * width + rotary.sin_column + (moves_sin ? column : correct));
    };
    IndexMap columns;  // by channel
    IndexMap changes;  // from the correct column
    for (int64_t c = layout.first_channel; layout.is_rotated(c); ++c) {
      const int64_t correct = layout.get_pair(c) * rotary.column_stride;
      const auto column = solve_index(sample_channel(rotation, c), {-width, 4 * width}, correct,
                                      [&](const Head& head, int64_t, int64_t index) {
                                        return rotate_channel(layout, head, c, read_angle(head, c, index));
                                      });
      if (!column) break;
      columns[c] = *column;
      if (changes.try_emplace(correct, *column).first->second == correct) changes[correct] = *column;
    }
    if (std::ssize(columns) < 2 * layout.pair_count) continue;
    rotation.test_model({.kind = layout_fault.kind.empty() ? "wrong-index" : layout_fault.kind,
                         .text = fmt::format("{}the {} read from the wrong column of the table{}",
                                             layout_fault.kind.empty() ? "" : layout_fault.text + "\n",
                                             moves_cos && moves_sin ? "cosine and sine are"
                                             : moves_cos            ? "cosine is"
                                                                    : "sine is",
                                             format_index_map("column", changes)),
                         .rank = Rank::fitted,
                         .parameter_count = layout.pair_count},
                        make_angle_model(layout, [&](const Head& head, int64_t c) {
                          return read_angle(head, c, columns.at(c));
                        }));
  }
}

// The angle per position that gives each sample's angle. NaN if there is none.
double solve_frequency(const IndexMap& positions, const std::function<Angle(int64_t token)>& get_angle) {
  constexpr double kMaxMeanError = 0.002;
  constexpr int64_t kMaxStepCount = 1 << 20;
  const int64_t step_count =
      std::min(32 * std::ranges::max(positions | std::views::values) + 1, kMaxStepCount);
  double minimum = kMaxMeanError * static_cast<double>(positions.size());
  double best = NAN;
  for (int64_t step = 0; step < 2 * step_count; ++step) {
    const double frequency = static_cast<double>(step) / static_cast<double>(step_count);
    double sum = 0;
    for (auto entry = positions.begin(); entry != positions.end() && sum < minimum; ++entry)
      sum += std::norm(std::polar(1.0, frequency * static_cast<double>(entry->second)) -
                       get_angle(entry->first));
    if (sum < minimum) std::tie(minimum, best) = std::pair(sum, frequency);
  }
  return best;
}

// Solves for the angle of each token and pair, for a kernel that computes it or has another table.
void test_free_angles(RotationTester& rotation, const PairLayout& layout, const Hypothesis& layout_fault) {
  constexpr size_t kMaxTokenCount = 32;
  std::map<int64_t, std::vector<Angle>> angles;  // by token and pair
  IndexMap positions;
  for (const Head& head : rotation.heads) {
    std::vector<Angle>& sums = angles.try_emplace(head.token, layout.pair_count).first->second;
    if (positions.size() < kMaxTokenCount) positions[head.token] = head.position;
    for (int64_t c = layout.first_channel; layout.is_rotated(c); ++c) {
      if (!layout.is_first_in_pair(c)) continue;
      const int64_t p = layout.get_partner(c);
      sums[layout.get_pair(c)] +=
          Angle(head.get_actual(c), head.get_actual(p)) * Angle(head.inputs[c], -head.inputs[p]);
    }
  }
  const auto get_angle = [&](int64_t token, int64_t pair) {
    return angles.at(token)[pair] / std::abs(angles.at(token)[pair]);
  };
  const HeadModel model = make_angle_model(
      layout, [&](const Head& head, int64_t c) { return get_angle(head.token, layout.get_pair(c)); });
  Hypothesis hypothesis{.kind = layout_fault.kind.empty() ? "wrong-angle" : layout_fault.kind,
                        .text = (layout_fault.kind.empty() ? "" : layout_fault.text + "\n") +
                                "each pair is rotated, but by another angle than the table's",
                        .rank = Rank::general,
                        .parameter_count = std::ssize(angles) * layout.pair_count,
                        .is_symptom = true};
  if (!rotation.evaluate_model(hypothesis, model)) return;
  for (const int64_t pair :
       std::set<int64_t>{0, rotation.layout.pair_count / 4, rotation.layout.pair_count / 2}) {
    if (pair >= layout.pair_count) break;
    const auto get_correct_angle = [&](int64_t token) {
      return rotation.get_angle(positions.at(token), pair);
    };
    const double correct = solve_frequency(positions, get_correct_angle);
    const double used = solve_frequency(positions, [&](int64_t token) { return get_angle(token, pair); });
    double error = 0;
    for (const auto& [token, position] : positions)
      error = std::fmax(error, std::abs(std::arg(get_angle(token, pair) / get_correct_angle(token))));
    const double largest_angle =
        correct * static_cast<double>(std::ranges::max(positions | std::views::values));
    hypothesis.text += fmt::format("\npair {} is off by up to {:.3g} radians", pair, error);
    if (error > 0.01 && error < get_ulp(DType::bf16, largest_angle))
      hypothesis.text += ", as if the position, the frequency or the angle were rounded to 16 bits";
    else if (std::abs(used / correct - 1) > 0.002)
      hypothesis.text += fmt::format(
          ": its frequency acts as {:.4g} times the table's {:.4g}; check the base, exponent and scaling",
          used / correct, correct);
  }
  rotation.test_model(hypothesis, model);
}

// The table is read by the other layout's pairs, which may lie past its row.
void test_layout(RotationTester& rotation, const PairLayout& layout, Hypothesis hypothesis) {
  const Rotary& rotary = rotation.rotary;
  const int64_t width = rotary.cos.get_dim(1);
  hypothesis.undefined_reason = "depend on what lies past the table's row";
  rotation.test_model(hypothesis, make_angle_model(layout, [&](const Head& head, int64_t c) {
                        return rotation.get_angle(head.position, layout.get_pair(c) % rotary.pair_count);
                      }));
  for (const auto& [stays_in_row, stride, sin_column] : std::views::cartesian_product(
           std::array{false, true}, std::array{width, width * layout.pair_count / rotary.pair_count},
           std::array{rotary.sin_column, rotary.sin_column > 0 ? layout.pair_count : 0})) {
    rotation.test_model(hypothesis, make_angle_model(layout, [&](const Head& head, int64_t c) {
                          const int64_t column = layout.get_pair(c) * rotary.column_stride;
                          if (stays_in_row && column + sin_column >= width) return Angle(NAN, NAN);
                          return rotation.read_angle(head.position * stride + column,
                                                     head.position * stride + column + sin_column);
                        }));
  }
}

std::vector<std::pair<PairLayout, Hypothesis>> list_layouts(const RotationTester& rotation) {
  const auto [pairing, pair_count, first_channel] = rotation.layout;
  const bool is_neox = pairing == Pairing::neox;
  std::vector<std::pair<PairLayout, Hypothesis>> layouts{
      {rotation.layout, {}},
      {{is_neox ? Pairing::interleaved : Pairing::neox, pair_count},
       {"rope-pairing-swapped",
        fmt::format("channels are paired as {}, and the call asks for {}", is_neox ? "interleaved" : "neox",
                    is_neox ? "neox" : "interleaved")}}};
  if (2 * pair_count < rotation.head_dim) {
    layouts.push_back(
        {{pairing, rotation.head_dim / 2},
         {"partial-rotary-ignored", fmt::format("all {} channels of a head are rotated, and rotary_dim is {}",
                                                rotation.head_dim, 2 * pair_count)}});
    layouts.push_back(
        {{pairing, pair_count, rotation.head_dim - 2 * pair_count},
         {"wrong-parameter", "the last channels of a head are rotated, not the first", Rank::parameter}});
  }
  for (const int64_t count : std::set<int64_t>{pair_count / 2, 2 * pair_count,
                                               static_cast<int64_t>(std::bit_floor<uint64_t>(pair_count))}) {
    if (count > 0 && count != pair_count && 2 * count < rotation.head_dim)
      layouts.push_back(
          {{pairing, count},
           {"wrong-parameter", fmt::format("rotary_dim acts as {}, and is {}", 2 * count, 2 * pair_count),
            Rank::parameter}});
  }
  return layouts;
}

// Faults whose outputs are undefined, so that only the location of the errors indicates them.
void check_error_pattern(RotationTester& rotation) {
  const MismatchContext& context = rotation.tester.context;
  const FailingSlice& first = *rotation.heads.front().slice;
  const ErrorCluster cluster(first);
  const auto overruns_table = [&](const ReportedFinding& finding) {
    return finding.kind == "out-of-bounds" && has_role(context, finding.buffer, TensorRole::table);
  };
  if (!rotation.layout.is_rotated(cluster.channels.back())) {
    if (context.launch != nullptr && std::ranges::any_of(context.launch->findings, overruns_table))
      rotation.tester.set_likely_cause(
          "partial-rotary-ignored",
          "channels past rotary_dim are changed, and the table is read past its row");
    return;
  }
  if (2 * rotation.layout.pair_count == rotation.head_dim ||
      2 * std::ssize(first.wrong_indices) < cluster.size() ||
      std::ssize(cluster.channels) < rotation.layout.pair_count)
    return;
  for (const int64_t per_wave : {2, 4, 8}) {
    std::vector<int64_t> later = make_indices(first.segment_count);
    std::erase_if(later, [&](int64_t head) { return head % per_wave == 0; });
    if (later != cluster.segments) continue;
    rotation.tester.set_likely_cause(
        "shuffle-inactive-lane",
        fmt::format("the first of every {} heads is right, and the others are wrong in just the rotated "
                    "channels\na shuffle in a branch that only the rotating lanes enter does that",
                    per_wave));
  }
}

}  // namespace

RotationTester::RotationTester(HypothesisTester& hypothesis_tester, const Rotary& table,
                               const std::vector<int64_t>& positions, DType activation_type)
    : tester(hypothesis_tester),
      rotary(table),
      layout{table.pairing, table.pair_count},
      head_dim(tester.context.get_failing_slices().front().channel_count),
      activation(activation_type) {
  for (const FailingSlice& slice : tester.context.get_failing_slices()) {
    if (!slice.is_rotated || !tester.context.violates_bound()) continue;
    head_indices_[&slice].assign(slice.actual.size() / head_dim, -1);
    for (const int64_t segment : slice.wrong_segments) {
      throw_if_cancelled();
      const int64_t token = slice.row_coordinates[slice.get_row(segment * head_dim)];
      Head head{&slice, segment * head_dim, token, positions.empty() ? 0 : positions[token], {}};
      for (int64_t c = 0; c < head_dim; ++c)
        head.inputs.push_back(static_cast<float>(slice.get_bound(head.first_index + c).value));
      // The inverse rotation of the correct values gives the rotation's input, whatever precedes it.
      for (int64_t c = 0; layout.is_rotated(c); ++c) {
        const double sign = layout.is_first_in_pair(c) ? 1 : -1;
        const Angle value(slice.get_bound(head.first_index + c).value,
                          sign * slice.get_bound(head.first_index + layout.get_partner(c)).value);
        const Angle angle = get_angle(head.position, layout.get_pair(c));
        head.inputs[c] = static_cast<float>((value.real() * angle.real() + value.imag() * angle.imag()) /
                                            std::norm(angle));
      }
      head_indices_[&slice][segment] = std::ssize(heads);
      heads.push_back(std::move(head));
    }
  }
}

Angle RotationTester::read_angle(int64_t cos_index, int64_t sin_index) const {
  if (std::min(cos_index, sin_index) < 0 || std::max(cos_index, sin_index) >= rotary.cos.size())
    return {NAN, NAN};
  return {rotary.cos.get_value(cos_index), rotary.sin.get_value(sin_index)};
}

Terms RotationTester::get_correct_terms(const Head& head, int64_t c) const {
  return rotate_channel(layout, head, c,
                        layout.is_rotated(c) ? get_angle(head.position, layout.get_pair(c)) : Angle());
}

std::optional<MatchResult> RotationTester::evaluate_model(Hypothesis hypothesis,
                                                          const HeadModel& model) const {
  // Each term is rounded up to four times.

  const double relative_error = 2 * std::max(get_ulp(activation, 1), 0x1p-20);
  hypothesis.needs_evidence = true;
  hypothesis.predictor = [&](const FailingSlice& slice, int64_t i, const CallPrediction&) {
    // Every output but V follows the rotated values.
    if (!slice.is_rotated) return slice.output == "value_cache" ? slice.get_bound(i) : make_unbounded();
    const int64_t head = head_indices_.at(&slice)[i / head_dim];
    if (head < 0) return make_unbounded();
    const auto [own, partner] = model(heads[head], i % head_dim);
    // The error of a fitted angle is not relative to its cosine or sine.
    const double fit_error =
        hypothesis.is_symptom
            ? std::abs(std::ranges::max(heads[head].inputs, {}, [](float x) { return std::abs(x); }))
            : 0;
    return make_bound_around(
        own + partner,
        relative_error * (std::abs(own) + std::abs(partner) + fit_error) + 2 * get_ulp(activation, 0),
        slice.actual.get_dtype());
  };
  return evaluate_hypothesis(tester.context, hypothesis);
}

void test_rotation(RotationTester& rotation) {
  if (rotation.heads.empty() || rotation.layout.pair_count == 0) return;
  const auto layouts = list_layouts(rotation);
  for (const auto& [layout, hypothesis] : layouts | std::views::drop(1))
    test_layout(rotation, layout, hypothesis);
  test_signs(rotation);
  test_partners(rotation);
  test_positions(rotation);
  for (const auto& [layout, hypothesis] : layouts) test_columns(rotation, layout, hypothesis);
  for (const auto& [layout, hypothesis] : layouts) {
    if (!rotation.selector.has_candidate()) test_free_angles(rotation, layout, hypothesis);
  }
  if (!rotation.selector.has_candidate()) check_error_pattern(rotation);
}

}  // namespace lanecheck::diagnosis
