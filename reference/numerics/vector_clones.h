#pragma once

// Compiles a function for AVX2 too. The loader selects the version that the host supports.
#ifdef __x86_64__
#define LANECHECK_VECTOR_CLONES [[gnu::target_clones("avx2", "default")]]
#else
#define LANECHECK_VECTOR_CLONES
#endif
