#include "reference/ops/common/rotary_inputs.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

#include "reference/error.h"

namespace lanecheck {
namespace {

// Otherwise a full-width table for the other pairing would be misread without an error.
void require_repeated_columns(const std::string& name, const Tensor& table, const Rotary& rotary,
                              const std::vector<int64_t>& positions) {
  const int64_t distance = rotary.pairing == Pairing::neox ? rotary.pair_count : 1;
  for (const int64_t position : positions) {
    for (int64_t pair = 0; pair < rotary.pair_count; ++pair) {
      const int64_t index = rotary.get_cos_index(position, pair);
      require(table.get_bits(index) == table.get_bits(index + distance),
              "{} has a column per channel, but row {} differs between the two channels of pair {}; check "
              "pairing and rotary_dim",
              name, position, pair);
    }
  }
}

Shape remove_unit_axes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// For each section and token, its flat index in a tensor that has one entry per token. The tensor may lack
// the axis of the sections or that of the batch, whose entries then repeat.
std::vector<int64_t> list_token_entries(const std::string& name, const Shape& shape, const Shape& token_shape,
                                        int64_t section_count) {
  const bool has_sections =
      section_count > 1 && shape.size() > token_shape.size() && shape.front() == section_count;
  const Shape entry_shape = remove_unit_axes({shape.begin() + (has_sections ? 1 : 0), shape.end()});
  require(
      entry_shape == remove_unit_axes(token_shape) || entry_shape == remove_unit_axes({token_shape.back()}),
      "{} has shape {}; it must be {}{}", name, format_shape(shape), format_shape(token_shape),
      section_count > 1 ? fmt::format(", after an axis of {} sections", section_count)
                        : ", unless mrope_section is given");
  const int64_t entry_count = count_elements(entry_shape);
  std::vector<int64_t> entries;
  for (int64_t section = 0; section < section_count; ++section) {
    for (int64_t token = 0; token < count_elements(token_shape); ++token)
      entries.push_back((has_sections ? section * entry_count : 0) + token % entry_count);
  }
  return entries;
}

// The section whose position rotates each pair.
std::vector<int64_t> assign_sections(const RotaryParameters& parameters, const std::vector<int64_t>& sizes,
                                     int64_t pair_count) {
  std::vector<int64_t> sections(pair_count);
  if (sizes.empty()) return sections;
  require(std::ranges::fold_left(sizes, int64_t{0}, std::plus()) == pair_count,
          "mrope_section is {}; its sum must be the number of rotated pairs, {}", parameters.mrope_section,
          pair_count);
  int64_t first_pair = sizes.front();
  for (int64_t section = 1; section < std::ssize(sizes); first_pair += sizes[section++]) {
    for (int64_t i = 0; i < sizes[section]; ++i) {
      const int64_t pair = parameters.mrope_interleaved ? section + i * std::ssize(sizes) : first_pair + i;
      if (pair < pair_count) sections[pair] = section;
    }
  }
  return sections;
}

// With its leading axes flattened.
Tensor view_as_table(const std::string& name, const Tensor& table, bool is_indexed) {
  require(table.get_rank() >= 2 && table.size() > 0 &&
              (!is_indexed || table.size() == table.get_dim(0) * table.get_dim(-1)),
          "{} has shape {}; it must be (positions, columns), and not empty", name,
          format_shape(table.get_shape()));
  return table.view_with_shape({table.size() / table.get_dim(-1), table.get_dim(-1)});
}

void require_valid_width(int64_t width, int64_t head_dim) {
  require(width > 0 && width % 2 == 0 && width <= head_dim,
          "rotary_dim is {}; it must be even, positive and at most the head size, {}", width, head_dim);
}

Rotary read_tables(const InputReader& reader, const RotaryParameters& parameters, DType activation,
                   int64_t head_dim) {
  const DTypes types = activation == DType::f32 ? DTypes{DType::f32} : DTypes{activation, DType::f32};
  const Pairing pairing = parse_pairing(parameters.pairing);
  const bool is_indexed = reader.has_input("positions");
  if (reader.has_input("cos_sin")) {
    reader.require_absent({"cos", "sin"}, "so is cos_sin");
    const Tensor table = view_as_table("cos_sin", reader.read_input("cos_sin", types), is_indexed);
    if (parameters.rotary_dim > 0) require_shape("cos_sin", table, {kAnySize, parameters.rotary_dim});
    require_valid_width(table.get_dim(1), head_dim);
    return Rotary::make_from_joint_table(pairing, table);
  }
  const int64_t width = parameters.rotary_dim > 0 ? parameters.rotary_dim : head_dim;
  require_valid_width(width, head_dim);
  const Tensor cos = reader.read_input("cos", types);
  Rotary rotary{
      pairing, width / 2, view_as_table("cos", cos, is_indexed),
      view_as_table("sin", reader.read_input("sin", {cos.get_dtype()}, cos.get_shape()), is_indexed)};
  const int64_t column_count = cos.get_dim(-1);
  require(column_count == rotary.pair_count || column_count == width,
          "cos has {} columns; with rotary_dim {} it must have {} or {}", column_count, width,
          rotary.pair_count, width);
  if (column_count == width && pairing == Pairing::interleaved) rotary.column_stride = 2;
  return rotary;
}

// `positions` has the tokens of each section in turn.
Rotary gather_section_rows(const Rotary& rotary, const std::vector<int64_t>& positions,
                           const std::vector<int64_t>& sections, int64_t token_count) {
  const Tensor table(rotary.cos.get_dtype(), {token_count, 2 * rotary.pair_count});
  const Rotary gathered = Rotary::make_from_joint_table(rotary.pairing, table);
  for (int64_t token = 0; token < token_count; ++token) {
    for (int64_t pair = 0; pair < rotary.pair_count; ++pair) {
      const int64_t position = positions[sections[pair] * token_count + token];
      table.set_bits(gathered.get_cos_index(token, pair),
                     rotary.cos.get_bits(rotary.get_cos_index(position, pair)));
      table.set_bits(gathered.get_sin_index(token, pair),
                     rotary.sin.get_bits(rotary.get_sin_index(position, pair)));
    }
  }
  return gathered;
}

Rotary compute_tables(const RotaryParameters& parameters, const std::vector<int64_t>& positions,
                      const std::vector<int64_t>& sections, int64_t token_count) {
  // Of sin.approx and cos.approx near 0, with the roundings of the gain and of these tables.
  constexpr double kFunctionError = 0x1p-20;
  const int64_t pair_count = std::ssize(sections);
  const Shape shape{token_count, pair_count};
  Rotary rotary{.pairing = parse_pairing(parameters.pairing),
                .pair_count = pair_count,
                .cos = Tensor(DType::f32, shape),
                .sin = Tensor(DType::f32, shape),
                .table_errors = Tensor(DType::f32, shape)};
  for (int64_t pair = 0; pair < pair_count; ++pair) {
    const double frequency = compute_frequency(parameters, pair, pair_count);
    const double frequency_error = compute_frequency_error(parameters, pair, pair_count);
    for (int64_t token = 0; token < token_count; ++token) {
      const auto position = static_cast<double>(positions[sections[pair] * token_count + token]);
      const auto store_value = [&](const Tensor& table, double value) {
        table.get_data<float>()[token * pair_count + pair] = static_cast<float>(parameters.rope_gain * value);
      };
      store_value(rotary.cos, std::cos(position * frequency));
      store_value(rotary.sin, std::sin(position * frequency));
      store_value(rotary.table_errors, kFunctionError + position * frequency_error);
    }
  }
  return rotary;
}

}  // namespace

ParameterTable<RotaryParameters> make_rotary_parameters() {
  ParameterTable<RotaryParameters> table{
      {&RotaryParameters::pairing, make_pairing_spec()},
      {&RotaryParameters::rotary_dim,
       ParameterSpec::make_integer("rotary_dim", 0, 0, 1 << 20,
                                   "rotated channels; 0 for all, or for the width of cos_sin")},
      {&RotaryParameters::mrope_section,
       ParameterSpec::make_choice("mrope_section", {},
                                  "the pairs that each row of positions rotates, as 16,24,24")},
      {&RotaryParameters::mrope_interleaved,
       ParameterSpec::make_flag("mrope_interleaved", false, "the sections' pairs alternate")}};
  table.append_range(make_angle_parameters("the base of the frequencies, if there are no tables"));
  return table;
}

std::vector<int64_t> parse_mrope_section(const std::string& text) {
  if (text.empty()) return {};
  std::string numbers = text;
  std::ranges::replace_if(
      numbers, [](char character) { return std::string_view(",[]()").contains(character); }, ' ');
  std::istringstream stream(numbers + ' ');
  std::vector<int64_t> sizes;
  for (uint16_t size = 0; stream >> size;) sizes.push_back(size);
  require(stream.eof() && sizes.size() >= 2,
          "mrope_section is {:?}; it must be two or more pair counts, such as 16,24,24", text);
  return sizes;
}

bool requests_rotation(const InputReader& reader, const RotaryParameters& parameters) {
  return reader.has_input("cos") || reader.has_input("sin") || reader.has_input("cos_sin") ||
         reader.has_input("positions") || get_default_angle_config() != parameters ||
         !parameters.mrope_section.empty() || parameters.mrope_interleaved;
}

Rotation read_rotation(ValidatedCall& call, const RotaryParameters& parameters, DType activation,
                       int64_t head_dim, const Shape& token_shape) {
  const InputReader reader(call);
  const std::vector<int64_t> section_sizes = parse_mrope_section(parameters.mrope_section);
  require(!parameters.mrope_interleaved || !section_sizes.empty(), "mrope_interleaved needs mrope_section");
  const int64_t section_count = std::max<int64_t>(std::ssize(section_sizes), 1);
  const int64_t token_count = count_elements(token_shape);
  if (section_count > 1) call.add_form("mrope");

  const auto read_token_positions = [&](int64_t row_count) {
    const Tensor tensor = reader.read_input("positions", kIndexTypes);
    std::vector<int64_t> positions =
        list_token_entries("positions", tensor.get_shape(), token_shape, section_count);
    const std::vector<int64_t> values = read_positions(tensor, row_count);
    for (int64_t& position : positions) position = values[position];
    return positions;
  };
  std::vector<int64_t> token_indices(token_count);
  std::ranges::iota(token_indices, 0);

  if (parameters.rope_theta != 0) {
    constexpr int64_t kMaxPositionCount = 1 << 24;  // which f32 holds exactly
    call.add_form("rope_theta");
    reader.require_absent({"cos", "sin", "cos_sin"}, "so is rope_theta");
    validate_angle_config(parameters);
    const int64_t width = parameters.rotary_dim > 0 ? parameters.rotary_dim : head_dim;
    require_valid_width(width, head_dim);
    return {compute_tables(parameters, read_token_positions(kMaxPositionCount),
                           assign_sections(parameters, section_sizes, width / 2), token_count),
            std::move(token_indices)};
  }
  require(get_default_angle_config() == parameters,
          "rope_type, rope_factor and the other parameters of the frequencies need rope_theta");

  const Rotary rotary = read_tables(reader, parameters, activation, head_dim);
  const std::string table_name = reader.has_input("cos_sin") ? "cos_sin" : "cos";
  const Shape& table_shape = call.get_inputs().at(table_name).get_shape();
  std::vector<int64_t> positions;
  if (reader.has_input("positions")) {
    positions = read_token_positions(rotary.cos.get_dim(0));
    if (table_shape.size() != 2 ||
        (token_shape.size() == 1 && section_count == 1 && call.get_inputs().at("positions").get_rank() != 1))
      call.add_form("unit_axes");
  } else {
    call.add_form("gathered_tables");
    positions = list_token_entries(
        fmt::format("input positions is missing, so {} needs a row per token; without its columns it",
                    table_name),
        {table_shape.begin(), table_shape.end() - 1}, token_shape, section_count);
  }
  if (table_name == "cos" && rotary.cos.get_dim(1) > rotary.pair_count) {
    require_repeated_columns("cos", rotary.cos, rotary, positions);
    require_repeated_columns("sin", rotary.sin, rotary, positions);
  }
  if (section_count == 1) return {rotary, std::move(positions)};
  return {gather_section_rows(rotary, positions,
                              assign_sections(parameters, section_sizes, rotary.pair_count), token_count),
          std::move(token_indices)};
}

}  // namespace lanecheck
