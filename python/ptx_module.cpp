// lanecheck._ptx: runs PTX and AMD code objects on the emulator. It does not link to the harness.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>
#include <system_error>

#include "python/interruptible_call.h"
#include "python/shadow_bindings.h"
#include "reference/emulator/emulator.h"
#include "reference/emulator/engine/shadow/shadow.h"
#include "reference/emulator/module_factory.h"
#include "reference/emulator/ptx/matrix/tensor_map.h"
#include "reference/error.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace lanecheck::emulator {
namespace {

using Size3 = std::array<unsigned, 3>;

Index3 make_index(const Size3& size) { return {size[0], size[1], size[2]}; }

struct LaunchResult {
  engine::KernelInfo kernel_info;
  std::vector<ReportedFinding> findings;
  std::vector<std::string> unchecked_rules;
  std::string printed_text;
  uint64_t lane_instruction_count = 0;
};

struct RunSettings {
  bool is_checked;
  double timeout_seconds;
  int thread_count;
  uint64_t schedule_seed;
  std::shared_ptr<engine::Shadow> shadow{};
};

struct TargetModule {
  const Target& target;
  std::unique_ptr<engine::Module> module;

  TargetModule(const nb::bytes& code, std::string_view target_name, engine::ModuleOptions options)
      : target(find_target(target_name)),
        module(create_module({code.c_str(), code.size()}, target, std::move(options))) {}

