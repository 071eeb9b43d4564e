// How each dtype is stored and multiplied.
//
// A panel holds 16 outputs, one to a lane. A step of a panel holds DEPTH inputs of each output, side by
// side. So a lane sums along its inputs in order, and one row gets the same bits as a thousand.
// The other factor comes as 32-bit words, WORDS of them for each step.
#pragma once
#include "api.h"
#include "simd.h"

constexpr int PANEL = 16, PANEL_VECTORS = PANEL / LANES;

struct FloatWords {
    static constexpr int VALUES_PER_WORD = 1;
    static INLINE Vec dot(Vec sum, Vec weights, Vec word) { return fma(weights, word, sum); }
    static INLINE void store_words(float* words, int index, Vec x) { store(words + index, x); }
    static INLINE Vec exp2_for_words(Vec x) { return exp2(x); }
};

struct Float32 : FloatWords {
    using Element = float;
    static constexpr int DEPTH = 1, WORDS = 1;
    static constexpr float LARGEST = 3.4e38f;
    static INLINE float widen(float x) { return x; }
    static INLINE float narrow(float x) { return x; }
    static INLINE Vec weights(const char* step, int vector, int) { return load(step + vector * LANES * 4); }
};

struct Float16 : FloatWords {
    using Element = uint16_t;
    static constexpr int DEPTH = 1, WORDS = 1;
    static constexpr float LARGEST = 65504;

    static INLINE float widen(uint16_t x) {
        uint32_t exponent = x >> 10 & 31, fraction = x & 1023;
        float size = bit_cast<float>((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
        if (!exponent) size = fraction * 0x1p-24f;
        return x >> 15 ? -size : size;
    }

    static INLINE uint16_t narrow(float x) {
#if defined __F16C__
        return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
        uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000, bits = bit_cast<uint32_t>(std::fabs(x));
        if (!(std::fabs(x) < 65520)) return sign | (x == x ? 0x7c00 : 0x7e00);
        if (std::fabs(x) < 0x1p-14f) return sign | uint32_t(std::nearbyint(std::fabs(x) * 0x1p24f));
        return sign | (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
#endif
    }

    static INLINE Vec weights(const char* step, int vector, int) {
        auto halves = reinterpret_cast<const uint16_t*>(step) + vector * LANES;
#if defined __AVX512F__
        return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(halves)));
#elif defined __AVX2__
        return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
#elif defined OCTAVO_NEON
        return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
#else
        return Vec{widen(halves[0]), widen(halves[1]), widen(halves[2]), widen(halves[3])};
#endif
    }
};

struct Bfloat16 : FloatWords {
    using Element = uint16_t;
    static constexpr int DEPTH = 2;
    static constexpr float LARGEST = 3.38e38f;

    static INLINE float widen(uint16_t x) { return bit_cast<float>(uint32_t(x) << 16); }

    static INLINE uint16_t narrow(float x) {
        uint32_t bits = bit_cast<uint32_t>(x);
        return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
    }

#if defined __AVX512BF16__
    // The processor multiplies pairs, so the other factor is rounded to bfloat16 too, two to a word.
    static constexpr int WORDS = 1, VALUES_PER_WORD = 2;
    static INLINE Vec weights(const char* step, int, int) { return load(step); }
    static INLINE Vec dot(Vec sum, Vec weights, Vec word) {
        return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)word);
    }
    static INLINE void store_words(float* words, int index, Vec x) {
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(words + index / 2), (__m256i)_mm512_cvtneps_pbh(x));
    }
    // Within 1e-4, which is a twentieth of the rounding that follows.
    static INLINE Vec exp2_for_words(Vec x) {
        Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
        Vec p = fma(fma(fma(splat(0.07706704f), f, splat(0.22764499f)), f, splat(0.69511679f)), f, splat(1));
        return _mm512_scalef_ps(p, x);
    }
#else
    static constexpr int WORDS = 2;
    static INLINE Vec weights(const char* step, int vector, int word) {
        BitVec pairs = (BitVec)load(step + vector * LANES * 4);
        if (!word) return (Vec)(pairs << 16);
#if defined __AVX2__ && !defined __AVX512F__
        // The mask stays in memory: a full tile needs all 16 registers.
        static const BitVec HIGH = 0xffff0000 + BitVec{};
        asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(HIGH));
        return (Vec)pairs;
#else
        return (Vec)(pairs & 0xffff0000);
#endif
    }
#endif
};

template <class F> constexpr int STEP_BYTES = PANEL * F::DEPTH * sizeof(typename F::Element);

// Where input `input` of lane `lane` lies in a panel.
template <class F> INLINE typename F::Element& element(char* panel, int lane, int input) {
    auto elements = reinterpret_cast<typename F::Element*>(panel);
    return elements[(input / F::DEPTH * PANEL + lane) * F::DEPTH + input % F::DEPTH];
}

template <class F> INLINE void narrow(Vec x, typename F::Element* to) {
    if constexpr (F::VALUES_PER_WORD == 2) F::store_words(reinterpret_cast<float*>(to), 0, x);
    else
        for (int i = 0; i < LANES; i++) to[i] = F::narrow(x[i]);
}

// Turns `width` floats into words, with zeros up to a whole vector.
template <class F> INLINE void to_words(const float* x, int width, float scale, float* words) {
    each_vector(width, [&](int i, int lanes) { F::store_words(words, i, load(x + i, lanes) * scale); });
}

template <class Body> INLINE void with_format(Dtype dtype, Body body) {
    if (dtype == BFLOAT16) body(Bfloat16{});
    else if (dtype == FLOAT16) body(Float16{});
    else body(Float32{});
}
