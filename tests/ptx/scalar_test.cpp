// Repeats on the emulator what scalar/record_digests.cpp ran on a GPU.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <fstream>
#include <map>
#include <tuple>

#include "tests/ptx/scalar/kernels.h"
#include "tests/ptx/support.h"

namespace lanecheck::emulator::ptx {
namespace {

std::map<std::string, std::string> read_scalar_digests() {
  std::ifstream file(LANECHECK_TEST_DATA "/h100/scalar_digests.txt");
  std::map<std::string, std::string> digests;
  for (std::string digest, name; file >> digest && std::getline(file >> std::ws, name);)
    digests[name] = digest;
  return digests;
}

void compare_with_scalar_digests(const std::vector<scalar_tests::TestKernel>& kernels) {
  const std::map<std::string, std::string> digests = read_scalar_digests();
  const TestLaunch launch{.config = {.grid = {scalar_tests::kThreadCount / scalar_tests::kBlockSize, 1, 1},
                                     .block = {scalar_tests::kBlockSize, 1, 1}},
                          .options = {.is_checked = false}};
  for (const scalar_tests::TestKernel& kernel : kernels) {
    INFO(kernel.name);
    REQUIRE(digests.contains(kernel.name));
    std::vector<uint64_t> inputs = scalar_tests::generate_inputs(kernel.input_types);
    std::vector<uint64_t> outputs(kernel.output_count * scalar_tests::kThreadCount);
    inputs.push_back(0);  // A form of constants has no input, but a buffer cannot be empty.
    Module module(kernel.ptx, find_target(launch.target));
    CHECK(run_module(module, {{"inputs", inputs}, {"outputs", outputs}}, launch).text == "");
    CHECK(module.load_kernel(module.list_kernels().at(0)).is_exact() !=
          scalar_tests::is_miscompiled(kernel.name, false));
    CHECK(scalar_tests::compute_digest(outputs) == digests.at(kernel.name));
  }
}

TEST_CASE("every scalar instruction form gives the GPU's bits") {
  compare_with_scalar_digests(scalar_tests::generate_form_kernels());
}

TEST_CASE("random scalar programs give the GPU's bits") {
  std::vector<scalar_tests::TestKernel> programs = scalar_tests::generate_random_programs();
  // ptxas assumes that abs.s32 does not overflow, and compiles a later rem.s32 as unsigned. Program 112 gives
  // it INT32_MIN, so it has the GPU's bits only with the same substitution.
  std::string& text = programs.at(112).ptx;
  text.replace(text.find("rem.s32"), 7, "rem.u32");
  compare_with_scalar_digests(programs);
}

TEST_CASE("a launch is not exact if an active lane has a result that ptxas leaves unspecified") {
  constexpr uint64_t kNan = 0x7ff8000000000001;
  constexpr uint64_t kInfinity = 0x7ff0000000000000;
  for (const auto& [opcode, operands, value] : std::vector<std::tuple<std::string, std::string, uint64_t>>{
           {"abs.s32", "%r0, %r0", uint64_t{1} << 31},
           {"abs.s64", "%d1, %d1", uint64_t{1} << 63},
           {"add.rn.f64", "%d1, %d1, %d1", kNan},
           {"sub.rn.f64", "%d1, %d1, %d1", kInfinity},
           {"neg.f64", "%d1, %d1", kNan},
           {"max.f64", "%d1, %d1, %d1", kNan},
           {"neg.f32", "%r0, %r0", 0x7fc00001},
           {"abs.ftz.f32", "%r0, %r0", 0xffc00001},
           {"min.f32", "%r0, %r0, %r0", 0x7fc00001},
           {"max.NaN.f32", "%r0, %r0, 0f3f800000", 0x7fc00001},
           {"neg.bf16x2", "%r0, %r0", 0x7fc13f80},
           {"abs.ftz.f16x2", "%r0, %r0", 0x3c007e01},
           {"max.f16x2", "%r0, %r0, %r0", 0x7e013c00}}) {
    INFO(opcode);
    std::vector<uint64_t> values(32,
                                 opcode.ends_with("f32") ? 0x3f807fff : 1);  // The low half alone is a NaN.
    values[5] = value;
    const auto run_lanes = [&](int lane_count) {
      const std::string body = fmt::format(
          "mad.wide.u32 %d0, %t, 8, %a; ld.global.b64 %d1, [%d0]; ld.global.b32 %r0, [%d0]; "
          "setp.lt.u32 %p0, %t, {}; @%p0 {} {};",
          lane_count, opcode, operands);
      return run_ptx(make_test_module(body), {{"a", values}}).info;
    };
    CHECK(run_lanes(5).is_exact());
    const KernelInfo info = run_lanes(6);
    CHECK(info.evidence == Evidence::assumed);
    CHECK(info.unmeasured_opcodes == std::vector{opcode});
  }
}

}  // namespace
}  // namespace lanecheck::emulator::ptx
