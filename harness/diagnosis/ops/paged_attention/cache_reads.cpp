#include <fmt/ranges.h>

#include "harness/diagnosis/clusters.h"
#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "harness/diagnosis/ops/common/paging.h"
#include "harness/diagnosis/ops/paged_attention/rows.h"
#include "harness/text_format.h"
#include "reference/numerics/convert.h"

namespace lanecheck::diagnosis::attention {
namespace {

void test_loader(RowTester& tester, const Hypothesis& hypothesis, RowLoader loader) {
  if (tester.needs_search())
    tester.test_change(hypothesis, [&](Row& row) { row = loader.load_row(row.token, row.head); });
}

// Each fault may apply to K, to V or to both.
void test_dequantization(RowTester& tester, bool has_keys, bool has_values) {
  const DType dtype = tester.attention.keys.cache.get_dtype();
  const std::string scales = has_keys && has_values ? "k_scale and v_scale are"
                             : has_keys             ? "k_scale is"
                                                    : "v_scale is";
  const std::string caches = has_keys && has_values ? "the caches are"
                             : has_keys             ? "key_cache is"
                                                    : "value_cache is";
  const auto test_edit = [&](const Hypothesis& hypothesis,
                             const std::function<void(KvCache&, const KvCache& other)>& edit) {
    test_loader(tester, hypothesis, RowLoader(tester.attention, [&](Attention& attention) {
                  if (has_keys) edit(attention.keys, tester.attention.values);
                  if (has_values) edit(attention.values, tester.attention.keys);
                }));
  };
  for (const DType other : list_types_of_same_width(dtype)) {
    test_edit(
        {.kind = get_type_fault_kind(dtype, other),
         .text = fmt::format("{} read as {}, and the type is {}", caches, get_name(other), get_name(dtype))},
        [&](KvCache& cache, const KvCache&) { cache.cache = cache.cache.view_with_dtype(other); });
  }
  if (!tester.attention.is_quantized()) return;
  for (const ScaleFault& fault : kScaleFaults) {
    test_edit({"kv-scale-miscounted", fmt::format("{} {} when the cache is read", scales, fault.description)},
              [&](KvCache& cache, const KvCache&) {
                cache.scales.values = pow_scales(cache.scales.values, fault.power);
              });
  }
  if (tester.attention.value_dim == tester.attention.head_dim)
    test_edit({"wrong-parameter", scales + " replaced by the other cache's scale", Rank::parameter},
              [](KvCache& cache, const KvCache& other) { cache.scales = other.scales; });
  const auto min_normal = static_cast<float>(is_float(dtype) ? get_ulp(dtype, 0) / get_ulp(dtype, 1) : 0);
  const auto test_decoder = [&](const char* text, const Decoder& decode_subnormal) {
    const Decoder decoder = [&](float code) {
      return std::abs(code) < min_normal ? decode_subnormal(code) : code;
    };
    test_loader(
        tester, {"wrong-conversion", fmt::format("{} decoded with {}", caches, text), Rank::parameter},
        RowLoader(tester.attention, {}, has_keys ? decoder : nullptr, has_values ? decoder : nullptr));
  };
  test_decoder("subnormal codes flushed to zero", [](float) { return 0.0F; });
  test_decoder("subnormal codes at half their value", [](float code) { return code / 2; });
  test_decoder("an implicit leading 1 in subnormal codes",
               [&](float code) { return code == 0 ? 0 : (code + std::copysign(min_normal, code)) / 2; });
  test_decoder("an implicit leading 1 in subnormal codes and zero",
               [&](float code) { return (code + std::copysign(min_normal, code)) / 2; });
}

void test_page_maps(RowTester& tester) {
  const Attention& original = tester.attention;
  const auto test_map =
      [&](const Hypothesis& hypothesis,
          const std::function<int64_t(const std::vector<int64_t>& pages, int64_t page)>& get_block) {
        test_loader(tester, hypothesis, RowLoader(original, [&](Attention& attention) {
                      for (const Sequence& sequence : original.sequences) {
                        for (int64_t page = 0; page < std::ssize(sequence.pages); ++page) {
                          if (sequence.pages[page] >= 0)
                            attention.sequences[sequence.index].pages[page] = get_block(sequence.pages, page);
                        }
                      }
                    }));
      };
  for (const PageLimit& limit :
       list_page_limits(original.keys.layout, count_storage_bytes(original.keys.cache.get_dtype(), 1))) {
    test_map({"cache-offset-overflow", fmt::format("the offset into the cache overflows at {}, which is page "
                                                   "{}\npages from there on are read from the start",
                                                   limit.description, limit.page)},
             [&](const auto& pages, int64_t page) { return pages[page] % limit.page; });
  }
  test_map({"permuted", "the table is ignored, and page i is read from block i", Rank::parameter},
           [](const auto&, int64_t page) { return page; });
  test_map({"permuted", "a sequence's pages are taken to follow its first", Rank::parameter},
           [](const auto& pages, int64_t page) { return pages[0] + page; });
  for (const int64_t count : {2, 4, 8}) {
    test_map(
        {"permuted",
         fmt::format("one entry of the block table is read for {} pages, as if their blocks were adjacent",
                     count),
         Rank::parameter},
        [&](const auto& pages, int64_t page) { return pages[page / count * count] + page % count; });
  }
}

// Solves for the KV head of each query head.
void test_head_map(RowTester& tester) {
  const Attention& attention = tester.attention;
  IndexMap kv_heads;
  std::vector<std::string> examples;
  for (const ObservedRow& row : tester.rows) {
    if (kv_heads.contains(row.head) || !row.actual.allFinite() || row.visible.size() <= 0) continue;
    std::pair<double, int64_t> best{(row.actual - row.expected).square().sum() / 4, -1};
    for (int64_t kv_head = 0; kv_head < attention.kv_head_count; ++kv_head)
      best = std::min(
          best,
          {std::fmin((tester.loader.load_row(row.token, row.head, kv_head).compute_output() - row.actual)
                         .square()
                         .sum(),
                     INFINITY),
           kv_head});
    if (best.second < 0) return;
    kv_heads[row.head] = best.second;
    examples.push_back(
        fmt::format("head {} reads {} for {}", row.head, best.second, row.head / attention.get_group_size()));
  }
  tester.test_change({.kind = "gqa-head-map",
                      .text = fmt::format("query heads attend to the wrong KV head: their own index{}\n{}",
                                          format_index_formula(kv_heads), join_truncated(examples, 6))},
                     [&](Row& row) {
                       row = tester.loader.load_row(row.token, row.head,
                                                    kv_heads.contains(row.head) ? kv_heads.at(row.head) : -1);
                     });
}

// A kernel that takes a group's heads in tiles loses those past its last whole tile.
void test_group_tails(RowTester& tester) {
  const int64_t group_size = tester.attention.get_group_size();
  const std::vector<int64_t> wrong_heads = ErrorCluster(tester.slice).segments;
  const int64_t handled_count = wrong_heads.front() % group_size;
  std::vector<int64_t> tails = make_indices(tester.attention.q_head_count);
  std::erase_if(tails, [&](int64_t head) { return head % group_size < handled_count; });
  if (handled_count == 0 || wrong_heads != tails ||
      2 * tester.slice.wrong_indices.size() < tester.slice.wrong_segments.size() * tester.slice.channel_count)
    return;
  const std::string text =
      fmt::format("of each group of {} query heads, the first {} are right", group_size, handled_count);
  const auto is_in_tail = [&](const FailingSlice& slice, int64_t i) {
    return slice.get_segment(i) % group_size >= handled_count;
  };
  if (!tester.tester.test_hypothesis(
          {.kind = "gqa-head-map",
           .text = text + " and the rest never written",
           .predictor = make_unwritten_predictor(tester.tester.context, is_in_tail)}))
    tester.tester.set_likely_cause("gqa-head-map", text + " and the rest wrong");
}

}  // namespace

void test_cache_reads(RowTester& tester) {
  // A wrong address gives unrelated values, and each hypothesis reloads the caches.
  constexpr double kMinAddressError = 0.2;
  const Attention& attention = tester.attention;
  if (!tester.is_large || tester.relative_error > kMinAddressError) {
    if (tester.needs_search() && attention.kv_head_count > 1) test_head_map(tester);
    test_page_maps(tester);
    for (const NamedLayout& other : list_other_layouts(
             tester.tester.context.validated_call.get_params().get_string("layout"),
             {attention.keys.layout, attention.values.layout}, attention.keys.cache.get_dtype())) {
      test_loader(tester, {"cache-layout-mismatch", "pages are read " + other.description},
                  RowLoader(attention, [&](Attention& edited) {
                    std::tie(edited.keys.layout, edited.values.layout) = std::pair(other.key, other.value);
                  }));
    }
  }
  for (const auto& [has_keys, has_values] : {std::pair{true, false}, {false, true}, {true, true}}) {
    if (attention.is_quantized() || !tester.is_large) test_dequantization(tester, has_keys, has_values);
  }
  if (!tester.selector.has_candidate()) test_group_tails(tester);
}

}  // namespace lanecheck::diagnosis::attention
