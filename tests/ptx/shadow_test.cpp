#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/emulator/engine/shadow/unrounded_run.h"
#include "reference/emulator/engine/shadow/value_trace.h"
#include "tests/ptx/support.h"

namespace lanecheck::emulator::ptx {
namespace {

// Thread t has a[t] in %r0, and stores %r1 to b[t]. The body starts at line kFirstBodyLine.
class ShadowFixture {
 protected:
  static constexpr int kFirstBodyLine = 11;

  ShadowFixture() {
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = std::sin(static_cast<float>(i + 1));
  }

  void run_body(const std::string& body, Shadow& shadow) {
    const std::string text = make_test_module(
        "mul.wide.u32 %d0, %t, 4; add.u64 %d1, %a, %d0; add.u64 %d2, %b, %d0; ld.global.b32 %r0, [%d1]; "
        "{ .reg .b16 %h<4>;\n" +
            body + "\nst.global.b32 [%d2], %r1; }",
        ".shared .align 16 .b8 tile[256];", 2);
    const TestRun run = run_ptx(text, {{"a", inputs}, {"b", outputs}}, {.options = {.shadow = &shadow}});
    REQUIRE(run.text == "");
  }

  std::vector<float> read_outputs(UnroundedRun& run, DType type = DType::f32) {
    std::vector<float> values(outputs.size() * sizeof(float) / get_element_bytes(type));
    std::array<bool, 128> is_unrounded{};
    run.read_values(outputs.data(), type, values, is_unrounded);
    return values;
  }

  // The indices in `inputs` that reach the element, or that are cut.
  std::set<int> list_inputs(const Dependencies& dependencies, bool is_cut = false) const {
    std::set<int> indices;
    for (const InputUse& use : dependencies.inputs) {
      if ((use.cut_index >= 0) == is_cut)
        indices.insert(
            static_cast<int>((use.address - reinterpret_cast<Address>(inputs.data())) / sizeof(float)));
    }
    return indices;
  }

