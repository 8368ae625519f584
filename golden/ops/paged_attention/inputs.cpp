#include "golden/ops/paged_attention/inputs.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "golden/inputs/angles.h"
#include "golden/inputs/cache_pool.h"
#include "golden/inputs/forms.h"
#include "golden/inputs/values.h"
#include "golden/ops/paged_attention/batch.h"
#include "golden/ops/paged_attention/conventions.h"
#include "golden/ops/paged_attention/forms.h"
#include "reference/numerics/convert.h"

namespace lanecheck::attention_cases {
namespace {

// The rows of the query and the pages of the pool that belong to one sequence.
struct AllocatedSequence {
  SequenceSize size;
  int64_t first_token;
  std::vector<int64_t> pages;  // including those that the table leaves unmapped

  int64_t get_past_length() const { return size.length - size.new_token_count; }
};

// The keys or the values.
struct KvTensors {
  Tensor cache;
  Tensor new_rows;  // (tokens, kv_heads, D)
  Tensor scales;    // of a quantised cache
};

class CallBuilder {
 public:
  CallBuilder(const AttentionConfig& config, InputSeed input_seed)
      : config_(config),
        input_seed_(input_seed),
        batch_(config),
        dtype_(config.dtype),
        cache_type_(config.cache_dtype),
        q_head_count_(config.q_heads),
        kv_head_count_(config.kv_heads),
        head_dim_(config.head_dim),
        block_size_(config.block_size),
        data_(config.data),
        form_(config.form),
        pool_(PagePool::make_pool(config.pool, batch_.count_pages(block_size_) + 2,
                                  block_size_ * kv_head_count_ * head_dim_)),
        layout_{get_page_order(is_tiled(config) ? "hnd" : config.layout, CacheRole::key), pool_.block_count,
                block_size_, kv_head_count_, head_dim_} {}

  Call build_call() {
    allocate_sequences();
    const float query_deviation = data_ == "flat" ? 0.0F : data_ == "peaked" ? 6.0F : get_new_row_deviation();
    query_ = make_normal_tensor(make_random("query"), dtype_,
                                {batch_.count_new_tokens(), q_head_count_, head_dim_}, query_deviation);
    keys_ = make_kv_tensors("k", config_.k_scale, config_.k_quant, 0, get_new_row_deviation());
    values_ = make_kv_tensors("v", config_.v_scale, config_.v_quant, data_ == "same_signed" ? 3.0F : 0.0F, 1);
    if (data_ == "codes") use_every_code();
    for (const AllocatedSequence& sequence : sequences_) {
      if (sequence.size.new_token_count == 0 || sequence.size.length == 0) continue;
      if (data_ == "edges") insert_dominant_keys(sequence);
      if (data_ == "specials") insert_visible_specials(sequence);
    }
    if (config_.poison) poison_masked_slots();

    add_rows();
    add_paging();
    add_options();
    apply_conventions(config_, input_seed_, pool_, call_);
    return call_;
  }

 private:
  Random make_random(std::string_view stream) const { return {input_seed_.seed, stream}; }
  bool is_quantized() const { return cache_type_ != dtype_; }
  bool has_new_rows() const { return appends_rows(config_); }

  // With data=near_eps, any error in qk_norm_epsilon changes the normalised Q and K by a similar factor.
  float get_new_row_deviation() const {
    return data_ == "near_eps" ? std::sqrt(static_cast<float>(config_.eps)) : 1.0F;
  }

  int64_t get_window_start(int64_t position) const {
    return config_.window > 0 ? std::max<int64_t>(position + 1 - config_.window, 0) : 0;
  }

  int64_t get_slot(const AllocatedSequence& sequence, int64_t position) const {
    return sequence.pages[position / block_size_] * block_size_ + position % block_size_;
  }

  // Page 0 is unused by default, because a faulty kernel typically reads it.
  void allocate_sequences() {
    const std::vector<int64_t> order =
        make_random("pages").draw_sample(std::ssize(pool_.pages) - 1, batch_.count_pages(block_size_));
    auto next = order.begin();
    int64_t token = 0;
    for (const SequenceSize& sequence_size :
         (input_seed_.is_priming ? batch_.make_priming_batch() : batch_).sequences) {
      AllocatedSequence& sequence = sequences_.emplace_back(AllocatedSequence{sequence_size, token, {}});
      while (std::ssize(sequence.pages) * block_size_ < sequence_size.length)
        sequence.pages.push_back(pool_.pages[1 + *next++]);
      token += sequence_size.new_token_count;
    }
    if (config_.page_0 && !sequences_.front().pages.empty()) sequences_.front().pages.front() = 0;
  }

