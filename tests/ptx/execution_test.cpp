// Control flow, calls and synchronisation. tests/interpose has a comparison with a GPU.
#include <doctest/doctest.h>

#include <algorithm>

#include "reference/error.h"
#include "tests/ptx/support.h"

namespace lanecheck::emulator::ptx {
namespace {

// %d0 is the address of a[%t].
constexpr auto kOwnElement = "mad.wide.u32 %d0, %t, 4, %a;";

struct KernelRun : TestRun {
  std::vector<uint32_t> values;
};

KernelRun run_body(const std::string& body, const TestLaunch& launch = {},
                   const std::string& declarations = "") {
  std::vector<uint32_t> values(64);
  TestRun run = run_ptx(make_test_module(kOwnElement + body, declarations), {{"a", values}}, launch);
  return {std::move(run), std::move(values)};
}

void check_finding(const TestRun& run, FindingKind kind, const std::string& text) {
  INFO(run.text);
  REQUIRE(!run.findings.empty());
  CHECK(std::ranges::any_of(run.findings, [&](const ReportedFinding& finding) {
    return finding.kind == kind && finding.text.contains(text);
  }));
}

const TestLaunch kTwoWarps{.config = {.block = {64, 1, 1}}};

TEST_CASE("lanes leave a loop at different iterations and reconverge") {
  const KernelRun run = run_body(R"(mov.u32 %r0, 0; mov.u32 %r1, 0;
    loop: setp.ge.u32 %p0, %r0, %t; @%p0 bra done; add.u32 %r0, %r0, 1; add.u32 %r1, %r1, %r0; bra loop;
    done: activemask.b32 %r2; add.u32 %r1, %r1, %r2; st.global.u32 [%d0], %r1;)");
  CHECK(run.text == "");
  for (uint32_t lane = 0; lane < 32; ++lane) CHECK(run.values[lane] == lane * (lane + 1) / 2 + UINT32_MAX);
}

TEST_CASE("lanes on both sides of a branch meet at different shuffles") {
  const KernelRun run = run_body(R"(setp.lt.u32 %p0, %t, 16; @%p0 bra low;
    add.u32 %r0, %t, 100; shfl.sync.bfly.b32 %r1, %r0, 16, 31, -1; st.global.u32 [%d0], %r1; ret;
    low: shfl.sync.bfly.b32 %r2, %t, 16, 31, -1; st.global.u32 [%d0], %r2;)");
  CHECK(run.text == "");
  CHECK(run.values[3] == 119);
  CHECK(run.values[19] == 3);
}

TEST_CASE("a lock that the lanes of one warp contend for is released") {
  const KernelRun run = run_body(R"(acquire: atom.acquire.gpu.global.cas.b32 %r0, [%a], 0, 1;
    setp.ne.u32 %p0, %r0, 0; @%p0 bra acquire;
    ld.global.u32 %r1, [%a+4]; add.u32 %r1, %r1, 1; st.global.u32 [%a+4], %r1;
    atom.release.gpu.global.exch.b32 %r0, [%a], 0;)",
                                 kTwoWarps);
  CHECK(run.text == "");
  CHECK(run.values[1] == 64);
  CHECK_FALSE(run.info.is_exact());
}

TEST_CASE("blocks that wait for each other run together") {
  const KernelRun run = run_body(R"(red.release.gpu.global.add.u32 [%a], 1;
    wait: ld.acquire.gpu.global.u32 %r0, [%a]; setp.lt.u32 %p0, %r0, 128; @%p0 bra wait;)",
                                 {.config = {.grid = {4, 1, 1}, .block = {32, 1, 1}}});
  CHECK(run.text == "");
  CHECK(run.values[0] == 128);
}

TEST_CASE("a wait loop that broadcasts its flag, as Triton's do, is recognised") {
  const auto run_wait = [](unsigned block_count) {
    return run_body(R"(setp.eq.u32 %p1, %t, 0; @%p1 red.release.gpu.global.add.u32 [%a], 1;
      wait: @%p1 atom.acquire.gpu.global.add.u32 %r0, [%a], 0;
      @%p1 st.shared.u32 [flag], %r0; bar.sync 0; ld.shared.u32 %r1, [flag]; bar.sync 0;
      setp.lt.u32 %p0, %r1, 3; @%p0 bra wait;)",
                    {.config = {.grid = {block_count, 1, 1}, .block = {64, 1, 1}}}, ".shared .u32 flag;");
  };
  CHECK(run_wait(3).text == "");
  check_finding(run_wait(2), FindingKind::deadlock, "PTX:11");
}

TEST_CASE("waits that nothing can end are deadlocks") {
  check_finding(run_body("wait: ld.volatile.global.u32 %r0, [%a]; setp.eq.u32 %p0, %r0, 0; @%p0 bra wait;"),
                FindingKind::deadlock, "PTX:10");
  check_finding(run_body("loop: bra loop;"), FindingKind::deadlock, "PTX:10");
  check_finding(run_body("\nbar.sync 1, 96;", kTwoWarps), FindingKind::deadlock, "PTX:11");
  check_finding(run_body(R"(setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [barrier], 33; bar.sync 0;
      mbarrier.arrive.shared.b64 %d1, [barrier];
      wait: mbarrier.try_wait.shared.b64 %p0, [barrier], %d1; @!%p0 bra wait;)",
                         {}, ".shared .b64 barrier;"),
                FindingKind::deadlock, "PTX:12");
}

