// Wraps the plugin named by WRAPPED, an emulator build, and injects the fault that FAULT_MODE names. With
// ONLY_TOKENS, it does so only in rope_cache cases of at least that many tokens; ONLY_CACHE_BYTES is a
// minimum for the value cache.
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

#include "kernels/common/call.h"
#include "tests/plugins/wrapped_table.h"

extern "C" LC_EXPORT const char lanecheck_forms[] = "rope_theta,mrope";

namespace {

using lanecheck::kernels::Arguments;
using lanecheck::kernels::get_element_bytes;

unsigned char* get_bytes(const lc_tensor& tensor) { return static_cast<unsigned char*>(tensor.data); }

int64_t get_dense_bytes(const lc_tensor& tensor) {
  return tensor.shape[0] * tensor.strides[0] * get_element_bytes(tensor.dtype);
}

std::string get_fault_mode(const lc_call& call) {
  if (const char* bytes = std::getenv("ONLY_CACHE_BYTES")) {
    const lc_tensor* cache = Arguments(call).find_input("value_cache");
    if (cache == nullptr || get_dense_bytes(*cache) < std::stol(bytes)) return "";
  }
  const char* min_tokens = std::getenv("ONLY_TOKENS");
  return min_tokens != nullptr && Arguments(call).get_input("q").shape[0] < std::stol(min_tokens)
             ? ""
             : std::getenv("FAULT_MODE");
}

lc_status plan_call(const lc_call* call, lc_answer* answer) {
  const std::string mode = get_fault_mode(*call);
  if (mode == "skip") return LC_UNSUPPORTED;
  const lc_status status = load_wrapped_table<lc_plugin>("lanecheck_plugin").plan(call, answer);
  if (mode.starts_with("undeclared")) answer->recipe[0] = '\0';
  if (mode == "declare-each_op") std::snprintf(answer->recipe, sizeof answer->recipe, "each_op");
  if (mode == "declare-nonsense") std::snprintf(answer->recipe, sizeof answer->recipe, "<b>nonsense</b>");
  if (mode == "overrun-workspace") answer->workspace_bytes = 100;
  return status;
}

void corrupt_memory(const std::string& mode, const Arguments& call) {
  static int launch_count = 0;
  const lc_tensor& out = call.get_output("q_out");
  if (mode == "flip-output" || (mode == "flaky" && ++launch_count % 2 == 1)) get_bytes(out)[2 * 130] ^= 1;
  if (mode == "late" && ++launch_count == 3) get_bytes(out)[0] ^= 1;
  if (mode == "flip-before") get_bytes(out)[-1] ^= 1;
  if (mode == "flip-after") get_bytes(out)[get_dense_bytes(out)] ^= 0x80;
  if (mode == "flip-gap") get_bytes(out)[2 * out.shape[2]] ^= 1;
  if (mode == "flip-input") get_bytes(call.get_input("cos"))[0] ^= 1;
  if (mode == "flip-unused-slot") get_bytes(call.get_output("value_cache"))[0] ^= 1;
  if (mode == "copy-guard") std::memcpy(get_bytes(out) - 16, get_bytes(call.get_input("q")) - 16, 16);
  if (mode == "overrun-workspace") static_cast<char*>(call.get_workspace())[100] = 0;
  if (mode == "undeclared-zero") std::memset(out.data, 0, 256);
}

lc_status launch_kernel(const lc_call* call, lc_answer* answer) {
  const std::string mode = get_fault_mode(*call);
  if (const char* log = std::getenv("LAUNCH_LOG")) std::ofstream(log, std::ios::app) << getpid() << '\n';
  if (mode == "crash") std::abort();
  if (mode == "crash-or-hang" && Arguments(*call).get_input("q").shape[0] >= 9) std::abort();
  while (mode == "crash-or-hang") pause();
  if (mode == "hang-if-dense") {
    const lc_tensor& q = Arguments(*call).get_input("q");
    while (q.strides[0] == q.shape[1] * q.shape[2]) pause();
    return LC_FAILED;
  }
  if (mode == "killed") std::raise(SIGKILL);  // as by the OOM killer
  if (mode == "exit") std::exit(0);
  while (mode == "hang") pause();
  // As a GPU context after an illegal access: every later launch in the process fails too.
  static bool is_context_broken = false;
  is_context_broken = is_context_broken || mode == "poison";
  if (is_context_broken) return LC_FAILED;
  if (mode == "fail") {
    std::snprintf(answer->message, sizeof answer->message, "<script>alert(1)</script> & \x01\xff");
    return LC_FAILED;
  }
  if (mode.ends_with("nothing")) return LC_OK;
  if (mode == "print") std::puts("{\"verdict\": \"exact\"}");
  const lc_status status = load_wrapped_table<lc_plugin>("lanecheck_plugin").launch(call, answer);
  if (!mode.empty()) corrupt_memory(mode, Arguments(*call));
  return status;
}

}  // namespace

const lc_plugin* lanecheck_plugin() {
  static const lc_plugin plugin{LC_VERSION, "emu", plan_call, launch_kernel};
  return &plugin;
}
