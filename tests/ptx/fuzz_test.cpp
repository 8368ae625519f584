// Damaged PTX is refused or runs; it never crashes the host or writes outside its tensor. `make sanitize`
// runs this under ASan and UBSan, and FUZZ_ROUNDS multiplies its length.
#include <doctest/doctest.h>

#include <algorithm>
#include <cstdlib>
#include <random>
#include <ranges>

#include "reference/error.h"
#include "tests/ptx/support.h"

namespace lanecheck::emulator::ptx {
namespace {

constexpr auto kDeclarations = R"(.file 1 "kernel.cu"
.const .align 4 .u32 table[2][2] = { {1, 2}, {0x3, -4} }; .global .u64 pointer = generic(table) + 4;
.shared .align 128 .b8 tile[2048]; .shared .b64 barrier; .extern .shared .align 16 .b8 dynamic[];
.extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 values);
.global .b8 text[4] = {37, 100, 10, 0};
.func (.param .b32 result) twice(.param .b32 value) { .reg .b32 x; ld.param.b32 x, [value]; add.u32 x, x, x; st.param.b32 [result], x; ret; })";

constexpr auto kBody = R"(.local .align 8 .b8 depot[16]; .reg .f32 %f<8>; .reg .b16 %h<2>;
.loc 1 5 3, function_name label + 2, inlined_at 1 9 1
mad.wide.u32 %d0, %t, 4, %a; ld.global.nc.u32 %r0, [%d0 + 0]; mov.u32 %r1, tile; mad.lo.u32 %r2, %t, 16, %r1;
setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [barrier], 64; bar.sync 0;
cp.async.cg.shared.global [%r2], [%a], 16, 8; cp.async.wait_all; mbarrier.arrive.shared.b64 %d1, [barrier];
wait: mbarrier.try_wait.shared.b64 %p1, [barrier], %d1; @!%p1 bra wait;
ld.shared.v2.f32 {%f0, %f1}, [%r1 + 8]; mul.f32 %f2, %f0, 0f3FC00000; div.full.f32 %f3, %f1, 3.0; sub.f32 %f4, %f2, %f3;
ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r10, %r11, %r12, %r13}, [%r2];
mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%f4, %f5, %f6, %f7}, {%r10, %r11, %r12, %r13}, {%r10, %r11}, {%f4, %f4, %f4, %f4};
{ .param .b32 input; .param .b32 output; st.param.b32 [input], %r0; call.uni (output), twice, (input); ld.param.b32 %r3, [output]; }
shfl.sync.idx.b32 %r4|%p2, %r3, %t, 31, -1; vote.sync.ballot.b32 %r5, !%p2, 0xffffffff; bar.red.popc.u32 %r6, 1, 64, %p0;
cvt.rn.f16.f32 %h0, %f4; mov.b32 %r7, {%h0, %h0}; ld.const.u32 %r8, [table + 12]; rem.s32 %r8, %r8, %t; st.local.u32 [depot], %r8;
cvta.local.u64 %d2, depot; mov.u64 %d3, text;
{ .param .b64 first; .param .b64 second; .param .b32 count; st.param.b64 [first], %d3; st.param.b64 [second], %d2; @%p0 call (count), vprintf, (first, second); }
targets: .branchtargets even, odd; and.b32 %r9, %t, 1; brx.idx %r9, targets;
even: atom.global.max.u32 %r9, [%d0], %r7;
odd: st.global.u32 [%d0], %r4;)";

std::vector<std::string> split_tokens(std::string_view text) {
  const auto is_same_token = [](char first, char second) {
    return (std::isalnum(first) != 0 || first == '%' || first == '.') && std::isalnum(second) != 0;
  };
  return text | std::views::chunk_by(is_same_token) | std::ranges::to<std::vector<std::string>>();
}

// Returns false if the text is refused.
bool run_guarded(const std::string& text) {
  std::vector<uint32_t> memory(3 * 64, 7);
  const TestBuffer buffer({"a", reinterpret_cast<Address>(&memory[64]), 4, {64}, {1}, true});
  try {
    run_ptx(text, {buffer},
            {.config = {.block = {64, 1, 1}},
             .kernel = "kernel",
             .options = {.timeout_seconds = 0.05, .print_text = [](std::string_view) {}}});
  } catch (const InvalidInputError& error) {
    CHECK_FALSE(std::string_view(error.what()).contains('\n'));
    return false;
  }
  CHECK(std::count(memory.begin(), memory.begin() + 64, 7) +
            std::count(memory.begin() + 128, memory.end(), 7) ==
        128);
  return true;
}

TEST_CASE("damaged PTX is refused or runs") {
  const std::string original = make_test_module(kBody, kDeclarations);
  REQUIRE(run_guarded(original));
  const std::vector<std::string> tokens = split_tokens(original);
  const std::array<std::string, 8> numbers{"0",  "1",    "3",          "33",
                                           "-1", "4096", "2147483648", "18446744073709551615"};
  const char* rounds = std::getenv("FUZZ_ROUNDS");
  const long count = 800 * (rounds != nullptr ? std::strtol(rounds, nullptr, 10) : 1);
  std::mt19937 random_engine(16);  // NOLINT(bugprone-random-generator-seed): failures must repeat.
  long accepted_count = 0;
  for (long round = 0; round < count; ++round) {
    std::vector<std::string> mutated = tokens;
    for (uint32_t edit_count = 1 + random_engine() % 2; edit_count > 0; --edit_count) {
      std::string& token = mutated[random_engine() % mutated.size()];
      const uint32_t mode = random_engine() % 8;
      // A token of the same kind usually parses, and so reaches the decoder and the executor.
      std::string replacement = mode == 0   ? ""
                                : mode == 1 ? std::string(1, static_cast<char>(random_engine()))
                                            : tokens[random_engine() % tokens.size()];
      while (mode > 2 && !token.empty() && replacement[0] != token[0] && std::ranges::contains(tokens, token))
        replacement = tokens[random_engine() % tokens.size()];
      token = !token.empty() && std::isdigit(static_cast<unsigned char>(token[0])) != 0 ? numbers.at(mode)
                                                                                        : replacement;
    }
    std::string text = mutated | std::views::join | std::ranges::to<std::string>();
    if (round % 16 == 0) text.resize(random_engine() % text.size());
    INFO(text);
    accepted_count += run_guarded(text);
  }
  CHECK(accepted_count > count / 10);
  CHECK(accepted_count < count);
}

}  // namespace
}  // namespace lanecheck::emulator::ptx
