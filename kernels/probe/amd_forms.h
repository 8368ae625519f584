// The instructions that `lanecheck probe --record` runs on an AMD GPU and on the emulator.
// v[16:31] hold f32 values and receive the results. v[32:47] hold values of the form's source type.
#pragma once

#include <cstdint>

namespace lanecheck::amd_probe {

constexpr int kAccumulatorCount = 16;
constexpr int kRegisterCount = 32;

// Masks of targets.
constexpr uint32_t kGfx942 = 1;
constexpr uint32_t kGfx950 = 2;
constexpr uint32_t kGfx11 = 4;
constexpr uint32_t kGfx12 = 8;
constexpr uint32_t kCdna = kGfx942 | kGfx950;
constexpr uint32_t kRdna = kGfx11 | kGfx12;
constexpr uint32_t kAll = kCdna | kRdna;

}  // namespace lanecheck::amd_probe

#define LANECHECK_WITH_FP16_OVFL(code)                              \
  "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1\ns_nop 3\n" code \
  "\ns_nop 3\ns_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 0"
#define LANECHECK_WITH_F32_FLUSH(code)                             \
  "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 0\ns_nop 3\n" code \
  "\ns_nop 3\ns_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 3"

// FORM(targets, source type, result type, result registers, code), and NAMED(..., name, code). Assemblers
// disagree on the syntax of RDNA's 16-bit operands, so those forms are given as encodings.
// clang-format off
#define LANECHECK_AMD_FORMS(FORM, NAMED) \
  FORM(kAll, f32, f32, 1, "v_rcp_f32 v16, v32") \
  FORM(kAll, f32, f32, 1, "v_rsq_f32 v16, v32") \
  FORM(kAll, f32, f32, 1, "v_sqrt_f32 v16, v32") \
  FORM(kAll, f32, f32, 1, "v_exp_f32 v16, v32") \
  FORM(kAll, f32, f32, 1, "v_log_f32 v16, v32") \
  FORM(kAll, f32, f32, 1, "v_sin_f32 v16, v32") \
  FORM(kAll, f32, f32, 1, "v_cos_f32 v16, v32") \
  FORM(kAll, f32, f32, 1, "v_fma_f32 v16, v32, -v33, |v34|") \
  FORM(kAll, f32, f32, 1, "v_mul_f32_e64 v16, v32, v33 clamp") \
  FORM(kAll, f32, f32, 1, "v_med3_f32 v16, v32, v33, v34") \
  FORM(kAll, f32, f32, 1, "v_max3_f32 v16, v32, v33, v34") \
  FORM(kAll, f32, f32, 1, "v_fract_f32 v16, v32") \
  FORM(kAll, f32, f32, 1, "v_div_fixup_f32 v16, v32, v33, v34") \
  FORM(kCdna, f32, f32, 1, "v_div_scale_f32 v16, vcc, v32, v32, v33") \
  FORM(kCdna, f32, f32, 1, "v_div_scale_f32 v16, vcc, v33, v32, v33") \
  FORM(kRdna, f32, f32, 1, "v_div_scale_f32 v16, vcc_lo, v32, v32, v33") \
  FORM(kRdna, f32, f32, 1, "v_div_scale_f32 v16, vcc_lo, v33, v32, v33") \
  NAMED(kCdna, f32, f32, 1, "v_div_fmas_f32, scaled", "s_mov_b64 vcc, -1\ns_nop 7\nv_div_fmas_f32 v16, v32, v33, v34") \
  NAMED(kRdna, f32, f32, 1, "v_div_fmas_f32, scaled", "s_mov_b32 vcc_lo, -1\ns_nop 7\nv_div_fmas_f32 v16, v32, v33, v34") \
  NAMED(kAll, f32, f32, 1, "v_mul_f32, flushing", LANECHECK_WITH_F32_FLUSH("v_mul_f32 v16, v32, v33")) \
  NAMED(kAll, f32, f32, 1, "v_min_f32, flushing", LANECHECK_WITH_F32_FLUSH("v_min_f32 v16, v32, v33")) \
  FORM(kAll, f32, int32, 1, "v_cvt_i32_f32 v16, v32") \
  FORM(kAll, f32, int32, 1, "v_cvt_u32_f32 v16, v32") \
  FORM(kAll, f32, f16, 1, "v_cvt_pkrtz_f16_f32 v16, v32, v33") \
  FORM(kAll, f32, f16, 1, "v_fma_mixlo_f16 v16, v32, v33, v34") \
  FORM(kAll, f16, f32, 1, "v_fma_mix_f32 v16, v32, v33, v17 op_sel:[1,0,0] op_sel_hi:[1,1,0]") \
  FORM(kAll, f16, f16, 1, "v_pk_fma_f16 v16, v32, v33, v34 op_sel:[1,0,0] neg_hi:[0,1,0]") \
  FORM(kCdna, f32, f16, 1, "v_cvt_f16_f32 v16, v32") \
  FORM(kCdna, f16, f16, 1, "v_fma_f16 v16, v32, v33, v34") \
  NAMED(kRdna, f32, f16, 1, "v_cvt_f16_f32 v16.l, v32", ".long 0x7e201520") \
  NAMED(kAll, f32, f16, 1, "v_fma_mixlo_f16, FP16_OVFL", LANECHECK_WITH_FP16_OVFL("v_fma_mixlo_f16 v16, v32, 1.0, 0")) \
  FORM(kGfx950, f32, bf16, 1, "v_cvt_pk_bf16_f32 v16, v32, v33") \
  FORM(kCdna, f32, int32, 1, "v_cvt_pk_fp8_f32 v16, v32, v33") \
  FORM(kCdna, f32, int32, 1, "v_cvt_pk_bf8_f32 v16, v32, v33") \
  NAMED(kCdna, f32, int32, 1, "v_cvt_pk_fp8_f32, FP16_OVFL", LANECHECK_WITH_FP16_OVFL("v_cvt_pk_fp8_f32 v16, v32, v33")) \
  NAMED(kCdna, f32, int32, 1, "v_cvt_pk_bf8_f32, FP16_OVFL", LANECHECK_WITH_FP16_OVFL("v_cvt_pk_bf8_f32 v16, v32, v33")) \
  NAMED(kGfx12, f32, int32, 1, "v_cvt_pk_fp8_f32 v16.l, v32, v33", ".long 0xd7690010, 0x00024320") \
  NAMED(kGfx12, f32, int32, 1, "v_cvt_pk_bf8_f32 v16.l, v32, v33", ".long 0xd76a0010, 0x00024320") \
  NAMED(kGfx12, f32, int32, 1, "v_cvt_pk_fp8_f32, FP16_OVFL", LANECHECK_WITH_FP16_OVFL(".long 0xd7690010, 0x00024320")) \
  FORM(kCdna | kGfx12, int32, f32, 1, "v_cvt_f32_fp8 v16, v32") \
  FORM(kCdna | kGfx12, int32, f32, 1, "v_cvt_f32_bf8 v16, v32") \
  FORM(kGfx950, f32, int32, 1, "v_cvt_scalef32_pk_fp8_f32 v16, v32, v33, 2.0") \
  FORM(kGfx950, f32, int32, 1, "v_cvt_scalef32_pk_fp4_f32 v16, v32, v33, 2.0") \
  FORM(kGfx950, int32, bf16, 1, "v_cvt_scalef32_pk_bf16_fp8 v16, v32, v17 op_sel:[1,0,0]") \
  FORM(kAll, int32, int32, 1, "v_perm_b32 v16, v32, v33, v34") \
  FORM(kAll, int32, int32, 1, "v_bfe_i32 v16, v32, v33, v34") \
  FORM(kAll, int32, int32, 1, "v_mad_i32_i24 v16, v32, v33, v34") \
  FORM(kAll, int32, int32, 1, "v_pk_sub_i16 v16, v32, v33 clamp") \
  FORM(kAll, int32, int32, 1, "v_mov_b32_dpp v16, v32 row_shr:3 row_mask:0xd bank_mask:0xb") \
  FORM(kAll, int32, int32, 1, "v_mov_b32_dpp v16, v32 row_half_mirror row_mask:0xf bank_mask:0xf") \
  FORM(kCdna, int32, int32, 1, "v_mov_b32_dpp v16, v32 row_bcast:15 row_mask:0xa bank_mask:0xf") \
  FORM(kRdna, int32, int32, 1, "v_permlanex16_b32 v16, v32, 0x3e1c5a79, 7") \
  FORM(kGfx950, int32, f32, 2, "v_permlane16_swap_b32 v16, v17") \
  FORM(kAll, int32, int32, 1, "ds_swizzle_b32 v16, v32 offset:0x2c5b") \
  FORM(kAll, int32, int32, 1, "ds_bpermute_b32 v16, v32, v33") \
  FORM(kAll, f16, f32, 1, "v_dot2_f32_f16 v16, v32, v33, v16") \
  FORM(kGfx950 | kRdna, bf16, f32, 1, "v_dot2_f32_bf16 v16, v32, v33, v16") \
  NAMED(kRdna, f16, f16, 1, "v_dot2_f16_f16 v16.l, v32, v33, v34.l", ".long 0xd6660010, 0x048a4320") \
  NAMED(kRdna, bf16, bf16, 1, "v_dot2_bf16_bf16 v16.l, v32, v33, v34.l", ".long 0xd6670010, 0x048a4320") \
  FORM(kGfx12, int32, f32, 1, "v_dot4_f32_fp8_bf8 v16, v32, v33, v16") \
  FORM(kCdna, f16, f32, 4, "v_mfma_f32_16x16x16_f16 v[16:19], v[32:33], v[40:41], v[16:19]") \
  FORM(kCdna, bf16, f32, 16, "v_mfma_f32_32x32x8_bf16 v[16:31], v[32:33], v[40:41], v[16:31]") \
  FORM(kCdna, f16, f32, 4, "v_mfma_f32_4x4x4_16b_f16 v[16:19], v[32:33], v[40:41], v[16:19] cbsz:4 abid:3") \
  FORM(kCdna, f32, f32, 4, "v_mfma_f32_16x16x4_f32 v[16:19], v32, v40, v[16:19]") \
  FORM(kCdna, int32, f32, 4, "v_mfma_f32_16x16x32_fp8_bf8 v[16:19], v[32:33], v[40:41], v[16:19]") \
  FORM(kCdna, int32, int32, 4, "v_mfma_i32_16x16x32_i8 v[16:19], v[32:33], v[40:41], v[16:19]") \
  FORM(kGfx942, f32, f32, 4, "v_mfma_f32_16x16x8_xf32 v[16:19], v[32:33], v[40:41], v[16:19]") \
  FORM(kGfx950, f16, f32, 4, "v_mfma_f32_16x16x32_f16 v[16:19], v[32:35], v[40:43], v[16:19]") \
  FORM(kGfx950, bf16, f32, 16, "v_mfma_f32_32x32x16_bf16 v[16:31], v[32:35], v[40:43], v[16:31]") \
  FORM(kGfx950, int32, f32, 4, "v_mfma_f32_16x16x128_f8f6f4 v[16:19], v[32:39], v[40:43], v[16:19] blgp:4") \
  FORM(kGfx11, f16, f32, 8, "v_wmma_f32_16x16x16_f16 v[16:23], v[32:39], v[40:47], v[16:23]") \
  FORM(kGfx11, bf16, f32, 8, "v_wmma_f32_16x16x16_bf16 v[16:23], v[32:39], v[40:47], v[16:23]") \
  FORM(kGfx11, f16, f16, 8, "v_wmma_f16_16x16x16_f16 v[16:23], v[32:39], v[40:47], v[32:39]") \
  FORM(kGfx12, f16, f32, 8, "v_wmma_f32_16x16x16_f16 v[16:23], v[32:35], v[40:43], v[16:23]") \
  FORM(kGfx12, bf16, f32, 8, "v_wmma_f32_16x16x16_bf16 v[16:23], v[32:35], v[40:43], v[16:23]") \
  FORM(kGfx12, bf16, bf16, 4, "v_wmma_bf16_16x16x16_bf16 v[16:19], v[32:35], v[40:43], v[36:39]") \
  FORM(kGfx12, int32, f32, 8, "v_wmma_f32_16x16x16_fp8_bf8 v[16:23], v[32:33], v[40:41], v[16:23]")
// clang-format on
