#include "python/shadow_bindings.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "python/interruptible_call.h"
#include "reference/emulator/engine/shadow/unrounded_run.h"
#include "reference/emulator/engine/shadow/value_trace.h"
#include "reference/error.h"

namespace nb = nanobind;

namespace lanecheck::emulator {
namespace {

using namespace engine;

template <class T>
using OutputArray = nb::ndarray<nb::numpy, T, nb::ndim<1>>;
template <class T>
using InputArray = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class T>
OutputArray<T> allocate_array(size_t count) {
  T* const elements = new T[count];
  return {elements, {count}, nb::capsule(elements, [](void* pointer) noexcept {
            delete[] static_cast<T*>(pointer);
          })};
}

template <auto Member>
nb::object collect_input_field(const Dependencies& dependencies) {
  auto array = allocate_array<std::remove_cvref_t<decltype(InputUse{}.*Member)>>(dependencies.inputs.size());
  std::ranges::transform(dependencies.inputs, array.data(), Member);
  return array.cast();
}

DType parse_dtype(std::string_view name) {
  const std::optional<DType> type = find_dtype(name);
  if (!type) throw_invalid_input("unknown dtype {}", name);
  return *type;
}

void* get_pointer(uintptr_t address) { return std::bit_cast<void*>(address); }

struct CountedRounding : RoundingSite, RoundingCounts {};

struct LossSite {
  SourceLine source;
  uint64_t count;
};

void bind_unrounded_run(nb::module_& module) {
  nb::class_<CountedRounding>(module, "RoundingSite")
      .def_ro("source", &CountedRounding::source)
      .def_prop_ro("format", [](const CountedRounding& self) { return get_format_name(self); })
      .def_prop_ro("mode",
                   [](const CountedRounding& self) {
                     return std::array{"nearest_even", "toward_zero", "down", "up", "nearest_away"}.at(
                         std::to_underlying(self.rounding));
                   })
      .def_ro("inexact_count", &CountedRounding::inexact_count)
      .def_ro("overflow_count", &CountedRounding::overflow_count)
      .def_ro("underflow_count", &CountedRounding::underflow_count);
  nb::class_<LossSite>(module, "LossSite")
      .def_ro("source", &LossSite::source)
      .def_ro("count", &LossSite::count);
  nb::class_<UnroundedRun, Shadow>(module, "UnroundedRun")
      .def("__init__",
           [](UnroundedRun* self, const std::vector<SourceLine>& rounded_lines) {
             new (self) UnroundedRun({rounded_lines.begin(), rounded_lines.end()});
           })
      .def("read_values",
           [](UnroundedRun& self, uintptr_t address, size_t count, std::string_view dtype) {
             const FloatModeScope float_mode;
             const auto values = allocate_array<float>(count);
             const auto is_unrounded = allocate_array<bool>(count);
             self.read_values(get_pointer(address), parse_dtype(dtype), {values.data(), count},
                              {is_unrounded.data(), count});
             return std::pair(values, is_unrounded);
           })
      .def(
          "write_values",
          [](UnroundedRun& self, uintptr_t address, const InputArray<float>& values, std::string_view dtype) {
            self.write_values(get_pointer(address), parse_dtype(dtype), {values.data(), values.size()});
          })
      .def("list_roundings",
           [](const UnroundedRun& self) {
             std::vector<CountedRounding> sites;
             sites.reserve(self.roundings.size());
             for (const auto& [site, counts] : self.roundings) sites.push_back({site, counts});
             return sites;
           })
      .def("list_losses", [](const UnroundedRun& self) {
        std::vector<LossSite> sites;
        sites.reserve(self.losses.size());
        for (const auto& [source, count] : self.losses) sites.push_back({source, count});
        return sites;
      });
}

void bind_value_trace(nb::module_& module) {
  nb::class_<TracedAccess>(module, "TracedAccess")
      .def_ro("source", &TracedAccess::source)
      .def_ro("kernel", &TracedAccess::kernel)
      .def_ro("launch_index", &TracedAccess::launch_index)
      .def_prop_ro(
          "block",
          [](const TracedAccess& self) { return std::array{self.block.x, self.block.y, self.block.z}; })
      .def_ro("first_thread", &TracedAccess::first_thread)
      .def_ro("first_lane", &TracedAccess::first_lane)
      .def_ro("index_lines", &TracedAccess::index_lines);
  nb::class_<Dependencies>(module, "Dependencies")
      .def_ro("accesses", &Dependencies::accesses)
      .def_ro("store_index", &Dependencies::store_index)
      .def_ro("store_lane", &Dependencies::store_lane)
      .def_ro("lines", &Dependencies::lines)
      .def_ro("cut_lines", &Dependencies::cut_lines)
      .def_ro("accumulators", &Dependencies::accumulators)
      .def_ro("truncated_lines", &Dependencies::truncated_lines)
      .def_ro("is_complete", &Dependencies::is_complete)
      .def_prop_ro("addresses", collect_input_field<&InputUse::address>)
      .def_prop_ro("access_indices", collect_input_field<&InputUse::access_index>)
      .def_prop_ro("lanes", collect_input_field<&InputUse::lane>)
      .def_prop_ro("cut_indices", collect_input_field<&InputUse::cut_index>);
  nb::class_<ValueTrace, Shadow>(module, "ValueTrace")
      .def(nb::init<uint64_t>(), nb::arg("max_block_count") = UINT64_MAX)
      .def(
          "find_dependencies",
          [](ValueTrace& self, uintptr_t address, std::string_view dtype, bool includes_cut_paths) {
            return self.find_dependencies(get_pointer(address), parse_dtype(dtype), includes_cut_paths);
          },
          nb::call_guard<InterruptibleCall>());
}

}  // namespace

void bind_shadows(nb::module_& module) {
  nb::class_<SourceLine>(module, "SourceLine")
      .def(nb::init<std::string, int>())
      .def_ro("path", &SourceLine::path)
      .def_ro("line", &SourceLine::line);
  nb::class_<Shadow>(module, "Shadow")
      .def("read_tags",
           [](Shadow& self, uintptr_t address, size_t byte_count) {
             const auto tags = allocate_array<Tag>(byte_count);
             TagStore::Cursor(self.global_tags).read_tags(get_pointer(address), {tags.data(), byte_count});
             return tags;
           })
      .def("write_tags",
           [](Shadow& self, uintptr_t address, const InputArray<Tag>& tags) {
             TagStore::Cursor(self.global_tags).write_tags(get_pointer(address), {tags.data(), tags.size()});
           })
      .def("erase_tags", [](Shadow& self, uintptr_t address, size_t byte_count) {
        TagStore::Cursor(self.global_tags).erase_tags(get_pointer(address), byte_count);
      });
  module.attr("UNKNOWN_NODE") = kUnknownNode;
  bind_unrounded_run(module);
  bind_value_trace(module);
}

}  // namespace lanecheck::emulator
