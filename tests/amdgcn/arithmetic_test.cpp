// The vector ALU and the matrix units, through the assembler and the disassembler. Expected values are worked
// out from AMD's manuals.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "reference/emulator/engine/shadow/unrounded_run.h"
#include "reference/numerics/convert.h"
#include "tests/amdgcn/support.h"

namespace lanecheck::emulator::amdgcn::arithmetic_test {
namespace {

using Words = std::vector<uint32_t>;

constexpr std::array<std::string_view, 4> kTargets{"gfx942", "gfx950", "gfx1151", "gfx1201"};
// Masks of kTargets.
constexpr uint32_t kGfx942 = 1;
constexpr uint32_t kGfx950 = 2;
constexpr uint32_t kGfx1151 = 4;
constexpr uint32_t kGfx1201 = 8;
constexpr uint32_t kCdna = kGfx942 | kGfx950;
constexpr uint32_t kRdna = kGfx1151 | kGfx1201;
constexpr uint32_t kAll = kCdna | kRdna;

// Values of the MODE register, all with DX10_CLAMP and IEEE.
constexpr uint32_t kDefaultMode = 0x3f0;
constexpr uint32_t kFlushing = 0x3c0;
constexpr uint32_t kFlushingResults = 0x3d0;
constexpr uint32_t kRoundingUp = 0x3f1;
constexpr uint32_t kSaturating = kDefaultMode | 1 << 23;

constexpr uint32_t kInfinity = 0x7f800000;
constexpr uint32_t kNan = 0x7fc00000;

constexpr uint32_t to_bits(float value) { return std::bit_cast<uint32_t>(value); }

// Runs `code` in one wave. `words` is (registers, lanes), and holds v0 and up before and after.
KernelInfo run_on_registers(std::string_view target, const std::string& code, Words& words,
                            Shadow* shadow = nullptr) {
  const int wave_size = find_target(target).wave_size;
  const auto transfer_registers = [&](bool is_load) {
    std::string text = "v_mov_b32 v101, v100\n";
    for (size_t index = 0; index < words.size() / wave_size; ++index) {
      text += is_load ? fmt::format("global_load_dword v{}, v101, s[4:5]\n", index)
                      : fmt::format("global_store_dword v101, v{}, s[4:5]\n", index);
      text += "v_add3_u32 v101, v101, 0, s10\n";
    }
    return text + "wait_all\n";
  };
  const std::string body = fmt::format("v_mov_b32 v100, v1\ns_mov_b32 s10, {}\n{}{}\n{}", 4 * wave_size,
                                       transfer_registers(true), code, transfer_registers(false));
  const std::string name(target);
  Words unused_words(1);
  const TestRun run = run_code_object(assemble_kernel(name, body), {{"a", words}, {"b", unused_words}},
                                      {.config = {.block = {static_cast<unsigned>(wave_size), 1, 1}},
                                       .target = name,
                                       .options = {.shadow = shadow}});
  CHECK(run.text == "");
  return run.info;
}

// v0 and v1 start as 0x11112222, and `sources` are in v2 and up.
struct Case {
  uint32_t targets;
  std::string code;
  Words sources;
  Words expected;  // Of v0 and up.
  uint32_t mode = kDefaultMode;
};

// All cases of a target share one kernel, with a pair of result registers each. Lane 1 is inactive.
void check_cases(const std::vector<Case>& cases, Evidence expected_evidence = Evidence::published) {
  constexpr size_t kFirstResult = 8;
  for (size_t target_index = 0; target_index < kTargets.size(); ++target_index) {
    const size_t wave_size = find_target(kTargets[target_index]).wave_size;
    std::vector<const Case*> selected_cases;
    std::string code = "s_mov_b32 exec_lo, -3\n";
    for (const Case& test_case : cases) {
      if ((test_case.targets >> target_index & 1) == 0) continue;
      code += "v_mov_b32 v0, 0x11112222\nv_mov_b32 v1, v0\n";
      for (size_t index = 0; index < test_case.sources.size(); ++index)
        code += fmt::format("v_mov_b32 v{}, {:#x}\n", index + 2, test_case.sources[index]);
      const size_t result = kFirstResult + 2 * selected_cases.size();
      code += fmt::format(
          "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 24), {:#x}\n{}\nv_mov_b32 v{}, v0\nv_mov_b32 v{}, v1\n",
          test_case.mode, test_case.code, result, result + 1);
      selected_cases.push_back(&test_case);
    }
    Words words((kFirstResult + 2 * selected_cases.size()) * wave_size);
    CHECK(run_on_registers(kTargets[target_index], code + "s_mov_b32 exec_lo, -1", words).evidence ==
          expected_evidence);
    for (size_t index = 0; index < kFirstResult; ++index) CHECK(words[index * wave_size + 1] == 0);
    for (size_t index = 0; index < selected_cases.size(); ++index) {
      const Case& test_case = *selected_cases[index];
      INFO(kTargets[target_index], ": ", test_case.code);
      for (size_t word = 0; word < test_case.expected.size(); ++word) {
        for (const size_t lane : {size_t{0}, wave_size - 1}) {
          CHECK(fmt::format("{:08x}", words[(kFirstResult + 2 * index + word) * wave_size + lane]) ==
                fmt::format("{:08x}", test_case.expected[word]));
        }
      }
    }
  }
}

// clang-format off
const std::vector<Case> kIntegerCases{
    {kCdna, "v_subrev_u32 v0, v2, v3", {5, 3}, {0xfffffffe}},
    {kCdna, "v_add_u32_e64 v0, v2, v3 clamp", {0xfffffff0, 0x20}, {0xffffffff}},
    {kRdna, "v_sub_nc_i32 v0, v2, v3 clamp", {0x80000001, 2}, {0x80000000}},
    {kCdna, "v_add_u16 v0, v2, v3", {0x1234ffff, 2}, {1}},
    {kCdna, "v_mad_u16 v0, v2, v3, v4 op_sel:[1,0,0,0]", {0x00030009, 5, 1}, {0x11110010}},
    {kRdna, "v_max_i16 v0.h, v2.h, v3.l", {0xffff0005, 0xfffe}, {0xffff2222}},
    {kAll, "v_pk_min_u16 v0, v2, v3", {0x8000'0001, 0x0001'8000}, {0x0001'0001}},
    {kAll, "v_pk_sub_i16 v0, v2, v3 clamp", {0x8000'7fff, 0x0001'ffff}, {0x8000'7fff}},
    {kAll, "v_pk_ashrrev_i16 v0, v2, v3", {0x0014'0001, 0x8000'8002}, {0xf800'c001}},
    {kAll, "v_med3_i32 v0, v2, v3, v4", {7, 0xffffffff, 3}, {3}},
    {kAll, "v_med3_u32 v0, v2, v3, v4", {7, 0xffffffff, 3}, {7}},
    {kAll, "v_mul_hi_i32 v0, v2, v3", {0xfffffffe, 0x40000001}, {0xffffffff}},
    {kAll, "v_mul_hi_u32 v0, v2, v3", {0xfffffffe, 0x40000001}, {0x40000000}},
    {kAll, "v_mad_i32_i24 v0, v2, v3, v4", {0x01ffffff, 3, 10}, {7}},
    {kAll, "v_mul_u32_u24 v0, v2, v3", {0x01ffffff, 3}, {0x02fffffd}},
    {kCdna, "v_add_co_u32 v0, vcc, v2, v4\nv_addc_co_u32 v1, vcc, v3, v5, vcc", {0xffffffff, 1, 1, 2}, {0, 4}},
    {kRdna, "v_sub_co_u32 v0, s8, v2, v4\nv_sub_co_ci_u32 v1, null, v3, v5, s8", {0, 5, 1, 2}, {0xffffffff, 2}},
    {kCdna, "s_mov_b64 vcc, -1\nv_subb_co_u32 v0, vcc, v2, v2, vcc\nv_cndmask_b32 v1, 0, v2, vcc", {9}, {0xffffffff, 9}},
    {kCdna, "v_mad_i64_i32 v[0:1], vcc, v2, v3, v[4:5]", {0xffffffff, 2, 1, 1}, {0xffffffff, 0}},
    {kCdna, "v_mad_u64_u32 v[0:1], vcc, v2, v2, v[4:5]\nv_cndmask_b32 v1, 0, v2, vcc", {0xffffffff, 0, 0, 2}, {1, 0xffffffff}},
    {kCdna, "v_lshl_add_u64 v[0:1], v[2:3], 2, v[4:5]", {0xc0000000, 0, 1, 1}, {1, 4}},
    {kAll, "v_ashrrev_i64 v[0:1], v4, v[2:3]", {0, 0x80000010, 64 + 36}, {0xf8000001, 0xffffffff}},
    {kAll, "v_lshlrev_b32 v0, v2, v3", {33, 3}, {6}},
    {kAll, "v_bfe_i32 v0, v2, 4, 8\nv_bfe_u32 v1, v2, 4, 32", {0x0f80}, {0xfffffff8, 0}},
    {kAll, "v_bfi_b32 v0, v2, v3, v4", {0x00ff00ff, 0x12345678, 0xaabbccdd}, {0xaa34cc78}},
    {kAll, "v_perm_b32 v0, v2, v3, v4", {0x81020304, 0x05067788, 0x0b0c0004}, {0xff008804}},
    {kAll, "v_perm_b32 v0, v2, v3, v4", {0x81020304, 0x05067788, 0x0d080702}, {0xff008106}},
    {kCdna, "v_alignbit_b32 v0, v2, v3, 40", {0x12345678, 0x9abcdef0}, {0x789abcde}},
    {kCdna, "v_ffbh_u32 v0, v2\nv_ffbl_b32 v1, v3", {0x100, 0}, {23, 0xffffffff}},
    {kAll, "v_bfrev_b32 v0, v2\nv_bcnt_u32_b32 v1, v2, 5", {0x13}, {0xc8000000, 8}},
    {kGfx950, "v_bitop3_b32 v0, v2, v3, v4 bitop3:0xc8", {0xf0, 0xcc, 0xaa}, {0xc8}},
    {kCdna, "v_or_b32_sdwa v0, v2, v3 dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_3 src1_sel:WORD_1", {0x40000000, 0x00050000}, {0x11114522}},
    {kCdna, "v_pk_mov_b32 v[0:1], v[2:3], v[4:5] op_sel:[1,0]", {1, 2, 3, 4}, {2, 3}},
    {kAll, "v_swap_b32 v0, v2\nv_mov_b32 v1, v2", {7}, {7, 0x11112222}},
    {kRdna, "v_swap_b16 v0.l, v0.h", {}, {0x22221111}},
    {kRdna, "v_dual_mov_b32 v0, v1 :: v_dual_add_nc_u32 v1, v0, v2", {1}, {0x11112222, 0x11112223}},
    {kCdna, "v_dot4_i32_i8 v0, v2, v3, v4", {0x01ff0203, 0x8002ff04, 200}, {80}},
    {kRdna, "v_dot4_i32_iu8 v0, v2, v3, v4 neg_lo:[1,0,0]", {0x01ff0203, 0x8002ff04, 200}, {848}},
};

// Each sets v0 to its predicate.
const std::vector<Case> kComparisonCases{
    {kAll, "v_cmp_lt_i32", {0xffffffff, 0}, {1}},
    {kAll, "v_cmp_lt_u32", {0xffffffff, 0}, {0}},
    {kCdna, "v_cmp_eq_u16", {0x10005, 0x20005}, {1}},
    {kCdna, "v_cmp_gt_f16", {0x3c00, 0xc000}, {1}},
    {kAll, "v_cmp_eq_f32", {0x80000000, 0}, {1}},
    {kAll, "v_cmp_lg_f32", {kNan, 0}, {0}},
    {kAll, "v_cmp_neq_f32", {kNan, 0}, {1}},
    {kAll, "v_cmp_nge_f32", {to_bits(2), to_bits(2)}, {0}},
    {kAll, "v_cmp_class_f32", {0x80000001, 1 << 4}, {1}},
    {kAll, "v_cmp_class_f32", {kInfinity, 0x1ff}, {0}},
    {kAll, "v_cmp_class_f32", {0x7f800001, 1}, {1}},
    {kCdna, "v_cmp_class_f16", {0x7e00, 2}, {1}},
};

const std::vector<Case> kFloatCases{
    {kAll, "v_subrev_f32 v0, v2, v3", {to_bits(1), to_bits(3)}, {to_bits(2)}},
    {kAll, "v_fma_f32 v0, v2, v2, -|v3|", {to_bits(1 + 0x1p-23F), to_bits(-1 - 0x1p-22F)}, {to_bits(0x1p-46F)}},
    {kAll, "v_fmamk_f32 v0, v2, 0x40400000, v3\nv_fmaak_f32 v1, v2, v3, 0x40400000", {to_bits(2), to_bits(5)}, {to_bits(11), to_bits(13)}},
    {kAll, "v_mov_b32 v0, 1.0\nv_fmac_f32 v0, v2, v3", {to_bits(2), to_bits(5)}, {to_bits(11)}},
    {kAll, "v_add_f32_e64 v0, v2, v3 clamp\nv_add_f32_e64 v1, v4, v3 clamp", {to_bits(1), to_bits(0.5), kNan}, {to_bits(1), 0}},
    {kGfx1201, "v_add_f32_e64 v0, v2, v2 div:2", {to_bits(3)}, {to_bits(3)}},
    {kAll, "v_max_f32 v0, v2, v3\nv_min_f32 v1, 0, v4", {kNan, to_bits(-1), 0x80000000}, {to_bits(-1), 0x80000000}},
    {kGfx1201, "v_maximum_f32 v0, v2, v3", {kNan, to_bits(1)}, {kNan}},
    {kAll, "v_med3_f32 v0, v2, v3, v4\nv_med3_f32 v1, v5, v3, v4", {to_bits(9), to_bits(-4), to_bits(4), kNan}, {to_bits(4), to_bits(-4)}},
    {kRdna, "v_maxmin_f32 v0, v2, v3, v4\nv_minmax_f32 v1, v2, v3, v4", {to_bits(1), to_bits(5), to_bits(3)}, {to_bits(3), to_bits(3)}},
    {kAll, "v_rndne_f32 v0, v2\nv_fract_f32 v1, v3", {to_bits(2.5), to_bits(-0x1p-40F)}, {to_bits(2), 0x3f7fffff}},
    {kAll, "v_ldexp_f32 v0, v2, v3\nv_frexp_exp_i32_f32 v1, v2", {to_bits(3), static_cast<uint32_t>(-150)}, {2, 2}},
    {kCdna, "v_pk_fma_f32 v[0:1], v[2:3], v[4:5], 1.0 op_sel:[1,0,0] op_sel_hi:[0,1,0] neg_hi:[1,0,0]", {to_bits(2), to_bits(3), to_bits(5), to_bits(7)}, {to_bits(16), to_bits(-13)}},
    // The low half is 2^-20 below a tie, which a rounding to f32 would reach.
    {kAll, "v_pk_fma_f16 v0, v2, v3, v4", {0x3c00'3c01, 0x4000'3bfe, 0x3c00'6801}, {0x4200'6801}},
    {kAll, "v_fma_mix_f32 v0, v2, -v2, v3 op_sel:[1,0,0] op_sel_hi:[1,1,0]", {0x4200'4000, to_bits(1)}, {to_bits(-5)}},
    {kAll, "v_fma_mixhi_f16 v0, v2, v3, 0", {to_bits(-1), 0}, {0x0000'2222}},
    {kAll, "v_fma_f64 v[0:1], v[2:3], v[2:3], -1.0", {1, 0x3ff00000}, {0, 0x3cc00000}},
    {kAll, "v_ldexp_f64 v[0:1], v[2:3], v4", {0, 0x40080000, static_cast<uint32_t>(-1075)}, {2, 0}},
    {kAll, "v_mul_f32 v0, v2, 0.5", {0x00800000}, {0x00400000}},
    {kAll, "v_mul_f32 v0, v2, 0.5\nv_mul_f32 v1, v3, 4.0", {0x80800000, 0x00400000}, {0x80000000, 0}, kFlushing},
    {kAll, "v_mul_f32 v0, v2, 0.5\nv_mul_f32 v1, v3, 4.0", {0x00800000, 0x00400000}, {0, 0x01000000}, kFlushingResults},
    {kAll, "v_add_f32 v0, v2, v3\nv_sub_f32 v1, v2, v3", {to_bits(1), to_bits(0x1p-30F)}, {0x3f800001, to_bits(1)}, kRoundingUp},
    {kRdna, "v_dot2_f32_f16 v0, v2, v3, v4", {0x4000'4200, 0x4400'4500, to_bits(1)}, {to_bits(24)}},
    {kRdna, "v_dot2_bf16_bf16 v0.h, v2, v3, 0", {0x3fff, 0x3fc1}, {0x4040'2222}},
    {kRdna, "v_dot2_f16_f16 v0.l, v2, v3, v4.h", {0x4000'4200, 0x4400'4500, 0x3c00'0000}, {0x1111'4e00}},
    {kGfx1201, "v_dot4_f32_fp8_bf8 v0, v2, v3, v4 neg_lo:[0,0,1]", {0x3840'0044, 0x3c40'0044, to_bits(1)}, {to_bits(16)}},
};

const std::vector<Case> kConversionCases{
    {kAll, "v_cvt_i32_f32 v0, v2\nv_cvt_i32_f32 v1, v3", {to_bits(-3e9F), kNan}, {0x80000000, 0}},
    {kAll, "v_cvt_u32_f32 v0, v2\nv_cvt_u32_f32 v1, v3", {to_bits(0x1.8p31F), to_bits(-1.5)}, {0xc0000000, 0}},
    {kAll, "v_cvt_u32_f32 v0, v2\nv_cvt_f32_u32 v1, v3", {kInfinity, 0xffffffff}, {0xffffffff, to_bits(0x1p32F)}},
    {kAll, "v_cvt_f32_ubyte2 v0, v2", {0x01ff0203}, {to_bits(255)}},
    {kAll, "v_cvt_f32_f64 v0, v[2:3]\nv_cvt_i32_f64 v1, -v[2:3]", {0x10000001, 0x40000000}, {0x40000001, 0xfffffffe}},
    {kCdna, "v_cvt_f16_f32 v0, v2\nv_cvt_f16_f32 v1, v3", {to_bits(65520), to_bits(0x1.8p-24F)}, {0x7c00, 2}},
    {kCdna, "v_cvt_f16_f32 v0, v2\nv_cvt_f16_f32 v1, v3", {to_bits(65520), kInfinity}, {0x7bff, 0x7c00}, kSaturating},
    {kRdna, "v_cvt_f16_f32 v0.h, v2\nv_cvt_f32_f16 v1, v3.h", {to_bits(-2), 0x3c00'0000}, {0xc000'2222, to_bits(1)}},
    {kCdna, "v_cvt_f16_i16 v0, v2\nv_cvt_u16_f16 v1, v3", {0x1fffe, 0x7c00}, {0xc000, 0xffff}},
    {kAll, "v_cvt_pkrtz_f16_f32 v0, v2, v3", {to_bits(1e6F), to_bits(1.9999F)}, {0x3fff'7bff}},
    {kGfx950, "v_cvt_pk_bf16_f32 v0, v2, v3", {0x3f808000, 0x3f818000}, {0x3f82'3f80}},
    {kGfx942, "v_cvt_pk_fp8_f32 v0, v2, v3 op_sel:[0,0,1]", {to_bits(-1), to_bits(256)}, {0x80c0'2222}},
    {kGfx942, "v_cvt_pk_fp8_f32 v0, v2, v3", {0x80000000, kInfinity}, {0x1111'7f00}, kSaturating},
    {kGfx950, "v_cvt_pk_bf8_f32 v0, v2, v3", {to_bits(-1), to_bits(1e6F)}, {0x1111'7cbc}},
    {kGfx1201, "v_cvt_pk_fp8_f32 v0.h, v2, v3", {to_bits(-1e6F), to_bits(1)}, {0x38fe'2222}, kSaturating},
    {kGfx942, "v_cvt_pk_f32_bf8_sdwa v[0:1], v2 src0_sel:WORD_1", {0xc440'0000}, {to_bits(1), to_bits(-2)}},
    {kGfx950, "v_cvt_f32_fp8_sdwa v0, v2 src0_sel:BYTE_1", {0x7e00}, {to_bits(448)}},
    {kGfx1201, "v_cvt_f32_fp8_e64 v0, v2 byte_sel:2", {0x010000}, {to_bits(0x1p-9F)}},
    {kGfx950, "v_cvt_scalef32_pk_bf16_fp8 v0, v2, v3 op_sel:[1,0,0]", {0xc038'0000, to_bits(5)}, {0xc100'4080}},
    {kGfx950, "v_cvt_scalef32_pk_fp8_f16 v0, v2, 2.0 op_sel:[0,0,1]", {0xc400'4000}, {0xc038'2222}},
    {kGfx950, "v_cvt_scalef32_pk_f32_fp4 v[0:1], v2, 2.0 op_sel:[0,1,0]", {0x00f1'0000}, {to_bits(1), to_bits(-12)}},
    {kGfx950, "v_cvt_scalef32_pk_fp4_f32 v0, v2, v3, 2.0 op_sel:[0,0,1,0]", {to_bits(3), to_bits(-99)}, {0x1111'f322}},
};

const std::vector<Case> kSpecialFunctionCases{
    {kAll, "v_rcp_f32 v0, v2\nv_rcp_f32 v1, v3", {to_bits(3), 0x80000001}, {0x3eaaaaab, 0xff800000}},
    {kAll, "v_rsq_f32 v0, v2\nv_sqrt_f32 v1, v2", {to_bits(2)}, {0x3f3504f3, 0x3fb504f3}},
    {kAll, "v_exp_f32 v0, v2\nv_exp_f32 v1, v3", {to_bits(0.5), to_bits(-127)}, {0x3fb504f3, 0}},
    {kAll, "v_log_f32 v0, v2\nv_log_f32 v1, v3", {to_bits(0.125), 1}, {to_bits(-3), 0xff800000}},
    {kAll, "v_sin_f32 v0, v2\nv_cos_f32 v1, v3", {to_bits(1.25), to_bits(0.5)}, {to_bits(1), to_bits(-1)}},
    {kCdna, "v_dot2_f32_f16 v0, v2, v3, v4", {0x4000'4200, 0x4400'4500, to_bits(1)}, {to_bits(24)}},
};
// clang-format on

TEST_CASE("integer and bit instructions") { check_cases(kIntegerCases); }
TEST_CASE("floating-point arithmetic under each mode") { check_cases(kFloatCases); }
TEST_CASE("conversions") { check_cases(kConversionCases); }
TEST_CASE("special functions are correctly rounded, and assumed") {
  check_cases(kSpecialFunctionCases, Evidence::assumed);
}

TEST_CASE("comparisons") {
  std::vector<Case> cases;
  for (const Case& comparison : kComparisonCases) {
    for (const auto& [targets, mask] : {std::pair{kCdna, "vcc"}, {kRdna, "vcc_lo"}}) {
      cases.push_back({comparison.targets & targets,
                       fmt::format("{0} {1}, v2, v3\nv_cndmask_b32 v0, 0, 1, {1}", comparison.code, mask),
                       comparison.sources, comparison.expected});
    }
  }
  check_cases(cases);
}

TEST_CASE("the compiler's divisions and square root are correctly rounded, and keep the evidence") {
  const std::string division = R"(
      v_div_scale_f32 v4, s[8:9], v3, v3, v2
      v_rcp_f32 v5, v4
      v_div_scale_f32 v6, vcc, v2, v3, v2
      v_fma_f32 v7, -v4, v5, 1.0
      v_fmac_f32 v5, v7, v5
      v_mul_f32 v0, v6, v5
      v_fma_f32 v7, -v4, v0, v6
      v_fmac_f32 v0, v7, v5
      v_fma_f32 v7, -v4, v0, v6
      v_div_fmas_f32 v0, v7, v5, v0
      v_div_fixup_f32 v0, v0, v3, v2)";
  std::vector<Case> cases{
      {kAll, "v_rcp_iflag_f32 v0, v2", {to_bits(4)}, {to_bits(0.25)}},
      {kAll, "v_rcp_f32 v0, v2\nv_mul_f32 v0, 0x5f7ffffc, v0", {to_bits(2)}, {0x5efffffc}},
      {kCdna, "v_sqrt_f32 v0, v2\nv_add_u32 v1, -1, v0", {to_bits(4)}, {to_bits(2), 0x3fffffff}}};
  for (const auto& [dividend, divisor] : {std::pair{1.0F, 3.0F},
                                          {0x1.8p-120F, 0x1.4p25F},
                                          {0x1.2p126F, 0x1.ep-1F},
                                          {5.0F, 0x1.cp127F},
                                          {0x1.8p-140F, 0x1.4p-147F},
                                          {0x1p100F, 0x1p-100F},
                                          {-7.0F, 0.0F}}) {
    cases.push_back({kCdna, division, {to_bits(dividend), to_bits(divisor)}, {to_bits(dividend / divisor)}});
  }
  check_cases(cases);
}

TEST_CASE("the unrounded run follows a value through each kind of narrowing") {
  const std::string bf16_idiom =
      "v_bfe_u32 v3, v2, 16, 1\nv_add3_u32 v3, v2, v3, {}\nv_and_b32 v0, 0xffff0000, v3";
  const std::vector<std::pair<std::string_view, std::string>> cases{
      {"gfx942", "s_movk_i32 s8, 0x7fff\n" + fmt::format(fmt::runtime(bf16_idiom), "s8")},
      {"gfx1151", fmt::format(fmt::runtime(bf16_idiom), "0x7fff")},
      {"gfx950", "v_cvt_pk_bf16_f32 v3, v2, v2\nv_lshlrev_b32 v0, 16, v3"},
      {"gfx942", "v_cvt_pk_fp8_f32 v3, v4, v2 op_sel:[0,0,1]\nv_cvt_f32_fp8_sdwa v0, v3 src0_sel:BYTE_3"},
      {"gfx1201", "v_cvt_f16_f32 v3.h, v2\nv_pk_mul_f16 v3, v3, 1.0 op_sel_hi:[1,0]\nv_cvt_f32_f16 v0, v3.h"},
      {"gfx1151", "v_fma_mixlo_f16 v3, v2, 1.0, 0\nv_dot2_f32_f16 v0, v3, 0x3c00, 0"}};
  constexpr uint32_t kValue = to_bits(0x1.3c0cp0F);
  for (const auto& [target, code] : cases) {
    INFO(code);
    Words words(size_t{5} * find_target(target).wave_size);
    const std::string program = fmt::format("v_mov_b32 v2, {:#x}\n{}\nv_add_f32 v0, 0, v0", kValue, code);
    run_on_registers(target, program, words);
    CHECK(words[0] != kValue);
    UnroundedRun run;
    std::ranges::fill(words, 0);
    run_on_registers(target, program, words, &run);
    CHECK(words[0] == kValue);
  }
}

// The layouts are written per lane and element here, and per matrix element in the emulator.
struct MatrixCase {
  std::string_view target;
  std::string code;  // D and C are from v0, A is from v16, and B is from v24.
  DType factor_type;
  int width;
  int factors_per_lane;
  int (*get_k)(int lane_group, int element);
  int (*get_row)(int lane_group, int element);
  Evidence evidence = Evidence::published;
};

TEST_CASE("MFMA and WMMA have the manuals' layouts") {
  using enum DType;
  const auto get_run_of_4 = [](int group, int element) { return 4 * group + element; };
  const auto get_run_of_8 = [](int group, int element) { return 8 * group + element; };
  const auto get_split_runs = [](int group, int element) {
    return 8 * (element / 4) + 4 * group + element % 4;
  };
  const std::vector<MatrixCase> cases{
      {"gfx942", "v_mfma_f32_16x16x16_f16 v[0:3], v[16:17], v[24:25], v[0:3]", f16, 16, 4, get_run_of_4,
       get_run_of_4},
      {"gfx942", "v_mfma_f32_32x32x8_bf16 v[0:15], v[16:17], v[24:25], v[0:15]", bf16, 32, 4, get_run_of_4,
       get_split_runs},
      {"gfx942", "v_mfma_f32_16x16x32_fp8_fp8 v[0:3], v[16:17], v[24:25], v[0:3]", e4m3fnuz, 16, 8,
       get_run_of_8, get_run_of_4},
      {"gfx942", "v_mfma_i32_32x32x16_i8 v[0:15], v[16:17], v[24:25], v[0:15]", int8, 32, 8, get_run_of_8,
       get_split_runs},
      {"gfx950", "v_mfma_f32_16x16x4_f32 v[0:3], v16, v24, v[0:3]", f32, 16, 1,
       [](int group, int) { return group; }, get_run_of_4},
      {"gfx950", "v_mfma_f32_32x32x16_f16 v[0:15], v[16:19], v[24:27], v[0:15]", f16, 32, 8, get_run_of_8,
       get_split_runs, Evidence::assumed},
      {"gfx950", "v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[16:23], v[24:31], v[0:3]", e4m3fn, 16, 32,
       [](int group, int element) { return 64 * (element / 16) + 16 * group + element % 16; }, get_run_of_4,
       Evidence::assumed},
      {"gfx1151", "v_wmma_f32_16x16x16_bf16 v[0:7], v[16:23], v[24:31], v[0:7]", bf16, 16, 16,
       [](int, int element) { return element; }, [](int group, int element) { return 2 * element + group; }},
      {"gfx1201", "v_wmma_f32_16x16x16_f16 v[0:7], v[16:19], v[24:27], v[0:7]", f16, 16, 8, get_split_runs,
       get_run_of_8},
      {"gfx1201", "v_wmma_f32_16x16x16_bf8_bf8 v[0:7], v[16:17], v[24:25], v[0:7]", e5m2, 16, 8, get_run_of_8,
       get_run_of_8}};
  // Small positive integers, whose sums are exact under every rule.
  const auto get_a = [](int row, int k) { return (row * row + 3 * k + row / 4 * k) % 7 + 1; };
  const auto get_b = [](int column, int k) { return (column + k * k + column / 3 * k) % 5 + 1; };
  for (const MatrixCase& test_case : cases) {
    INFO(test_case.code);
    const int wave_size = find_target(test_case.target).wave_size;
    const int bits = get_traits(test_case.factor_type).bit_width;
    const int width = test_case.width;
    const int depth = test_case.get_k(wave_size / width - 1, test_case.factors_per_lane - 1) + 1;
    const auto encode_sum = [&](int value) {
      return test_case.factor_type == int8 ? value : to_bits(static_cast<float>(value));
    };
    Words words(size_t{32} * wave_size);
    Words expected(static_cast<size_t>(width) * width);
    for (int lane = 0; lane < wave_size; ++lane) {
      for (int element = 0; element < test_case.factors_per_lane; ++element) {
        const int k = test_case.get_k(lane / width, element);
        for (const auto& [first_register, value] :
             {std::pair{16, get_a(lane % width, k)}, {24, get_b(lane % width, k)}}) {
          words[(first_register + element * bits / 32) * wave_size + lane] |=
              narrow_bits(test_case.factor_type, static_cast<float>(value)) << element * bits % 32;
        }
      }
      for (int element = 0; element < width * width / wave_size; ++element) {
        const int index = element * wave_size + lane;
        int sum = index;
        for (int k = 0; k < depth; ++k)
          sum += get_a(test_case.get_row(lane / width, element), k) * get_b(lane % width, k);
        words[index] = encode_sum(index);
        expected[index] = encode_sum(sum);
      }
    }
    CHECK(run_on_registers(test_case.target, test_case.code, words).evidence == test_case.evidence);
    words.resize(expected.size());
    CHECK(words == expected);
  }
}

TEST_CASE("MFMA's blocks, broadcasts and scales, and WMMA's 16-bit accumulators") {
  const auto run_uniformly = [](std::string_view target, const std::string& code) {
    Words words(size_t{16} * find_target(target).wave_size);
    run_on_registers(target, "v_lshrrev_b32 v8, 2, v100\nv_cvt_f32_u32 v9, v8\n" + code, words);
    return words;
  };
  // v9 is the lane's index. Row 2 of block 5 reads A from lane 22, or with the broadcast from lane 14.
  CHECK(run_uniformly("gfx942", "v_mfma_f32_4x4x1_16b_f32 v[0:3], v9, v9, 1.0")[2 * 64 + 23] ==
        to_bits(22 * 23 + 1));
  CHECK(run_uniformly("gfx942",
                      "v_mfma_f32_4x4x1_16b_f32 v[0:3], v9, v9, 0 cbsz:4 abid:3 blgp:2")[2 * 64 + 23] ==
        to_bits(14 * 55));
  // 128 products of FP4 ones. A's scale is 2^group in each group of 32, and B's is 4.
  std::string scaled = "v_lshrrev_b32 v10, 4, v8\nv_add_u32 v10, 127, v10\nv_mov_b32 v11, 0x810000\n";
  for (int index = 12; index < 16; ++index) scaled += fmt::format("v_mov_b32 v{}, 0x22222222\n", index);
  scaled +=
      "v_mfma_scale_f32_16x16x128_f8f6f4 v[0:3], v[12:15], v[12:15], 0, v10, v11 op_sel_hi:[0,1,0] cbsz:4 "
      "blgp:4";
  CHECK(run_uniformly("gfx950", scaled)[70] == to_bits(32 * 15 * 4));

  std::string ones = "v_mov_b32 v3, 0x40001234\n";
  for (int index = 8; index < 16; ++index) ones += fmt::format("v_mov_b32 v{}, 0x3c003c00\n", index);
  CHECK(run_uniformly(
            "gfx1151",
            ones + "v_wmma_f16_16x16x16_f16 v[0:7], v[8:15], v[8:15], v[0:7] op_sel:[0,0,1]")[3 * 32] ==
        0x4c80'1234);
  CHECK(run_uniformly("gfx1201", ones + "v_wmma_f16_16x16x16_f16 v[0:3], v[8:11], v[8:11], v[0:3]")[3 * 32] ==
        0x4c80'4c00);
}

}  // namespace
}  // namespace lanecheck::emulator::amdgcn::arithmetic_test
