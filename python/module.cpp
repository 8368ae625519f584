// lanecheck._core: converts arguments, releases the GIL and calls the harness. Reports cross as JSON.
#include <fmt/ranges.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "harness/report/json.h"
#include "harness/report/status.h"
#include "harness/report/text.h"
#include "harness/run/callable.h"
#include "harness/run/check.h"
#include "harness/run/selection.h"
#include "harness/run/verifier.h"
#include "harness/text_format.h"
#include "python/capture_bindings.h"
#include "python/interruptible_call.h"
#include "python/python_buffer_device.h"
#include "reference/parallel.h"
#include "reference/tensor/strided_layout.h"

namespace nb = nanobind;

namespace lanecheck {
namespace {

using HostArray = nb::ndarray<nb::ro, nb::device::cpu>;
using Attributes = std::map<std::string, std::string>;
using Values = std::map<std::string, Value>;

using InterruptibleGuard = nb::call_guard<InterruptibleCall>;

DType convert_dlpack_dtype(const nb::dlpack::dtype& type) {
  using enum nb::dlpack::dtype_code;
  static const std::map<std::pair<nb::dlpack::dtype_code, int>, DType> kTypes{
      {{Float, 16}, DType::f16},
      {{Bfloat, 16}, DType::bf16},
      {{Float, 32}, DType::f32},
      {{Float8_E4M3FN, 8}, DType::e4m3fn},
      {{Float8_E5M2, 8}, DType::e5m2},
      {{Float8_E4M3FNUZ, 8}, DType::e4m3fnuz},
      {{Float8_E5M2FNUZ, 8}, DType::e5m2fnuz},
      {{Int, 8}, DType::int8},
      {{UInt, 8}, DType::uint8},
      {{Int, 32}, DType::int32},
      {{Int, 64}, DType::int64}};
  const auto entry = kTypes.find({static_cast<nb::dlpack::dtype_code>(type.code), type.bits});
  require(entry != kTypes.end() && type.lanes == 1, "no operator takes the DLPack type {} of {} bits",
          type.code, type.bits);
  return entry->second;
}

// A tensor with the array whose memory it may be using.
struct ArrayTensor {
  Tensor tensor;
  HostArray array{};

  // `type` names the element type that an integer array encodes. If it is empty, the DLPack type applies.
  static ArrayTensor wrap_array(const HostArray& array, const std::string& type) {
    const std::optional<DType> dtype = type.empty() ? convert_dlpack_dtype(array.dtype()) : find_dtype(type);
    require(dtype && get_element_bytes(*dtype) == static_cast<int64_t>(array.itemsize()),
            "the array cannot hold {}", type);
    const StridedLayout layout({array.shape_ptr(), array.shape_ptr() + array.ndim()},
                               {array.stride_ptr(), array.stride_ptr() + array.ndim()});
    auto* memory = static_cast<std::byte*>(const_cast<void*>(array.data()));
    const nb::gil_scoped_release released;
    return {layout.view_or_copy_tensor(*dtype, memory), array};
  }
};

using ArrayTensors = std::map<std::string, ArrayTensor>;

Tensors unwrap_tensors(const ArrayTensors& wrapped) {
  Tensors tensors;
  for (const auto& [name, entry] : wrapped) tensors[name] = entry.tensor;
  return tensors;
}

ArrayTensors wrap_tensors(const Tensors& tensors) {
  ArrayTensors wrapped;
  for (const auto& [name, tensor] : tensors) wrapped[name] = {tensor};
  return wrapped;
}

// A case file in the types that nanobind converts.
struct Contents {
  Attributes attributes;
  Values params;
  ArrayTensors inputs;
  ArrayTensors outputs;

