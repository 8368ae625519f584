// The expected values follow from ptxas's machine code for each body.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <cmath>

#include "reference/error.h"
#include "tests/ptx/support.h"

namespace lanecheck::emulator::ptx {
namespace {

// Chosen so that each way to evaluate x * y - z * w gives other bits.
constexpr float kX = 1.0000001F;
constexpr float kY = 1.7000001F;
constexpr float kZ = 1.3000001F;
constexpr float kW = 1.3076924F;

struct FusionRun {
  KernelInfo info;
  float result;
};

// %x, %y, %z and %w are loaded, and %s is stored.
FusionRun run_expression(const std::string& body, const ModuleOptions& options) {
  std::vector<float> values{kX, kY, kZ, kW, 0, 0};
  const std::string text =
      make_test_module(".reg .f32 %x, %y, %z, %w, %m, %n, %s; ld.global.v4.f32 {%x, %y, %z, %w}, [%a];" +
                       body + "st.global.f32 [%a+16], %s;");
  const TestRun run = run_ptx(text, {{"a", values}}, {.config = {}, .module_options = options});
  CHECK(run.text == "");
  return {run.info, values[4]};
}

void check_expressions(const ModuleOptions& options, FusionSource expected_source) {
  const float rounded = kX * kY - kZ * kW;
  const float first_fused = std::fma(kX, kY, -(kZ * kW));
  const float second_fused = std::fma(-kZ, kW, kX * kY);
  REQUIRE((rounded != first_fused && rounded != second_fused && first_fused != second_fused));
  const std::string products = "mul.f32 %m, %x, %y; mul.f32 %n, %z, %w;";
  const std::string store_first = "st.global.f32 [%a+20], %m;";
  for (const auto& [body, expected] : std::vector<std::pair<std::string, float>>{
           {products + "sub.f32 %s, %m, %n;", first_fused},
           {products + store_first + "sub.f32 %s, %m, %n;", second_fused},
           {products + store_first + "neg.f32 %n, %n; mov.f32 %z, %x; add.f32 %s, %m, %n;", second_fused},
           {"mul.rn.f32 %n, %z, %w; mul.f32 %m, %x, %y;" + store_first + "sub.f32 %s, %m, %n;", rounded},
           {"mul.rn.f32 %n, %z, %w; mul.ftz.f32 %m, %x, %y; sub.f32 %s, %m, %n;", rounded},
           {"mul.rn.f32 %n, %z, %w; div.full.f32 %m, %y, 0f40400000; sub.f32 %s, %m, %n;",
            std::fma(kY, 1.0F / 3, -(kZ * kW))}}) {
    INFO(body);
    const FusionRun run = run_expression(body, options);
    CHECK(run.result == expected);
    CHECK(run.info.fusion == expected_source);
    CHECK(run.info.is_exact() == (expected_source == FusionSource::ptxas));
  }
}

TEST_CASE("without ptxas, fusion is predicted and not exact") {
  check_expressions({}, FusionSource::predicted);
}

TEST_CASE("fusion is read from ptxas" * doctest::skip(!std::filesystem::exists(LANECHECK_PTXAS) ||
                                                      !std::filesystem::exists(LANECHECK_NVDISASM))) {
  check_expressions({.ptxas = LANECHECK_PTXAS, .nvdisasm = LANECHECK_NVDISASM}, FusionSource::ptxas);
}

TEST_CASE("options and records override the rules") {
  const std::string body = "mul.f32 %m, %x, %y; mul.f32 %n, %z, %w; sub.f32 %s, %m, %n;";
  const FusionRun unfused = run_expression(body, {.allows_fusion = false});
  CHECK(unfused.result == kX * kY - kZ * kW);
  CHECK(unfused.info.is_exact());
  CHECK(run_expression(body, {.fusion_records = {{"kernel", "ptxas:2"}}}).result ==
        std::fma(-kZ, kW, kX * kY));
  CHECK_THROWS_AS(run_expression(body, {.fusion_records = {{"kernel", "ptxas:22"}}}), InvalidInputError);
  CHECK(run_expression(body, {.ptxas = "/bin/false", .nvdisasm = "/bin/false"}).info.fusion ==
        FusionSource::predicted);
}

}  // namespace
}  // namespace lanecheck::emulator::ptx
