/* `Kernel.estimate`: the first two stages of a step. cpu.c includes this once for each instruction set. */

/* The product of a state with a row of any of the three dtypes. `next` is the row to fetch meanwhile. */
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

static TARGET void NAME(widen_states)(Job *job) {
    int64_t size = job->batch * job->hidden_size;
    for (int64_t at = 0; at < size; at += LANES) {
        Floats values = NAME(load_some)(job->states, at, size - at, job->states_dtype);
        NAME(store_some)(job->wide_states, at, size - at, FLOAT32, values);
    }
}

/* [height, inner] times [inner, SIDE]. */
static TARGET void NAME(multiply_matrices)(const float *first, const float *second, float *product, int64_t height,
                                           int64_t inner) {
    for (int64_t row = 0; row < height; row++) {
        Floats sums[SIDE / LANES] = {{0}};
        for (int64_t at = 0; at < inner; at++)
#pragma GCC unroll 8
            for (int part = 0; part < SIDE / LANES; part++)
                sums[part] += first[row * inner + at] * NAME(load)(second, at * SIDE + part * LANES, FLOAT32);
        memcpy(product + row * SIDE, sums, sizeof sums);
    }
}

/* Leave a state's rest in `moved`, and its lead in its summary. Returns the lead's length. */
static TARGET float NAME(move_state)(const Job *job, int64_t state, float *moved) {
    int64_t size = job->rest_size, height = size / SIDE;
    const float *values = job->wide_states + state * job->hidden_size;
    Summary *summary = job->summaries + state;
    for (int64_t at = 0; at < size; at++) moved[at] = at < job->hidden_size ? values[at] * job->column_scale[at] : 0;
    float products[LEAD + 1];
    for (int one = 0; one <= LEAD; one++) {
        const char *direction = (const char *)(job->lead_basis + one * size);
        products[one] = NAME(dot)(moved, direction, direction + 4 * size, size, FLOAT32);
    }
    summary->shared = products[LEAD];
    double lead_squares = 0;
    for (int one = 0; one < LEAD; one++) {
        for (int64_t at = 0; at < size; at++) moved[at] -= products[one] * job->lead_basis[one * size + at];
        summary->lead[one] = products[one] * job->lead_balance[one];
        lead_squares += (double)summary->lead[one] * summary->lead[one];
    }
    for (int round = 0; round < ROUNDS; round++) {
        for (int64_t at = 0; at < size; at++) moved[at] *= job->signs[round * size + at];
        NAME(multiply_matrices)(moved, job->right + round * SIDE * SIDE, moved + size, height, SIDE);
        NAME(multiply_matrices)(job->left + round * height * height, moved + size, moved, height, height);
    }
    return sqrt(lead_squares);
}

/* Stage 1: move each state into the screen's basis, and round its rest to 8 bits. */
static TARGET void NAME(move_states)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    for (int64_t state; (state = take_task(job)) < job->batch;) {
        Summary *summary = job->summaries + state;
        float *moved = job->moved + 2 * state * job->rest_size;
        job->lengths[2 * state + 1] = NAME(move_state)(job, state, moved);
        float largest = 0;
        for (int64_t at = 0; at < job->rest_size; at++)
            if (fabsf(moved[at]) > largest || isnan(moved[at])) largest = fabsf(moved[at]);
        summary->step = largest / 127;
        Floats sum = {0}, squares = {0};
        for (int64_t at = 0; at < job->rest_size; at += LANES) {
            Floats steps = NAME(clamp)(NAME(load)(moved, at, FLOAT32) / summary->step, -127, 127);
            Ints codes = (Ints)INTRINSIC(cvtps_epi32)(steps) & (steps == steps);
            NAME(store_bytes)(job->state_codes + state * job->rest_size + at, codes);
            sum += NAME(to_floats)(codes);
            squares += NAME(to_floats)(codes * codes);
        }
        summary->offset = 1.5f * NAME(sum)(sum);
        job->lengths[2 * state] = summary->step * sqrtf(NAME(sum)(squares));
    }
}

