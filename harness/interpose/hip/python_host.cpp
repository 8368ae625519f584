// Passes the launches of a library in a Python process, such as FlyDSL's, to emulate_gpu, which knows the
// tensors. python/lanecheck/_gpu/hip_runtime.py is the other side.
#include <array>

#include "harness/interpose/runtime/device_model.h"
#include "harness/interpose/runtime/runtime.h"

namespace lanecheck::interpose {

struct PythonHandlers {
  // `sizes` has those of the grid, those of a block, and the bytes of dynamic shared memory.
  void (*launch_kernel)(const char* code, size_t code_bytes, const char* kernel, const uint64_t* sizes,
                        const char* arguments, size_t argument_bytes);
  void (*report_refusal)(const char* message);
};

namespace {

class PythonHost : public Host {
 public:
  PythonHost(Runtime& runtime, const Target* target, const PythonHandlers& handlers)
      : runtime_(runtime), target_(target), handlers_(handlers) {}

  const Target& get_target() const override {
    require(target_ != nullptr, "this process uses emulate_gpu's HIP runtime, but no AMD target is emulated");
    return *target_;
  }
  int get_multiprocessor_count() const override {
    return get_device_model(get_target()).multiprocessor_count;
  }

  void launch_kernel(const KernelCall& call, StreamHandle /*stream*/) override {
    const std::string& code = call.binary->get_image(runtime_.get_target()).code;
    const auto& [grid, block] = std::pair(call.config.grid, call.config.block);
    const std::array<uint64_t, 7> sizes{
        grid.x, grid.y, grid.z, block.x, block.y, block.z, call.config.dynamic_shared_bytes};
    handlers_.launch_kernel(code.data(), code.size(), call.kernel.c_str(), sizes.data(),
                            call.arguments.data(), call.arguments.size());
  }

  void enqueue_transfer(const Transfer& transfer, StreamHandle /*stream*/) override {
    run_transfer(transfer);
  }

  bool owns_memory() const override { return false; }
  bool uses_registered_modules() const override { return false; }
  std::string format_resource_refusal(const std::string& function) const override {
    return fmt::format("emulate_gpu does not support this use of {}; keep data in PyTorch tensors", function);
  }
  void check_synchronization(const char* /*function*/) const override {}
  void report_refusal(const std::string& message) override { handlers_.report_refusal(message.c_str()); }

 private:
  Runtime& runtime_;
  const Target* target_;
  PythonHandlers handlers_;
};

}  // namespace

// `target` is null outside a context that emulates an AMD GPU.
LANECHECK_CUDA_API void lanecheck_set_python_host(const char* target, const PythonHandlers* handlers) {
  run_api_call([&](Runtime& runtime) {
    runtime.host =
        std::make_unique<PythonHost>(runtime, target != nullptr ? &find_target(target) : nullptr, *handlers);
  });
}

}  // namespace lanecheck::interpose
