#include "reference/ops/paged_attention/paging.h"

#include <cstring>
#include <ranges>
#include <utility>

#include "reference/error.h"
#include "reference/ops/common/batch_axes.h"

namespace lanecheck {
namespace {

// The ranges between the entries of a prefix sum.
std::vector<Range> read_prefix_sum(const InputReader& reader, const std::string& name, int64_t entry_count) {
  const Tensor prefix_sums = reader.read_input(name, kIndexTypes, {entry_count});
  require(prefix_sums.size() >= 2, "{} has {} entries; it must have at least 2", name, prefix_sums.size());
  require(prefix_sums.get_integer(0) == 0, "{} starts at {}; it must start at 0", name,
          prefix_sums.get_integer(0));
  std::vector<Range> ranges;
  for (int64_t i = 1; i < prefix_sums.size(); ++i) {
    ranges.push_back({prefix_sums.get_integer(i - 1), prefix_sums.get_integer(i)});
    require(ranges.back().end >= ranges.back().begin, "{} decreases from {} to {} at entry {}", name,
            ranges.back().begin, ranges.back().end, i);
  }
  return ranges;
}

void add_equal_sequences(int64_t new_token_count, Attention& attention) {
  for (int64_t token = 0; token < attention.token_count; token += new_token_count)
    attention.sequences.push_back({token / new_token_count, token, new_token_count, 0, {}});
}

// Decode interfaces other than ONNX Runtime's have no prefix sum: each row is a sequence.
void read_new_tokens(PagedAttention& paged, const InputReader& reader) {
  Attention& attention = paged.attention;
  const std::string name = "cumulative_sequence_length";
  const std::string& axes = paged.parameters.axes;
  if (!axes.empty()) {
    reader.require_absent({name}, "so is axes");
    return add_equal_sequences(get_axis_size(paged.get_inputs().at("query").get_shape(), axes, 't'),
                               attention);
  }
  if (!reader.has_input(name) && paged.get_forms().contains("unpaged"))
    return add_equal_sequences(attention.token_count, attention);
  if (!reader.has_input(name) && (reader.has_input("seq_lens") || reader.has_input("kv_indptr")))
    return add_equal_sequences(1, attention);
  const std::vector<Range> rows = read_prefix_sum(reader, name, kAnySize);
  require(rows.back().end == attention.token_count, "{} ends at {}, but query has {} tokens", name,
          rows.back().end, attention.token_count);
  for (const Range& token_range : rows)
    attention.sequences.push_back(
        {std::ssize(attention.sequences), token_range.begin, token_range.size(), 0, {}});
}

// Entries beyond a sequence's length are unspecified.
void read_pages(const std::string& name, const Tensor& table, int64_t first_entry, const Attention& attention,
                Sequence& sequence) {
  for (int64_t page = 0; page * attention.block_size < sequence.length; ++page) {
    const int64_t block = table.get_integer(first_entry + page);
    require(block >= -1 && block < attention.keys.layout.block_count,
            "{} gives block {} for page {} of sequence {}; it must be -1 or below the cache's {} blocks",
            name, block, page, sequence.index, attention.keys.layout.block_count);
    sequence.pages.push_back(block);
  }
}

void read_block_table(const InputReader& reader, Attention& attention) {
  reader.require_absent({"kv_indices", "kv_last_page_len"}, "kv_indptr is not");
  const bool includes_new_tokens = reader.has_input("seq_lens");
  if (includes_new_tokens) reader.require_absent({"past_seqlens"}, "so is seq_lens");
  const std::string name = includes_new_tokens ? "seq_lens" : "past_seqlens";
  const Tensor lengths = reader.read_input(name, kIndexTypes, {std::ssize(attention.sequences)});
  const Tensor table =
      reader.read_input("block_table", kIndexTypes, {std::ssize(attention.sequences), kAnySize});
  attention.capacity = table.get_dim(1) * attention.block_size;
  for (Sequence& sequence : attention.sequences) {
    const int64_t provided_length = lengths.get_integer(sequence.index);
    require(provided_length >= 0 && provided_length <= INT32_MAX, "{}[{}] is {}; it must be from 0 to {}",
            name, sequence.index, provided_length, INT32_MAX);
    sequence.length = provided_length + (includes_new_tokens ? 0 : sequence.new_token_count);
    require(sequence.length <= attention.capacity,
            "sequence {} has {} tokens, but a row of block_table maps only {}", sequence.index,
            sequence.length, attention.capacity);
    read_pages("block_table", table, sequence.index * table.get_dim(1), attention, sequence);
  }
}

bool has_slot_lists(const InputReader& reader, const Attention& attention) {
  return reader.has_input("kv_indptr") && !reader.has_input("kv_last_page_len") && attention.block_size == 1;
}

void read_page_lists(const InputReader& reader, Attention& attention) {
  reader.require_absent({"block_table", "past_seqlens", "seq_lens"}, "so is kv_indptr");
  const std::vector<Range> lists = read_prefix_sum(reader, "kv_indptr", std::ssize(attention.sequences) + 1);
  const Tensor indices = reader.read_input("kv_indices", kIndexTypes, {kAnySize});
  const Tensor last_lengths =
      has_slot_lists(reader, attention)
          ? Tensor()
          : reader.read_input("kv_last_page_len", kIndexTypes, {std::ssize(attention.sequences)});
  require(lists.back().end <= indices.size(), "kv_indptr ends at {}, past the {} entries of kv_indices",
          lists.back().end, indices.size());
  for (Sequence& sequence : attention.sequences) {
    const Range& list = lists[sequence.index];
    if (list.size() == 0) continue;
    const int64_t last_page_length = last_lengths ? last_lengths.get_integer(sequence.index) : 1;
    require(last_page_length >= 0 && last_page_length <= attention.block_size,
            "kv_last_page_len[{}] is {}; it must be from 0 to {}", sequence.index, last_page_length,
            attention.block_size);
    sequence.length = (list.size() - 1) * attention.block_size + last_page_length;
    attention.capacity = std::max(attention.capacity, list.size() * attention.block_size);
    read_pages("kv_indices", indices, list.begin, attention, sequence);
  }
}

// Each query token is a sequence of the slots that it selects. FlashMLA ignores those outside the cache.
void read_sparse_indices(const InputReader& reader, Attention& attention) {
  reader.require_absent({"block_table", "past_seqlens", "seq_lens", "kv_indptr", "kv_indices",
                         "kv_last_page_len", "cumulative_sequence_length", "key"},
                        "so is sparse_indices, which lists the slots of all keys");
  require(!attention.appends_rows(), "with sparse_indices, query must be (tokens, heads, D)");
  const Tensor indices = reader.read_input("sparse_indices", kIndexTypes);
  require(indices.get_rank() >= 2 && indices.size() > 0 &&
              indices.size() == attention.token_count * indices.get_dim(-1),
          "sparse_indices has shape {}; it must have one row for each of {} tokens, and not be empty",
          format_shape(indices.get_shape()), attention.token_count);
  add_equal_sequences(1, attention);
  attention.block_size = 1;
  attention.capacity = indices.get_dim(-1);
  for (int64_t i = 0; i < indices.size(); ++i) {
    const int64_t slot = indices.get_integer(i);
    if (slot < 0 || slot >= attention.keys.layout.count_slots()) continue;
    Sequence& sequence = attention.sequences[i / attention.capacity];
    sequence.pages.push_back(slot);
    ++sequence.length;
  }
}

// The rows of `key` that belong to each sequence.
std::vector<Range> read_key_ranges(const PagedAttention& paged, const InputReader& reader) {
  const Attention& attention = paged.attention;
  const int64_t batch_size = std::ssize(attention.sequences);
  const int64_t key_count = attention.keys.layout.count_slots();
  std::vector<Range> ranges;
  if (reader.has_input("cumulative_key_length")) {
    require(paged.parameters.axes.empty(), "cumulative_key_length is given, but so is axes");
    ranges = read_prefix_sum(reader, "cumulative_key_length", batch_size + 1);
    require(ranges.back().end <= key_count, "cumulative_key_length ends at {}, but key has {} tokens",
            ranges.back().end, key_count);
  } else if (reader.has_input("cumulative_sequence_length")) {
    require(key_count == attention.token_count,
            "key has {} tokens and query {}, so the call needs cumulative_key_length", key_count,
            attention.token_count);
    ranges = read_prefix_sum(reader, "cumulative_sequence_length", kAnySize);
  } else {
    for (int64_t first = 0; first < key_count; first += key_count / batch_size)
      ranges.push_back({first, first + key_count / batch_size});
  }
  return ranges;
}

void read_unpaged_sequences(PagedAttention& paged, const InputReader& reader) {
  Attention& attention = paged.attention;
  reader.require_absent({"kv_indices", "kv_last_page_len"}, "key_cache is not");
  const std::vector<Range> ranges = read_key_ranges(paged, reader);
  const Tensor lengths = reader.has_input("seq_lens")
                             ? reader.read_input("seq_lens", kIndexTypes, {std::ssize(ranges)})
                             : Tensor();
  for (const auto& [sequence, rows] : std::views::zip(attention.sequences, ranges)) {
    sequence.length = lengths ? lengths.get_integer(sequence.index) : rows.size();
    require(sequence.length >= 0 && sequence.length <= rows.size(),
            "seq_lens[{}] is {}; it must be from 0 to {}", sequence.index, sequence.length, rows.size());
    sequence.pages.assign_range(std::views::iota(rows.begin, rows.begin + sequence.length));
    attention.capacity = std::max(attention.capacity, rows.size());
  }
}

// SGLang's extend attends to the listed slots and then to the new rows, which it does not store. Both are
// copied to caches of their own.
void join_prefixes_and_new_rows(Attention& attention) {
  require(attention.keys.cache.get_dtype() == attention.activation,
          "key_cache has type {}; with key and without kv_last_page_len, it must be {}",
          get_name(attention.keys.cache.get_dtype()), get_name(attention.activation));
  std::vector<int64_t> prefix_slots;
  for (Sequence& sequence : attention.sequences) {
    for (int64_t& slot : sequence.pages) {
      if (slot < 0) continue;
      prefix_slots.push_back(slot);
      slot = attention.token_count + std::ssize(prefix_slots) - 1;
    }
    sequence.pages.append_range(
        std::views::iota(sequence.first_token, sequence.first_token + sequence.new_token_count));
    sequence.length += sequence.new_token_count;
    attention.capacity = std::max(attention.capacity, sequence.length);
  }
  for (KvCache* kv_cache : {&attention.keys, &attention.values}) {
    const Tensor prefixes = kv_cache->layout.make_footprint(prefix_slots).gather_elements(kv_cache->cache);
    const HeadRows rows = std::exchange(kv_cache->new_rows, {});
    kv_cache->layout = {PageOrder::token_major, attention.token_count + std::ssize(prefix_slots), 1,
                        attention.kv_head_count, rows.head_dim};
    kv_cache->cache = Tensor(attention.activation, kv_cache->layout.get_shape());
    const int64_t width = attention.kv_head_count * rows.head_dim;
    for (int64_t token = 0; token < attention.token_count; ++token)
      std::memcpy(kv_cache->cache.get_address(token * width),
                  rows.tensor.get_address(rows.get_flat_index(token, 0)),
                  count_storage_bytes(attention.activation, width));
    std::copy_n(prefixes.get_address(0), prefixes.get_byte_count(),
                kv_cache->cache.get_address(attention.token_count * width));
  }
}

void read_writes(const InputReader& reader, Attention& attention) {
  const bool is_mapped = reader.has_input("slot_mapping");
  const Tensor mapping =
      is_mapped ? reader.read_input("slot_mapping", kIndexTypes, {attention.token_count}) : Tensor();
  std::vector<int64_t> slots;
  for (const Sequence& sequence : attention.sequences) {
    require(sequence.new_token_count <= sequence.length,
            "sequence {} appends {} tokens, but has only {} in all", sequence.index, sequence.new_token_count,
            sequence.length);
    for (int64_t token = sequence.first_token; token < sequence.first_token + sequence.new_token_count;
         ++token) {
      const int64_t slot =
          is_mapped ? mapping.get_integer(token) : attention.get_slot(sequence, sequence.get_position(token));
      slots.push_back(slot < attention.keys.layout.count_slots() ? slot : -1);
    }
  }
  attention.writes =
      read_slot_writes(is_mapped ? "slot_mapping" : "the page table",
                       Tensor::make_from_integers(DType::int64, {attention.token_count}, slots),
                       attention.keys.layout.count_slots());
}

}  // namespace

void read_paging(PagedAttention& paged, const InputReader& reader) {
  Attention& attention = paged.attention;
  const bool is_unpaged = paged.get_forms().contains("unpaged");
  if (!is_unpaged) reader.require_absent({"cumulative_key_length"}, "so is key_cache");
  if (reader.has_input("sparse_indices")) {
    paged.add_form("sparse_indices");
    read_sparse_indices(reader, attention);
  } else if (read_new_tokens(paged, reader); is_unpaged) {
    read_unpaged_sequences(paged, reader);
  } else if (reader.has_input("kv_indptr")) {
    read_page_lists(reader, attention);
  } else {
    read_block_table(reader, attention);
  }
  if (has_slot_lists(reader, attention)) {
    paged.add_form(attention.appends_rows() ? "extend" : "slot_lists");
    if (attention.appends_rows()) join_prefixes_and_new_rows(attention);
  }
  if (attention.appends_rows()) {
    read_writes(reader, attention);
  } else {
    reader.require_absent({"slot_mapping"}, "there is no key or value to write");
  }
}

}  // namespace lanecheck
