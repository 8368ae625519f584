// A user's process may flush subnormals in OpenMP's threads. tests/python covers the calling thread.
#include <omp.h>
#include <xmmintrin.h>

#include <array>
#include <cfloat>
#include <latch>

#include "golden/files/digest.h"
#include "reference/parallel.h"
#include "tests/reference/support.h"

namespace lanecheck {
namespace {

void set_flushing_in_pool_threads(bool flushes) {
  constexpr unsigned kFlushBits = 0x8040;  // FTZ and DAZ
#pragma omp parallel
  if (omp_get_thread_num() > 0) _mm_setcsr(flushes ? _mm_getcsr() | kFlushBits : _mm_getcsr() & ~kFlushBits);
}

TEST_CASE("a model's bits do not depend on the floating-point mode of pool threads") {
  omp_set_num_threads(2);
  for (const std::string id : {"rope_cache data=edges tokens=512", "qk_norm_cache data=edges tokens=512"}) {
    const Case test_case = parse_case(id, get_h100());
    const Call call = test_case.make_call();
    const auto validated_call = test_case.generator->get_operator().validate_call(call, get_h100());
    const std::string expected = compute_digest({}, validated_call->run_model(test_case.get_recipe()));
    set_flushing_in_pool_threads(true);
    CHECK_MESSAGE(compute_digest({}, validated_call->run_model(test_case.get_recipe())) == expected, id);
    set_flushing_in_pool_threads(false);
  }
}

TEST_CASE("a parallel loop keeps subnormals in every thread") {
  omp_set_num_threads(2);
  set_flushing_in_pool_threads(true);
  std::array<float, 2> halves{};
  std::latch both_started(2);
  run_in_parallel(2, [&](int64_t index) {
    both_started.arrive_and_wait();
    const volatile float least_normal = FLT_MIN;
    halves[index] = least_normal / 2;
  });
  set_flushing_in_pool_threads(false);
  CHECK(halves == std::array{FLT_MIN / 2, FLT_MIN / 2});
}

}  // namespace
}  // namespace lanecheck
