// Findings and refusals. hardware/ compares the results of correct kernels with a GPU's.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "reference/emulator/ptx/matrix/tensor_map.h"
#include "reference/error.h"
#include "tests/ptx/support.h"

namespace lanecheck::emulator::ptx {
namespace {

// The kernel's `a` is a tensor map of `b`, which has 16 rows of 32 words. %r0 is the address of a tile of
// 4096 bytes of zeros, and %r1 that of an mbarrier. %p0 selects thread 0.
struct MatrixKernel {
  alignas(128) EncodedTensorMap map{};
  alignas(128) std::array<uint32_t, 512> tensor{};
  TensorMapDescription description{.element_type = TensorElementType::u32,
                                   .rank = 2,
                                   .address = reinterpret_cast<Address>(tensor.data()),
                                   .sizes = {32, 16},
                                   .strides = {128},
                                   .box_sizes = {32, 8},
                                   .swizzle = 3};

  int64_t column_count = 32;  // Of the view that the launch declares.

  MatrixKernel() { map = encode_tensor_map(description); }

  TestRun run_body(const std::string& body, const std::string& target = "sm90") {
    const std::string prologue = R"(mov.u32 %r0, tile; mov.u32 %r1, barrier; setp.eq.u32 %p0, %t, 0;
        mad.lo.u32 %r2, %t, 32, %r0; st.shared.v4.b32 [%r2], {0, 0, 0, 0}; st.shared.v4.b32 [%r2+16], {0, 0, 0, 0};
        @%p0 mbarrier.init.shared.b64 [%r1], 1; bar.sync 0; )";
    std::string text =
        make_test_module(prologue + body, ".shared .align 1024 .b8 tile[4096]; .shared .b64 barrier;", 2);
    if (target != "sm90") text.replace(text.find("sm_90a"), 6, "sm_80");
    return run_ptx(
        text,
        {TestBuffer(DeviceTensor{"map", reinterpret_cast<Address>(map.data()), 1, {128}, {1}, true}),
         TestBuffer(DeviceTensor{"tensor", description.address, 4, {16, column_count}, {32, 1}, true})},
        {.config = {.block = {128, 1, 1}}, .target = target});
  }
};

void check_first_finding(const TestRun& run, FindingKind kind, const char* text) {
  INFO(run.text);
  REQUIRE(!run.findings.empty());
  CHECK(get_kind_name(run.findings[0].kind) == get_kind_name(kind));
  CHECK(run.findings[0].text.contains(text));
}

std::string format_tensor_load(int column = 0, int row = 0) {
  return fmt::format(R"(@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%r1], 1024;
      @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%r0], [%a, {{{}, {}}}], [%r1];)",
                     column, row);
}

constexpr const char* kMbarrierWait =
    "poll: mbarrier.try_wait.parity.shared.b64 %p1, [%r1], 0; @!%p1 bra poll;";
constexpr const char* kTileRead =
    "ld.shared.b32 %r3, [%r2]; mad.wide.u32 %d0, %t, 4, %b; st.global.b32 [%d0+1024], %r3;";
constexpr const char* kBf16Mma =
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%r4, %r5, %r6, %r7}, {0, 0, 0, 0}, {0, 0}, {0, 0, "
    "0, 0};";

TEST_CASE("a matrix instruction needs the whole warp") {
  CHECK(MatrixKernel().run_body(kBf16Mma).text == "");
  check_first_finding(MatrixKernel().run_body(std::string("@%p0 ret;") + kBf16Mma),
                      FindingKind::divergent_collective, "lane 0");
}

TEST_CASE("only the arithmetic of sm90 counts as measured") {
  CHECK(MatrixKernel().run_body(kBf16Mma).info.evidence == Evidence::measured);
  const KernelInfo info = MatrixKernel().run_body(kBf16Mma, "sm80").info;
  CHECK(info.evidence == Evidence::published);
  CHECK(info.unmeasured_opcodes ==
        std::vector<std::string>{"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"});
}

TEST_CASE("ldmatrix checks the rows that it reads, and no others") {
  const auto run_load = [](int offset) {
    return MatrixKernel().run_body(
        fmt::format("and.b32 %r3, %t, 31; mad.lo.u32 %r3, %r3, 512, %r0;"
                    "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r4}}, [%r3+{}];",
                    offset));
  };
  CHECK(run_load(0).text == "");
  check_first_finding(run_load(8), FindingKind::misaligned_address, "16-byte");
  check_first_finding(run_load(1024), FindingKind::out_of_bounds, "lane 6");
}

TEST_CASE("ldmatrix orders the accesses of its own warp only") {
  const auto run_exchange = [](int thread_mask) {
    return MatrixKernel().run_body(
        fmt::format(R"(st.shared.b32 [%r2], 1; xor.b32 %r3, %t, {}; mad.lo.u32 %r3, %r3, 32, %r0;
        ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r4}}, [%r3]; st.shared.b32 [%r2], 2;)",
                    thread_mask));
  };
  CHECK(run_exchange(1).text == "");
  check_first_finding(run_exchange(32), FindingKind::missing_barrier_race, "tile");
}

