#include <doctest/doctest.h>

#include <cstring>

#include "reference/ops/paged_attention/spec.h"
#include "tests/paged_attention/support.h"

namespace lanecheck::test {
namespace {

// One sequence of a batch, moved into a pool of its own in which the pages run backwards.
Call extract_sequence(const Call& batch, const Attention& attention, const Sequence& sequence,
                      int64_t block_size) {
  const int64_t page_count = (sequence.length + block_size - 1) / block_size;
  const int64_t width = attention.kv_head_count * attention.head_dim;
  std::vector<int64_t> table(page_count);
  for (int64_t page = 0; page < page_count; ++page) table[page] = page_count - 1 - page;

  Call call = batch;
  for (const char* name : {"key_cache", "value_cache"}) {
    const Tensor& source = batch.inputs.at(name);
    const Tensor destination = call.inputs[name] =
        Tensor(source.get_dtype(), {page_count, block_size, attention.kv_head_count, attention.head_dim});
    for (int64_t position = 0; position < sequence.length; ++position) {
      std::memcpy(destination.get_address(
                      (table[position / block_size] * block_size + position % block_size) * width),
                  source.get_address(attention.get_slot(sequence, position) * width),
                  width * source.get_element_size());
    }
  }
  const Tensor query = call.inputs["query"] =
      Tensor(attention.activation, {sequence.new_token_count, attention.q_head_count, attention.head_dim});
  std::memcpy(query.get_address(0),
              attention.query.tensor.get_address(attention.query.get_flat_index(sequence.first_token, 0)),
              query.get_byte_count());
  call.inputs["block_table"] = Tensor::make_from_integers(DType::int32, {1, page_count}, table);
  call.inputs["cumulative_sequence_length"] =
      Tensor::make_from_integers(DType::int32, {2}, {0, sequence.new_token_count});
  call.inputs["past_seqlens"] =
      Tensor::make_from_integers(DType::int32, {1}, {sequence.length - sequence.new_token_count});
  return call;
}

bool has_same_bits(const Tensor& part, const Tensor& full, int64_t first) {
  REQUIRE_MESSAGE((part.size() > 0 && first + part.size() <= full.size()), "a kernel rejected the call");
  return std::memcmp(part.get_address(0), full.get_address(first), part.get_byte_count()) == 0;
}

TEST_CASE("a kernel gives a sequence the same bits alone and in a batch, for pages of 16, 128 and 256") {
  for (const char* settings : {"q_heads=6 kv_heads=1 context=4500",
                               "q_heads=8 kv_heads=2 head_dim=96 context=900 "
                               "tokens=3 window=500 sinks=1 dtype=bf16 cache_dtype=int8"}) {
    const Call batch =
        make_test_call(fmt::format("batch=3 lengths=ragged form=cached block_size=32 {}", settings));
    const PagedAttention validated_call = validate_paged_attention(batch, find_target("sm90"));
    const Attention& attention = validated_call.attention;
    for (const std::string kernel : {"xqa", "flash", "portable"}) {
      const Tensor batch_output = run_in_emulator(batch, {{"kernel", kernel}}).output;
      for (const Sequence& sequence : attention.sequences) {
        for (const int64_t block_size : {16, 128, 256}) {
          INFO(settings, ": ", kernel, ", sequence ", sequence.index, ", pages of ", block_size);
          CHECK(has_same_bits(
              run_in_emulator(extract_sequence(batch, attention, sequence, block_size), {{"kernel", kernel}})
                  .output,
              batch_output, attention.query.get_flat_index(sequence.first_token, 0)));
        }
      }
    }
  }
}

TEST_CASE("the number of splits changes no bit") {
  const Call call = make_test_call("q_heads=6 kv_heads=1 head_dim=64 batch=3 context=9000 lengths=ragged");
  for (const std::string kernel : {"xqa", "portable"}) {
    const Tensor unsplit = run_in_emulator(call, {{"kernel", kernel}, {"splits", int64_t{1}}}).output;
    for (const int64_t split_count : {2, 3, 11, 33, 300}) {
      INFO(kernel, ", ", split_count, " splits");
      CHECK(has_same_bits(run_in_emulator(call, {{"kernel", kernel}, {"splits", split_count}}).output,
                          unsplit, 0));
    }
  }
}

TEST_CASE("rows with many splits in a batch give the same bits as when no row is shared") {
  for (const char* settings : {"batch=8 context=9000", "batch=8 context=12000 tokens=2"}) {
    const Call call =
        make_test_call(fmt::format("q_heads=2 kv_heads=1 head_dim=64 lengths=one_long {}", settings));
    const Tensor unsplit = run_in_emulator(call, {{"kernel", "xqa"}, {"splits", int64_t{1}}}).output;
    for (const int64_t split_count : {15, 16, 32}) {
      INFO(settings, ", ", split_count, " splits");
      CHECK(has_same_bits(run_in_emulator(call, {{"kernel", "xqa"}, {"splits", split_count}}).output, unsplit,
                          0));
    }
  }
}

TEST_CASE("portable gives the same bits at both wave sizes") {
  const Call call =
      make_test_call("head_dim=96 batch=2 context=600 tokens=2 qk_norm=1 rotary_dim=48 softcap=3");
  const Tensor wave32_output = run_in_emulator(call, {{"kernel", "portable"}}, "sm90").output;
  CHECK(has_same_bits(run_in_emulator(call, {}, "gfx942").output, wave32_output, 0));
}

}  // namespace
}  // namespace lanecheck::test