TEST_CASE("an endless loop that makes progress times out") {
  check_finding(run_body("loop: add.u32 %r0, %r0, 1; st.global.u32 [%d0], %r0; bra loop;",
                         {.options = {.timeout_seconds = 0.05}}),
                FindingKind::timeout, "0.05 s");
}

TEST_CASE("an endless loop of collectives from two branches ends") {
  const KernelRun run =
      run_body(R"(setp.lt.u32 %p0, %t, 16; bra n1; n1: bra n2; n2: bra n3; n3: bra n4; n4: @%p0 bra b;
    a0: bar.warp.sync -1; bra a1; a1: bra a2; a2: bra a3; a3: bra a0;
    b: bar.warp.sync -1; bra b;)",
               {.options = {.timeout_seconds = 0.05}});
  REQUIRE(run.findings.size() == 1);
  CHECK((run.findings[0].kind == FindingKind::timeout || run.findings[0].kind == FindingKind::deadlock));
}

TEST_CASE("a register does not keep the previous block's value") {
  const KernelRun run =
      run_body(R"(mov.u32 %r1, %ctaid.x; and.b32 %r2, %r1, 1; setp.eq.u32 %p0, %r2, 0; @%p0 mov.u32 %r0, 9;
    mad.wide.u32 %d1, %r1, 4, %a; st.global.u32 [%d1], %r0;)",
               {.config = {.grid = {64, 1, 1}}});
  CHECK(std::ranges::count(run.values, 9) == 32);
}

TEST_CASE("dynamic shared memory is aligned as on a GPU") {
  const KernelRun run = run_body("mov.u32 %r0, flag; mov.u32 %r1, buffer; st.global.u32 [%d0], %r1;", {},
                                 ".shared .b64 flag; .extern .shared .align 16 .b8 buffer[];");
  CHECK(run.values[0] % 1024 == 16);
}

TEST_CASE("the shared memory of a block that has exited is out of bounds") {
  const auto run_exchange = [](const char* ending) {
    return run_body(fmt::format(R"(st.shared.u32 [word], 1; barrier.cluster.arrive; barrier.cluster.wait;
      mov.u32 %r0, %cluster_ctarank; xor.b32 %r0, %r0, 1; mapa.shared::cluster.u32 %r1, word, %r0;
      ld.shared::cluster.u32 %r2, [%r1]; {})",
                                ending),
                    {.config = {.grid = {2, 1, 1}, .cluster = {2, 1, 1}}}, ".shared .u32 word;");
  };
  CHECK(run_exchange("barrier.cluster.arrive; barrier.cluster.wait;").text == "");
  check_finding(run_exchange(""), FindingKind::out_of_bounds, "which has exited");
}

TEST_CASE("lanes of one warp at different aligned barriers diverge") {
  check_finding(run_body("setp.lt.u32 %p0, %t, 8; @%p0 bra low;\nbar.sync 0; ret;\nlow: bar.sync 0;"),
                FindingKind::divergent_barrier, "never reaches it");
}

TEST_CASE("a shuffle from an exited lane matters only if its result is stored") {
  const auto run_shuffle = [](int stored_lane_count) {
    return run_body(fmt::format(R"(setp.ge.u32 %p0, %t, 24; @%p0 ret;
      shfl.sync.bfly.b32 %r0, %t, 8, 31, -1; setp.lt.u32 %p1, %t, {}; @%p1 st.global.u32 [%d0], %r0;)",
                                stored_lane_count));
  };
  CHECK(run_shuffle(16).text == "");
  check_finding(run_shuffle(24), FindingKind::shuffle_inactive_lane, "PTX:11: thread 16");
}

TEST_CASE("a named barrier orders a producer before a consumer") {
  const auto run_pipeline = [](const char* arrival) {
    return run_body(fmt::format(R"(and.b32 %r0, %t, 31; mov.u32 %r1, tile; mad.lo.u32 %r1, %r0, 4, %r1;
      setp.ge.u32 %p0, %t, 32; @%p0 bra consumer;
      {} ret;
      consumer: bar.sync 1, 64; ld.shared.u32 %r2, [%r1]; st.global.u32 [%d0], %r2;)",
                                arrival),
                    kTwoWarps, ".shared .u32 tile[32];");
  };
  const KernelRun run = run_pipeline("st.shared.u32 [%r1], %t; bar.arrive 1, 64;");
  CHECK(run.text == "");
  CHECK(run.values[37] == 5);
  check_finding(run_pipeline("bar.arrive 1, 64; st.shared.u32 [%r1], %t;"), FindingKind::missing_barrier_race,
                "tile");
}

