#pragma once

#include "golden/files/golden_store.h"
#include "harness/diagnosis/launch_context.h"
#include "harness/run/launcher.h"
#include "harness/run/memory_image.h"

namespace lanecheck {

// One run of a case on a launcher's kernels.
class CaseRun {
 public:
  // Each `schedule` gives the emulator a different order of blocks and lanes.
  CaseRun(const Case& test_case, const RecordedCall& golden, Launcher& launcher, int64_t guard_bytes,
          int schedule = 0);
  CaseRun(const CaseRun&) = delete;
  CaseRun& operator=(const CaseRun&) = delete;
  ~CaseRun();

  // Launches the kernel and computes the verdict. Call it before any other method.
  Result verify_outputs(bool log_lanes = false);

  // Sets the cause of a failed `result`, for which it may launch this case and variants of it.
  // `is_deterministic` says whether all launches so far gave the same bits. Stops after `max_seconds`.
  void diagnose_result(Result& result, bool is_deterministic, double max_seconds);

  // For the verdict `error`.
  FailureKind get_failure_kind() const { return failure_kind_; }

  // Absent on a GPU, and if the kernel did not run to completion.
  const std::optional<EmulatorReport>& get_emulator_report() const { return emulator_report_; }

  // Empty if the kernel did not run to completion.
  const KernelOutputs& get_outputs() const { return outputs_; }

  // The written elements under the recipe that the kernel declares, or else the golden's.
  const Tensors& get_expected() const { return expected_; }

  // For further launches, without a verdict. reset_memory() writes the inputs in the layout of get_image().
  const MemoryImage& get_image() const { return image_; }
  std::byte* reset_memory();
  RunReply send_run_request(RunSettings settings);

 private:
  std::optional<ExpectedDispatch> predict_dispatch() const;
  void run_and_compare(Result& result, bool log_lanes);
  RunReply launch_kernel(bool log_lanes);
  void apply_launch_rules(const std::optional<ExpectedDispatch>& expected_dispatch, Result& result) const;
  bool is_vacuous_pass() const;
  std::byte* map_memory() { return launcher_.get_memory().map_bytes(image_.get_spec().get_byte_count()); }
  PassCriteria get_pass_criteria() const {
    return {*golden_.op,     *golden_.validated_call,
            *golden_.target, recipe_,
            &expected_,      launcher_.get_device().is_emulated()};
  }

  // In case_shadow.cpp. A `bounded` result must also pass without the kernel's roundings.
  void check_unrounded_run(Result& result);
  void trace_first_difference(Result& result);
  std::optional<ShadowReply> launch_with_shadow(ShadowRequest request);

  LaunchContext make_launch_context();
  void diagnose_with_context(const LaunchContext& context, Result& result) const;
  Tensors read_memory(LaunchContext::Phase phase, const LaunchContext::StridesByTensor& requested_strides);
  Result rerun_with_settings(const Params& changes, bool is_diagnosed);

  const Case& case_;
  const RecordedCall& golden_;
  Launcher& launcher_;
  int schedule_index_;
  MemoryImage image_;
  std::optional<EmulatorReport> emulator_report_;
  const Recipe* recipe_ = nullptr;  // that the plugin declares
  Tensors expected_;
  KernelOutputs outputs_;
  FailureKind failure_kind_ = FailureKind::fault;
  bool fails_only_unrounded_ = false;
};

// With the verdict `error`, until another is computed.
Result make_initial_result(const Case& test_case);

// For a result that is reported without diagnose_result(): moves the emulator's findings from the diagnosis
// to the reason, since they may not be the cause.
void clear_diagnosis(Result& result);

}  // namespace lanecheck
