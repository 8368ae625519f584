#include "kernels.h"

#include <algorithm>
#include <functional>
#include <iomanip>
#include <map>
#include <sstream>
#include <utility>

#include "forms.h"
#include "operands.h"

namespace lanecheck::scalar_tests {
namespace {

constexpr size_t kProgramCount = 400;
constexpr size_t kFirstProgramWithLiterals = 300;
constexpr size_t kProgramLength = 16;

using PlaceholderFunction = std::function<std::string(const std::string& type, bool is_input)>;

std::string replace_placeholders(const std::string& form, const PlaceholderFunction& get_operand) {
  std::string text;
  size_t begin = 0;
  for (size_t marker = 0; (marker = form.find_first_of("<>", begin)) != std::string::npos;) {
    text += form.substr(begin, marker - begin);
    begin = std::min(form.find_first_of(",;|}", marker), form.size());
    text += get_operand(form.substr(marker + 1, begin - marker - 1), form[marker] == '<');
  }
  return text + form.substr(begin);
}

class KernelBuilder {
 public:
  std::string add_input(const std::string& type) {
    const std::string name = declare_register(type);
    const int bits = get_register_bits(type);
    const std::string address = format_address("%inputs", input_types_.size());
    if (bits == 1) {
      loads_ << "ld.global.b32 %word, " << address << "; setp.ne.b32 " << name << ", %word, 0;\n";
    } else {
      loads_ << "ld.global.b" << bits << " " << name << ", " << address << ";\n";
    }
    input_types_.push_back(type);
    return name;
  }

  std::string add_output(const std::string& type) {
    const std::string name = declare_register(type);
    const int bits = get_register_bits(type);
    const std::string address = format_address("%outputs", output_count_++);
    if (bits == 1) {
      stores_ << "selp.b32 %word, 1, 0, " << name << "; st.global.b32 " << address << ", %word;\n";
    } else {
      stores_ << "st.global.b" << bits << " " << address << ", " << name << ";\n";
    }
    return name;
  }

  TestKernel build_kernel(const std::string& name, const std::string& body) const {
    const std::string prologue = R"(.version 8.7
.target sm_90
.address_size 64
.visible .entry test(.param .u64 inputs, .param .u64 outputs) {
.reg .b32 %word, %block, %size;
.reg .b64 %inputs, %outputs;
ld.param.u64 %inputs, [inputs];
ld.param.u64 %outputs, [outputs];
mov.u32 %word, %tid.x;
mov.u32 %block, %ctaid.x;
mov.u32 %size, %ntid.x;
mad.lo.u32 %word, %block, %size, %word;
mad.wide.u32 %inputs, %word, 8, %inputs;
mad.wide.u32 %outputs, %word, 8, %outputs;
)";
    return {name, prologue + declarations_.str() + loads_.str() + body + stores_.str() + "ret;\n}\n",
            input_types_, output_count_};
  }

 private:
  static std::string format_address(const std::string& base, size_t operand_index) {
    return "[" + base + "+" + std::to_string(operand_index * kThreadCount * sizeof(uint64_t)) + "]";
  }

  std::string declare_register(const std::string& type) {
    const std::string name = "%v" + std::to_string(input_types_.size() + output_count_);
    const int bits = get_register_bits(type);
    declarations_ << ".reg ." << (bits == 1 ? "pred" : "b" + std::to_string(bits)) << " " << name << ";\n";
    return name;
  }