TEST_CASE("cp.async must be waited for, group by group") {
  const auto run_copies = [](int pending_count) {
    return run_body(fmt::format(R"(mov.u32 %r1, tile; mad.lo.u32 %r1, %t, 4, %r1;
      cp.async.ca.shared.global [%r1], [%d0+128], 4; cp.async.commit_group; cp.async.commit_group; cp.async.wait_group {};
      ld.shared.u32 %r2, [%r1]; st.global.u32 [%d0], %r2;)",
                                pending_count),
                    {}, ".shared .u32 tile[32];");
  };
  CHECK(run_copies(1).text == "");
  check_finding(run_copies(2), FindingKind::async_copy_not_awaited, "PTX:12");
}

TEST_CASE("an overrun into another argument is out of bounds") {
  std::vector<uint32_t> pool(64, 7);
  const auto make_view = [&](const char* name, size_t first) {
    return TestBuffer({name, reinterpret_cast<Address>(&pool[first]), 4, {31}, {1}, true});
  };
  const TestRun run = run_ptx(make_test_module(kOwnElement + std::string("st.global.u32 [%d0], 0;"), "", 2),
                              {make_view("q", 0), make_view("k", 31)});
  check_finding(run, FindingKind::out_of_bounds, "thread 31");
  CHECK(pool[31] == 7);
}

TEST_CASE("an address that selects between arguments may reach both") {
  std::vector<uint32_t> first(32);
  std::vector<uint32_t> second(32);
  const TestRun run =
      run_ptx(make_test_module(R"(sub.s64 %d1, %b, %a; and.b32 %r0, %t, 1; cvt.u64.u32 %d2, %r0;
      mad.lo.s64 %d3, %d1, %d2, %a; mad.wide.u32 %d4, %t, 4, %d3; st.global.u32 [%d4], 1;)",
                               "", 2),
              {{"first", first}, {"second", second}});
  CHECK(run.text == "");
  CHECK(first[2] + second[3] == 2);
}

TEST_CASE("invalid accesses in every state space are reported and not performed") {
  check_finding(run_body("st.global.u32 [%a+2], 1;"), FindingKind::misaligned_address, "a[0]");
  check_finding(run_body("mov.u64 %d1, 8; st.u32 [%d1], 1;"), FindingKind::out_of_bounds, "store");
  check_finding(run_body("mov.u32 %r0, -4; st.shared.u32 [%r0], 1;"), FindingKind::out_of_bounds, "store");
  check_finding(run_body("st.shared.u32 [x+16], 1; st.shared.u32 [y], 1;", {}, ".shared .u32 x[4], y[4];"),
                FindingKind::out_of_bounds, "byte 16 of __shared__ x");
  check_finding(run_body(".local .u32 depot[4]; st.local.u32 [depot+16], 1;"), FindingKind::out_of_bounds,
                "local memory");
  check_finding(run_body("mov.u64 %d1, table; st.u32 [%d1], 1;", {}, ".const .u32 table[2] = {1, 2};"),
                FindingKind::out_of_bounds, "store");
}

TEST_CASE("a product that wraps is reported at its own line, if it reaches an address") {
  const auto run_product = [](const char* use) {
    return run_body(fmt::format(R"(add.u32 %r0, %t, 40000;
      mul.lo.s32 %r1, %r0, 60000;
      {}; mad.wide.s32 %d1, %r2, 4, %a; st.global.u32 [%d1], 1;)",
                                use));
  };
  check_finding(run_product("add.s32 %r2, %r1, 1"), FindingKind::index_overflow, "PTX:11");
  const KernelRun masked = run_product("and.b32 %r2, %r1, 1023");
  check_finding(masked, FindingKind::out_of_bounds, "PTX:12");
  CHECK_FALSE(std::ranges::contains(masked.findings, FindingKind::index_overflow, &ReportedFinding::kind));
}

TEST_CASE("what is not implemented is refused by name") {
  const auto check_refusal = [](const std::string& body, const char* text,
                                const std::string& declarations = "") {
    CHECK_THROWS_WITH_AS(run_body(body, {}, declarations), doctest::Contains(text), InvalidInputError);
  };
  check_refusal("tex.1d.v4.s32.s32 {%r0, %r1, %r2, %r3}, [%a, {%t}];",
                "PTX:10: the emulator does not support tex.1d");
  check_refusal("ld.global.unknown.u32 %r0, [%a];", "modifier .unknown");
  check_refusal("mov.u32 %r0, %pm0;", "%pm0");
  check_refusal("mov.pred %p0, tile;", "wrong type", ".shared .b8 tile[16];");
  check_refusal("call helper;", "does not define helper", ".extern .func helper();");
  check_refusal("call helper;", "recursion", ".func helper() { call helper; ret; }");
  check_refusal("add.u32 %r0 %r1;", "PTX line 10: expected ','");
  CHECK_THROWS_WITH_AS(run_body("", {.target = "sm80"}), doctest::Contains("is for sm_90a"),
                       InvalidInputError);
}

}  // namespace
}  // namespace lanecheck::emulator::ptx