/* The products of two vectors of rows with `states` states. `states` is a constant, so the sums stay in registers. */
INLINE TARGET void NAME(multiply)(const Job *job, const uint8_t *codes, const int8_t *state_codes, int states,
                                  Ints products[][2]) {
    int64_t size = job->rest_size, steps = size / 16;
    int chains = states == 1 ? 4 : states == 2 ? 2 : 1; /* With few states, separate sums hide the latency. */
    for (int state = 0; state < states; state++) products[state][0] = products[state][1] = (Ints){0};
    for (int64_t first = 0; first < steps; first += STEPS_AT_ONCE) {
        Raw sums[STATES_AT_ONCE][2] = {{{0}}};
        for (int64_t step = first; step < least(first + STEPS_AT_ONCE, steps); step++) {
            const uint8_t *bytes = codes + step * STEP_BYTES;
            __builtin_prefetch(bytes + 4096);
            if (AVX512) __builtin_prefetch(bytes + 4096 + 64);
            Ints packed[2] = {*(const Ints *)bytes, *(const Ints *)(bytes + 4 * LANES)};
#pragma GCC unroll 4
            for (int field = 0; field < 4; field++) {
                Raw low = (Raw)((packed[0] >> 2 * field) & 0x03030303);
                Raw high = (Raw)((packed[1] >> 2 * field) & 0x03030303);
#pragma GCC unroll 8
                for (int state = 0; state < states; state++) {
                    const int8_t *four = state_codes + state * size + 16 * step + 4 * field;
                    int slot = state * chains + field % chains;
                    sums[slot][0] = NAME(add_products)(sums[slot][0], low, four);
                    sums[slot][1] = NAME(add_products)(sums[slot][1], high, four);
                }
            }
        }
#pragma GCC unroll 8
        for (int slot = 0; slot < states * chains; slot++) {
            products[slot / chains][0] += NAME(widen)(sums[slot][0]);
            products[slot / chains][1] += NAME(widen)(sums[slot][1]);
        }
    }
}

/* Estimate two vectors of rows, from `row` on, for `states` states from `first` on. */
INLINE TARGET void NAME(estimate_rows)(const Job *job, int64_t row, int64_t first, int states) {
    int64_t tile = row / TILE, within = row % TILE;
    Ints products[STATES_AT_ONCE][2];
    const uint8_t *codes = job->codes + tile * (job->rest_size / 16) * STEP_BYTES + 4 * within;
    NAME(multiply)(job, codes, job->state_codes + first * job->rest_size, states, products);
    for (int half = 0; half < 2; half++) {
        int64_t at = row + half * LANES;
        const int8_t *lead_codes = job->lead_codes + tile * LEAD * TILE + within + half * LANES;
        Floats leads[STATES_AT_ONCE] = {{0}};
        for (int one = 0; one < LEAD; one++) {
            Floats lead = NAME(to_floats)(NAME(load_bytes)(lead_codes + one * TILE));
#pragma GCC unroll 8
            for (int state = 0; state < states; state++) leads[state] += lead * job->summaries[first + state].lead[one];
        }
        Floats scale = NAME(load)(job->scale, at, FLOAT32), lead_scale = NAME(load)(job->lead_scale, at, BFLOAT16);
        Floats bias = job->bias ? NAME(load_some)(job->bias, at, job->count - at, job->bias_dtype) : (Floats){0};
#pragma GCC unroll 8
        for (int state = 0; state < states; state++) {
            const Summary *summary = job->summaries + first + state;
            Floats rest = (NAME(to_floats)(products[state][half]) - summary->offset) * summary->step * scale;
            *(Floats *)(job->values + (first + state) * job->padded + at) =
                rest + leads[state] * lead_scale + summary->shared + bias;
        }
    }
}

/* Stage 2: estimate every logit. A tile's codes are read from memory once, and from the cache for later states. */
static TARGET void NAME(estimate_tiles)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    int64_t task_rows = 64 * TILE;
    for (int64_t start; (start = task_rows * take_task(job)) < job->padded;) {
        for (int64_t row = start; row < least(start + task_rows, job->padded); row += 2 * LANES) {
            for (int line = 0; line < 2 * LANES * LEAD; line += 64)
                __builtin_prefetch(job->lead_codes + row * LEAD + TILE * LEAD + line);
            __builtin_prefetch(job->scale + row + 2 * TILE);
            __builtin_prefetch(job->scale + row + 2 * TILE + 16);
            __builtin_prefetch(job->lead_scale + row + 2 * TILE);
            int64_t state = 0;
            for (; state + STATES_AT_ONCE <= job->batch; state += STATES_AT_ONCE)
                NAME(estimate_rows)(job, row, state, STATES_AT_ONCE);
            for (; state + 4 <= job->batch; state += 4) NAME(estimate_rows)(job, row, state, 4);
            for (; state + 2 <= job->batch; state += 2) NAME(estimate_rows)(job, row, state, 2);
            for (; state < job->batch; state++) NAME(estimate_rows)(job, row, state, 1);
        }
    }
}
