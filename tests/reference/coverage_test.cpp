// Requires that the built-in matrices detect a kernel that ignores any parameter or input of an operator. The
// names come from the operators, so a new one fails here until a case varies it or a list below classifies
// it.
#include <algorithm>
#include <functional>
#include <optional>
#include <ranges>

#include "golden/cases/matrix.h"
#include "golden/files/recorded_call.h"
#include "reference/numerics/convert.h"
#include "reference/ops/common/validation.h"
#include "tests/reference/support.h"

namespace lanecheck {
namespace {

// Qualified by the operator, as in "rope_cache.head_dim".
using Names = std::set<std::string>;

// The built-in kernels do not implement these, so `conventions` and `forms` must cover them. `smoke` must
// cover the rest.
const Names kConventionNames{"rope_cache.padding_slot",
                             "rope_cache.cos_sin",
                             "qk_norm_cache.pairing",
                             "paged_attention.output_dtype",
                             "paged_attention.lse_base",
                             "paged_attention.q_scale",
                             "paged_attention.kv_indptr",
                             "paged_attention.kv_indices",
                             "paged_attention.kv_last_page_len",
                             "qk_norm_cache.cos",
                             "qk_norm_cache.sin",
                             "qk_norm_cache.rotary_dim"};

// The same, for each operator that has them.
const Names kFormNames{
    "axes",           "mrope_section", "mrope_interleaved", "rope_theta",     "rope_type",
    "rope_factor",    "rope_length",   "rope_min_turns",    "rope_max_turns", "rope_gain",
    "scale_rounding", "min_scale",     "k_global_scale",    "v_global_scale", "cumulative_key_length",
    "sparse_indices", "alibi_slopes",  "attention_bias",    "qq_bias",        "attention_mask",
    "packed_mask",    "tree_mask",     "mask_indptr",       "kv_cache_layout"};

// A wrong value of these contradicts the shapes of the tensors, so the model may reject it.
const Names kShapeParameters{"rope_cache.head_dim",
                             "rope_cache.rotary_dim",
                             "rope_cache.layout",
                             "qk_norm_cache.q_heads",
                             "qk_norm_cache.kv_heads",
                             "qk_norm_cache.index_heads",
                             "qk_norm_cache.layout",
                             "qk_norm_cache.kv_scaling",
                             "paged_attention.num_heads",
                             "paged_attention.kv_num_heads",
                             "paged_attention.v_head_size",
                             "paged_attention.layout",
                             "paged_attention.k_quant_type",
                             "paged_attention.v_quant_type",
                             "paged_attention.do_rotary",
                             "paged_attention.kv_cache_layout",
                             "paged_attention.axes",
                             "rope_cache.axes",
                             "qk_norm_cache.rotary_dim",
                             "rope_cache.mrope_section",
                             "rope_cache.rope_theta",
                             "qk_norm_cache.mrope_section",
                             "qk_norm_cache.rope_theta"};

// Hints, and restatements of a tensor's type. The test requires that they change no output.
const Names kRedundantNames{"paged_attention.attention_metadata", "paged_attention.metadata_entries",
                            "paged_attention.max_new_tokens",     "paged_attention.max_length",
                            "paged_attention.least_max_length",   "paged_attention.k_cache_dtype",
                            "paged_attention.v_cache_dtype"};

// Two spellings of one parameter. A constant for one removes the other from the call.
const std::map<std::string, std::string> kParameterAliases{{"window_left", "local_window_size"},
                                                           {"local_window_size", "window_left"}};

Tensors compute_outputs(const Operator& op, const ValidatedCall& validated_call) {
  const Recipe& recipe = op.recipes.front();
  return validated_call.check_recipe_support(recipe).has_value() ? validated_call.run_model(recipe)
                                                                 : round_oracle_values(validated_call);
}

struct Sample {
  Case test_case;
  Call call;
  std::unique_ptr<ValidatedCall> validated_call;
  Tensors expected;

