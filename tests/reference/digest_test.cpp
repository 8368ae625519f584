#include "golden/files/digest.h"

#include <omp.h>

#include "golden/cases/matrix.h"
#include "tests/numerics/support.h"
#include "tests/reference/support.h"

namespace lanecheck {
namespace {

std::string compute_case_digest(const Case& test_case) {
  const Call call = test_case.make_call();
  std::map<std::string, std::string> inputs;
  for (const auto& [name, tensor] : call.inputs) inputs[name] = compute_digest(tensor);
  return compute_digest(
      inputs,
      test_case.generator->get_operator().validate_call(call, get_h100())->run_model(test_case.get_recipe()));
}

TEST_CASE("smoke has its committed digests under every instruction set and thread count") {
  const DigestStore digest_store(LANECHECK_MATRICES "/../digests");
  const std::vector<Case> cases = expand_matrix(LANECHECK_MATRICES "/smoke.toml", get_h100());
  int thread_count = 1;
  for_each_simd_target([&] {
    omp_set_num_threads(std::exchange(thread_count, thread_count + 2));
    for (const Case& test_case : cases)
      CHECK_MESSAGE(digest_store.find_digest(test_case.generator->get_operator().name,
                                             test_case.get_seed()) == compute_case_digest(test_case),
                    test_case.id);
  });
}

TEST_CASE("every case of smoke and full has a digest, on every target") {
  const DigestStore digest_store(LANECHECK_MATRICES "/../digests");
  for (const Target& target : get_all_targets()) {
    for (const char* matrix : {LANECHECK_MATRICES "/smoke.toml", LANECHECK_MATRICES "/full.toml"}) {
      int missing_count = 0;
      for (const Case& test_case : expand_matrix(matrix, target))
        missing_count += digest_store.find_digest(test_case.generator->get_operator().name,
                                                  test_case.get_golden_key(target))
                             ? 0
                             : 1;
      CHECK_MESSAGE(missing_count == 0, std::string(target.name), " ", std::string(matrix));
    }
  }
}

TEST_CASE("a digest tells -0 from +0, and NaNs apart only where they are not computed") {
  const auto make_scalar = [](uint16_t bits) { return Tensor::make_from_integers(DType::bf16, {1}, {bits}); };
  const auto compute_output_digest = [&](uint16_t bits) {
    return compute_digest({}, {{"y", make_scalar(bits)}});
  };
  CHECK(compute_output_digest(0x8000) != compute_output_digest(0));
  CHECK(compute_output_digest(0x7fff) == compute_output_digest(0xffc1));
  CHECK(compute_output_digest(0x7fff) != compute_output_digest(0x7f80));
  CHECK(compute_digest(make_scalar(0x7fff)) != compute_digest(make_scalar(0xffc1)));
}

}  // namespace
}  // namespace lanecheck
