#include "harness/replay/kernel_text.h"

#include <cxxabi.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <boost/algorithm/string/erase.hpp>
#include <cstdlib>
#include <memory>

namespace lanecheck {

std::string format_symbol_name(const std::string& symbol) {
  // The demangler's time and stack grow with the length, and a capture file may hold any name.
  constexpr size_t kMaxDemangledLength = 1024;
  if (!symbol.starts_with("_Z") || symbol.size() > kMaxDemangledLength) return symbol;
  const std::unique_ptr<char, decltype(&std::free)> signature(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  if (signature == nullptr) return symbol;
  std::string name;
  int template_depth = 0;
  for (const char character :
       boost::erase_all_copy(std::string(signature.get()), "(anonymous namespace)::")) {
    if (character == '<') ++template_depth;
    if (template_depth == 0) {
      if (character == '(') break;
      name += character;
      if (character == ' ') name.clear();  // It ended the return type.
    }
    if (character == '>') --template_depth;
  }
  return name.empty() ? symbol : name;
}

std::string format_inexact_reason(const emulator::engine::KernelInfo& info) {
  std::vector<std::string> reasons;
  if (info.evidence != Evidence::measured) {
    reasons.push_back(fmt::format("the arithmetic of {} is {}, not measured",
                                  fmt::join(info.unmeasured_opcodes, ", "), get_name(info.evidence)));
  }
  if (info.fusion == emulator::engine::FusionSource::predicted)
    reasons.emplace_back("multiply-add fusion is predicted; with ptxas and nvdisasm in PATH it is read");
  if (info.depends_on_schedule)
    reasons.emplace_back("its result can depend on the order of atomics or on a clock");
  return fmt::format("{}", fmt::join(reasons, "; "));
}

}  // namespace lanecheck
