#pragma once

// Connects an operator's free functions to the generic interface of operator.h.
#include "reference/ops/operator.h"

namespace lanecheck {

// Below this size, starting threads costs a model or an oracle more than it saves.
inline constexpr int64_t kMinParallelElements = 1 << 16;

// `Data` is the operator's struct, derived from ValidatedCall.
template <class Data>
struct OperatorFunctions {
  Data (*validate_call)(const Call& call, const Target& target);
  Tensors (*run_model)(const Data& data, const Recipe& recipe);
  Assessment (*run_oracle)(const Data& data, const Tensors& observed);
  // By default, every recipe defines every call.
  RecipeSupport (*check_recipe_support)(const Data& data, const Recipe& recipe) = nullptr;
  // By default, a kernel reads every input in full.
  int64_t (*count_read_bytes)(const Data& data) = nullptr;
  // Faster forms of the model and the oracle, which ValidatedCall describes. By default, the full ones run.
  std::optional<Tensors> (*run_model_until_difference)(const Data& data, const Recipe& recipe,
                                                       const Tensors& observed) = nullptr;
  Bounds (*compute_containment_bounds)(const Data& data, const Tensors& observed) = nullptr;
};

class OperatorImplementation {
 public:
  virtual ~OperatorImplementation() = default;

  virtual std::unique_ptr<ValidatedCall> validate_call(const Call& call, const Target& target) const = 0;
  virtual Tensors run_model(const ValidatedCall& call, const Recipe& recipe) const = 0;
  virtual Assessment run_oracle(const ValidatedCall& call, const Tensors& observed) const = 0;
  virtual RecipeSupport check_recipe_support(const ValidatedCall& call, const Recipe& recipe) const = 0;
  virtual int64_t count_read_bytes(const ValidatedCall& call) const = 0;
  virtual std::optional<Tensors> run_model_until_difference(const ValidatedCall& call, const Recipe& recipe,
                                                            const Tensors& observed) const = 0;
  virtual Bounds compute_containment_bounds(const ValidatedCall& call, const Tensors& observed) const = 0;
};

int64_t count_input_bytes(const ValidatedCall& call);

template <class Data>
class TypedImplementation final : public OperatorImplementation {
 public:
  explicit TypedImplementation(const OperatorFunctions<Data>& functions) : functions_(functions) {}

  std::unique_ptr<ValidatedCall> validate_call(const Call& call, const Target& target) const override {
    return std::make_unique<Data>(functions_.validate_call(call, target));
  }
  Tensors run_model(const ValidatedCall& call, const Recipe& recipe) const override {
    return functions_.run_model(get_data(call), recipe);
  }
  Assessment run_oracle(const ValidatedCall& call, const Tensors& observed) const override {
    return functions_.run_oracle(get_data(call), observed);
  }
  RecipeSupport check_recipe_support(const ValidatedCall& call, const Recipe& recipe) const override {
    return functions_.check_recipe_support ? functions_.check_recipe_support(get_data(call), recipe)
                                           : RecipeSupport();
  }
  int64_t count_read_bytes(const ValidatedCall& call) const override {
    return functions_.count_read_bytes ? functions_.count_read_bytes(get_data(call))
                                       : count_input_bytes(call);
  }
  std::optional<Tensors> run_model_until_difference(const ValidatedCall& call, const Recipe& recipe,
                                                    const Tensors& observed) const override {
    return functions_.run_model_until_difference
               ? functions_.run_model_until_difference(get_data(call), recipe, observed)
               : run_model(call, recipe);
  }
  Bounds compute_containment_bounds(const ValidatedCall& call, const Tensors& observed) const override {
    return functions_.compute_containment_bounds
               ? functions_.compute_containment_bounds(get_data(call), observed)
               : run_oracle(call, observed).bounds;
  }

 private:
  static const Data& get_data(const ValidatedCall& call) { return dynamic_cast<const Data&>(call); }

  OperatorFunctions<Data> functions_;
};

template <class Data>
std::shared_ptr<const OperatorImplementation> bind_functions(const OperatorFunctions<Data>& functions) {
  return std::make_shared<TypedImplementation<Data>>(functions);
}

}  // namespace lanecheck
