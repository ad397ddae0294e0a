/* The primitives of cpu_vectors.h for NEON, as every aarch64 processor has it. cpu_vectors.h describes each. */

INLINE Floats NAME(larger)(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }

INLINE Floats NAME(smaller)(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }

INLINE Ints NAME(nearest)(Floats values) { return vcvtnq_s32_f32(values); }

INLINE Ints NAME(add_products)(Ints sums, const Bytes flags[8], const int8_t *codes, int64_t stride) {
    int16x8_t total = vdupq_n_s16(0);
#pragma GCC unroll 8
    for (int one = 0; one < 8; one++)
        total = vpadalq_s8(total, vmulq_s8((int8x16_t)flags[one], vld1q_s8(codes + one * stride)));
    return vpadalq_s16(sums, total);
}

INLINE Bytes NAME(look_up)(const uint8_t *table, Bytes places) { return vqtbl1q_u8(vld1q_u8(table), places); }

INLINE uint32_t NAME(bits_of)(Ints where) { return vaddvq_s32(where & (Ints){1, 2, 4, 8}); }

INLINE Ints NAME(load_bytes)(const void *from) {
    int32_t four;
    memcpy(&four, from, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(four))));
}

INLINE Ints NAME(widen)(Halves values) { return (Ints)vmovl_u16(values); }

INLINE Halves NAME(narrow)(Ints values) { return vmovn_u32((uint32x4_t)values); }

INLINE Floats NAME(from_float16)(Halves values) { return vcvt_f32_f16((float16x4_t)values); }

INLINE Halves NAME(to_float16)(Floats values) { return (Halves)vcvt_f16_f32(values); }