  LaunchResult launch(std::string_view kernel, const LaunchConfig& config, const nb::bytes& arguments,
                      std::vector<DeviceTensor> tensors, const RunSettings& settings) {
    const std::span argument_bytes(static_cast<const std::byte*>(arguments.data()), arguments.size());
    const InterruptibleCall call;
    LaunchResult result;
    result.kernel_info = module->load_kernel(kernel);
    std::mutex print_mutex;
    std::atomic<uint64_t> lane_instruction_count = 0;
    const auto print_text = [&](std::string_view text) {
      const std::scoped_lock lock(print_mutex);
      result.printed_text += text;
    };

    Emulator emulator(target, settings.thread_count);
    emulator.begin_case({.schedule_seed = settings.schedule_seed, .memory = {.tensors = std::move(tensors)}});
    EmulatedDevice& device = emulator.get_device();
    device.submit_launch(module->make_launch(device, kernel, config, argument_bytes,
                                             {.is_checked = settings.is_checked,
                                              .timeout_seconds = settings.timeout_seconds,
                                              .print_text = print_text,
                                              .lane_instruction_count = &lane_instruction_count,
                                              .shadow = settings.shadow.get(),
                                              .launch_info = &result.kernel_info}));
    result.findings = emulator.list_findings();
    result.unchecked_rules = emulator.list_unchecked_rules();
    result.lane_instruction_count = lane_instruction_count;
    return result;
  }
};

void* map_memory(void* address, size_t bytes, int flags, int descriptor) {
  void* const memory = mmap(address, bytes, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, descriptor, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return memory;
}

constexpr size_t kPatternFileBytes = size_t{4} << 20;

int create_pattern_file() {
  const int descriptor = memfd_create("lanecheck-uninitialised", MFD_CLOEXEC);
  if (descriptor < 0 || ftruncate(descriptor, kPatternFileBytes) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot create a memory file");
  void* const memory = map_memory(nullptr, kPatternFileBytes, MAP_SHARED, descriptor);
  fill_uninitialised(memory, kPatternFileBytes);
  munmap(memory, kPatternFileBytes);
  return descriptor;
}

// Copy-on-write mappings of one file, so that only the pages that are written take memory.
nb::ndarray<nb::numpy, uint8_t> map_uninitialised(size_t bytes) {
  using Mapping = std::span<std::byte>;
  static const int descriptor = create_pattern_file();
  const Mapping mapping(static_cast<std::byte*>(map_memory(nullptr, bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1)),
                        bytes);
  const nb::capsule owner(new Mapping(mapping), [](void* pointer) noexcept {
    const std::unique_ptr<Mapping> owned(static_cast<Mapping*>(pointer));
    munmap(owned->data(), owned->size());
  });
  for (size_t offset = 0; offset < bytes; offset += kPatternFileBytes)
    map_memory(&mapping[offset], std::min(kPatternFileBytes, bytes - offset), MAP_PRIVATE | MAP_FIXED,
               descriptor);
  return {mapping.data(), {bytes}, owner};
}

nb::bytes encode_tensor_map(uint64_t address, uint32_t data_type, const std::vector<uint64_t>& shape,
                            const std::vector<uint64_t>& stride_bytes, const std::vector<uint32_t>& box_shape,
                            uint32_t swizzle, bool fills_with_nan) {
  constexpr uint32_t kPromotion128Bytes = 2;  // Triton's choice.
  require(shape.size() <= ptx::kMaxTensorRank && box_shape.size() == shape.size() &&
              stride_bytes.size() + 1 == shape.size(),
          "a tensor descriptor has {} sizes, {} strides and {} block sizes; the counts must be equal and at "
          "most {}",
          shape.size(), stride_bytes.size() + 1, box_shape.size(), ptx::kMaxTensorRank);
  ptx::TensorMapDescription description{.element_type = static_cast<ptx::TensorElementType>(data_type),
                                        .rank = static_cast<uint32_t>(shape.size()),
                                        .address = address,
                                        .swizzle = swizzle,
                                        .l2_promotion = kPromotion128Bytes,
                                        .out_of_bounds_fill = fills_with_nan};
  std::ranges::copy(shape, description.sizes.begin());
  std::ranges::copy(stride_bytes, description.strides.begin());
  std::ranges::copy(box_shape, description.box_sizes.begin());
  const ptx::EncodedTensorMap encoded = ptx::encode_tensor_map(description);
  return nb::bytes(encoded.data(), encoded.size());
}

void bind_launch_inputs(nb::module_& module) {
  nb::class_<DeviceTensor>(module, "Tensor")
      .def("__init__",
           [](DeviceTensor* self, std::string name, Address address, int64_t element_bytes,
              std::vector<int64_t> shape, std::vector<int64_t> strides, bool may_be_uninitialised) {
             new (self) DeviceTensor{.name = std::move(name),
                                     .address = address,
                                     .element_bytes = element_bytes,
                                     .shape = std::move(shape),
                                     .strides = std::move(strides),
                                     .is_writable = true,
                                     .may_be_uninitialised = may_be_uninitialised};
           });
  nb::class_<LaunchConfig>(module, "LaunchConfig")
      .def("__init__", [](LaunchConfig* self, const Size3& grid, const Size3& block, const Size3& cluster,
                          size_t shared_bytes) {
        new (self) LaunchConfig{make_index(grid), make_index(block), shared_bytes, true, make_index(cluster)};
      });
  nb::class_<RunSettings>(module, "RunSettings")
      .def(nb::init<bool, double, int, uint64_t>(), "is_checked"_a, "timeout_seconds"_a, "thread_count"_a,
           "schedule_seed"_a)
      .def_rw("shadow", &RunSettings::shadow, nb::for_setter(nb::arg("shadow").none()));

  module.def("fill_uninitialised", [](uintptr_t address, size_t bytes) {
    fill_uninitialised(std::bit_cast<void*>(address), bytes);
  });
  module.def("encode_tensor_map", &encode_tensor_map, "address"_a, "data_type"_a, "shape"_a, "stride_bytes"_a,
             "box_shape"_a, "swizzle"_a, "fills_with_nan"_a);
  module.def("map_uninitialised", &map_uninitialised);
  module.def("normalize_target_name", [](std::string_view target) { return find_target(target).name; });
  module.def("get_shared_memory_limit",
             [](std::string_view target) { return find_target(target).shared_memory_bytes; });
}

void bind_launch_results(nb::module_& module) {
  nb::class_<TensorElement>(module, "TensorElement")
      .def_ro("tensor", &TensorElement::tensor)
      .def_ro("index", &TensorElement::index);
  nb::class_<ReportedFinding>(module, "Finding")
      .def_prop_ro("kind", [](const ReportedFinding& self) { return get_kind_name(self.kind); })
      .def_ro("text", &ReportedFinding::text)
      .def_prop_ro("path", [](const ReportedFinding& self) { return self.source.path; })
      .def_prop_ro("line", [](const ReportedFinding& self) { return self.source.line; })
      .def_prop_ro(
          "block",
          [](const ReportedFinding& self) { return Size3{self.block.x, self.block.y, self.block.z}; })
      .def_ro("thread", &ReportedFinding::thread)
      .def_ro("lane", &ReportedFinding::lane)
      .def_ro("count", &ReportedFinding::count)
      .def_ro("element", &ReportedFinding::element);
  nb::class_<LaunchResult>(module, "LaunchResult")
      .def_ro("findings", &LaunchResult::findings)
      .def_ro("unchecked_rules", &LaunchResult::unchecked_rules)
      .def_prop_ro("printed_text",
                   [](const LaunchResult& self) {
                     return nb::bytes(self.printed_text.data(), self.printed_text.size());
                   })
      .def_ro("kernel_info", &LaunchResult::kernel_info)
      .def_ro("lane_instruction_count", &LaunchResult::lane_instruction_count);
}

void bind_modules(nb::module_& module) {
  using engine::KernelInfo;
  nb::class_<engine::Parameter>(module, "Parameter")
      .def_ro("offset", &engine::Parameter::offset)
      .def_ro("byte_count", &engine::Parameter::bytes);
  nb::class_<KernelInfo>(module, "KernelInfo")
      .def_prop_ro("fusion", [](const KernelInfo& self) { return get_name(self.fusion); })
      .def_prop_ro("evidence", [](const KernelInfo& self) { return get_name(self.evidence); })
      .def_ro("unmeasured_opcodes", &KernelInfo::unmeasured_opcodes)
      .def_ro("depends_on_schedule", &KernelInfo::depends_on_schedule)
      .def_prop_ro("is_exact", &KernelInfo::is_exact);
  nb::class_<engine::ModuleOptions>(module, "ModuleOptions")
      .def(nb::init<bool, std::string, std::string, std::vector<std::string>, std::string>(),
           "allows_fusion"_a = true, "ptxas"_a = "", "nvdisasm"_a = "",
           "ptxas_options"_a = std::vector<std::string>(), "cache_directory"_a = "");
  nb::class_<TargetModule>(module, "Module")
      .def(nb::init<const nb::bytes&, std::string_view, engine::ModuleOptions>())
      .def("list_parameters", [](const TargetModule& self,
                                 std::string_view kernel) { return self.module->list_parameters(kernel); })
      .def(
          "load_kernel",
          [](TargetModule& self, std::string_view kernel) { return self.module->load_kernel(kernel); },
          nb::call_guard<InterruptibleCall>())
      .def("launch", &TargetModule::launch);
}

}  // namespace
}  // namespace lanecheck::emulator

NB_MODULE(_ptx, module) {
  using namespace lanecheck;
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const InvalidInputError& error) {
      PyErr_Format(PyExc_ValueError, "%s", error.what());
    } catch (const EnvironmentError& error) {
      PyErr_Format(PyExc_OSError, "%s", error.what());
    } catch (const CancelledError&) {
      if (PyErr_Occurred() == nullptr) PyErr_SetNone(PyExc_KeyboardInterrupt);
    }
  });
  nb::set_leak_warnings(false);
  emulator::bind_shadows(module);
  emulator::bind_launch_inputs(module);
  emulator::bind_launch_results(module);
  emulator::bind_modules(module);
}
