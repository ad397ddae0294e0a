/* Exact logits, from the model's own rows. cpu.c includes this file once for each instruction set. */

/* The product of a state with a row of any of the three dtypes. `next` is the row to prefetch. */
INLINE TARGET float NAME(dot)(const float *state, const char *row, const char *next, int64_t size, int64_t dtype) {
    Floats sums[4] = {{0}};
    int64_t at = 0;
    for (; at + 4 * LANES <= size; at += 4 * LANES) {
        for (int line = 0; line < 4 * LANES * width_of(dtype); line += 64)
            __builtin_prefetch(next + at * width_of(dtype) + line, 0, 2);
#pragma GCC unroll 4
        for (int part = 0; part < 4; part++)
            sums[part] += NAME(load)(row, at + part * LANES, dtype) * NAME(load)(state, at + part * LANES, FLOAT32);
    }
    for (; at < size; at += LANES)
        sums[0] += NAME(load_some)(row, at, size - at, dtype) * NAME(load_some)(state, at, size - at, FLOAT32);
    return NAME(sum)((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* `dot` for a bf16 row and a state from `pair_state`. Each 32-bit lane holds two weights, so none is widened. */
INLINE TARGET float NAME(paired_dot)(const float *state, const char *row, const char *next, int64_t size) {
    Floats sums[4] = {{0}};
    int64_t at = 0;
    for (; at + 4 * LANES <= size; at += 4 * LANES) {
        for (int line = 0; line < 8 * LANES; line += 64) __builtin_prefetch(next + 2 * at + line, 0, 2);
#pragma GCC unroll 2
        for (int part = 0; part < 4; part += 2) {
            Ints pairs = *(const Ints *)(row + 2 * (at + part * LANES));
            sums[part] += (Floats)(pairs << 16) * NAME(load)(state, at + part * LANES, FLOAT32);
            sums[part + 1] += (Floats)(pairs & -65536) * NAME(load)(state, at + (part + 1) * LANES, FLOAT32);
        }
    }
    for (; at < size; at += LANES)
        sums[0] += NAME(load_some)(row, at, size - at, BFLOAT16) * NAME(load_some)(state, at, size - at, FLOAT32);
    return NAME(sum)((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static TARGET void NAME(widen_state)(const Job *job, int64_t state) {
    for (int64_t at = 0, size = job->hidden_size; at < size; at += LANES) {
        Floats values = NAME(load_some)(job->states, state * size + at, size - at, job->states_dtype);
        NAME(store_some)(job->wide_states, state * size + at, size - at, FLOAT32, values);
    }
}

/* Reorder an fp32 state for `paired_dot`: of every two vectors, the first gets the even columns. */
static TARGET void NAME(pair_state)(const Job *job, int64_t state) {
    Words *vectors = (Words *)(job->wide_states + state * job->hidden_size);
    for (int64_t one = 0; job->rows_dtype == BFLOAT16 && one < job->hidden_size / (4 * LANES) * 4; one += 2) {
        Words first = vectors[one], second = vectors[one + 1];
        vectors[one] = NAME(every_other)(first, second, 0);
        vectors[one + 1] = NAME(every_other)(first, second, 1);
    }
}

static TARGET float NAME(exact_product)(const Job *job, int64_t state, int64_t row, int64_t next_row) {
    int64_t size = job->hidden_size, row_bytes = size * width_of(job->rows_dtype);
    const float *values = job->wide_states + state * size;
    const char *weights = (const char *)job->rows + row * row_bytes;
    const char *next = (const char *)job->rows + next_row * row_bytes;
    /* Each call has a constant dtype, so that the compiler writes a loop for each. */
    if (job->rows_dtype == BFLOAT16) return NAME(paired_dot)(values, weights, next, size);
    if (job->rows_dtype == FLOAT16) return NAME(dot)(values, weights, next, size, FLOAT16);
    return NAME(dot)(values, weights, next, size, FLOAT32);
}

INLINE TARGET float NAME(bias_of)(const Job *job, int64_t row) {
    return job->bias ? NAME(load_some)(job->bias, row, 1, job->bias_dtype)[0] : 0;
}

INLINE TARGET float NAME(exact_logit)(const Job *job, int64_t state, int64_t row, int64_t next_row) {
    return NAME(exact_product)(job, state, row, next_row) + NAME(bias_of)(job, row);
}

INLINE TARGET float NAME(rounded)(const Job *job, float logit, uint16_t *bits) {
    if (job->logits_dtype == FLOAT32) return logit;
    Halves halves = NAME(to_halves)(NAME(every)(logit), job->logits_dtype);
    *bits = halves[0];
    return job->logits_dtype == FLOAT16 ? NAME(from_float16)(halves)[0] : from_bfloat16(*bits);
}

/* A row's final logit, rounded as the engine rounds it. */
static TARGET float NAME(exact_final)(const Job *job, int64_t state, int64_t row, int64_t next_row) {
    uint16_t bits = 0;
    float logit = NAME(exact_product)(job, state, row, next_row);
    if (job->adds_bias_later) logit = NAME(rounded)(job, logit, &bits);
    logit = NAME(rounded)(job, logit + NAME(bias_of)(job, row), &bits);
    return job->finals ? job->finals[bits] : final_logit(job, logit);
}

/* A stage that replaces each NaN in the probe by the exact final logit. A task is one block of one state's row. */
static TARGET void NAME(fill_probe_blocks)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    for (int64_t task, start; (start = BLOCK * ((task = take_task(job)) / job->batch)) < job->count;) {
        int64_t state = task % job->batch, probe_row = job->samplings[state].probe_row, listed = 0;
        if (probe_row < 0) continue;
        float *probe = (float *)job->probe + probe_row * job->probe_stride;
        int32_t list[BLOCK];
        for (int64_t row = start; row < least(start + BLOCK, job->count); row += LANES) {
            Floats values = NAME(load_some)(probe, row, job->count - row, FLOAT32);
            for (uint32_t bits = NAME(bits_of)(values != values); bits; bits &= bits - 1)
                list[listed++] = row + __builtin_ctz(bits);
        }
        for (int64_t one = 0; one < listed; one++)
            probe[list[one]] = NAME(exact_final)(job, state, list[one], list[least(one + NEAR, listed - 1)]);
    }
}

/* A stage with one task for each state, for a job that only rescores. */
static TARGET void NAME(widen_states)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    for (int64_t state; (state = take_task(job)) < job->batch;)
        NAME(widen_state)(job, state), NAME(pair_state)(job, state);
}
