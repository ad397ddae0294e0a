/* The primitives of cpu_vectors.h for AVX-512 with VNNI, and for AVX2. cpu_vectors.h describes each. */
#undef INTRINSIC
#undef Raw
#if PATH == PATH_AVX512
#define INTRINSIC(name) _mm512_##name
#define Raw __m512i
#else
#define INTRINSIC(name) _mm256_##name
#define Raw __m256i
#endif

INLINE TARGET Floats NAME(larger)(Floats a, Floats b) { return INTRINSIC(max_ps)(a, b); }

INLINE TARGET Floats NAME(smaller)(Floats a, Floats b) { return INTRINSIC(min_ps)(a, b); }

INLINE TARGET Ints NAME(nearest)(Floats values) { return (Ints)INTRINSIC(cvtps_epi32)(values); }

#if PATH == PATH_AVX512

INLINE TARGET Bytes NAME(look_up)(const uint8_t *table, Bytes places) {
    return (Bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (Raw)places);
}

INLINE TARGET Ints NAME(add_products)(Ints sums, const Bytes flags[8], const int8_t *codes, int64_t stride) {
#pragma GCC unroll 8
    for (int one = 0; one < 8; one++)
        sums = (Ints)_mm512_dpbusd_epi32((Raw)sums, (Raw)flags[one], _mm512_loadu_si512(codes + one * stride));
    return sums;
}

INLINE TARGET uint32_t NAME(bits_of)(Ints where) { return _mm512_movepi32_mask((Raw)where); }

INLINE TARGET Ints NAME(load_bytes)(const void *from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }

INLINE TARGET Ints NAME(widen)(Halves values) { return (Ints)_mm512_cvtepu16_epi32((__m256i)values); }

INLINE TARGET Halves NAME(narrow)(Ints values) { return (Halves)_mm512_cvtepi32_epi16((Raw)values); }

INLINE TARGET Floats NAME(from_float16)(Halves values) { return _mm512_cvtph_ps((__m256i)values); }

INLINE TARGET Halves NAME(to_float16)(Floats values) { return (Halves)_mm512_cvtps_ph(values, 0); }

#else

INLINE TARGET Bytes NAME(look_up)(const uint8_t *table, Bytes places) {
    return (Bytes)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (Raw)places);
}

INLINE TARGET Ints NAME(add_products)(Ints sums, const Bytes flags[8], const int8_t *codes, int64_t stride) {
    Shorts total = {0};
#pragma GCC unroll 8
    for (int one = 0; one < 8; one++)
        total +=
            (Shorts)_mm256_maddubs_epi16((Raw)flags[one], _mm256_loadu_si256((const void *)(codes + one * stride)));
    return sums + (Ints)_mm256_madd_epi16((Raw)total, _mm256_set1_epi16(1));
}

INLINE TARGET uint32_t NAME(bits_of)(Ints where) { return _mm256_movemask_ps((__m256)where); }

INLINE TARGET Ints NAME(load_bytes)(const void *from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }

INLINE TARGET Ints NAME(widen)(Halves values) { return (Ints)_mm256_cvtepu16_epi32((__m128i)values); }

INLINE TARGET Halves NAME(narrow)(Ints values) {
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((Raw)values), _mm256_extracti128_si256((Raw)values, 1));
}

INLINE TARGET Floats NAME(from_float16)(Halves values) { return _mm256_cvtph_ps((__m128i)values); }

INLINE TARGET Halves NAME(to_float16)(Floats values) { return (Halves)_mm256_cvtps_ph(values, 0); }

#endif
