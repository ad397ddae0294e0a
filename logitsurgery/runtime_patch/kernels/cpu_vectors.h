/* The vector operations that the stages are written in, for the instruction set that AVX512 selects. */
#undef NAME
#undef TARGET
#undef LANES
#undef STATES_AT_ONCE
#undef STEPS_AT_ONCE
#undef INTRINSIC
#undef Floats
#undef Ints
#undef Words
#undef Longs
#undef Raw

#if AVX512
#define NAME(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx2,fma,f16c")))
#define LANES 16
#define STATES_AT_ONCE 8        /* As many as the registers hold. */
#define STEPS_AT_ONCE (1 << 20) /* Its sums are 32 bits wide, so they never overflow. */
#define INTRINSIC(name) _mm512_##name
#define Raw __m512i
#else
#define NAME(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define STATES_AT_ONCE 4
#define STEPS_AT_ONCE 10 /* Its sums are 16 bits wide, and a step adds at most 4 * 2 * 3 * 127. */
#define INTRINSIC(name) _mm256_##name
#define Raw __m256i
#endif

/* These types may lie at any address. A comparison gives Ints that are -1 where it holds, and 0 elsewhere. */
#define Floats NAME(Floats)
#define Ints NAME(Ints)
#define Words NAME(Words)
#define Longs NAME(Longs)
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint64_t Longs __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

INLINE TARGET Ints NAME(lane_numbers)(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const Ints *)numbers;
}

/* Every other lane of two vectors, from lane `first` on. */
INLINE TARGET Words NAME(every_other)(Words low, Words high, int first) {
    Ints lanes = 2 * NAME(lane_numbers)() + first;
#if AVX512
    return (Words)_mm512_permutex2var_epi32((Raw)low, (Raw)lanes, (Raw)high);
#else
    return (Words)_mm256_blend_epi32(_mm256_permutevar8x32_epi32((Raw)low, (Raw)lanes),
                                     _mm256_permutevar8x32_epi32((Raw)high, (Raw)lanes), 0xF0);
#endif
}

INLINE TARGET Floats NAME(every)(float value) { return INTRINSIC(set1_ps)(value); }

INLINE TARGET Floats NAME(to_floats)(Ints values) { return __builtin_convertvector(values, Floats); }

INLINE TARGET Ints NAME(pick_ints)(Ints where, Ints yes, Ints no) { return (where & yes) | (~where & no); }

INLINE TARGET Floats NAME(pick)(Ints where, Floats yes, Floats no) {
    return (Floats)NAME(pick_ints)(where, (Ints)yes, (Ints)no);
}

/* A NaN stays a NaN. */
INLINE TARGET Floats NAME(clamp)(Floats values, float low, float high) {
    return INTRINSIC(min_ps)(NAME(every)(high), INTRINSIC(max_ps)(NAME(every)(low), values));
}

INLINE TARGET float NAME(sum)(Floats values) {
#if AVX512
    return _mm512_reduce_add_ps(values);
#else
    __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    return (four[0] + four[2]) + (four[1] + four[3]);
#endif
}

INLINE TARGET Ints NAME(load_bytes)(const void *from) {
#if AVX512
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
#else
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
#endif
}

INLINE TARGET void NAME(store_bytes)(void *to, Ints values) {
#if AVX512
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((Raw)values));
#else
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((Raw)values), _mm256_extracti128_si256((Raw)values, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(words, words));
#endif
}

/* Load the values from `index` on, of an array of any of the three dtypes. */
INLINE TARGET Floats NAME(load)(const void *array, int64_t index, int64_t dtype) {
    if (dtype == FLOAT32) return *(const Floats *)((const float *)array + index);
    const void *from = (const uint16_t *)array + index;
#if AVX512
    __m256i words = _mm256_loadu_si256(from);
#else
    __m128i words = _mm_loadu_si128(from);
#endif
    if (dtype == FLOAT16) return INTRINSIC(cvtph_ps)(words);
    return (Floats)INTRINSIC(slli_epi32)(INTRINSIC(cvtepu16_epi32)(words), 16);
}

