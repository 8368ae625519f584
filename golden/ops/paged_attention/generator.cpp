#include "golden/cases/operator_descriptor.h"
#include "golden/inputs/angles.h"
#include "golden/inputs/cache_pool.h"
#include "golden/ops/paged_attention/batch.h"
#include "golden/ops/paged_attention/expected_kernel.h"
#include "golden/ops/paged_attention/forms.h"
#include "golden/ops/paged_attention/inputs.h"
#include "reference/ops/paged_attention/spec.h"

namespace lanecheck {
namespace {

using attention_cases::AttentionConfig;
using attention_cases::Batch;

const std::map<std::string, std::string> kRecipeByKernel{
    {"xqa", "mma_tree"}, {"flash", "mma_online"}, {"portable", "portable"}};

// The defaults are a decode step of Qwen3.8.
ParameterTable<AttentionConfig> make_settings() {
  const std::vector<std::string> quant_types{"per_tensor", "per_channel", "per_head", "per_token",
                                             "per_block"};
  ParameterTable<AttentionConfig> settings{
      {&AttentionConfig::q_heads, ParameterSpec::make_integer("q_heads", 24, 1, 1024, "query heads")},
      {&AttentionConfig::kv_heads,
       ParameterSpec::make_integer("kv_heads", 4, 1, 1024, "key and value heads")},
      {&AttentionConfig::head_dim,
       ParameterSpec::make_integer("head_dim", 256, 8, 1024,
                                   "channels in a head; above 256 only with v_head_dim")},
      {&AttentionConfig::batch_size, ParameterSpec::make_integer("batch", 1, 1, 1 << 20, "sequences")},
      {&AttentionConfig::context,
       ParameterSpec::make_integer("context", 1024, 1, 1 << 22,
                                   "tokens of the longest sequence, the new ones included")},
      {&AttentionConfig::lengths,
       ParameterSpec::make_choice(
           "lengths", {"equal", "ragged", "edges", "one_long"},
           "of the other sequences; edges: 0, 1 and around boundaries; one_long: 1024")},
      {&AttentionConfig::tokens,
       ParameterSpec::make_integer("tokens", 1, 1, 1 << 20, "new tokens of a sequence")},
      {&AttentionConfig::steps,
       ParameterSpec::make_choice("steps", {"equal", "ragged"}, "ragged: from 0 to `tokens` each")},
      {&AttentionConfig::dtype,
       ParameterSpec::make_choice("dtype", {"f16", "bf16"}, "of the query and the output")},
      {&AttentionConfig::query_dtype,
       ParameterSpec::make_choice("query_dtype",
                                  {"f16", "bf16", "fp8", "e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"},
                                  "FP8: the query has a q_scale, and dtype is the output's")
           .take_default_from("dtype")},
      {&AttentionConfig::q_quant,
       ParameterSpec::make_choice("q_quant", {"per_tensor", "per_head"}, "what q_scale varies with")},
      {&AttentionConfig::q_scale,
       ParameterSpec::make_real("q_scale", 0.02, 1e-30, 1e30, "for an FP8 query; the mean if per head")},
      {&AttentionConfig::cache_dtype,
       ParameterSpec::make_choice(
           "cache_dtype", {"f16", "bf16", "int8", "fp8", "e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m1"},
           "of the caches")
           .take_default_from("dtype")},
      {&AttentionConfig::k_quant,
       ParameterSpec::make_choice("k_quant", quant_types, "what a quantised cache's K scale varies with")},
      {&AttentionConfig::v_quant, ParameterSpec::make_choice("v_quant", quant_types, "the same for V")},
      {&AttentionConfig::k_scale,
       ParameterSpec::make_real("k_scale", 0.03, 1e-30, 1e30,
                                "for a quantised cache; the mean unless per tensor")},
      {&AttentionConfig::v_scale, ParameterSpec::make_real("v_scale", 0.047, 1e-30, 1e30, "the same for V")},
      {&AttentionConfig::block_size,
       ParameterSpec::make_integer("block_size", 128, 1, 4096, "tokens in a page")},
      {&AttentionConfig::layout,
       ParameterSpec::make_choice("layout", {"flash", "hnd", "non_flash", "shuffle"},
                                  "the order of the caches' axes")},
      {&AttentionConfig::pool,
       ParameterSpec::make_choice("pool", {"small", "huge"},
                                  "huge: pages either side of offsets 2^31 and 2^32")},
      {&AttentionConfig::page_0,
       ParameterSpec::make_flag("page_0", false,
                                "the first sequence starts in page 0, which is otherwise never used")},
      {&AttentionConfig::spare_pages,
       ParameterSpec::make_integer("spare_pages", 2, 0, 1 << 20,
                                   "unused entries at the end of the table's rows")},
      {&AttentionConfig::unmapped,
       ParameterSpec::make_choice("unmapped", {"none", "evicted", "some"},
                                  "pages given as -1: below the window, or every third")},
      {&AttentionConfig::form,
       ParameterSpec::make_choice(
           "form", {"separate", "heads", "packed", "cached", "seq_lens"},
           "of query, key and value; heads: rank 3; cached, seq_lens: nothing to append")},
      {&AttentionConfig::paging,
       ParameterSpec::make_choice(
           "paging", {"by_form", "seq_lens", "kv_indptr", "slot_lists", "sparse", "none"},
           "the input that gives the lengths; by_form: past_seqlens, unless form=seq_lens")},
      {&AttentionConfig::index_type,
       ParameterSpec::make_choice("index_type", {"int32", "int64"}, "of the tables, lengths and slots")},
      {&AttentionConfig::slots,
       ParameterSpec::make_choice(
           "slots", {"table", "mapped", "padded", "reversed"},
           "of new rows; padded: some are skipped; reversed: they differ from the table's")},
      {&AttentionConfig::window,
       ParameterSpec::make_integer("window", 0, 0, INT32_MAX, "visible tokens; 0 for all")},
      {&AttentionConfig::causal, ParameterSpec::make_flag("causal", true, "hides later tokens")},
      {&AttentionConfig::sinks, ParameterSpec::make_flag("sinks", false, "an extra logit for each head")},
      {&AttentionConfig::sink_dtype,
       ParameterSpec::make_choice("sink_dtype", {"f16", "bf16", "f32"}, "of head_sink")
           .take_default_from("dtype")},
      {&AttentionConfig::lse_base,
       ParameterSpec::make_choice("lse_base", {"", "e", "2"}, "adds the output lse")},
      {&AttentionConfig::scale,
       ParameterSpec::make_real("scale", 0, -1e30, 1e30, "of the logits; 0 for 1/sqrt(head_dim)")},
      {&AttentionConfig::softcap, ParameterSpec::make_real("softcap", 0, 0, 1e30, "0 for none")},
      {&AttentionConfig::qk_norm, ParameterSpec::make_flag("qk_norm", false, "normalises Q and K")},
      {&AttentionConfig::eps, ParameterSpec::make_real("eps", 1e-6, 1e-30, 1e30, "qk_norm_epsilon")},
      {&AttentionConfig::rotary_dim,
       ParameterSpec::make_integer("rotary_dim", 0, 0, 256, "rotated channels")},
      {&AttentionConfig::rotary_offset,
       ParameterSpec::make_integer("rotary_offset", 0, 0, 256, "the first of them")},
      {&AttentionConfig::pairing,
       ParameterSpec::make_choice("pairing", {"neox", "interleaved"}, "which channels form a pair")},
      {&AttentionConfig::data,
       ParameterSpec::make_choice(
           "data", {"normal", "edges", "peaked", "flat", "same_signed", "specials", "codes", "near_eps"},
           "edges: one key at a boundary dominates; specials: live NaN and infinity; codes: all of them; "
           "near_eps: the mean square of new Q and K is eps")},
      {&AttentionConfig::poison,
       ParameterSpec::make_flag("poison", true,
                                "NaN and infinity in masked slots, invalid pages in unused table entries")},
      {&AttentionConfig::metadata,
       ParameterSpec::make_integer("metadata", 1, 0, 2, "gives attention_metadata; 2: with its third entry")},
      {&AttentionConfig::policy, ParameterSpec::make_choice("policy", {"best", "ort"}, "of dispatch")},
      {&AttentionConfig::disable, ParameterSpec::make_choice("disable", {"none", "xqa", "flash", "decoder"},
                                                             "as ONNX Runtime's switches do")},
      {&AttentionConfig::shared_memory_limit,
       ParameterSpec::make_integer("shared_memory_limit", 0, 0, INT32_MAX,
                                   "bytes per block; 0 for the device's")},
      {&AttentionConfig::splits,
       ParameterSpec::make_integer("splits", 0, 0, 4096,
                                   "blocks that share a head's positions; 0 lets the kernel choose")},
      {&AttentionConfig::expect, ParameterSpec::make_choice("expect", {"by_rule", "xqa", "flash", "portable"},
                                                            "the kernel that dispatch must choose")},
      {&AttentionConfig::required_target,
       ParameterSpec::make_choice("only_on", {}, "the one target that has this case")}};
  settings.append_range(make_angle_settings());
  settings.append_range(attention_cases::make_form_settings());
  return settings;
}

void validate_conventions(const AttentionConfig& config) {
  const bool has_new_rows = attention_cases::appends_rows(config);
  const bool has_fp8_query = is_fp8(config.query_dtype);
  require(has_fp8_query || config.query_dtype == config.dtype,
          "query_dtype is {}; it must be {} or an FP8 type", get_name(config.query_dtype),
          get_name(config.dtype));
  require(!has_fp8_query || (!has_new_rows && !config.qk_norm && config.rotary_dim == 0),
          "an FP8 query_dtype requires form=cached or form=seq_lens, qk_norm=0 and rotary_dim=0");
  require(config.sink_dtype == config.dtype || config.sink_dtype == DType::f32,
          "sink_dtype is {}; it must be {} or f32", get_name(config.sink_dtype), get_name(config.dtype));
  for (const auto& [key, quant_type] : {std::pair{"k_quant", config.k_quant}, {"v_quant", config.v_quant}}) {
    require(
        (quant_type != "per_token" && quant_type != "per_block") || (!has_new_rows && config.pool == "small"),
        "{}={} requires form=cached or form=seq_lens, and pool=small", key, quant_type);
  }
  validate_tiles(config);
}

// The time of the model and the oracle is proportional to this product.
void validate_work(const AttentionConfig& config) {
  constexpr double kMaxWork = 0x1p42;
  const double work = Batch(config).estimate_logit_count(config.window, config.causal) *
                      static_cast<double>(config.q_heads * config.head_dim);
  require(work < kMaxWork,
          "tokens * visible keys * q_heads * head_dim is {:.2g}; the limit is {:.2g}. Reduce tokens, which "
          "tests the end of the same context, or q_heads",
          work, kMaxWork);
}

void validate_config(const AttentionConfig& config) {
  const int64_t head_dim = config.head_dim;
  const int64_t rotary_dim = config.rotary_dim;
  const int64_t offset = config.rotary_offset;
  const bool has_new_rows = attention_cases::appends_rows(config);
  require(config.q_heads % config.kv_heads == 0, "q_heads is {}; it must be a multiple of kv_heads, {}",
          config.q_heads, config.kv_heads);
  require(head_dim <= 256 || config.v_head_dim > 0,
          "head_dim is {}; without v_head_dim it must be at most 256", head_dim);
  require(head_dim % 8 == 0, "head_dim is {}; it must be a multiple of 8", head_dim);
  require(config.tokens <= config.context, "tokens is {}, but context only {}", config.tokens,
          config.context);
  require(is_quantized(config.cache_dtype) || config.cache_dtype == config.dtype,
          "cache_dtype is {}; it must be {}, int8 or an FP8 type", get_name(config.cache_dtype),
          get_name(config.dtype));
  require(is_quantized(config.cache_dtype) || config.data != "codes", "data=codes needs a quantised cache");
  require(config.qk_norm || config.data != "near_eps", "data=near_eps requires qk_norm=1");
  require(has_new_rows || config.slots == "table", "form={} appends nothing, so it takes no slots",
          config.form);
  require(config.strides != "odd", "the attention kernels load whole vectors, so strides cannot be odd");
  require(config.pool == "small" || config.kv_heads * head_dim >= 16,
          "pool=huge needs at least 16 elements in a slot");
  if (rotary_dim == 0) return;
  require(
      head_dim % 16 == 0 && rotary_dim % 16 == 0 && offset % 8 == 0 && offset + rotary_dim <= head_dim,
      "head_dim {} and rotary_dim {} must be multiples of 16 and rotary_offset {} one of 8, inside the head",
      head_dim, rotary_dim, offset);
  require(config.form != "seq_lens", "form=seq_lens allows tokens with no position, so it cannot rotate");
}

std::string get_expected_kernel(const AttentionConfig& config, const Target& target) {
  // No built-in kernel runs these, and the case still needs a recipe's name.
  if (config.v_head_dim > 0 || config.cache_dtype == DType::e2m1) return "portable";
  return config.expect != "by_rule" ? config.expect : attention_cases::predict_kernel(config, target);
}

// The value that ONNX Runtime reads back by copying the prefix sum to the host.
int64_t get_max_new_tokens(const Tensors& inputs) {
  if (!inputs.contains("cumulative_sequence_length")) return 1;
  const Tensor& sums = inputs.at("cumulative_sequence_length");
  int64_t maximum = 0;
  for (int64_t i = 1; i < sums.size(); ++i)
    maximum = std::max(maximum, sums.get_integer(i) - sums.get_integer(i - 1));
  return maximum;
}

void resolve_config(AttentionConfig& config, const Target& target) {
  validate_config(config);
  validate_conventions(config);
  attention_cases::validate_forms(config);
  validate_work(config);
  resolve_angle_settings(config, config.rotary_dim > 0);
  const std::string& required_target = config.required_target;
  if (!required_target.empty() && find_target(required_target).name != target.name)
    throw UnsupportedSettingError(
        "only_on", fmt::format("the case is only on {}, not on {}", required_target, target.name));
  if (!target.has_mma() && (config.kernel == "xqa" || config.kernel == "flash"))
    throw UnsupportedSettingError("kernel", fmt::format("kernel={} needs an NVIDIA GPU from sm80 on, not {}",
                                                        config.kernel, target.name));
  const std::string kernel = get_expected_kernel(config, target);
  if (kernel.empty()) {
    throw UnsupportedTargetError(
        fmt::format("on {}, kernel={} cannot run this case. Every kernel needs enough shared memory; xqa and "
                    "flash also need a block_size that is a multiple of 16, cache rows of a multiple of 16 "
                    "bytes, and no FP8 format but e4m3fn",
                    target.name, config.kernel));
  }
  if (config.recipe == "auto") config.recipe = kRecipeByKernel.at(kernel);
}

LaunchPlan plan_launch(const AttentionConfig& config, const ValidatedCall& validated_call) {
  LaunchPlan plan;
  plan.launch_options = {{"policy", config.policy},
                         {"disable", config.disable},
                         {"shared_memory_limit", config.shared_memory_limit},
                         {"splits", config.splits}};
  plan.launch_options["read_back_new_tokens"] = get_max_new_tokens(validated_call.get_inputs());

  const std::string& strides = config.strides;
  const size_t row_axes = validated_call.get_inputs().at("query").get_rank() - 1;
  plan.assign_strides(strides, validated_call, {"query", "key", "value"}, row_axes);
  plan.assign_strides(strides, validated_call, {"output"}, row_axes);
  plan.assign_strides(strides, validated_call, {"cos_cache", "sin_cache"}, 1);
  plan.assign_strides(strides, validated_call, {"block_table"}, 1);
  plan.assign_strides(strides, validated_call, {"key_cache", "value_cache"}, count_padded_cache_axes(config));
  return plan;
}

ExpectedDispatch predict_dispatch(const AttentionConfig& config, const Target& device,
                                  std::string_view /*backend*/) {
  constexpr int64_t kMaxRowCount = (1 << 30) / 96;
  if (Batch(config).count_new_tokens() * config.q_heads > kMaxRowCount)
    return {.skip_reason = "the step has too many tokens"};
  const std::string kernel = get_expected_kernel(config, device);
  if (kernel.empty()) return {.skip_reason = "the device has too little shared memory for the kernel"};

  // With less shared memory than its target, a device may run another kernel than the golden was made for.
  const std::string& recipe = kRecipeByKernel.at(kernel);
  const std::string& requested_recipe = config.recipe;
  if (requested_recipe == recipe ||
      requested_recipe == kRecipeByKernel.at(get_expected_kernel(config, find_target(device.name))))
    return {kernel, recipe};
  return {.skip_reason =
              fmt::format("the case has recipe={}, but the built-in kernel for it, {}, has the recipe {}",
                          requested_recipe, kernel, recipe)};
}

int64_t estimate_bytes(const AttentionConfig& config) {
  const Batch batch(config);
  const int64_t block_size = config.block_size;
  const int64_t kv_heads = config.kv_heads;
  const int64_t cache = (batch.count_pages(block_size) + 2) * block_size * kv_heads *
                        count_storage_bytes(config.cache_dtype, 1);
  return 2 * config.head_dim * (cache + 2 * batch.count_new_tokens() * (config.q_heads + kv_heads)) +
         4 * config.batch_size * (batch.get_max_length() / block_size + config.spare_pages) +
         get_pool_bytes(config.pool) + attention_cases::estimate_form_bytes(config);
}

bool needs_gpu(const AttentionConfig& config) { return Batch(config).get_total_length() > 1 << 16; }

}  // namespace

const CaseGenerator& get_paged_attention_generator() {
  static const TypedCaseGenerator<AttentionConfig> generator(
      {.op = get_paged_attention_operator(),
       .settings = make_settings(),
       .make_call = attention_cases::make_call,
       .estimate_bytes = estimate_bytes,
       .resolve_config = resolve_config,
       .plan_launch = plan_launch,
       .has_sparse_inputs = has_huge_pool,
       .needs_gpu = needs_gpu,
       .predict_dispatch = predict_dispatch,
       .kernels = {.names = {"xqa", "flash", "portable"},
                   .launch_keys = {"policy", "disable", "shared_memory_limit", "splits"},
                   .default_only_keys = {"query_dtype", "index_type", "lse_base"},
                   .unsupported_values = {{"paging", "kv_indptr"},
                                          {"layout", "non_flash"},
                                          {"layout", "shuffle"},
                                          {"k_quant", "per_head"},
                                          {"k_quant", "per_token"},
                                          {"v_quant", "per_head"},
                                          {"v_quant", "per_token"}},
                   .selects_recipe = true}});
  return generator;
}

}  // namespace lanecheck
