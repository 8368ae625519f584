#include "kernels/paged_attention/dispatch.h"

#include <algorithm>

namespace lanecheck::kernels::attention {
namespace {

struct Condition {
  bool is_satisfied;
  const char* failure_message;
};

std::string find_first_failure(std::initializer_list<Condition> conditions) {
  for (const Condition& condition : conditions) {
    if (!condition.is_satisfied) return condition.failure_message;
  }
  return {};
}

bool is_one_of(int value, std::initializer_list<int> values) {
  return std::find(values.begin(), values.end(), value) != values.end();
}

class Dispatcher {
 public:
  Dispatcher(const Arguments& call, const Params& params, const Resources& resources)
      : call_(call), p_(params), resources_(resources), disabled_(call.get_string_or("disable", "none")) {
    const std::string target = call.get_device().target;
    if (target.starts_with("sm")) sm_ = std::stoi(target.substr(2));
  }

  Choice choose_kernel() const {
    const std::string requested = call_.get_string_or("kernel", "auto");
    if (requested != "auto") return select_kernel(requested, "it was requested");
    return call_.get_string_or("policy", "best") == "ort" ? select_upstream_kernel() : select_fastest();
  }

 private:
  const Launcher* find_launcher(const std::string& kernel) const {
#if defined(LANECHECK_HAS_WGMMA)
    if (sm_ == 90 && kernel == "flash" && get_hopper_flash_launcher().check_support(p_, resources_).empty())
      return &get_hopper_flash_launcher();
#endif
    if constexpr (LANECHECK_HAS_MMA) {
      if (sm_ >= 80 && kernel == "xqa") return &get_xqa_launcher();
      if (sm_ >= 80 && kernel == "flash") return &get_flash_launcher();
    }
    return kernel == "portable" ? &get_portable_launcher() : nullptr;
  }

  // Returns the reason why `kernel` cannot run, or an empty string. `policy_error` takes precedence.
  std::string check_support(const std::string& kernel, const std::string& policy_error = {}) const {
    const Launcher* launcher = find_launcher(kernel);
    if (launcher == nullptr) return "it needs an NVIDIA GPU from sm80 on";
    if (disabled_ == kernel || (disabled_ == "decoder" && kernel == "xqa")) return "it is disabled";
    return policy_error.empty() ? launcher->check_support(p_, resources_) : policy_error;
  }

  Choice select_kernel(const std::string& kernel, const std::string& reason) const {
    const std::string error = check_support(kernel);
    require_supported(error.empty(), kernel + " cannot run: " + error);
    const Launcher* launcher = find_launcher(kernel);
    return {launcher, kernel + ": " + reason + launcher->reason_suffix};
  }

  Choice select_fastest() const {
    // flash does not split the positions, so a step this short would launch too few blocks.
    const bool is_decode = p_.token_count <= int64_t{kMaxDecodeTokens} * p_.paging.batch;
    const std::string step = is_decode ? "the step has few tokens" : "the step has many tokens";
    const std::string first = is_decode ? "xqa" : "flash";
    const std::string second = is_decode ? "flash" : "xqa";
    if (check_support(first).empty()) return select_kernel(first, step);
    const std::string first_rejection = "not " + first + ", as " + check_support(first);
    if (check_support(second).empty()) return select_kernel(second, first_rejection);
    return select_kernel("portable", first_rejection + "; not " + second + ", as " + check_support(second));
  }

  bool is_quantized() const { return p_.keys.dtype != p_.dtype; }

  std::string check_upstream_xqa() const {
    const bool metadata = call_.get_integer("metadata_entries") > 0;
    const int bound =
        static_cast<int>(call_.get_number_or(metadata ? "max_new_tokens" : "read_back_new_tokens", 0));
    const bool fp8 = p_.keys.dtype == LC_E4M3FN && sm_ >= 89;
    std::string type_error =
        is_quantized() ? find_first_failure(
                             {{p_.keys.dtype == LC_INT8 || fp8, "FP8 must be e4m3fn, from sm89 on"},
                              {is_one_of(p_.head_dim, {64, 128, 256}), "the head size is not 64, 128 or 256"},
                              {is_one_of(p_.group, {4, 6, 8, 16, 32}), "the group is not 4, 6, 8, 16 or 32"}})
                       : find_first_failure({{metadata, "an unquantised cache needs attention_metadata"},
                                             {p_.dtype == LC_F16, "an unquantised cache must be f16"},
                                             {p_.head_dim == 256, "an unquantised cache needs head size 256"},
                                             {p_.group == 6, "an unquantised cache needs a group of 6"}});
    if (!type_error.empty()) return type_error;
    return find_first_failure(
        {{p_.softcap == 0, "there is a soft cap"},
         {p_.paging.block_size.get_value() % 128 == 0, "the block size is no multiple of 128"},
         {p_.token_count == p_.paging.batch && (bound == 1 || p_.token_count == 1),
          "one token per sequence is not proven"}});
  }

  std::string check_upstream_flash() const {
    const int tile = p_.head_dim <= 64 ? 256 : p_.head_dim <= 128 ? 128 : 64;
    if (is_quantized() || p_.paging.block_size.get_value() % tile == 0) return {};
    return "the block size is no multiple of " + std::to_string(tile);
  }

  Choice select_upstream_kernel() const {
    const std::string xqa_error = check_support("xqa", check_upstream_xqa());
    if (xqa_error.empty()) return select_kernel("xqa", "upstream's conditions for XQA hold");
    const std::string xqa_rejection = "not xqa, as " + xqa_error;
    const std::string flash_error = check_support("flash", check_upstream_flash());
    if (!flash_error.empty())
      return select_kernel("portable", xqa_rejection + "; not flash, as " + flash_error);
    if (disabled_ != "decoder" && p_.token_count <= p_.paging.batch && is_quantized())
      return select_kernel("portable",
                           xqa_rejection + "; not flash, as this is a decode over a quantised cache");
    return select_kernel("flash", xqa_rejection);
  }

  const Arguments& call_;
  const Params& p_;
  const Resources& resources_;
  std::string disabled_;
  int sm_ = 0;  // stays 0 on AMD
};

}  // namespace

Choice choose_kernel(const Arguments& call, const Params& params, const Resources& resources) {
  return Dispatcher(call, params, resources).choose_kernel();
}

}  // namespace lanecheck::kernels::attention