  std::vector<float> inputs = std::vector<float>(32);
  std::vector<float> outputs = std::vector<float>(32);
};

// Lane t receives the value of lane t ^ 3, negated, by way of a pair, shared memory and a shuffle.
constexpr const char* kMovementBody = R"(cvt.rn.bf16.f32 %h0, %r0; mov.b16 %h1, 7; mov.b32 %r2, {%h1, %h0};
  mov.u32 %r3, tile; mad.lo.u32 %r4, %t, 4, %r3; st.shared.b32 [%r4], %r2; bar.sync 0;
  xor.b32 %r5, %t, 1; mad.lo.u32 %r4, %r5, 4, %r3; ld.shared.s16 %r6, [%r4+2];
  shfl.sync.bfly.b32 %r7, %r6, 2, 31, -1; prmt.b32 %r8, %r7, %r7, 0x1010; xor.b32 %r8, %r8, 0x80000000;
  and.b32 %r9, %r8, 0xffff0000; add.rn.f32 %r1, %r9, 0f00000000;)";

TEST_CASE_FIXTURE(ShadowFixture, "an unrounded value follows its bits") {
  UnroundedRun run;
  run_body(kMovementBody, run);
  for (size_t i = 0; i < 32; ++i) CHECK(outputs[i] == -inputs[i ^ 3]);
  CHECK(run.losses.empty());
  REQUIRE(run.roundings.size() == 1);
  CHECK(run.roundings.begin()->first.source.line == kFirstBodyLine);
  CHECK(run.roundings.begin()->second.inexact_count == 32);

  UnroundedRun rounded_run({run.roundings.begin()->first.source});
  run_body(kMovementBody, rounded_run);
  for (size_t i = 0; i < 32; ++i) CHECK(outputs[i] == -widen(narrow<BF16>(inputs[i ^ 3])));
}

TEST_CASE_FIXTURE(ShadowFixture, "narrow arithmetic uses and gives unrounded values") {
  UnroundedRun run;
  run_body(
      "add.f32 %r2, %r0, %r0; cvt.rn.f16x2.f32 %r3, %r2, %r0; neg.f16x2 %r4, %r3; fma.rn.f16x2 %r1, %r3, "
      "%r3, %r4;",
      run);
  const std::vector<float> values = read_outputs(run, DType::f16);
  for (size_t i = 0; i < 32; ++i) {
    CHECK(values[2 * i] == std::fma(inputs[i], inputs[i], -inputs[i]));
    CHECK(values[2 * i + 1] == std::fma(2 * inputs[i], 2 * inputs[i], -2 * inputs[i]));
  }
}

TEST_CASE_FIXTURE(ShadowFixture, "a narrow comparison distinguishes values that have equal bits") {
  for (size_t i = 0; i < 32; ++i) inputs[i] = i % 2 == 0 ? 1.0001F : 0.9999F;
  UnroundedRun run;
  run_body(
      "cvt.rn.bf16.f32 %h0, %r0; mov.b16 %h1, 0x3f80; setp.gt.bf16 %p0, %h0, %h1; selp.f32 %r1, 0f3f800000, "
      "0f00000000, %p0;",
      run);
  for (size_t i = 0; i < 32; ++i) CHECK(outputs[i] == (i % 2 == 0 ? 1 : 0));
}

TEST_CASE_FIXTURE(ShadowFixture, "saturation still applies, and overflow is counted") {
  for (float& input : inputs) input *= 1e5F;
  UnroundedRun saturating_run;
  run_body("cvt.rn.satfinite.e4m3x2.f32 %h0, %r0, %r0; cvt.rn.f16x2.e4m3x2 %r1, %h0;", saturating_run);
  const std::vector<float> values = read_outputs(saturating_run, DType::f16);
  for (size_t i = 0; i < 32; ++i)
    CHECK(values[2 * i] == doctest::Approx(std::clamp(inputs[i], -448.F, 448.F)));

  UnroundedRun run;
  run_body("cvt.rn.f16.f32 %h0, %r0;\ncvt.f32.f16 %r1, %h0;", run);
  CHECK(outputs == inputs);
  CHECK(run.roundings.begin()->second.overflow_count ==
        std::ranges::count_if(inputs, [](float input) { return std::abs(input) >= 65520; }));
}

TEST_CASE_FIXTURE(ShadowFixture, "an instruction that changes a rounded value's bits is a loss") {
  for (const std::string instruction : {"add.u16 %h1, %h0, 0;", "and.b16 %h1, %h0, 0xfff0;",
                                        "shr.b16 %h1, %h0, 4;", "cvt.f32.f16 %r2, %h0; mov.b16 %h1, 0;"}) {
    CAPTURE(instruction);
    UnroundedRun run;
    run_body("cvt.rn.bf16.f32 %h0, %r0;\n" + instruction + "\ncvt.f32.bf16 %r1, %h1;", run);
    REQUIRE(run.losses.size() == 1);
    CHECK(run.losses.begin()->first.line == kFirstBodyLine + 1);
  }
}

TEST_CASE_FIXTURE(ShadowFixture, "overwriting a rounded value erases its tag") {
  UnroundedRun run;
  run_body("cvt.rn.bf16x2.f32 %r1, %r0, %r0;", run);
  CHECK(read_outputs(run, DType::bf16)[0] == inputs[0]);
  const uint32_t bits = std::bit_cast<uint32_t>(outputs[0]);
  run_body("mov.b32 %r1, " + std::to_string(bits) + ";", run);
  CHECK(read_outputs(run, DType::bf16)[0] == widen(narrow<BF16>(inputs[0])));
}

// Every element of lane t's fragments is a[t], so D[0][0] is 4 times the sum of the squares of a[0] to a[3].
constexpr const char* kProductBody = R"(cvt.rn.bf16x2.f32 %r2, %r0, %r0; mov.b32 %r3, 0;
  mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%r1, %r5, %r6, %r7}, {%r2, %r2, %r2, %r2}, {%r2, %r2},
    {%r3, %r3, %r3, %r3};)";

TEST_CASE_FIXTURE(ShadowFixture, "a matrix instruction multiplies unrounded values") {
  UnroundedRun run;
  run_body(kProductBody, run);
  for (size_t lane = 0; lane < 32; ++lane) {
    double sum = 0;
    for (size_t k = 0; k < 4; ++k) sum += 4.0 * inputs[lane / 4 * 4 + k] * inputs[lane % 4 * 8 + k];
    CHECK(std::abs(outputs[lane] - sum) < 16 * 0x1p-21);  // 16 roundings in f32; one in bf16 is 0x1p-6.
  }
}

constexpr const char* kAtomicBody = "cvt.rn.bf16.f32 %h0, %r0; red.global.add.noftz.bf16 [%b], %h0; ret;";

TEST_CASE_FIXTURE(ShadowFixture, "narrow atomics add unrounded values, and are an accumulator") {
  UnroundedRun run;
  run_body(kAtomicBody, run);
  CHECK(read_outputs(run, DType::bf16)[0] == std::accumulate(inputs.begin(), inputs.end(), 0.F));

  ValueTrace trace;
  run_body(kAtomicBody, trace);
  const Dependencies dependencies = trace.find_dependencies(outputs.data(), DType::bf16, false);
  CHECK(dependencies.inputs.size() == 33);
  REQUIRE(dependencies.accumulators.size() == 1);
  CHECK(dependencies.accumulators[0].second == 32);
}

