// Exports the built-in kernels through the plugin interface.
#include <map>

#include "kernels/common/call.h"

namespace lanecheck::kernels {

Plan plan_paged_attention(const Arguments& call);
Plan plan_probe(const Arguments& call);
Plan plan_rope_cache(const Arguments& call);
Plan plan_qk_norm_cache(const Arguments& call);
Plan plan_wgmma_probe(const Arguments& call);

namespace {

const std::map<std::string_view, Plan (*)(const Arguments&)> kOperators{
    {"paged_attention", plan_paged_attention},
    {"probe", plan_probe},
#ifdef LANECHECK_HAS_WGMMA
    {"wgmma_probe", plan_wgmma_probe},
#endif
    {"rope_cache", plan_rope_cache},
    {"qk_norm_cache", plan_qk_norm_cache}};

template <bool Launch>
lc_status handle_call(const lc_call* call, lc_answer* answer) {
  try {
    require_supported(kOperators.contains(call->op), std::string("no kernel for ") + call->op);
    const Arguments arguments(*call);
    const Plan plan = kOperators.at(call->op)(arguments);
    LC_SET(answer->recipe, (plan.recipe.empty() ? arguments.get_string("recipe") : plan.recipe).c_str());
    LC_SET(answer->message, plan.reason.c_str());
    answer->workspace_bytes = plan.workspace_bytes;
    if (Launch) LC_SET(answer->kernel, plan.launch());
    return LC_OK;
  } catch (const UnsupportedCallError& error) {
    return lc_unsupported(answer, error.what());
  }
}

}  // namespace
}  // namespace lanecheck::kernels

const lc_plugin* lanecheck_plugin() {
  using lanecheck::kernels::handle_call;
  static const lc_plugin plugin{LC_VERSION, LANECHECK_BACKEND, handle_call<false>, handle_call<true>};
  return &plugin;
}