  KvTensors make_kv_tensors(const std::string& prefix, double mean_scale, const std::string& quant_type,
                            float mean, float new_row_deviation) const {
    KvTensors tensors{
        pool_.make_tensor(cache_type_, layout_.get_shape()),
        make_normal_tensor(make_random(prefix), dtype_,
                           {batch_.count_new_tokens(), kv_head_count_, head_dim_}, new_row_deviation, mean),
        {}};
    const float scale = is_quantized() ? static_cast<float>(mean_scale) : 1.0F;
    fill_normal(tensors.cache, make_random(prefix + "_cache"), 1 / scale, mean / scale);
    if (!is_quantized()) return tensors;

    const bool is_per_channel = quant_type == "per_channel";
    std::vector<float> scales(is_per_channel ? kv_head_count_ * head_dim_ : 1,
                              input_seed_.is_priming ? 3 * scale : scale);
    if (is_per_channel) {
      Random draws = make_random(prefix + "_scale");
      for (float& channel_scale : scales)
        channel_scale *= static_cast<float>(512 + draws.draw_below(1024)) / 1024;
      scales[draws.draw_below(std::ssize(scales))] = 0;
    }
    tensors.scales = Tensor::make_from_floats(
        DType::f32, is_per_channel ? Shape{kv_head_count_, 1, head_dim_} : Shape{1}, scales);
    return tensors;
  }

  // Sets one channel of a position in the cache and, for a new token, in the new rows too.
  void set_element(const KvTensors& tensors, const AllocatedSequence& sequence, int64_t position,
                   int64_t kv_head, int64_t channel, float value) const {
    const int64_t column = kv_head * head_dim_ + channel;
    if (position >= sequence.get_past_length()) {
      const int64_t token = sequence.first_token + position - sequence.get_past_length();
      tensors.new_rows.set_bits(token * kv_head_count_ * head_dim_ + column, narrow_bits(dtype_, value));
    }
    const float scale = is_quantized() ? tensors.scales.get_data<float>()[column % tensors.scales.size()] : 1;
    tensors.cache.set_bits(
        layout_.get_slot_offset(get_slot(sequence, position)) + layout_.get_channel_offset(kv_head, channel),
        narrow_bits(cache_type_, scale == 0 ? 0 : value / scale,
                    is_quantized() ? Overflow::saturate : Overflow::ieee));
  }

  // Gives each head of the last token a key whose weight exceeds the sum of all others, at an end of its
  // visible range or next to a boundary between pages, leaves or the kernels' chunks.
  void insert_dominant_keys(const AllocatedSequence& sequence) const {
    const int64_t token = sequence.first_token + sequence.size.new_token_count - 1;
    const Range visible{get_window_start(sequence.size.length - 1), sequence.size.length};
    const int64_t origin = visible.begin / 64 * 64;
    const int64_t leaves = (visible.end - origin + 63) / 64;
    const std::array<int64_t, 4> periods{block_size_, 64, (leaves + 63) / 64 * 64,
                                         std::max<int64_t>((leaves + 31) / 32, 4) * 64};
    const float logit = 0.7F * static_cast<float>(std::bit_width<uint64_t>(visible.size())) + 3;
    Random draws(input_seed_.seed + token, "edges");
    for (int64_t head = 0; head < q_head_count_; ++head) {
      const int64_t kind = (head + token) % 6;
      int64_t position = kind == 4 ? visible.begin : visible.end - 1;
      if (kind < 4) {
        const int64_t start = kind == 0 ? 0 : origin;
        position = start +
                   (visible.begin + draws.draw_below(visible.size()) - start) / periods[kind] * periods[kind];
        position = std::max(position - draws.draw_below(2), visible.begin);
      }
      for (int64_t channel = 0; channel < head_dim_; ++channel) {
        const auto q =
            static_cast<float>(query_.get_value((token * q_head_count_ + head) * head_dim_ + channel));
        set_element(keys_, sequence, position, head / (q_head_count_ / kv_head_count_), channel,
                    q * logit / std::sqrt(static_cast<float>(head_dim_)));
      }
    }
  }

  // In rows that are visible to only some tokens of a step: the last row, and the first of the first token's
  // window.
  void insert_visible_specials(const AllocatedSequence& sequence) const {
    const int64_t first = get_window_start(std::max<int64_t>(sequence.get_past_length(), 0));
    set_element(values_, sequence, sequence.size.length - 1, 0, 1, NAN);
    set_element(values_, sequence, sequence.size.length - 1, 0, 2, -INFINITY);
    set_element(values_, sequence, first, 0, head_dim_ - 1, INFINITY);
    if (kv_head_count_ > 1)
      set_element(keys_, sequence, sequence.size.length - 1, kv_head_count_ - 1, 3, NAN);
  }