/* The same for the end of an array. Lanes from `count` on are 0. */
INLINE TARGET Floats NAME(load_some)(const void *array, int64_t index, int64_t count, int64_t dtype) {
    if (count >= LANES) return NAME(load)(array, index, dtype);
    float padded[LANES] = {0};
    if (count > 0) memcpy(padded, (const char *)array + index * width_of(dtype), count * width_of(dtype));
    return NAME(load)(padded, 0, dtype);
}

/* Round to the nearest value of `dtype`, and store the first `count` lanes. */
INLINE TARGET void NAME(store_some)(void *array, int64_t index, int64_t count, int64_t dtype, Floats values) {
    char *to = (char *)array + index * width_of(dtype);
    Ints bits = (Ints)values;
    if (dtype == BFLOAT16) {
        Ints nearest = (Ints)INTRINSIC(srli_epi32)((Raw)(bits + 0x7FFF + ((bits >> 16) & 1)), 16);
        bits = NAME(pick_ints)(values == values, nearest, (Ints){0} + 0x7FC0);
    }
#if AVX512
    __m256i words = dtype == FLOAT16 ? _mm512_cvtps_ph(values, 0) : _mm512_cvtepi32_epi16((Raw)bits);
#else
    __m128i words = _mm_packus_epi32(_mm256_castsi256_si128((Raw)bits), _mm256_extracti128_si256((Raw)bits, 1));
    if (dtype == FLOAT16) words = _mm256_cvtps_ph(values, 0);
#endif
    if (dtype == FLOAT32) {
        if (count >= LANES) memcpy(to, &values, sizeof values);
        else if (count > 0) memcpy(to, &values, 4 * count);
    } else {
        if (count >= LANES) memcpy(to, &words, sizeof words);
        else if (count > 0) memcpy(to, &words, 2 * count);
    }
}

/* One bit for each lane in which a comparison holds. */
INLINE TARGET uint32_t NAME(bits_of)(Ints where) {
#if AVX512
    return _mm512_movepi32_mask((Raw)where);
#else
    return _mm256_movemask_ps((__m256)where);
#endif
}

/* Store those bits in a bitmap of rows. */
INLINE TARGET void NAME(store_bits)(uint64_t *bitmap, int64_t row, Ints where) {
    uint32_t bits = NAME(bits_of)(where);
    memcpy((char *)bitmap + row / 8, &bits, LANES / 8);
}

/* Add the products of each lane's 4 unsigned bytes with the 4 signed bytes at `state`. */
INLINE TARGET Raw NAME(add_products)(Raw sums, Raw codes, const int8_t *state) {
    int32_t four;
    memcpy(&four, state, 4);
#if AVX512
    /* With the intrinsic, GCC copies the sum to another register and back around every instruction. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(_mm512_set1_epi32(four)));
#else
    __asm__("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16(codes, _mm256_set1_epi32(four))));
#endif
    return sums;
}

/* The sums of `add_products`, as 32-bit lanes. */
INLINE TARGET Ints NAME(widen)(Raw sums) {
#if AVX512
    return (Ints)sums;
#else
    return (Ints)_mm256_madd_epi16(sums, _mm256_set1_epi16(1));
#endif
}

/* exp(x) for x up to 0, to within 1e-5 of its value. It stays a normal number, since denormal ones are slow. */
INLINE TARGET Floats NAME(exp)(Floats x) {
    Floats twos = NAME(clamp)(x, -60, 0) * 1.44269504f;
    Ints whole = (Ints)INTRINSIC(cvtps_epi32)(twos);
    Floats r = (twos - NAME(to_floats)(whole)) * 0.693147181f;
    Floats series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f)))));
    return series * (Floats)((whole + 127) << 23);
}

INLINE TARGET Floats NAME(tanh)(Floats x) {
    Ints sign = (Ints)x & INT32_MIN;
    Floats small = NAME(exp)(-2 * (Floats)((Ints)x ^ sign));
    return (Floats)((Ints)((1 - small) / (1 + small)) | sign);
}