  std::ostringstream declarations_;
  std::ostringstream loads_;
  std::ostringstream stores_;
  std::vector<std::string> input_types_;
  size_t output_count_ = 0;
};

bool starts_with_any(const std::string& form, std::initializer_list<const char*> prefixes) {
  return std::ranges::any_of(prefixes, [&](const char* prefix) { return form.starts_with(prefix); });
}

// Fusion has its own tests, so its candidates are left out.
bool is_usable_in_programs(const std::string& form) {
  const bool is_fusable =
      starts_with_any(form, {"mul.f", "mul.bf", "mul.sat", "div.approx", "div.full", "rcp.approx"});
  return form.find('<') != std::string::npos && !is_fusable && !is_miscompiled(form, false);
}

// The sign and payload of these results' NaNs depend on how ptxas orders, merges or removes instructions.
std::string make_nan_replacement(const std::string& form, const std::string& type,
                                 const std::string& result) {
  const bool is_unspecified =
      type == "f64" || (type == "f32" && starts_with_any(form, {"abs", "neg", "min", "max"}));
  if (!is_unspecified) return "";
  const std::string nan = type == "f64" ? "0d7FF8000000000000" : "0f7FC00000";
  return "{.reg .pred is_nan; setp.nan." + type + " is_nan, " + result + ", " + result + "; selp." + type +
         " " + result + ", " + nan + ", " + result + ", is_nan;}\n";
}

// An integer or f32 literal, or "" for another type. It is never NaN.
std::string draw_literal(const std::string& type, Generator& generator) {
  if (type != "f32" && (type.size() != 3 || type[0] == 'f')) return "";
  const uint64_t value = generator() % 2 == 0 ? get_edge_value(type, generator() % (kEdgeValueCount - 4))
                                              : draw_random_value(type, generator);
  std::ostringstream text;
  text << (type == "f32" ? "0f" : "0x") << std::hex << std::setw(8) << std::setfill('0') << value;
  return text.str();
}

TestKernel generate_program(size_t index, const std::vector<std::vector<std::string>>& form_groups) {
  Generator generator(index);
  KernelBuilder builder;
  std::map<std::string, std::vector<std::string>> registers_by_type;
  const auto select_source = [&](const std::string& type) {
    std::vector<std::string>& registers = registers_by_type[type];
    if (registers.empty() || generator() % 4 == 0) registers.push_back(builder.add_input(type));
    return registers[registers.size() - 1 - generator() % std::min<size_t>(registers.size(), 3)];
  };

  // Half of the forms have the program's main type, so that results feed later instructions.
  const std::vector<std::string> main_types{"f32", "f32", "s32", "u32",   "b32",
                                            "u64", "s16", "f64", "f16x2", "bf16"};
  const std::string main_input = "<" + main_types[index % main_types.size()];
  std::string body;
  for (size_t length = 0; length < kProgramLength;) {
    const std::vector<std::string>& group = form_groups[generator() % form_groups.size()];
    const std::string& form = group[generator() % group.size()];
    if (length % 4 != 0 && form.find(main_input) == std::string::npos) continue;
    ++length;

    const bool is_guarded =
        form.find(';') == std::string::npos && !is_miscompiled(form, true) && generator() % 4 == 0;
    const std::string guard =
        is_guarded ? (generator() % 2 == 0 ? "@" : "@!") + select_source("pred") + " " : "";
    std::vector<std::pair<std::string, std::string>> results;
    bool allows_literal = false;
    const std::string statement = replace_placeholders(form, [&](const std::string& type, bool is_input) {
      if (is_input) {
        // The first source is a register, so that no result is a constant.
        const bool is_literal =
            std::exchange(allows_literal, index >= kFirstProgramWithLiterals) && generator() % 4 == 0;
        const std::string literal = is_literal ? draw_literal(type, generator) : "";
        return literal.empty() ? select_source(type) : literal;
      }
      results.emplace_back(type, builder.add_output(type));
      return results.back().second;
    });
    for (const auto& [type, name] : results) {
      const int bits = get_register_bits(type);
      if (is_guarded) {
        body += (bits == 1 ? "mov.pred " : "mov.b" + std::to_string(bits) + " ") + name + ", " +
                select_source(type) + ";\n";
      }
    }
    body += guard + statement + ";\n";
    for (const auto& [type, name] : results) {
      body += make_nan_replacement(form, type, name);
      registers_by_type[type].push_back(name);
    }
  }
  return builder.build_kernel("program " + std::to_string(index), body);
}

}  // namespace

bool is_miscompiled(const std::string& form, bool is_guarded) {
  return starts_with_any(form, {"abs.s16", "neg.s16"}) ||
         (is_guarded && starts_with_any(form, {"set.", "testp"}));
}

std::vector<TestKernel> generate_form_kernels() {
  std::vector<TestKernel> kernels;
  for (const std::string& form : list_forms()) {
    KernelBuilder builder;
    const std::string body = replace_placeholders(form, [&](const std::string& type, bool is_input) {
      return is_input ? builder.add_input(type) : builder.add_output(type);
    });
    kernels.push_back(builder.build_kernel(form, body + ";\n"));
  }
  return kernels;
}

std::vector<TestKernel> generate_random_programs() {
  // By mnemonic, or cvt would be most of every program.
  std::map<std::string, std::vector<std::string>> forms_by_mnemonic;
  for (const std::string& form : list_forms()) {
    if (is_usable_in_programs(form)) forms_by_mnemonic[form.substr(0, form.find('.'))].push_back(form);
  }
  std::vector<std::vector<std::string>> form_groups;
  for (const auto& [mnemonic, forms] : forms_by_mnemonic) {
    form_groups.insert(form_groups.end(), 1 + forms.size() / 100, forms);
  }
  std::vector<TestKernel> kernels;
  kernels.reserve(kProgramCount);
  for (size_t index = 0; index < kProgramCount; ++index)
    kernels.push_back(generate_program(index, form_groups));
  return kernels;
}

std::vector<uint64_t> generate_inputs(const std::vector<std::string>& input_types) {
  const size_t edge_count = input_types.size() == 1 ? kEdgeValueCount : kEdgeValueCount * kEdgeValueCount;
  std::vector<uint64_t> inputs;
  for (size_t operand = 0; operand < input_types.size(); ++operand) {
    Generator generator(operand);
    for (size_t thread = 0; thread < kThreadCount; ++thread) {
      const size_t edge_index = operand == 0 ? thread : operand == 1 ? thread / kEdgeValueCount : generator();
      inputs.push_back(thread < edge_count ? get_edge_value(input_types[operand], edge_index)
                                           : draw_random_value(input_types[operand], generator));
    }
  }
  return inputs;
}

std::string compute_digest(std::span<const uint64_t> outputs) {
  // Each step is a bijection of the state, so one wrong output always changes the digest.
  uint64_t state = outputs.size();
  for (const uint64_t output : outputs) {
    state = (state ^ output) * 0x9e3779b97f4a7c15;
    state ^= state >> 29;
  }
  std::ostringstream text;
  text << std::hex << state;
  return text.str();
}

}  // namespace lanecheck::scalar_tests