TEST_CASE("wgmma reads its half of each swizzled row until the wait") {
  const auto run_store = [](const char* wait, int offset) {
    return MatrixKernel().run_body(
        fmt::format(R"(bfe.u32 %r3, %r0, 4, 14; mad.wide.u32 %d0, %r3, 1, 0x4000004000000000;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r4, %r5, %r6, %r7}}, {{0, 0, 0, 0}}, %d0, 0, 1, 1, 0;
        wgmma.commit_group.sync.aligned; {} bar.sync 0; @%p0 st.shared.b32 [%r0+{}], 1;)",
                    wait, offset));
  };
  CHECK(run_store("wgmma.wait_group.sync.aligned 0;", 0).text == "");
  CHECK(run_store("", 32).text == "");
  check_first_finding(run_store("wgmma.wait_group.sync.aligned 1;", 0), FindingKind::async_copy_not_awaited,
                      "tile");
}

TEST_CASE("a tensor copy is in progress until its wait") {
  CHECK(MatrixKernel().run_body(format_tensor_load() + kMbarrierWait + kTileRead).text == "");
  check_first_finding(MatrixKernel().run_body(format_tensor_load() + "bar.sync 0;" + kTileRead),
                      FindingKind::async_copy_not_awaited, "tile");
  const std::string store =
      "@%p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%a, {0, 0}], [%r0]; "
      "cp.async.bulk.commit_group;";
  const std::string overwrite = "bar.sync 0; st.shared.b32 [%r2], 1;";
  CHECK(MatrixKernel().run_body(store + "cp.async.bulk.wait_group.read 0;" + overwrite).text == "");
  check_first_finding(MatrixKernel().run_body(store + overwrite), FindingKind::async_copy_not_awaited,
                      "tile");
}

TEST_CASE("a tensor copy checks the tensor's memory and its coordinates") {
  MatrixKernel kernel;
  CHECK(kernel.run_body(format_tensor_load(0, 12) + kMbarrierWait).text == "");
  check_first_finding(kernel.run_body(format_tensor_load(3) + kMbarrierWait), FindingKind::misaligned_address,
                      "coordinate is 3");
  kernel.description.sizes[1] = 17;
  kernel.map = encode_tensor_map(kernel.description);
  check_first_finding(kernel.run_body(format_tensor_load(0, 12) + kMbarrierWait), FindingKind::out_of_bounds,
                      "past the end of tensor");
}

TEST_CASE("a tensor store overwrites the rest of a row's last 16 bytes") {
  const std::string store = "@%p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%a, {0, 0}], [%r0];";
  MatrixKernel kernel;
  kernel.tensor.fill(1);
  kernel.description.sizes[0] = 29;
  kernel.map = encode_tensor_map(kernel.description);
  CHECK(kernel.run_body(store).text == "");
  CHECK(kernel.tensor[31] == 0);
  kernel.column_count = 29;
  check_first_finding(kernel.run_body(store), FindingKind::out_of_bounds,
                      "12 bytes after each, first after tensor[0,28]");
}

TEST_CASE("a malformed tensor map gives a finding") {
  MatrixKernel kernel;
  const EncodedTensorMap valid_map = kernel.map;
  kernel.map = {};
  const TestRun run = kernel.run_body(format_tensor_load() + kMbarrierWait);
  check_first_finding(run, FindingKind::invalid_operand, "invalid tensor map");
  CHECK(run.findings.size() == 1);

  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int reported_count = 0;
  for (int trial = 0; trial < 300; ++trial) {
    kernel.map = valid_map;
    for (int i = 0; i < 3; ++i) kernel.map[random() % 60] = static_cast<std::byte>(random());
    reported_count += kernel.run_body(format_tensor_load(0, 12)).findings.empty() ? 0 : 1;
  }
  CHECK(reported_count > 100);
}

TEST_CASE("encode_tensor_map names the invalid argument") {
  TensorMapDescription description = MatrixKernel().description;
  description.strides[0] = 136;
  CHECK_THROWS_WITH_AS(encode_tensor_map(description), doctest::Contains("stride of dimension 1 is 136"),
                       InvalidInputError);
}

TEST_CASE("matrix instructions that are not implemented are refused by name") {
  const auto check_refusal = [](const std::string& opcode, const char* operands, const char* reason,
                                const char* target = "sm90") {
    CHECK_THROWS_WITH_AS(MatrixKernel().run_body(opcode + operands, target),
                         doctest::Contains(opcode.c_str()), InvalidInputError);
    CHECK_THROWS_WITH(MatrixKernel().run_body(opcode + operands, target), doctest::Contains(reason));
  };
  check_refusal("mma.sp.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", " %r4;", "sparse");
  check_refusal("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32", " %r4;", "shape");
  check_refusal("mma.sync.aligned.m8n8k32.row.col.s32.s4.s4.s32", " %r4;", "narrower than a byte");
  check_refusal("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32", " %r4;", "sm89", "sm80");
  check_refusal("wgmma.fence.sync.aligned", ";", "only on sm90", "sm89");
  check_refusal("cp.async.bulk.prefetch.tensor.3d.L2.global.im2col", " [%a, {0, 0, 0}], {0};", "im2col");
}

}  // namespace
}  // namespace lanecheck::emulator::ptx