  CaseFile make_case_file() const {
    return {
        attributes, {params.begin(), params.end()}, unwrap_tensors(inputs), unwrap_tensors(outputs), {}, {},
        {}};
  }
};

void bind_tensors(nb::module_& module) {
  module.def("get_address",
             [](const nb::ndarray<nb::ro>& array) { return reinterpret_cast<uintptr_t>(array.data()); });

  nb::class_<ArrayTensor>(module, "Tensor")
      .def_static("wrap_array", &ArrayTensor::wrap_array)
      .def(
          "clone", [](const ArrayTensor& self) { return ArrayTensor{self.tensor.make_copy()}; },
          InterruptibleGuard())
      .def_prop_ro("dtype", [](const ArrayTensor& self) { return get_name(self.tensor.get_dtype()); })
      .def_prop_ro("shape", [](const ArrayTensor& self) { return self.tensor.get_shape(); })
      .def(
          "bytes",
          [](const ArrayTensor& self) {
            return nb::ndarray<nb::numpy, uint8_t>(self.tensor.get_address(0),
                                                   {static_cast<size_t>(self.tensor.get_byte_count())});
          },
          nb::rv_policy::reference_internal);
}

void bind_recorded_calls(nb::module_& module) {
  nb::class_<Contents>(module, "Contents")
      .def(nb::init<Attributes, Values, ArrayTensors, ArrayTensors>())
      .def_ro("attributes", &Contents::attributes)
      .def_ro("params", &Contents::params)
      .def_ro("inputs", &Contents::inputs)
      .def_ro("outputs", &Contents::outputs);

  module.def("parse_omitted", [](std::string_view names) {
    const std::set<std::string> omitted = parse_omitted(names);
    return std::vector(omitted.begin(), omitted.end());
  });
  module.def(
      "check",
      [](const Contents& contents, const ArrayTensors& inputs_after, const Attributes& aliases,
         const std::set<std::string>& returned_as_none, double diagnosis_seconds) {
        const CaseFile file = contents.make_case_file();
        std::set<std::string> observed_inputs;
        for (const auto& [name, tensor] : inputs_after) observed_inputs.insert(name);
        const RecordedCall recorded_call = RecordedCall::make_from_file(file, nullptr, observed_inputs);
        CheckOptions options = make_check_options(file, recorded_call);
        options.inputs_after = unwrap_tensors(inputs_after);
        options.aliases = aliases;
        options.returned_as_none = returned_as_none;
        options.diagnosis_seconds = diagnosis_seconds;
        return serialize_case_report(
            make_case_report(check_recorded_call(recorded_call, file.get_attribute("op"), options)));
      },
      InterruptibleGuard());
  module.def(
      "reference",
      [](const Contents& contents) {
        const CaseFile file = contents.make_case_file();
        RecordedCall recorded_call = RecordedCall::make_from_file(file, nullptr);
        recorded_call.run_model(file.get_attribute("recipe"));
        return wrap_tensors(recorded_call.get_full_outputs());
      },
      InterruptibleGuard());
  module.def(
      "save",
      [](const std::string& path, const Contents& contents) {
        const CaseFile file = contents.make_case_file();
        require_checkable(file);
        write_case_file(path, file);
      },
      InterruptibleGuard());
  module.def(
      "load",
      [](const std::string& path, const std::string& op) {
        CaseFile file = materialize_tensors(read_case_file(path, op));
        if (file.attributes.contains("case")) {
          const CheckOptions options = make_check_options(file, RecordedCall::make_from_file(file, nullptr));
          file.attributes["omitted"] = fmt::format("{}", fmt::join(options.omitted, ","));
        }
        return Contents{file.attributes, file.params, wrap_tensors(file.inputs), wrap_tensors(file.outputs)};
      },
      InterruptibleGuard());
}

std::string verify_callable(const std::string& installation_root, const std::string& target_name,
                            const std::string& case_id, bool needs_digest, nb::handle array_device,
                            int64_t gpu_bytes, const std::string& recipe, int repeat_count,
                            double diagnosis_seconds) {
  const InterruptibleCall call;
  const Target& target = select_target(target_name);
  Verifier verifier({.store = open_golden_store(""),
                     .digest_directory = Installation{installation_root}.get_digest_directory(),
                     .needs_digests = needs_digest,
                     .target = target,
                     .guard_bytes = kDefaultGuardBytes,
                     .repeat_count = repeat_count,
                     .diagnosis_seconds = diagnosis_seconds});
  const Case test_case = parse_case(case_id, target);
  if (!recipe.empty()) test_case.generator->get_operator().find_recipe(recipe);  // Throws if it is unknown.
  PythonBufferDevice device(array_device, call.float_mode.get_previous_mode());
  CallableLauncher launcher(device, target, recipe, gpu_bytes);
  // An interrupt must also end a diagnosis, which catches every exception but a cancellation.
  const CancellationScope scope([&] { return device.get_interrupt() != nullptr; });
  try {
    return serialize_case_report(verifier.verify_case(test_case, launcher));
  } catch (const CancelledError&) {
    if (device.get_interrupt()) std::rethrow_exception(device.get_interrupt());
    throw;
  }
}

// Returns whether the run passed, the number of cases by verdict, and the summary text.
std::tuple<bool, std::map<std::string_view, int64_t>, std::string> summarize_reports(
    const std::vector<std::string>& serialized_reports) {
  RunReport report;
  for (const std::string& text : serialized_reports) report.cases.push_back(parse_case_report(text));
  const std::optional<std::string> skip_error = find_skip_error(report.cases);
  // A run in which some cases ran has a report, although it does not pass.
  if (skip_error && count_verdict(report.cases, Verdict::skipped) == std::ssize(report.cases))
    throw InvalidInputError(*skip_error);
  std::map<std::string_view, int64_t> counts;
  for (const std::string_view name : kVerdictNames)
    counts[name] = count_verdict(report.cases, parse_verdict(name));
  return {!skip_error && get_exit_status(report.cases) == kPassed, counts,
          format_summary(report) + skip_error.value_or("")};
}

void bind_verification(nb::module_& module) {
  nb::class_<CaseSelection>(module, "CaseSelection")
      .def(nb::init<>())
      .def_rw("arguments", &CaseSelection::arguments)
      .def_rw("matrix", &CaseSelection::matrix)
      .def_rw("model", &CaseSelection::model)
      .def_rw("op", &CaseSelection::op)
      .def_rw("globs", &CaseSelection::globs)
      .def_rw("excluded_globs", &CaseSelection::excluded_globs);

  module.def(
      "select_cases",
      [](const std::string& installation_root, const CaseSelection& selection,
         const std::string& target_name) {
        const Target& target = select_target(target_name);
        std::vector<std::tuple<std::string, Values, bool>> cases;
        for (const Case& test_case : select_cases({installation_root}, selection, target))
          cases.emplace_back(test_case.id, test_case.config, has_committed_digests(selection, target));
        return cases;
      },
      InterruptibleGuard());
  module.def("verify_callable", &verify_callable);
  module.def("summarize_reports", &summarize_reports);
  module.def("is_mostly_skipped", &is_mostly_skipped);
  module.def("is_pass", [](std::string_view verdict) { return is_pass(parse_verdict(verdict)); });
  module.def("is_failure", [](std::string_view verdict) { return is_failure(parse_verdict(verdict)); });
}

}  // namespace
}  // namespace lanecheck

NB_MODULE(_core, module) {
  using namespace lanecheck;
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const InvalidInputError& error) {
      // Unlike PyErr_SetString, this takes a message that is not UTF-8, as a file's contents may be.
      PyErr_Format(PyExc_ValueError, "%s", escape_control_characters(error.what()).c_str());
    } catch (const CancelledError&) {
      if (PyErr_Occurred() == nullptr) PyErr_SetNone(PyExc_KeyboardInterrupt);
    }
  });
  // An exception that the user keeps holds our objects through its traceback, which is no leak of ours.
  nb::set_leak_warnings(false);
  module.attr("VERSION") = LANECHECK_VERSION;
  module.attr("DEFAULT_DIAGNOSIS_TIME") = kDefaultDiagnosisSeconds;
  module.attr("DEFAULT_TARGET") = kDefaultTarget;
  bind_tensors(module);
  bind_recorded_calls(module);
  bind_verification(module);
  bind_captures(module);
}
