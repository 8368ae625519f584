// upstream_tests BUILD PLUGIN TARGET MATRIX OP
// Checks a plugin as the original projects' tests would: with a tolerance, and no lane rules or guard bands.
// Exits with 1 at the first case that they would fail.
#include <algorithm>
#include <cmath>

#include "golden/cases/matrix.h"
#include "harness/run/case_run.h"
#include "harness/run/worker.h"

namespace lanecheck {
namespace {

constexpr double kTimeLimit = 60;
constexpr int64_t kGuardBytes = 4096;

struct Tolerance {
  double absolute;
  double relative;
};

Tolerance get_tolerance(const std::string& op, const Tensor& expected) {
  const bool is_fp8_output = expected.get_element_size() == 1;
  if (op == "qk_norm_cache") return is_fp8_output ? Tolerance{0.1, 0.1} : Tolerance{1e-2, 1e-2};
  if (op == "paged_attention") return is_fp8_output ? Tolerance{1, 0.125} : Tolerance{5e-3, 5e-3};
  if (!is_fp8_output) return expected.get_dtype() == DType::bf16 ? Tolerance{1e-2, 0} : Tolerance{5e-3, 0};
  double maximum = 0;
  for (int64_t i = 0; i < expected.size(); ++i) maximum = std::max(maximum, std::abs(expected.get_value(i)));
  return {maximum / 8, 0};
}

bool is_close(const Tensor& actual, const Tensor& expected, Tolerance tolerance) {
  for (int64_t i = 0; i < actual.size(); ++i) {
    const double error = std::abs(actual.get_value(i) - expected.get_value(i));
    const bool both_nan = std::isnan(actual.get_value(i)) && std::isnan(expected.get_value(i));
    if (!both_nan && !(error <= tolerance.absolute + tolerance.relative * std::abs(expected.get_value(i))))
      return false;
  }
  return true;
}

bool passes_tolerance(const Case& test_case, const Target& target, Worker& worker) {
  const RecordedCall golden = RecordedCall::make_from_model(test_case, target);
  CaseRun run(test_case, golden, worker, kGuardBytes);
  const Verdict verdict = run.verify_outputs().verdict;
  if (verdict == Verdict::error || !run.get_outputs().corrupted_outputs.empty()) return false;
  return std::ranges::all_of(run.get_outputs().written, [&](const auto& output) {
    const Tensor& expected = golden.written.at(output.first);
    return is_close(output.second, expected, get_tolerance(golden.op->name, expected));
  });
}

}  // namespace
}  // namespace lanecheck

int main(int argc, char** argv) try {
  using namespace lanecheck;
  require(argc == 6, "usage: upstream_tests BUILD PLUGIN TARGET MATRIX OP");
  const Target& target = find_target(argv[3]);
  Worker worker({{argv[1]}, "emu", argv[2], argv[3], kTimeLimit});
  const std::vector<Case> cases = expand_matrix(argv[4], target, argv[5]);
  require(!cases.empty(), "{} has no case of {}", argv[4], argv[5]);
  return std::ranges::all_of(
             cases, [&](const Case& test_case) { return passes_tolerance(test_case, target, worker); })
             ? 0
             : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "upstream_tests: %s\n", error.what());
  return 2;
}
