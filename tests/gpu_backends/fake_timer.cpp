// A backend for testing `bench` without a GPU. It is the emulator, except that a captured launch is not run
// but costs a known time, on a clock that slows with every replay. A copy's file name gives its behaviour:
// "slow" doubles the cost and requests a workspace, and "idle" launches nothing.
#include <dlfcn.h>

#include <cstdlib>
#include <string>

#include "kernels/plugin.h"
#include "tests/plugins/wrapped_table.h"

namespace {

constexpr int64_t kWorkspaceBytes = 1024;

// Each copy of the library accesses the runtime's instance through the stream handle.
struct FakeTimer {
  bool is_capturing = false;
  double graph_seconds = 0;
  double slowdown = 1;
} fake_timer;

template <class Table>
const Table& load_emulator_table(const char* symbol) {
  return load_wrapped_table<Table>(symbol, "WRAPPED_EMULATOR");
}

bool has_behaviour(const char* behaviour) {
  Dl_info self{};
  dladdr(&fake_timer, &self);
  return std::string(self.dli_fname).ends_with(std::string(behaviour) + ".so");
}

lc_status plan_call(const lc_call* call, lc_answer* answer) {
  const lc_status status = load_emulator_table<lc_plugin>("lanecheck_plugin").plan(call, answer);
  if (has_behaviour("slow")) answer->workspace_bytes = kWorkspaceBytes;
  return status;
}

lc_status launch_kernel(const lc_call* call, lc_answer* answer) {
  if (has_behaviour("slow") && call->workspace == nullptr) return LC_FAILED;
  auto& timer = *static_cast<FakeTimer*>(call->stream);
  if (timer.is_capturing) timer.graph_seconds += has_behaviour("slow") ? 2e-6 : 1e-6;
  if (timer.is_capturing || has_behaviour("idle")) return LC_OK;
  return load_emulator_table<lc_plugin>("lanecheck_plugin").launch(call, answer);
}

const char* open_device(const char* target, lc_device* device, void** stream) {
  const char* failure = load_emulator_table<lc_runtime>("lanecheck_runtime").open(target, device, stream);
  *stream = &fake_timer;
  return failure;
}

const char* begin_capture() {
  fake_timer.is_capturing = true;
  fake_timer.graph_seconds = 0;
  return nullptr;
}

const char* end_capture() {
  fake_timer.is_capturing = false;
  return nullptr;
}

const char* replay_graph(double* seconds) {
  fake_timer.slowdown *= 1.005;
  *seconds = fake_timer.graph_seconds * fake_timer.slowdown;
  return nullptr;
}

const char* stream_bytes(const void* /*source*/, int64_t /*read*/, void* /*destination*/,
                         int64_t /*written*/) {
  fake_timer.graph_seconds += 1e-7;
  return nullptr;
}

}  // namespace

const lc_plugin* lanecheck_plugin() {
  static const lc_plugin plugin{LC_VERSION, "fake_timer", plan_call, launch_kernel};
  return &plugin;
}

const lc_runtime* lanecheck_runtime() {
  static lc_runtime runtime = load_emulator_table<lc_runtime>("lanecheck_runtime");
  runtime.open = open_device;
  runtime.begin_capture = begin_capture;
  runtime.end_capture = end_capture;
  runtime.replay = replay_graph;
  runtime.stream_bytes = stream_bytes;
  return &runtime;
}
