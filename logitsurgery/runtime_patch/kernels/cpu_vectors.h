/* The vector operations that the stages are written in, for the instruction set that PATH selects.
 *
 * Only these primitives differ between processors, and cpu_x86.h and cpu_neon.h have them:
 *
 *   look_up(table, places)       `table[place]` for each byte. The table has 16 entries.
 *   add_products(sums, flags, codes, stride)
 *                                adds 8 vectors of bytes that are 0 or 1, times 8 vectors of codes, into any lanes
 *   larger(a, b), smaller(a, b)  b, where either is NaN
 *   nearest(values)              the nearest whole numbers
 *   bits_of(where)               one bit for each lane in which a comparison holds
 *   load_bytes(from)             signed bytes, one for each lane
 *   widen, narrow, from_float16, to_float16    between lanes of 16 bits and of 32
 */
#undef NAME
#undef TARGET
#undef LANES
#if PATH == PATH_AVX512
#define NAME(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx2,fma,f16c")))
#define LANES 16
#elif PATH == PATH_AVX2
#define NAME(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#else
#define NAME(name) name##_neon
#define TARGET
#define LANES 4
#endif

/* These types may lie at any address. A comparison gives Ints that are -1 where it holds, and 0 elsewhere. */
#define Floats NAME(Floats)
#define Ints NAME(Ints)
#define Words NAME(Words)
#define Longs NAME(Longs)
#define Shorts NAME(Shorts)
#define Bytes NAME(Bytes)
#define Halves NAME(Halves)
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint64_t Longs __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias)); /* Half a vector. */

#if PATH == PATH_NEON
#include "cpu_neon.h"
#else
#include "cpu_x86.h"
#endif

INLINE TARGET Ints NAME(lane_numbers)(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const Ints *)numbers;
}

/* Every other lane of two vectors, from lane `first` on. */
INLINE TARGET Words NAME(every_other)(Words low, Words high, int first) {
#if defined(__clang__)
    Words chosen;
    for (int lane = 0; lane < LANES; lane++) chosen[lane] = (lane < LANES / 2 ? low : high)[(2 * lane + first) % LANES];
    return chosen;
#else
    return __builtin_shuffle(low, high, 2 * NAME(lane_numbers)() + first);
#endif
}

INLINE TARGET Floats NAME(every)(float value) { return value - (Floats){0}; }

INLINE TARGET Floats NAME(to_floats)(Ints values) { return __builtin_convertvector(values, Floats); }

INLINE TARGET Ints NAME(pick_ints)(Ints where, Ints yes, Ints no) { return (where & yes) | (~where & no); }

INLINE TARGET Floats NAME(pick)(Ints where, Floats yes, Floats no) {
    return (Floats)NAME(pick_ints)(where, (Ints)yes, (Ints)no);
}

/* A NaN stays a NaN. */
INLINE TARGET Floats NAME(clamp)(Floats values, float low, float high) {
    return NAME(smaller)(NAME(every)(high), NAME(larger)(NAME(every)(low), values));
}

INLINE TARGET float NAME(sum)(Floats values) {
    typedef float Four __attribute__((vector_size(16)));
    Four quarters[LANES / 4];
    memcpy(quarters, &values, sizeof values);
    for (int one = 1; one < LANES / 4; one++) quarters[0] += quarters[one];
    return (quarters[0][0] + quarters[0][2]) + (quarters[0][1] + quarters[0][3]);
}

/* Load the values from `index` on, of an array of any of the three dtypes. */
INLINE TARGET Floats NAME(load)(const void *array, int64_t index, int64_t dtype) {
    if (dtype == FLOAT32) return *(const Floats *)((const float *)array + index);
    Halves halves = *(const Halves *)((const uint16_t *)array + index);
    return dtype == FLOAT16 ? NAME(from_float16)(halves) : (Floats)((Words)NAME(widen)(halves) << 16);
}

/* `load` for the end of an array. Lanes from `count` on are 0. */
INLINE TARGET Floats NAME(load_some)(const void *array, int64_t index, int64_t count, int64_t dtype) {
    if (count >= LANES) return NAME(load)(array, index, dtype);
    float padded[LANES] = {0};
    if (count > 0) memcpy(padded, (const char *)array + index * width_of(dtype), count * width_of(dtype));
    return NAME(load)(padded, 0, dtype);
}

/* Round to the nearest values of a dtype of 16 bits. */
INLINE TARGET Halves NAME(to_halves)(Floats values, int64_t dtype) {
    if (dtype == FLOAT16) return NAME(to_float16)(values);
    Words bits = (Words)values, nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return NAME(narrow)(NAME(pick_ints)(values == values, (Ints)nearest, (Ints){0} + 0x7FC0));
}

/* Round to the nearest value of `dtype`, and store the first `count` lanes. */
INLINE TARGET void NAME(store_some)(void *array, int64_t index, int64_t count, int64_t dtype, Floats values) {
    char *to = (char *)array + index * width_of(dtype);
    if (dtype == FLOAT32) {
        if (count >= LANES) memcpy(to, &values, sizeof values);
        else if (count > 0) memcpy(to, &values, 4 * count);
    } else {
        Halves halves = NAME(to_halves)(values, dtype);
        if (count >= LANES) memcpy(to, &halves, sizeof halves);
        else if (count > 0) memcpy(to, &halves, 2 * count);
    }
}

/* exp(x) for x up to 0, to within 1e-5 of its value. The result is never denormal, since denormals are slow. */
INLINE TARGET Floats NAME(exp)(Floats x) {
    Floats twos = NAME(clamp)(x, -60, 0) * 1.44269504f;
    Ints whole = NAME(nearest)(twos);
    Floats r = (twos - NAME(to_floats)(whole)) * 0.693147181f;
    Floats series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f)))));
    return series * (Floats)((whole + 127) << 23);
}

INLINE TARGET Floats NAME(tanh)(Floats x) {
    Ints sign = (Ints)x & INT32_MIN;
    Floats small = NAME(exp)(-2 * (Floats)((Ints)x ^ sign));
    return (Floats)((Ints)((1 - small) / (1 + small)) | sign);
}