TEST_CASE_FIXTURE(ShadowFixture, "a launch that is rolled back restores the tags of earlier launches") {
  UnroundedRun run;
  run_body(kAtomicBody, run);
  const float sum = read_outputs(run, DType::bf16)[0];
  // Each block adds a[0] and waits for the other, so the first run stalls after one addition.
  std::vector<uint32_t> arrival_count(1);
  const std::string text = make_test_module(
      R"({ .reg .b16 %h; ld.global.b32 %r0, [%a]; cvt.rn.bf16.f32 %h, %r0; red.global.add.noftz.bf16 [%b], %h; }
      red.release.gpu.global.add.u32 [%c], 1;
      wait: ld.acquire.gpu.global.u32 %r1, [%c]; setp.lt.u32 %p0, %r1, 2; @%p0 bra wait;)",
      "", 3);
  const TestLaunch launch{.config = {.grid = {2, 1, 1}, .block = {1, 1, 1}}, .options = {.shadow = &run}};
  CHECK(run_ptx(text, {{"a", inputs}, {"b", outputs}, {"c", arrival_count}}, launch).text == "");
  CHECK(read_outputs(run, DType::bf16)[0] == sum + inputs[0] + inputs[0]);
}

TEST_CASE_FIXTURE(ShadowFixture, "the trace names the load and the lane of a moved value") {
  ValueTrace trace;
  run_body(kMovementBody, trace);
  CHECK(outputs[5] == -widen(narrow<BF16>(inputs[6])));
  const Dependencies dependencies = trace.find_dependencies(&outputs[5], DType::f32, true);
  CHECK(list_inputs(dependencies) == std::set{6});
  CHECK(dependencies.inputs[0].lane == 6);
  CHECK(dependencies.accesses[dependencies.inputs[0].access_index].source.line == kFirstBodyLine - 1);
  CHECK(dependencies.store_lane == 5);
  CHECK(dependencies.is_complete);
}

TEST_CASE_FIXTURE(ShadowFixture, "the trace separates the values that a mask or a zero factor discards") {
  ValueTrace trace;
  run_body(
      R"(shfl.sync.bfly.b32 %r2, %r0, 1, 31, -1; shfl.sync.bfly.b32 %r3, %r0, 2, 31, -1; setp.lt.u32 %p0, %t, 16;
    selp.f32 %r4, %r2, 0f00000000, %p0;
    fma.rn.f32 %r1, %r4, %r3, %r0;)",
      trace);
  CHECK(list_inputs(trace.find_dependencies(&outputs[4], DType::f32, true)) == std::set{4, 5, 6});
  const Dependencies masked = trace.find_dependencies(&outputs[20], DType::f32, true);
  CHECK(list_inputs(masked) == std::set{20});
  CHECK(list_inputs(masked, true) == std::set{21, 22});
  REQUIRE(masked.cut_lines.size() == 1);
  CHECK(masked.cut_lines[0].line == kFirstBodyLine + 1);
}

TEST_CASE_FIXTURE(ShadowFixture, "an element of a matrix product depends on one row and one column") {
  ValueTrace trace;
  run_body(kProductBody, trace);
  CHECK(list_inputs(trace.find_dependencies(&outputs[6], DType::f32, false)) ==
        std::set{4, 5, 6, 7, 16, 17, 18, 19});
}

TEST_CASE_FIXTURE(ShadowFixture, "a sampled trace claims nothing about the other blocks") {
  ValueTrace trace(3);
  const std::string text = make_test_module(
      "mov.u32 %r0, %ctaid.x; mul.wide.u32 %d0, %r0, 4; add.u64 %d1, %a, %d0; add.u64 %d2, %b, %d0; "
      "ld.global.b32 %r1, [%d1]; st.global.b32 [%d2], %r1;",
      "", 2);
  run_ptx(text, {{"a", inputs}, {"b", outputs}},
          {.config = {{31, 1, 1}, {1, 1, 1}}, .options = {.shadow = &trace}});
  for (int block = 0; block < 31; ++block) {
    CHECK(outputs[block] == inputs[block]);
    const Dependencies dependencies = trace.find_dependencies(&outputs[block], DType::f32, false);
    CHECK(dependencies.is_complete == (block % 15 == 0));
    CHECK(list_inputs(dependencies) == (block % 15 == 0 ? std::set{block} : std::set<int>{}));
  }
}

TEST_CASE_FIXTURE(ShadowFixture, "the trace finds an f32 value that is stored as its upper half") {
  ValueTrace trace;
  run_body("mul.rn.f32 %r2, %r0, %r0;\nshr.b32 %r1, %r2, 16;", trace);
  const Dependencies dependencies = trace.find_dependencies(outputs.data(), DType::bf16, false);
  REQUIRE(dependencies.truncated_lines.size() == 1);
  CHECK(dependencies.truncated_lines[0].line == kFirstBodyLine);
}

}  // namespace
}  // namespace lanecheck::emulator::ptx
