#include "reference/ops/paged_attention/logit_bias.h"

#include <cmath>

#include "reference/error.h"

namespace lanecheck {
namespace {

// (B, H, queries, keys), whose leading axes may be 1 or absent. With `has_new_keys_only`, the columns are the
// sequence's new tokens, and a rank-3 table has no axis of heads.
LogitTable read_dense_table(const std::string& name, const Tensor& entries, LogitTable::Kind kind,
                            bool has_new_keys_only, const Attention& attention) {
  Shape shape = entries.get_shape();
  require(shape.size() >= 2 && shape.size() <= 4, "{} has shape {}; it must be (B, H, queries, keys)", name,
          format_shape(shape));
  if (has_new_keys_only && shape.size() == 3) shape.insert(shape.begin() + 1, 1);
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  require((shape[0] == 1 || shape[0] == std::ssize(attention.sequences)) &&
              (shape[1] == 1 || shape[1] == attention.q_head_count),
          "{} has shape {}; as (B, H, queries, keys), B must be 1 or {}, and H must be 1 or {}", name,
          format_shape(entries.get_shape()), attention.sequences.size(), attention.q_head_count);

  const int64_t head_size = shape[2] * shape[3];
  LogitTable table{kind, entries, shape[1] > 1 ? head_size : 0};
  for (const Sequence& sequence : attention.sequences) {
    const Range positions{has_new_keys_only ? sequence.length - sequence.new_token_count : 0,
                          sequence.length};
    require(sequence.new_token_count == 0 ||
                ((shape[2] >= sequence.new_token_count || shape[2] == 1) && shape[3] >= positions.size()),
            "{} has shape {}, but sequence {} needs {} rows of {} keys", name,
            format_shape(entries.get_shape()), sequence.index, sequence.new_token_count, positions.size());
    table.windows.push_back(
        {shape[0] > 1 ? sequence.index * shape[1] * head_size : 0, shape[2] > 1 ? shape[3] : 0, positions});
  }
  return table;
}

// Each sequence has (new tokens, length) entries, which start at an element: that of mask_indptr, or the
// next.
LogitTable read_flat_mask(const std::string& name, const InputReader& reader, LogitTable::Kind kind,
                          const Attention& attention) {
  const int64_t entries_per_element = kind == LogitTable::Kind::packed_mask ? 8 : 1;
  LogitTable table{kind, reader.read_input(name, {DType::uint8}, {kAnySize})};
  const Tensor offsets =
      reader.has_input("mask_indptr")
          ? reader.read_input("mask_indptr", kIndexTypes, {std::ssize(attention.sequences) + 1})
          : Tensor();
  int64_t end = 0;
  for (const Sequence& sequence : attention.sequences) {
    const int64_t begin = offsets ? offsets.get_integer(sequence.index) : end;
    const int64_t size =
        (sequence.new_token_count * sequence.length + entries_per_element - 1) / entries_per_element;
    require(begin >= 0 && begin <= table.entries.size() - size,
            "{} has {} elements, but sequence {} needs {} from index {}", name, table.entries.size(),
            sequence.index, size, begin);
    table.windows.push_back({begin * entries_per_element, sequence.length, {0, sequence.length}});
    end = begin + size;
  }
  return table;
}

}  // namespace

double Attention::get_alibi_slope(const Sequence& sequence, int64_t head) const {
  return alibi_slopes ? alibi_slopes.get_value((sequence.index * q_head_count + head) % alibi_slopes.size())
                      : 0;
}

double Attention::get_logit_bias(const Sequence& sequence, int64_t token, int64_t head,
                                 int64_t position) const {
  double bias = -get_alibi_slope(sequence, head) *
                static_cast<double>(std::abs(sequence.get_position(token) - position));
  for (const LogitTable& table : logit_tables) {
    const auto& [first_entry, row_stride, positions] = table.windows[sequence.index];
    if (position < positions.begin || position >= positions.end) continue;
    const int64_t index = first_entry + head * table.head_stride +
                          (token - sequence.first_token) * row_stride + position - positions.begin;
    if (table.kind == LogitTable::Kind::bias) {
      bias += table.entries.get_value(index);
    } else if ((table.kind == LogitTable::Kind::mask
                    ? table.entries.get_bits(index)
                    : table.entries.get_bits(index / 8) >> (index % 8) & 1) == 0) {
      return -INFINITY;
    }
  }
  return bias;
}

void read_logit_biases(PagedAttention& paged, const InputReader& reader) {
  using enum LogitTable::Kind;
  Attention& attention = paged.attention;
  bool has_flat_mask = false;
  for (const std::string name :
       {"alibi_slopes", "attention_bias", "qq_bias", "attention_mask", "packed_mask", "tree_mask"}) {
    if (!reader.has_input(name)) continue;
    reader.require_absent({"sparse_indices"}, fmt::format("so is {}, which needs the keys' positions", name));
    paged.add_form(name);
    const bool is_mask = name.ends_with("mask");
    const Tensor tensor =
        reader.read_input(name, is_mask ? DTypes{DType::uint8} : DTypes{attention.activation, DType::f32});
    if (name == "alibi_slopes") {
      require_shape(name, tensor,
                    tensor.get_rank() == 2 ? Shape{std::ssize(attention.sequences), attention.q_head_count}
                                           : Shape{attention.q_head_count});
      attention.alibi_slopes = tensor;
    } else if (name == "packed_mask" || (name == "attention_mask" && tensor.get_rank() == 1)) {
      has_flat_mask = true;
      attention.logit_tables.push_back(
          read_flat_mask(name, reader, name == "packed_mask" ? packed_mask : mask, attention));
    } else {
      attention.logit_tables.push_back(
          read_dense_table(name, tensor, is_mask ? mask : bias, !name.starts_with("attention"), attention));
    }
  }
  if (!has_flat_mask)
    reader.require_absent({"mask_indptr"}, "there is no packed_mask or attention_mask of rank 1");
}

}  // namespace lanecheck
