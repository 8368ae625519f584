// The expected values follow AMD's instruction set manuals.
#include <doctest/doctest.h>

#include "tests/amdgcn/support.h"

namespace lanecheck::emulator::amdgcn {
namespace {

TEST_CASE_FIXTURE(AssemblyFixture, "DPP selects source lanes, and its masks and bound_ctrl gate the write") {
  CHECK(compute_lanes("gfx942", "v_mov_b32_dpp v3, v2 row_shr:3 bank_mask:0x7") ==
        make_lane_values(64, [](int lane) { return lane % 16 >= 3 && lane % 16 < 12 ? 97 + lane : 7; }));
  CHECK(compute_lanes("gfx942", "v_add_u32_dpp v3, v2, v3 row_bcast:31 row_mask:0xc") ==
        make_lane_values(64, [](int lane) { return lane >= 32 ? 138 : 7; }));
  // The destination is the source, and lane 32 reads across the halves.
  CHECK(compute_lanes("gfx942", "v_mov_b32_dpp v2, v2 wave_shr:1 bound_ctrl:1\nv_mov_b32 v3, v2") ==
        make_lane_values(64, [](int lane) { return lane > 0 ? 99 + lane : 0; }));
  const std::string even_lanes = "s_mov_b32 exec_lo, 0x55555555\nv_mov_b32_dpp v3, v2 row_xmask:1 ";
  CHECK(compute_lanes("gfx1151", even_lanes) == std::vector<uint32_t>(32, 7));
  CHECK(compute_lanes("gfx1151", even_lanes + "fi:1") ==
        make_lane_values(32, [](int lane) { return lane % 2 == 0 ? 101 + lane : 7; }));
  CHECK(compute_lanes("gfx1201", "v_mov_b32_dpp v3, v2 dpp8:[1,2,3,4,5,6,7,0]") ==
        make_lane_values(32, [](int lane) { return 100 + lane / 8 * 8 + (lane + 1) % 8; }));
}

TEST_CASE_FIXTURE(AssemblyFixture, "swizzles and permutes move values between lanes") {
  CHECK(compute_lanes("gfx942", "ds_swizzle_b32 v3, v2 offset:swizzle(SWAP,16)") ==
        make_lane_values(64, [](int lane) { return 100 + (lane ^ 16); }));
  CHECK(compute_lanes("gfx942", "ds_bpermute_b32 v3, v1, v2 offset:160") ==
        make_lane_values(64, [](int lane) { return 100 + (lane + 40) % 64; }));
  CHECK(compute_lanes("gfx1151", "ds_permute_b32 v3, v1, v2 offset:4") ==
        make_lane_values(32, [](int lane) { return 100 + (lane + 31) % 32; }));
  CHECK(compute_lanes("gfx1151", "s_mov_b32 s8, 0x89abcdef\nv_permlanex16_b32 v3, v2, s8, 0x01234567") ==
        make_lane_values(32, [](int lane) { return 131 - lane; }));
  CHECK(compute_lanes("gfx950", "v_permlane32_swap_b32 v3, v2\nv_lshl_add_u32 v3, v2, 8, v3") ==
        make_lane_values(64,
                         [](int lane) { return lane < 32 ? 7 * 256 + 7 : (100 + lane) * 256 + 68 + lane; }));
  CHECK(compute_lanes("gfx942",
                      "v_readlane_b32 s8, v2, 40\ns_mov_b64 exec, 0x30\nv_readfirstlane_b32 s9, v2\n"
                      "v_writelane_b32 v3, s8, 1\nv_writelane_b32 v3, s9, 63") ==
        make_lane_values(64, [](int lane) { return lane == 1    ? 140
                                                   : lane == 63 ? 104
                                                                : 7; }));
  CHECK(compute_lanes("gfx942", "v_mbcnt_lo_u32_b32 v3, -1, 0\nv_mbcnt_hi_u32_b32 v3, -1, v3") ==
        make_lane_values(64, [](int lane) { return lane; }));
}

TEST_CASE_FIXTURE(AssemblyFixture, "a statement reads its sources before it writes") {
  CHECK(compute_lanes("gfx1151", "v_dual_mov_b32 v2, v3 :: v_dual_mov_b32 v3, v2") ==
        make_lane_values(32, [](int lane) { return 100 + lane; }));
  // The lower half's mask replaces the upper half's operand.
  CHECK(compute_lanes("gfx942",
                      "s_mov_b32 s8, 140\nv_cmp_gt_u32 s[8:9], s8, v2\nv_cndmask_b32 v3, 0, 1, s[8:9]") ==
        make_lane_values(64, [](int lane) { return lane < 40; }));
}

TEST_CASE_FIXTURE(AssemblyFixture, "SDWA and 16-bit destinations keep or clear the other bits") {
  CHECK(compute_lanes(
            "gfx942",
            "v_add_u32_sdwa v3, v2, v2 dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_1")[1] ==
        0x650007);
  CHECK(compute_lanes("gfx942", "v_add_u32_sdwa v3, v2, v2 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT")[0] ==
        0xffffc800);
  CHECK(compute_lanes("gfx942", "v_mov_b32 v3, -1\nv_add_u16 v3, v2, v2")[0] == 200);
  CHECK(compute_lanes("gfx1151", "v_mov_b32 v3, -1\nv_add_nc_u16 v3, v2, v2")[0] == 0xffff00c8);
}

TEST_CASE_FIXTURE(AssemblyFixture, "scalar instructions set SCC and EXEC") {
  // Each line leaves its result in s8, which is stored together with SCC.
  const auto cases = std::to_array<std::tuple<const char*, uint32_t, uint32_t>>({
      {"s_add_u32 s8, -1, 2\ns_addc_u32 s8, s8, 5", 7, 0},
      {"s_sub_u32 s8, 1, 2\ns_subb_u32 s8, 0, 0", UINT32_MAX, 1},
      {"s_add_i32 s8, 0x7fffffff, 1", 0x80000000, 1},
      {"s_movk_i32 s8, 0xff00\ns_addk_i32 s8, 0xffff", 0xfffffeff, 0},
      {"s_mov_b32 s9, 0xf80\ns_bfe_i32 s8, s9, 0x80004", 0xfffffff8, 1},
      {"s_lshl_b64 s[10:11], 3, 31\ns_mov_b32 s8, s11", 1, 1},
      {"s_lshr_b32 s8, 1, 1", 0, 0},
      {"s_min_i32 s8, -3, 2", 0xfffffffd, 1},
      {"s_mul_hi_i32 s8, -1, 2\ns_cmp_lt_u32 s8, 1", UINT32_MAX, 0},
      {"s_flbit_i32 s8, -16\ns_cmpk_eq_u32 s8, 28", 28, 1},
      {"s_mov_b64 s[10:11], 6\ns_andn2_saveexec_b64 s[8:9], s[10:11]\ns_mov_b64 exec, s[8:9]", UINT32_MAX, 0},
  });
  std::string body = "v_mov_b32 v1, 0\n";
  for (int offset = 0; const auto& [text, result, scc] : cases) {
    body += std::string(text) + "\ns_cselect_b32 s9, 1, 0\nv_mov_b32 v2, s8\nv_mov_b32 v3, s9\n" +
            "global_store_dwordx2 v1, v[2:3], s[6:7] offset:" + std::to_string(offset) + "\n";
    offset += 8;
  }
  REQUIRE(run_body("gfx942", body).text == "");
  for (size_t index = 0; const auto& [text, result, scc] : cases) {
    INFO(std::string(text));
    CHECK(b[index++] == result);
    CHECK(b[index++] == scc);
  }
}

TEST_CASE_FIXTURE(AssemblyFixture, "an instruction that two modes reach follows the current one") {
  // The first iteration keeps the subnormal, and the second flushes it.
  CHECK(compute_lanes("gfx942", R"(s_mov_b32 s8, 2
loop: v_mul_f32 v4, 1.0, v2
      v_add_u32 v3, v3, v4
      s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 0
      s_sub_u32 s8, s8, 1
      s_cmp_lg_u32 s8, 0
      s_cbranch_scc1 loop)") == make_lane_values(64, [](int lane) { return 107 + lane; }));
}

TEST_CASE_FIXTURE(AssemblyFixture, "a buffer access out of its descriptor's range gives zero, word by word") {
  const auto make_load = [](const char* format) {
    return std::string("s_mov_b64 s[8:9], s[4:5]\ns_mov_b32 s10, 40\ns_mov_b32 s11, ") + format +
           "\nbuffer_load_dwordx2 v[2:3], v1, s[8:11], 8 offen\nwait_all\nv_lshl_add_u32 v3, v2, 8, v3";
  };
  const auto make_expected = [](int lane_count, int word_count) {
    return make_lane_values(lane_count, [=](int lane) {
      return (lane < word_count ? (102 + lane) * 256 : 0) + (lane + 1 < word_count ? 103 + lane : 0);
    });
  };
  // Only RDNA counts the scalar offset, and its mode 2 tests nothing.
  CHECK(compute_lanes("gfx942", make_load("0x27000")) == make_expected(64, 10));
  CHECK(compute_lanes("gfx1151", make_load("0x31027000")) == make_expected(32, 8));
  CHECK(compute_lanes("gfx1151", make_load("0x21027000")) == make_expected(32, 64));
}

TEST_CASE_FIXTURE(AssemblyFixture, "LDS, scratch and flat accesses reach their own memory") {
  // A wave's lanes exchange values through LDS with no barrier.
  CHECK(compute_lanes("gfx942", "ds_write2st64_b32 v1, v2, v0 offset1:1\nds_read_b32 v3, v1 offset:4") ==
        make_lane_values(64, [](int lane) { return lane < 63 ? 101 + lane : 0; }));
  CHECK(compute_lanes("gfx942",
                      "scratch_store_dword off, v2, off offset:8\ns_mov_b64 s[8:9], src_private_base\n"
                      "v_mov_b32 v4, 8\nv_mov_b32 v5, s9\nflat_load_dword v3, v[4:5]") ==
        make_lane_values(64, [](int lane) { return 100 + lane; }));
  CHECK(compute_lanes("gfx1151", "global_load_d16_hi_b16 v3, v1, s[4:5]")[2] == (102 << 16 | 7));
  CHECK(compute_lanes(
            "gfx950",
            "s_mov_b32 m0, 256\nglobal_load_lds_dword v1, s[4:5]\nwait_all\nds_read_b32 v3, v1 offset:256") ==
        make_lane_values(64, [](int lane) { return 100 + lane; }));
}

TEST_CASE_FIXTURE(AssemblyFixture, "compare-and-swap has the operand order of each family") {
  const std::string store = "ds_write_b32 v1, v2\n";
  const std::string load = "\nds_read_b32 v3, v1";
  CHECK(compute_lanes("gfx942", store + "ds_cmpst_b32 v1, v2, v0" + load)[5] == 5);
  CHECK(compute_lanes("gfx1151", store + "ds_cmpstore_b32 v1, v0, v2" + load)[5] == 5);
  CHECK(compute_lanes(
            "gfx942",
            "v_mov_b32 v4, v0\nv_mov_b32 v5, v2\nglobal_atomic_cmpswap v3, v1, v[4:5], s[4:5] sc0")[40] ==
        140);
  CHECK(a[40] == 40);
}

}  // namespace
}  // namespace lanecheck::emulator::amdgcn
