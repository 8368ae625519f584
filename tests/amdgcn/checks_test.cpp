#include <doctest/doctest.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "reference/error.h"
#include "tests/amdgcn/support.h"

namespace lanecheck::emulator::amdgcn {
namespace {

const ReportedFinding& get_only_finding(const TestRun& run, FindingKind kind) {
  INFO(run.text);
  REQUIRE(run.findings.size() == 1);
  REQUIRE(run.findings[0].kind == kind);
  return run.findings[0];
}

constexpr const char* kKernels = R"(#define THREAD __builtin_amdgcn_workitem_id_x()
#define BLOCK __builtin_amdgcn_workgroup_id_x()
static int load_element(global int* p, int i) { return p[i]; }
kernel void copy(global int* a, global int* b, int stride) { b[THREAD] = load_element(a, THREAD * stride); }
kernel void reverse(global int* a, global int* b, int has_barrier) {
  local int tile[128];
  tile[THREAD] = a[BLOCK * 128 + THREAD] + __builtin_amdgcn_workgroup_size_x();
  if (has_barrier) { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup"); __builtin_amdgcn_s_barrier(); }
  b[BLOCK * 128 + THREAD] = tile[127 - THREAD];
}
constant int kTable[] = {2, 3, 5, 7, 11, 13, 17, 19};
global int counter;
kernel void accumulate(global int* a, global int* b, int unused) {
  __atomic_fetch_add(&counter, kTable[a[THREAD] % 8], __ATOMIC_RELAXED);
}
kernel void publish(global int* a, global int* b, int is_released) {
  if (THREAD != 0) return;
  if (BLOCK == 0) { a[1] = 42; __atomic_store_n(b, 1, __ATOMIC_RELEASE); return; }
  while (__atomic_load_n(b + (is_released ? 0 : 2), __ATOMIC_ACQUIRE) == 0) {}
  b[1] = a[1];
})";

TEST_CASE("compiled kernels run and are checked on each target") {
  for (const char* target : {"gfx942", "gfx950", "gfx1151", "gfx1201"}) {
    INFO(std::string(target));
    Module module(compile_kernels(target, kKernels), find_target(target));
    std::vector<uint32_t> memory(512);
    const auto run_kernel = [&](const char* kernel, int32_t argument, unsigned block_count = 1) {
      std::ranges::iota(memory, 0);
      std::fill(memory.begin() + 256, memory.end(), 0);
      const auto make_buffer = [&](const char* name, size_t first) {
        return TestBuffer(DeviceTensor{name, reinterpret_cast<Address>(&memory[first]), 4, {256}, {1}, true});
      };
      return ptx::run_module(
          module, {make_buffer("a", 0), make_buffer("b", 256)},
          {.config = {.grid = {block_count, 1, 1}, .block = {128, 1, 1}},
           .target = target,
           .kernel = kernel,
           .trailing_arguments = {std::from_range, std::as_bytes(std::span(&argument, 1))}});
    };

    const TestRun valid = run_kernel("reverse", 1, 2);
    CHECK(valid.text == "");
    CHECK(valid.info.evidence == Evidence::published);
    CHECK(std::vector(memory.begin() + 256, memory.end()) ==
          make_lane_values(256, [](int i) { return (i ^ 127) + 128; }));

    const TestRun race = run_kernel("reverse", 0);
    REQUIRE(!race.findings.empty());
    CHECK(race.findings[0].kind == FindingKind::missing_barrier_race);

    // The overrun of a lies in b.
    const TestRun overrun = run_kernel("copy", 3);
    const ReportedFinding& finding = get_only_finding(overrun, FindingKind::out_of_bounds);
    CHECK(finding.source.format_full() == "kernels.cl:3");
    CHECK(finding.message.contains("past the end of a"));

    const TestRun overflow = run_kernel("copy", 1 << 25);
    CHECK(std::ranges::contains(overflow.findings, FindingKind::index_overflow, &ReportedFinding::kind));
    CHECK(!std::ranges::contains(run_kernel("copy", 1 << 20).findings, FindingKind::index_overflow,
                                 &ReportedFinding::kind));

    CHECK(run_kernel("accumulate", 0).text == "");
    CHECK(*reinterpret_cast<int*>(module.get_variable("counter").data()) == 16 * 77);

    CHECK(run_kernel("publish", 1, 2).text == "");
    CHECK(memory[257] == 42);
    get_only_finding(run_kernel("publish", 0, 2), FindingKind::deadlock);
  }
}

TEST_CASE_FIXTURE(AssemblyFixture, "a register that holds two pointers in different lanes is no finding") {
  const auto code_object = assemble_kernel("gfx942", R"(v_mov_b64 v[4:5], s[6:7]
                              s_mov_b64 exec, 1
                              v_mov_b32 v4, s4
                              v_mov_b32 v5, s5
                              s_mov_b64 exec, 3
                              global_store_dword v[4:5], v0, off)");
  for (const bool is_checked : {true, false}) {
    CAPTURE(is_checked);
    a[0] = b[0] = 7;
    const TestRun run = run_code_object(
        code_object, {{"a", a}, {"b", b}},
        {.config = {.block = {64, 1, 1}}, .target = "gfx942", .options = {.is_checked = is_checked}});
    CHECK(run.text == "");
    CHECK(a[0] == 0);
    CHECK(b[0] == 1);
  }
}

TEST_CASE_FIXTURE(AssemblyFixture, "a register must not be accessed before its load is awaited") {
  const std::string loads = "global_load_dword v2, v1, s[4:5]\nglobal_load_dword v3, v1, s[4:5]\n";
  CHECK(run_body("gfx942", loads + "s_waitcnt vmcnt(1)\nv_mov_b32 v4, v2").text == "");
  const TestRun early = run_body("gfx942", loads + "s_waitcnt vmcnt(1)\nv_mov_b32 v4, v3");
  CHECK(get_only_finding(early, FindingKind::load_not_awaited).message ==
        "v_mov_b32 accesses v3 while global_load_dword at body.s:2 may still be loading it; wait for vmcnt "
        "<= 0 first");
  CHECK(early.findings[0].source.line == 4);

  // A store counts on CDNA only.
  const std::string store =
      "global_load_dword v2, v1, s[4:5]\nglobal_store_dword v1, v0, s[6:7]\ns_waitcnt vmcnt(1)\nv_mov_b32 "
      "v4, v2";
  CHECK(run_body("gfx942", store).text == "");
  get_only_finding(run_body("gfx1151", store), FindingKind::load_not_awaited);
  // Scalar loads complete in any order.
  get_only_finding(
      run_body("gfx1201",
               "s_load_b32 s8, s[4:5], 0\ns_load_b32 s9, s[4:5], 4\ns_wait_kmcnt 1\ns_mov_b32 s10, s8"),
      FindingKind::load_not_awaited);
  // No wave takes the path that omits the wait.
  CHECK(run_body("gfx942", loads + "s_cbranch_execz skip\nwait_all\nskip: v_mov_b32 v4, v3").text == "");
}

TEST_CASE_FIXTURE(AssemblyFixture, "an inactive lane's value is a finding only if it is stored") {
  const std::string permute = "s_mov_b32 exec_hi, 0xffff\nds_bpermute_b32 v3, v1, v0 offset:8\nwait_all\n";
  const std::string store = "global_store_dword v1, v3, s[6:7]";
  const TestRun run = run_body("gfx942", permute + store);
  CHECK(
      get_only_finding(run, FindingKind::shuffle_inactive_lane).text ==
      "body.s:2: thread 46 (lane 46 of wave 0) in block (0, 0, 0): shuffle reads lane 48, which is inactive");
  CHECK(b[45] == 47);
  CHECK(b[46] == 0);
  CHECK(run_body("gfx942", permute + "s_mov_b32 exec_hi, 0xff\n" + store).text == "");
}

TEST_CASE_FIXTURE(AssemblyFixture, "findings name the lanes of a wave's upper half") {
  const TestRun overrun = run_body("gfx942", "ds_write_b32 v1, v0 offset:864");
  CHECK(get_only_finding(overrun, FindingKind::out_of_bounds).lane == 40);
  const TestRun uninitialised = run_body(
      "gfx942",
      "ds_write_b32 v1, v0\nds_read_b32 v3, v1 offset:4\nwait_all\nglobal_store_dword v1, v3, s[6:7]");
  CHECK(get_only_finding(uninitialised, FindingKind::uninitialised_shared_read).lane == 63);
  // Lanes 0 and 32 store different values at one address.
  get_only_finding(run_body("gfx942", "v_and_b32 v1, 127, v1\nglobal_store_dword v1, v0, s[6:7]"),
                   FindingKind::missing_barrier_race);
  // The lanes beyond the block are inactive.
  CHECK(run_body("gfx942", "global_store_dword v1, v0, s[6:7] offset:112", 100).text == "");
  CHECK(b[127] == 99);
}

TEST_CASE_FIXTURE(AssemblyFixture, "what is not supported is refused by name") {
  CHECK_THROWS_WITH_AS(run_body("gfx942", "s_nop 0\nds_append v2"),
                       "body.s:2: the emulator does not support ds_append in kernel kernel",
                       InvalidInputError);
  CHECK_THROWS_WITH_AS(run_body("gfx1151", "buffer_load_b32 v[2:3], off, s[8:11], 0 tfe"),
                       doctest::Contains("modifier tfe is not implemented"), InvalidInputError);

  const std::string code_object = assemble_kernel("gfx942", "s_nop 0");
  CHECK_THROWS_WITH_AS(Module(code_object, find_target("gfx950")),
                       "the code object is for gfx942, which target gfx950 cannot run", InvalidInputError);
  for (size_t size = 0; size < code_object.size() - 64; size += 61)
    CHECK_THROWS_AS(Module(code_object.substr(0, size), find_target("gfx942")), InvalidInputError);
}

TEST_CASE("a missing disassembler is named, and a cached listing needs none") {
  namespace fs = std::filesystem;
  unsetenv("LLVM_BIN");
  const std::string code_object = assemble_kernel("gfx942", "s_nop 0");
  std::string directory = fs::temp_directory_path() / "lanecheck-test-XXXXXX";
  REQUIRE(mkdtemp(directory.data()) != nullptr);
  const auto load_kernel = [&](const fs::path& cache_directory) {
    Module(code_object, find_target("gfx942"), {.cache_directory = cache_directory}).load_kernel("kernel");
  };
  load_kernel(directory);
  const std::string search_path = std::getenv("PATH");
  setenv("PATH", directory.c_str(), 1);
  CHECK_NOTHROW(load_kernel(directory));
  CHECK_THROWS_WITH_AS(load_kernel({}), doctest::Contains("install llvm-22"), EnvironmentError);
  setenv("PATH", search_path.c_str(), 1);
  fs::remove_all(directory);
}

}  // namespace
}  // namespace lanecheck::emulator::amdgcn
