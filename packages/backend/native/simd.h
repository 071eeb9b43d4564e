// The thin vector layer. The compiler's vector types do most of it; intrinsics fill the gaps.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined __AVX512F__
#include <immintrin.h>
constexpr int LANES = 16, ACCUMULATORS = 24;
#elif defined __AVX2__
#include <immintrin.h>
constexpr int LANES = 8, ACCUMULATORS = 12;
#elif defined OCTAVO_NEON
#include <arm_neon.h>
constexpr int LANES = 4, ACCUMULATORS = 24;
#else
constexpr int LANES = 4, ACCUMULATORS = 12;
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 24")

typedef float Vec __attribute__((vector_size(LANES * 4)));
typedef int32_t IntVec __attribute__((vector_size(LANES * 4)));
typedef uint32_t BitVec __attribute__((vector_size(LANES * 4)));

constexpr float LOG2_E = 1.44269504088896341f;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class To, class From> INLINE To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

INLINE Vec splat(float x) { return x - Vec{}; }

INLINE IntVec lane_ids() {
    IntVec ids;
    UNROLL for (int i = 0; i < LANES; i++) ids[i] = i;
    return ids;
}

// Lanes past `count` read as zero, and are not written.
typedef Vec UnalignedVec __attribute__((aligned(1)));
INLINE Vec load(const void* from, int count = LANES) {
    if (count == LANES) return *static_cast<const UnalignedVec*>(from);
    Vec x{};
    memcpy(&x, from, count * sizeof(float));
    return x;
}
INLINE void store(void* to, Vec x, int count = LANES) {
    if (count == LANES) *static_cast<UnalignedVec*>(to) = x;
    else memcpy(to, &x, count * sizeof(float));
}

// Calls body(offset, lanes) over `width` floats.
template <class Body> __attribute__((flatten)) inline void each_vector(int width, Body body) {
    int i = 0;
    for (; i + LANES <= width; i += LANES) body(i, LANES);
    if (i < width) body(i, width - i);
}

// The build forbids contraction, so this is the only place where a multiply and an add are fused.
INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined __AVX512F__
    return _mm512_fmadd_ps(a, b, c);
#elif defined __AVX2__
    return _mm256_fmadd_ps(a, b, c);
#elif defined OCTAVO_NEON
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// Both give `b` if either is NaN.
INLINE Vec max(Vec a, Vec b) {
#if defined __AVX512F__
    return _mm512_max_ps(a, b);
#elif defined __AVX2__
    return _mm256_max_ps(a, b);
#else
    return a > b ? a : b;
#endif
}
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

template <class Combine> INLINE float fold(Vec x, Combine combine) {
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) x[i] = combine(x[i], x[i + half]);
    return x[0];
}

INLINE float sum_lanes(Vec x) {
#if defined __AVX512F__
    return _mm512_reduce_add_ps(x);
#else
    return fold(x, [](float a, float b) { return a + b; });
#endif
}

INLINE float max_lane(Vec x) {
#if defined __AVX512F__
    return _mm512_reduce_max_ps(x);
#else
    return fold(x, [](float a, float b) { return a > b ? a : b; });
#endif
}

INLINE bool any_above(Vec a, Vec b) {
#if defined __AVX512F__
    return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif defined __AVX2__
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ));
#else
    return max_lane(a > b ? splat(1) : Vec{}) > 0;
#endif
}

// 2^x, within 2e-7. Exactly 1 at 0 and exactly 0 from -127 down; NaN stays NaN. Needs x < 127.
INLINE Vec exp2(Vec x) {
#if defined __AVX512F__
    x = max(splat(-127), x);  // Its result is denormal, which the pool has the processor flush.
    Vec whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
    constexpr float ROUNDER = 12582912.f + 127;  // Leaves the biased exponent in the low bits.
    x = max(splat(-127), x);
    Vec shifted = x + ROUNDER, whole = shifted - ROUNDER;
#endif
    Vec f = x - whole;
    Vec p = fma(splat(1.32647272e-3f), f, splat(9.67151264e-3f));
    p = fma(p, f, splat(5.55073374e-2f));
    p = fma(p, f, splat(2.40222421e-1f));
    p = fma(p, f, splat(6.93146978e-1f));
    p = fma(p, f, splat(1));
#if defined __AVX512F__
    return _mm512_scalef_ps(p, whole);
#else
    return p * (Vec)((BitVec)shifted << 23);
#endif
}