  const Operator& get_operator() const { return test_case.generator->get_operator(); }
};

// The small cases of a matrix, smallest first.
std::vector<Sample> make_samples(const std::string& matrix, const Operator& op) {
  std::vector<Case> cases =
      expand_matrix(fmt::format("{}/{}.toml", LANECHECK_MATRICES, matrix), get_h100(), op.name);
  std::erase_if(cases, [](const Case& test_case) { return test_case.estimate_bytes() > 1 << 20; });
  std::ranges::stable_sort(cases, {}, &Case::estimate_bytes);
  std::vector<Sample> samples;
  for (const Case& test_case : cases) {
    Sample& sample = samples.emplace_back(test_case, test_case.make_call());
    sample.validated_call = op.validate_call(sample.call, get_h100());
    sample.expected = compute_outputs(op, *sample.validated_call);
  }
  return samples;
}

enum class Outcome { same_bits, within_bound, mismatch, invalid_call };

// The result of a kernel that is given the sample's call and computes `mutated_call`. It declares no recipe,
// so a difference must exceed the bound.
Outcome run_mutant(const Sample& sample, const Call& mutated_call) {
  std::unique_ptr<ValidatedCall> validated_call;
  try {
    validated_call = sample.get_operator().validate_call(mutated_call, get_h100());
  } catch (const InvalidInputError&) {
    return Outcome::invalid_call;
  }
  const auto has_same_footprint = [](const Output& a, const Output& b) {
    return a.name == b.name && a.dtype == b.dtype && a.written.get_shape() == b.written.get_shape() &&
           a.written.get_row_offsets() == b.written.get_row_offsets();
  };
  if (!std::ranges::equal(validated_call->get_outputs(), sample.validated_call->get_outputs(),
                          has_same_footprint))
    return Outcome::mismatch;
  const Tensors actual = compute_outputs(sample.get_operator(), *validated_call);
  if (std::ranges::equal(std::views::values(actual), std::views::values(sample.expected), has_same_bits))
    return Outcome::same_bits;
  return compute_output_verdict(sample.get_operator(), sample.call, actual).verdict == Verdict::mismatch
             ? Outcome::mismatch
             : Outcome::within_bound;
}

// Changes a call, or returns false if it does not apply to that call.
using Mutation = std::function<bool(Call&)>;

bool has_outcome(const std::vector<Sample>& samples, const Mutation& mutate,
                 const std::set<Outcome>& outcomes) {
  return std::ranges::any_of(samples, [&](const Sample& sample) {
    Call call = sample.call;
    return mutate(call) && outcomes.contains(run_mutant(sample, call));
  });
}

// No value selects the operator's default.
Mutation replace_parameter(const std::string& name, const std::optional<Value>& value) {
  return [name, value](Call& call) {
    call.params.erase(name);
    if (kParameterAliases.contains(name)) call.params.erase(kParameterAliases.at(name));
    if (value) call.params[name] = *value;
    return true;
  };
}

// With no value, every element becomes a copy of the first.
Mutation fill_input(const std::string& name, std::optional<int> value) {
  return [name, value](Call& call) {
    if (!call.inputs.contains(name)) return false;
    Tensor& tensor = call.inputs.at(name);
    uint64_t bits = tensor.get_bits(0);
    if (value) {
      const bool is_index = tensor.get_dtype() == DType::int32 || tensor.get_dtype() == DType::int64;
      const bool is_mask = name.ends_with("mask");
      if (tensor.get_dtype() == DType::uint8 && !is_mask) return false;
      bits = is_index || is_mask ? *value : narrow_bits(tensor.get_dtype(), static_cast<float>(*value));
    }
    tensor = Tensor(tensor.get_dtype(), tensor.get_shape());
    for (int64_t i = 0; i < tensor.size(); ++i) tensor.set_bits(i, bits);
    return true;
  };
}

class OperatorCoverage {
 public:
  explicit OperatorCoverage(const CaseGenerator& generator)
      : generator_(generator),
        smoke_(make_samples("smoke", generator.get_operator())),
        conventions_(make_samples("conventions", generator.get_operator())) {
    // One type covers every form, in half the time.
    for (Sample& sample : make_samples("forms", generator.get_operator())) {
      if (sample.test_case.config.get_string("dtype") == "bf16") conventions_.push_back(std::move(sample));
    }
  }

  void check_parameters() const {
    for (const auto& [name, default_value] : smoke_.front().validated_call->get_params()) {
      INFO("parameter ", qualify_name(name));
      if (find_parameter_spec(generator_.get_operator().parameters, name).is_declaration) continue;
      std::set<std::optional<Value>> constants;
      for (const auto* samples : {&smoke_, &conventions_}) {
        for (const Sample& sample : *samples) constants.insert(sample.validated_call->get_params().at(name));
      }
      const bool is_shape = kShapeParameters.contains(qualify_name(name));
      // The default of a shape parameter is inferred from the tensors, so it is no constant.
      if (!is_shape) constants.insert(std::nullopt);
      for (const std::optional<Value>& constant : constants) {
        INFO("constant ", constant ? to_string(*constant) : std::string("default"));
        check_mutation(name, replace_parameter(name, constant), /*may_be_invalid=*/is_shape);
      }
    }
  }

  void check_inputs() const {
    for (const TensorDeclaration& input : generator_.get_operator().inputs) {
      const std::string& name = input.name;
      INFO("input ", qualify_name(name));
      const auto has_input = [&](const Sample& sample) { return sample.call.inputs.contains(name); };
      const auto sample = std::ranges::find_if(get_samples(name), has_input);
      REQUIRE(sample != get_samples(name).end());
      check_mutation(name, [&](Call& call) { return call.inputs.erase(name) > 0; }, /*may_be_invalid=*/true);

      // The call overwrites these and does not read them, except for attention's caches.
      const auto& outputs = sample->validated_call->get_outputs();
      const auto output = std::ranges::find(outputs, name, &Output::name);
      if (output != outputs.end() && output->kind == Output::Kind::partial_overwrite &&
          generator_.get_operator().name != "paged_attention")
        continue;
      const bool is_index = input.role == TensorRole::index;
      // Its one element equals its first.
      if (name.ends_with("global_scale")) {
        check_mutation(name, fill_input(name, 1), /*may_be_invalid=*/false);
        continue;
      }
      for (const std::optional<int> value : {std::optional(1), std::optional<int>()}) {
        INFO("filled with ", value ? std::to_string(*value) : std::string("its first element"));
        // A scale with one element equals its first element.
        if (!value && input.role == TensorRole::scale && generator_.get_operator().name == "rope_cache") {
          CHECK(has_outcome(conventions_, fill_input(name, value), {Outcome::mismatch}));
        } else {
          check_mutation(name, fill_input(name, value), /*may_be_invalid=*/is_index);
        }
      }
    }
  }

