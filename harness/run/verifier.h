#pragma once

#include <atomic>

#include "golden/files/digest.h"
#include "golden/files/golden_store.h"
#include "harness/report/report.h"
#include "harness/run/case_run.h"

namespace lanecheck {

constexpr int64_t kDefaultGuardBytes = 4096;
constexpr double kDefaultDiagnosisSeconds = 30;

struct VerifierOptions {
  GoldenStore store;
  std::filesystem::path digest_directory;
  bool needs_digests;  // whether a case without a committed digest is an error
  const Target& target;
  int64_t guard_bytes;
  int repeat_count;
  double diagnosis_seconds;  // for all cases together
};

// Loads a case's golden, runs the kernel, and diagnoses a failure.
class Verifier {
 public:
  explicit Verifier(VerifierOptions options);

  // Reruns a mismatch, to detect a nondeterministic result. Thread-safe, given a launcher per thread.
  CaseReport verify_case(const Case& test_case, Launcher& launcher);

 private:
  std::optional<std::string> find_digest_error(const Case& test_case, const std::string& digest) const;

  VerifierOptions options_;
  DigestStore committed_digests_;
  std::atomic<double> remaining_diagnosis_seconds_;
};

}  // namespace lanecheck
