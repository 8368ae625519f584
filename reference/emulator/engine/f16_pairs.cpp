#include "reference/emulator/engine/f16_pairs.h"

#ifdef __x86_64__
#include <immintrin.h>
#else
#include "reference/numerics/minifloat.h"
#endif

namespace lanecheck::emulator::engine {

#ifdef __x86_64__

LANECHECK_SIMD void widen_f16_pairs(const Row<uint32_t>& words, Row<F16Pair>& pairs) {
  for (int lane = 0; lane < kLaneCount; lane += 4) {
    const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(&words[lane]));
    _mm256_storeu_ps(&pairs[lane].low, _mm256_cvtph_ps(codes));
  }
}

LANECHECK_SIMD void narrow_f16_pairs(const Row<F16Pair>& pairs, Row<uint32_t>& words) {
  const __m256 canonical_nan = _mm256_castsi256_ps(_mm256_set1_epi32(0x7fffffff));
  for (int lane = 0; lane < kLaneCount; lane += 4) {
    const __m256 values = _mm256_loadu_ps(&pairs[lane].low);
    const __m256 canonical =
        _mm256_blendv_ps(values, canonical_nan, _mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(&words[lane]),
                     _mm256_cvtps_ph(canonical, _MM_FROUND_TO_NEAREST_INT));
  }
}

#else

void widen_f16_pairs(const Row<uint32_t>& words, Row<F16Pair>& pairs) {
  for (int lane = 0; lane < kLaneCount; ++lane) {
    pairs[lane] = {widen_code(F16::kFormat, words[lane]), widen_code(F16::kFormat, words[lane] >> 16)};
  }
}

void narrow_f16_pairs(const Row<F16Pair>& pairs, Row<uint32_t>& words) {
  for (int lane = 0; lane < kLaneCount; ++lane) {
    words[lane] = narrow<F16>(pairs[lane].low).bits | uint32_t{narrow<F16>(pairs[lane].high).bits} << 16;
  }
}

#endif

}  // namespace lanecheck::emulator::engine
