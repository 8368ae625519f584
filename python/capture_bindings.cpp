#include "python/capture_bindings.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "harness/capture/capture_writer.h"
#include "python/interruptible_call.h"

namespace nb = nanobind;

namespace lanecheck {
namespace {

std::string copy_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

}  // namespace

void bind_captures(nb::module_& module) {
  nb::class_<CapturedLaunch>(module, "CapturedLaunch")
      .def("__init__",
           [](CapturedLaunch* self, std::string code, std::string kernel, bool allows_fusion,
              const emulator::LaunchConfig& config, const nb::bytes& arguments) {
             new (self) CapturedLaunch{.code = std::move(code),
                                       .kernel = std::move(kernel),
                                       .allows_fusion = allows_fusion,
                                       .config = config,
                                       .arguments = copy_bytes(arguments)};
           })
      .def("add_tensor",
           [](CapturedLaunch& self, std::string name, uint64_t address, std::string dtype,
              int64_t element_bytes, std::vector<int64_t> shape, std::vector<int64_t> strides) {
             self.tensors.push_back({std::move(name), address, std::move(dtype), element_bytes,
                                     std::move(shape), std::move(strides)});
           })
      .def("set_memory_before", [](CapturedLaunch& self, uint64_t address,
                                   const nb::bytes& data) { self.memory[address].before = copy_bytes(data); })
      .def("set_memory_after",
           [](CapturedLaunch& self, uint64_t address, const nb::bytes& data) {
             self.memory.at(address).after = copy_bytes(data);
           })
      .def_rw("gpu_error", &CapturedLaunch::gpu_error);

  nb::class_<CaptureWriter>(module, "CaptureWriter")
      .def("__init__", [](CaptureWriter* self,
                          std::string_view target) { new (self) CaptureWriter(find_target(target)); })
      .def(
          "add_launch",
          [](CaptureWriter& self, CapturedLaunch& launch, const emulator::ptx::ModuleOptions& options) {
            self.add_launch(std::move(launch), options);
          },
          nb::call_guard<InterruptibleCall>())
      .def("write_file", [](const CaptureWriter& self, const nb::bytes& path) {
        const std::string path_text = copy_bytes(path);
        const InterruptibleCall call;
        self.write_file(path_text);
      });
}

}  // namespace lanecheck