  void check_declarations() const {
    for (const ParameterSpec& declaration : generator_.get_operator().parameters) {
      if (!declaration.is_declaration) continue;
      std::vector<Value> values(declaration.choices.begin(), declaration.choices.end());
      if (values.empty()) values.push_back(declaration.convert_value(declaration.minimum));
      for (const Value& value : values) {
        INFO("declaration ", qualify_name(declaration.name), "=", to_string(value));
        const auto is_copied_to_call = [&](const Sample& sample) {
          Params provided{{declaration.name, value}};
          provided.merge(Params(sample.test_case.provided));
          std::optional<Case> test_case;
          try {
            test_case = make_case(generator_, provided, get_h100());
          } catch (const InvalidInputError&) {
            return false;
          }
          return generator_.get_operator()
                     .validate_call(test_case->make_call(), get_h100())
                     ->get_params()
                     .at(declaration.name) == value;
        };
        CHECK((std::ranges::any_of(smoke_, is_copied_to_call) ||
               std::ranges::any_of(conventions_, is_copied_to_call)));
      }
    }
  }

  // Otherwise a mismatch of a mutant would show nothing.
  void check_correct_kernel_passes() const {
    for (const auto* samples : {&smoke_, &conventions_}) {
      for (const Sample& sample : *samples) {
        CHECK_MESSAGE(
            compute_output_verdict(generator_.get_operator(), sample.call, sample.expected).verdict !=
                Verdict::mismatch,
            sample.test_case.id);
      }
    }
  }

 private:
  std::string qualify_name(const std::string& name) const {
    return generator_.get_operator().name + "." + name;
  }

  const std::vector<Sample>& get_samples(const std::string& name) const {
    return kConventionNames.contains(qualify_name(name)) || kFormNames.contains(name) ? conventions_ : smoke_;
  }

  void check_mutation(const std::string& name, const Mutation& mutate, bool may_be_invalid) const {
    if (kRedundantNames.contains(qualify_name(name))) {
      // The conventions are few and small, and they include every form.
      CHECK_FALSE(has_outcome(conventions_, mutate, {Outcome::within_bound, Outcome::mismatch}));
    } else if (may_be_invalid) {
      CHECK(has_outcome(get_samples(name), mutate, {Outcome::mismatch, Outcome::invalid_call}));
    } else {
      CHECK(has_outcome(get_samples(name), mutate, {Outcome::mismatch}));
    }
  }

  const CaseGenerator& generator_;
  std::vector<Sample> smoke_;
  std::vector<Sample> conventions_;
};

TEST_CASE("coverage: a kernel fails if it replaces any parameter or input by a constant") {
  for (const CaseGenerator* generator : get_all_generators()) {
    const OperatorCoverage coverage(*generator);
    coverage.check_correct_kernel_passes();
    coverage.check_parameters();
    coverage.check_inputs();
    coverage.check_declarations();
  }
}

// Other outputs hold the complement of their expected values before a launch.
bool detects_missing_writes(const Case& test_case) {
  const Call call = test_case.make_call();
  const auto validated_call = test_case.generator->get_operator().validate_call(call, get_h100());
  const auto aliases = test_case.generator->plan_launch(test_case.config, *validated_call).aliases;
  const auto is_poisoned = [&](const Output& output) {
    return output.kind != Output::Kind::in_place && !aliases.contains(output.name) &&
           output.written.size() > 0;
  };
  if (std::ranges::any_of(validated_call->get_outputs(), is_poisoned)) return true;
  Tensors unchanged;
  for (const Output& output : validated_call->get_outputs()) {
    const std::string& input_name = aliases.contains(output.name) ? aliases.at(output.name) : output.name;
    unchanged[output.name] = output.gather_written(validated_call->get_inputs().at(input_name));
  }
  return compute_output_verdict(test_case.generator->get_operator(), call, unchanged).verdict ==
         Verdict::mismatch;
}

TEST_CASE("coverage: a kernel that writes nothing fails every case") {
  for (const char* matrix : {"smoke", "full", "conventions", "forms"}) {
    // paged_attention's output is always poisoned.
    for (const char* op : {"rope_cache", "qk_norm_cache"}) {
      for (const Case& test_case :
           expand_matrix(fmt::format("{}/{}.toml", LANECHECK_MATRICES, matrix), get_h100(), op)) {
        if (test_case.config.get_flag("in_place") || !test_case.config.get_flag("caches"))
          CHECK_MESSAGE(detects_missing_writes(test_case), test_case.id);
      }
    }
  }
}

}  // namespace
}  // namespace lanecheck
