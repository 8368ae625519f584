#include "reference/targets/target.h"

#include <doctest/doctest.h>

#include "reference/error.h"

namespace lanecheck {
namespace {

TEST_CASE("a target may be spelled as the compilers spell it") {
  for (const char* name : {"sm_90", "sm90a", "sm_90a"}) CHECK(&find_target(name) == &find_target("sm90"));
  CHECK(&find_target("sm_103f") == &find_target("sm103"));
  CHECK(&find_target("gfx90a:sramecc+:xnack-") == &find_target("gfx90a"));
  for (const char* name : {"sm_", "sma", "sm90aa", "sm__90", "90"})
    CHECK_THROWS_AS(find_target(name), InvalidInputError);
}

TEST_CASE("an unlisted AMD stepping has the FP8 dialect of its series") {
  for (const char* name : {"gfx940", "gfx941"}) CHECK(find_target(name).e4m3 == DType::e4m3fnuz);
  for (const char* name : {"gfx908", "gfx951"}) CHECK(find_target(name).e4m3 == DType::e4m3fn);
}

TEST_CASE("each architecture has its own matrix unit and shared memory") {
  for (const char* name : {"sm80", "sm86", "sm87"})
    CHECK(find_target(name).get_matrix_unit() == MatrixUnit::sm80);
  CHECK(find_target("sm89").get_matrix_unit() == MatrixUnit::sm89);
  for (const char* name : {"sm90", "sm100", "sm120"})
    CHECK(find_target(name).get_matrix_unit() == MatrixUnit::sm90);
  for (const char* name : {"sm87", "sm103"}) CHECK(find_target(name).matrix_unit == Evidence::assumed);
  CHECK(find_target("sm87").shared_memory_bytes == 163 << 10);
  CHECK(find_target("sm88").shared_memory_bytes == 99 << 10);
  CHECK(find_target("gfx1250").shared_memory_bytes == 320 << 10);
}

}  // namespace
}  // namespace lanecheck
