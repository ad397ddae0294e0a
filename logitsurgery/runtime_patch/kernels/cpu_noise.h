/* The noise of noise.py, and torch's generator. cpu.c includes this file once for each instruction set.
 *
 * Logarithms are slow, and most tokens are too low for their noise to lift them. So every token gets a cheap lower
 * bound on its exponential noise, and only the few tokens that could still win get the exact value.
 */

INLINE TARGET Words NAME(rotated)(Words words, int bits) { return words << bits | words >> (32 - bits); }

/* One round of MurmurHash3. */
INLINE TARGET Words NAME(murmur_mix)(Words hash, Words word) {
    return NAME(rotated)(hash ^ NAME(rotated)(word * 0xCC9E2D51u, 15) * 0x1B873593u, 13) * 5 + 0xE6546B64u;
}

INLINE TARGET Words NAME(murmur)(uint32_t key, int64_t row) {
    Words hash = NAME(murmur_mix)((Words){0} + key, (Words)NAME(lane_numbers)() + (uint32_t)row) ^ 16;
    hash = (hash ^ hash >> 16) * 0x85EBCA6Bu;
    hash = (hash ^ hash >> 13) * 0xC2B2AE35u;
    return hash ^ hash >> 16;
}

INLINE TARGET Longs NAME(splitmix_mix)(Longs values) {
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9u;
    values = (values ^ values >> 27) * 0x94D049BB133111EBu;
    return values ^ values >> 31;
}

/* The SplitMix64 hashes of half a vector of rows. */
INLINE TARGET Longs NAME(splitmix)(uint64_t key, int64_t row) {
    static const uint64_t counters[8] = {1, 2, 3, 4, 5, 6, 7, 8}, gamma = 0x9E3779B97F4A7C15u;
    return NAME(splitmix_mix)(*(const Longs *)counters * gamma + (key + row * gamma));
}

static TARGET uint64_t NAME(noise_key)(const Job *job, int64_t state) {
    if (job->noise_kind == EXPONENTIAL || job->noise_kind == UNIFORM) return 0;
    uint64_t seed = ((const uint64_t *)job->noise)[state];
    if (job->noise_kind == SPLITMIX) return NAME(splitmix_mix)((Longs){0} + seed)[0];
    uint32_t prefix[] = {seed, seed >> 32, job->positions[state]};
    Words hash = {0};
    for (int word = 0; word < 3; word++) hash = NAME(murmur_mix)(hash, (Words){0} + prefix[word]);
    return hash[0];
}

/* A lower bound on the noise of a vector of rows. The bound follows from -log(1 - u) >= u. */
INLINE TARGET Floats NAME(least_noise)(const Search *search, int64_t row, int64_t kind) {
    const Job *job = search->job;
    if (kind == EXPONENTIAL || kind == UNIFORM)
        return NAME(load_some)(job->noise, search->state * job->noise_stride + row, job->count - row, FLOAT32);
    Words hash;
    if (kind == SPLITMIX) {
        Longs low = NAME(splitmix)(search->key, row), high = NAME(splitmix)(search->key, row + LANES / 2);
        hash = NAME(every_other)((Words)low, (Words)high, 1);
    } else {
        hash = NAME(murmur)(search->key, row);
    }
    return NAME(to_floats)((Ints)((kind == VLLM_MURMUR ? hash : ~hash) >> 1)) * 0x1p-31f;
}

static TARGET double NAME(exact_noise)(const Search *search, int64_t row) {
    const Job *job = search->job;
    const float *table = (const float *)job->noise + search->state * job->noise_stride;
    switch (job->noise_kind) {
    case EXPONENTIAL: return table[row];
    case UNIFORM: return -log1p(-table[row]);
    case VLLM_MURMUR: return -log1p(-fmin((NAME(murmur)(search->key, row)[0] + 0.5) * 0x1p-32, 1 - 0x1p-24));
    case SGLANG_MURMUR: return fmin(fmax(-log(NAME(murmur)(search->key, row)[0] / 4294967295.0), 0x1p-32), DBL_MAX);
    default: return -log(((NAME(splitmix)(search->key, row)[0] >> 11) + 0.5) * 0x1p-53);
    }
}

/* Replace the words of Matsumoto and Nishimura's MT19937 by the next ones. `words` has room for one more vector,
 * which repeats the first, so that no load has to wrap round.
 */
INLINE TARGET void NAME(twist)(uint32_t *words) {
    enum { AHEAD = 397 };
    for (int at = 0; at < TWISTER_WORDS; at += LANES) {
        Words joined = (*(Words *)(words + at) & 0x80000000u) | (*(Words *)(words + at + 1) & 0x7FFFFFFFu);
        Words ahead = *(Words *)(words + (at + AHEAD < TWISTER_WORDS ? at + AHEAD : at + AHEAD - TWISTER_WORDS));
        *(Words *)(words + at) = ahead ^ joined >> 1 ^ (-(joined & 1) & 0x9908B0DFu);
        if (at == 0) *(Words *)(words + TWISTER_WORDS) = *(Words *)words;
    }
}

INLINE TARGET Words NAME(temper)(Words words) {
    words ^= words >> 11;
    words ^= words << 7 & 0x9D2C5680u;
    words ^= words << 15 & 0xEFC60000u;
    return words ^ words >> 18;
}

/* torch joins two words, and takes the low 53 bits. Rounding the result to fp32 must not give 1. */
INLINE TARGET Floats NAME(uniforms_of)(const uint32_t *pairs) {
    Words first = *(const Words *)pairs, second = *(const Words *)(pairs + LANES);
    Words high = NAME(temper)(NAME(every_other)(first, second, 0)) & 0x1FFFFF;
    Words low = NAME(temper)(NAME(every_other)(first, second, 1)) >> 1;
    Floats uniforms = NAME(to_floats)((Ints)high) * 0x1p-21f + NAME(to_floats)((Ints)low) * 0x1p-52f;
    return NAME(smaller)(uniforms, NAME(every)(1 - 0x1p-24f));
}

static TARGET int64_t NAME(twister_uniforms)(uint32_t *state, int64_t used, float *uniforms, int64_t count) {
    /* A pair can straddle a twist. Its first word is then carried over to `words[-1]`. */
    uint32_t buffer[LANES + TWISTER_WORDS + 2 * LANES] __attribute__((aligned(64))) = {0}, *words = buffer + LANES;
    memcpy(words, state, 4 * TWISTER_WORDS);
    for (int64_t done = 0; done < count;) {
        if (used >= TWISTER_WORDS - 1) {
            words[-1] = words[TWISTER_WORDS - 1];
            NAME(twist)(words);
            used -= TWISTER_WORDS;
        }
        int64_t pairs = least((TWISTER_WORDS - used) / 2, count - done);
        for (int64_t at = 0; at < pairs; at += LANES)
            NAME(store_some)(uniforms, done + at, count - done - at, FLOAT32, NAME(uniforms_of)(words + used + 2 * at));
        used += 2 * pairs, done += pairs;
    }
    memcpy(state, words, 4 * TWISTER_WORDS);
    return used;
}