  // The V cache contains every finite code, and the new rows of V quantise to codes and to the midpoints
  // between them.
  void use_every_code() const {
    for (const Range& range : values_.cache.get_resident_ranges()) {
      for (int64_t i = range.begin; i < range.end; ++i) {
        const uint32_t code = (i + i / 251) % 256;
        values_.cache.set_bits(i, std::isfinite(widen_bits(cache_type_, code)) ? code : 0);
      }
    }
    const auto scale = static_cast<float>(config_.v_scale);
    Random draws = make_random("codes");
    if (is_fp8(cache_type_)) return fill_fp8_edges(values_.new_rows, draws, cache_type_, scale);
    for (int64_t i = 0; i < values_.new_rows.size(); ++i)
      values_.new_rows.set_bits(
          i, narrow_bits(dtype_, static_cast<float>(draws.draw_below(600) - 300) / 2 * scale));
  }

  void poison_masked_slots() const {
    std::map<int64_t, Range> visible_rows;  // by page
    for (const AllocatedSequence& sequence : sequences_) {
      if (sequence.size.new_token_count == 0) continue;
      const int64_t begin = get_window_start(sequence.get_past_length());
      for (int64_t i = 0; i < std::ssize(sequence.pages); ++i)
        visible_rows[sequence.pages[i]] = {begin - i * block_size_, sequence.size.length - i * block_size_};
    }
    // In INT8 these saturate to the extreme codes.
    const std::array<float, 4> kinds{NAN, INFINITY, NAN, -INFINITY};
    const Tensor poison(cache_type_, {head_dim_});
    for (int64_t i = 0; i < head_dim_; ++i) poison.set_bits(i, narrow_bits(cache_type_, kinds[i % 4]));

    for (const int64_t page : pool_.pages) {
      const Range visible = visible_rows.contains(page) ? visible_rows.at(page) : Range{0, 0};
      for (int64_t row = 0; row < block_size_; ++row) {
        for (int64_t head = 0; (row < visible.begin || row >= visible.end) && head < kv_head_count_; ++head) {
          const int64_t index =
              layout_.get_slot_offset(page * block_size_ + row) + layout_.get_channel_offset(head, 0);
          for (const KvTensors* tensors : {&keys_, &values_})
            std::memcpy(tensors->cache.get_address(index), poison.get_address(0), poison.get_byte_count());
        }
      }
    }
  }

  void add_rows() {
    Tensors& inputs = call_.inputs;
    inputs["key_cache"] = keys_.cache;
    inputs["value_cache"] = values_.cache;
    const int64_t token_count = batch_.count_new_tokens();
    const std::vector<std::pair<const char*, Tensor>> parts{
        {"query", query_}, {"key", keys_.new_rows}, {"value", values_.new_rows}};
    if (!has_new_rows()) {
      inputs["query"] = query_;
    } else if (form_ == "packed") {
      std::byte* destination =
          (inputs["query"] = Tensor(dtype_, {token_count, (q_head_count_ + 2 * kv_head_count_) * head_dim_}))
              .get_address(0);
      for (int64_t token = 0; token < token_count; ++token) {
        for (const auto& [name, rows] : parts)
          destination = std::copy_n(rows.get_address(token * rows.size() / token_count),
                                    rows.get_byte_count() / token_count, destination);
      }
    } else {
      for (const auto& [name, rows] : parts)
        inputs[name] =
            form_ == "heads" ? rows : rows.view_with_shape({token_count, rows.size() / token_count});
    }
  }

  bool is_unmapped(const AllocatedSequence& sequence, int64_t page) const {
    if (config_.unmapped == "evicted")
      return (page + 1) * block_size_ <= get_window_start(sequence.get_past_length());
    return config_.unmapped == "some" && (page + sequence.first_token) % 3 == 1;
  }

