// Seeded mutation of valid input. The result must either work or throw InvalidInputError with a one-line
// message. FUZZ_ROUNDS multiplies the iteration count, for runs under the sanitizers.
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "golden/cases/matrix.h"
#include "golden/inputs/values.h"
#include "tests/reference/support.h"

namespace lanecheck {
namespace {

int get_round_count() {
  const char* text = std::getenv("FUZZ_ROUNDS");
  return text == nullptr ? 1 : std::stoi(text);
}

template <class Container>
auto& pick_element(Random& random, Container& items) {
  return *std::next(std::begin(items), random.draw_below(std::ssize(items)));
}

constexpr std::array<int64_t, 14> kNumbers{INT64_MIN, INT32_MIN, -2, -1,  0,    1,         2,
                                           3,         16,        17, 128, 4097, INT32_MAX, INT64_MAX};

void mutate_tensor(Tensor& tensor, Random& random) {
  Shape shape = tensor.get_shape();
  DType dtype = tensor.get_dtype();
  switch (random.draw_below(5)) {
    case 0:
      dtype = pick_element(random, kPublicDTypes);
      break;
    case 1:
      shape.insert(shape.begin() + random.draw_below(std::ssize(shape) + 1), random.draw_below(3));
      break;
    case 2:
      if (!shape.empty()) shape.erase(shape.begin() + random.draw_below(std::ssize(shape)));
      break;
    case 3:
      if (!shape.empty())
        pick_element(random, shape) =
            random.draw_below(2) == 0 ? random.draw_below(3) : pick_element(random, shape) + 1;
      break;
    default:
      tensor = tensor.make_copy();
      if (tensor.size() > 0)
        tensor.set_bits(random.draw_below(tensor.size()), pick_element(random, kNumbers));
      return;
  }
  if (count_elements(shape) > 1 << 22) return;
  const Tensor changed(dtype, shape);
  std::memcpy(changed.get_address(0), tensor.get_address(0),
              std::min(changed.get_byte_count(), tensor.get_byte_count()));
  tensor = changed;
}

void mutate_call(Call& call, Random& random) {
  const std::string name = pick_element(random, call.inputs).first;
  switch (random.draw_below(8)) {
    case 0:
      call.inputs.erase(name);
      break;
    case 1:
      call.inputs[name] = pick_element(random, call.inputs).second;
      break;
    case 2:
      pick_element(random, call.params).second = pick_element(random, kNumbers);
      break;
    default:
      mutate_tensor(call.inputs.at(name), random);
  }
}

// Returns whether the action succeeded.
template <class Action>
bool run_or_check_error(Action action) {
  try {
    action();
    return true;
  } catch (const InvalidInputError& error) {
    const std::string message = error.what();
    CHECK_MESSAGE((!message.empty() && message.find('\n') == std::string::npos), message);
    return false;
  }
}

TEST_CASE("fuzz: a mutated call is rejected, or modelled and bounded inside its tensors") {
  Random random(1, "calls");
  std::array<int, 2> outcomes{};
  for (const Case& test_case : expand_matrix(LANECHECK_MATRICES "/smoke.toml", get_h100())) {
    if (test_case.estimate_bytes() > 1 << 20) continue;
    const Operator& op = test_case.generator->get_operator();
    Call valid = test_case.make_call();
    valid.params = op.validate_call(valid, get_h100())->get_params();
    for (int trial = 0; trial < 12 * get_round_count(); ++trial) {
      Call call = valid;
      for (int64_t change_count = 1 + random.draw_below(2); change_count > 0; --change_count)
        mutate_call(call, random);
      INFO(test_case.id, ", trial ", trial);
      ++outcomes[run_or_check_error([&] {
        const auto validated_call = op.validate_call(call, get_h100());
        if (!validated_call->check_recipe_support(test_case.get_recipe()).has_value()) return;
        const Tensors written = validated_call->run_model(test_case.get_recipe());
        const Bounds bounds = validated_call->compute_bounds(written);
        for (const Output& output : validated_call->get_outputs()) {
          CHECK(validated_call->make_full_output(output, written.at(output.name)).get_shape() ==
                output.shape);
          CHECK(std::ssize(bounds.at(output.name)) == output.written.size());
        }
      })];
    }
  }
  CHECK(std::min(outcomes[0], outcomes[1]) > 50);
}

TEST_CASE("fuzz: a case with any numbers is rejected, or gives a valid call") {
  Random random(1, "cases");
  const std::vector<const CaseGenerator*> generators = get_all_generators();
  std::array<int, 2> outcomes{};
  for (int trial = 0; trial < 1500 * get_round_count(); ++trial) {
    const CaseGenerator& generator = *pick_element(random, generators);
    std::string text = generator.get_operator().name;
    for (int keys = 0; keys < 3; ++keys) {
      const ParameterSpec& spec = pick_element(random, generator.get_settings());
      text += fmt::format(" {}={}", spec.name,
                          spec.choices.empty() ? std::to_string(kNumbers[3 + random.draw_below(9)])
                                               : pick_element(random, spec.choices));
    }
    std::optional<Case> test_case;
    ++outcomes[run_or_check_error([&] { test_case = parse_case(text, get_h100()); })];
    if (test_case && test_case->estimate_bytes() < 1 << 20)
      CHECK_MESSAGE(get_validation_error(generator.get_operator(), test_case->make_call()).empty(), text);
  }
  CHECK(std::min(outcomes[0], outcomes[1]) > 50);
}

TEST_CASE("fuzz: a mutated matrix is rejected, or expands") {
  const std::string valid =
      "[[cases]]\nop = \"rope_cache\"\npairs = 1\nheads = [{ q_heads = 2 }, { kv_heads = 1 }]\nin_place = "
      "[true, 0]\n"
      "k_scale = 0.5\n[[cases.added]]\ndtype = [\"f16\"]\n[[cases]]\nop = \"qk_norm_cache\"\ntokens = [1, "
      "2]\n";
  const std::array<std::string, 12> fragments{"",  "[",  "]", "{}",          "\"",  "\\n",
                                              "=", "\n", "-", "99999999999", "nan", "\xff"};
  const auto path = std::filesystem::temp_directory_path() / fmt::format("lanecheck-fuzz-{}.toml", getpid());
  Random random(1, "matrices");
  std::array<int, 2> outcomes{};
  for (int trial = 0; trial < 2000 * get_round_count(); ++trial) {
    const std::string text = std::string(valid).replace(
        random.draw_below(std::ssize(valid)), random.draw_below(3), pick_element(random, fragments));
    std::ofstream(path) << text;
    INFO(text);
    ++outcomes[run_or_check_error([&] { expand_matrix(path, get_h100()); })];
  }
  std::filesystem::remove(path);
  CHECK(std::min(outcomes[0], outcomes[1]) > 50);
}

}  // namespace
}  // namespace lanecheck