  void add_paging() {
    const int64_t batch = std::ssize(sequences_);
    const int64_t width = (batch_.get_max_length() + block_size_ - 1) / block_size_ + config_.spare_pages;
    const bool counts_new_tokens = form_ == "seq_lens" || config_.paging != "by_form";
    std::vector<int64_t> table(batch * width, config_.poison ? kInvalidPage : 0);
    std::vector<int64_t> first_tokens;
    std::vector<int64_t> lengths;
    std::vector<int64_t> slots;
    for (const AllocatedSequence& sequence : sequences_) {
      for (int64_t page = 0; page < std::ssize(sequence.pages); ++page)
        table[std::ssize(lengths) * width + page] = is_unmapped(sequence, page) ? -1 : sequence.pages[page];
      first_tokens.push_back(sequence.first_token);
      lengths.push_back(counts_new_tokens ? sequence.size.length : sequence.get_past_length());
      for (int64_t position = sequence.get_past_length(); has_new_rows() && position < sequence.size.length;
           ++position)
        slots.push_back(get_slot(sequence, position));
    }
    first_tokens.push_back(batch_.count_new_tokens());

    Tensors& inputs = call_.inputs;
    inputs["block_table"] = Tensor::make_from_integers(DType::int32, {batch, width}, table);
    inputs[counts_new_tokens ? "seq_lens" : "past_seqlens"] =
        Tensor::make_from_integers(DType::int32, {batch}, lengths);
    if (form_ != "seq_lens" || config_.tokens > 1 || batch_.count_new_tokens() != batch)
      inputs["cumulative_sequence_length"] =
          Tensor::make_from_integers(DType::int32, {batch + 1}, first_tokens);
    if (config_.metadata != 0) {
      std::vector<int64_t> entries{batch_.get_max_new_tokens(), batch_.get_max_length()};
      // A graph captures this lower bound, so it must also hold for the priming call.
      if (config_.metadata == 2) entries.push_back(batch_.make_priming_batch().get_max_length());
      inputs["attention_metadata"] = Tensor::make_from_integers(DType::int32, {std::ssize(entries)}, entries);
    }
    if (config_.slots == "table") return;
    if (config_.slots == "reversed") std::ranges::reverse(slots);
    // A write is dropped both below and above the pool.
    for (size_t token = 0; config_.slots == "padded" && token < slots.size(); token += 3)
      slots[token] = token % 2 == 0 ? -1 : layout_.count_slots();
    inputs["slot_mapping"] = Tensor::make_from_integers(DType::int32, {batch_.count_new_tokens()}, slots);
  }

  void add_options() {
    Tensors& inputs = call_.inputs;
    call_.params = {{"num_heads", q_head_count_},
                    {"kv_num_heads", kv_head_count_},
                    {"layout", config_.layout},
                    {"scale", config_.scale},
                    {"softcap", config_.softcap},
                    {"local_window_size", config_.window},
                    {"is_causal", int64_t{config_.causal}},
                    {"lse_base", config_.lse_base}};
    if (is_quantized()) {
      inputs["k_scale"] = keys_.scales;
      inputs["v_scale"] = values_.scales;
      call_.params.insert({{"k_quant_type", config_.k_quant}, {"v_quant_type", config_.v_quant}});
    }
    if (config_.sinks)
      inputs["head_sink"] =
          make_normal_tensor(make_random("head_sink"), config_.sink_dtype, {q_head_count_}, 3, 3);
    if (config_.qk_norm) {
      call_.params["qk_norm_epsilon"] = config_.eps;
      for (const char* name : {"q_norm_weight", "k_norm_weight"})
        inputs[name] = make_normal_tensor(make_random(name), dtype_, {head_dim_}, 0.25F, 1);
    }
    if (const int64_t pair_count = config_.rotary_dim / 2; pair_count > 0) {
      const Angles angles = make_angles(config_, input_seed_.seed, batch_.get_max_length(), pair_count);
      inputs["cos_cache"] =
          Tensor::make_from_floats(dtype_, {batch_.get_max_length(), pair_count}, angles.cos);
      inputs["sin_cache"] =
          Tensor::make_from_floats(dtype_, {batch_.get_max_length(), pair_count}, angles.sin);
      call_.params.insert({{"do_rotary", int64_t{1}},
                           {"rotary_interleaved", int64_t{config_.pairing == "interleaved"}},
                           {"rotary_offset", config_.rotary_offset}});
    }
  }

  const AttentionConfig& config_;
  InputSeed input_seed_;
  Batch batch_;  // fixes the shapes, which a priming call shares
  DType dtype_;
  DType cache_type_;
  int64_t q_head_count_;
  int64_t kv_head_count_;
  int64_t head_dim_;
  int64_t block_size_;
  std::string data_;
  std::string form_;
  PagePool pool_;
  CacheLayout layout_;
  std::vector<AllocatedSequence> sequences_;
  Tensor query_;
  KvTensors keys_;
  KvTensors values_;
  Call call_;
};

}  // namespace

bool appends_rows(const AttentionConfig& config) {
  return config.form != "cached" && config.form != "seq_lens";
}

Call make_call(const AttentionConfig& config, InputSeed input_seed) {
  Call call = CallBuilder(get_main_form_config(config), input_seed).build_call();
  apply_forms(config, input_seed, call);
  return call;
}

}  // namespace lanecheck::attention_cases
