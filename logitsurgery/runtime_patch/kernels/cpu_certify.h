/* `Kernel.certify`: the last two stages of a step that ends in logits.
 * cpu.c includes this once for each instruction set.
 */

/* `dot` for a bf16 row and a paired state. Each 32-bit lane holds two weights, which spares a widening step. */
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

/* Reorder each wide state for `paired_dot`: of every two vectors, the first gets the even columns. */
static TARGET void NAME(pair_states)(Job *job) {
    for (int64_t state = 0; state < job->batch; state++) {
        Floats *vectors = (Floats *)(job->wide_states + state * job->hidden_size);
        for (int64_t one = 0; one < job->hidden_size / (4 * LANES) * 4; one += 2) {
            Floats first = vectors[one], second = vectors[one + 1];
            for (int lane = 0; lane < LANES; lane++) {
                vectors[one][lane] = (lane < LANES / 2 ? first : second)[2 * lane % LANES];
                vectors[one + 1][lane] = (lane < LANES / 2 ? first : second)[2 * lane % LANES + 1];
            }
        }
    }
}

static TARGET float NAME(exact_product)(const Job *job, int64_t state, int64_t row, int64_t next_row) {
    if (job->row_product) return job->row_product(job->row_product_argument, state, row, next_row);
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

/* The estimates of a vector of rows, raised by as much as they can be too low. */
INLINE TARGET Floats NAME(upper_bounds)(const Job *job, int64_t state, int64_t row) {
    float sigmas = job->sigmas;
    Floats bounds = NAME(load)(job->values, state * job->padded + row, FLOAT32);
    bounds += NAME(load)(job->error, row, BFLOAT16) * (sigmas * job->lengths[2 * state]);
    return bounds + NAME(load)(job->lead_scale, row, BFLOAT16) * (sigmas * job->lengths[2 * state + 1] / 3);
}

/* Rescore the best groups' best rows. Returns how many there are, and leaves them sorted by their exact logits. */
static TARGET int64_t NAME(find_seeds)(const Job *job, int64_t state, const uint8_t *roles, Seed *seeds) {
    float *values = job->values + state * job->padded;
    float best[GROUPS];
    int32_t starts[GROUPS]; /* The first row of the vector in which each group's best was found. */
    for (int64_t group = 0; group < GROUPS; group++) best[group] = -INFINITY, starts[group] = 0;
    for (int64_t row = job->count; row < job->padded; row++) values[row] = -INFINITY;
    for (int64_t row = 0; row < job->padded; row += LANES) {
        int64_t group = row & (GROUPS - 1);
        Floats value = *(Floats *)(values + row), so_far = *(Floats *)(best + group);
        Ints better = value > so_far;
        if (roles) better &= (NAME(load_bytes)(roles + row) & UNRANKED) == 0;
        *(Floats *)(best + group) = NAME(pick)(better, value, so_far);
        *(Ints *)(starts + group) = NAME(pick_ints)(better, (Ints){0} + (int32_t)row, *(Ints *)(starts + group));
    }
    int64_t found = 0;
    for (int64_t group = 0; group < GROUPS; group++)
        if (best[group] > (found < job->seeds ? -INFINITY : seeds[found - 1].value))
            found = insert_seed(seeds, found, job->seeds, (Seed){best[group], starts[group] + group % LANES});
    for (int64_t one = 0; one < found; one++) {
        int32_t row = seeds[one].row;
        float exact = NAME(exact_logit)(job, state, row, seeds[least(one + 1, found - 1)].row);
        values[row] = -INFINITY; /* This marks a seed for `grade_rows`. */
        insert_seed(seeds, one, found, (Seed){isfinite(exact) ? exact : -INFINITY, row});
    }
    return found;
}

/* Write every row's estimate to the logits, and mark the rows that must be exact. */
static TARGET void NAME(grade_rows)(const Job *shared, int64_t state, const uint8_t *roles, float threshold) {
    const Job job = *shared; /* The compiler knows that no store changes a copy. */
    float largest = job.logits_dtype == FLOAT16 ? 65504 : 3e38f;
    for (int64_t row = 0; row < job.padded; row += LANES) {
        Floats value = NAME(load)(job.values, state * job.padded + row, FLOAT32);
        Ints role = roles ? NAME(load_bytes)(roles + row) : (Ints){0};
        Ints ranked = (role & UNRANKED) == 0, is_seed = value == -INFINITY;
        /* The negation makes a row exact if a NaN is involved. */
        Ints may_be_top = ranked & ~(NAME(upper_bounds)(&job, state, row) < threshold);
        NAME(store_bits)(job.chosen + state * job.padded / 64, row, is_seed | ((role & EXACT) != 0) | may_be_top);
        value = NAME(clamp)(value, -largest, largest);
        NAME(store_some)(job.logits, state * job.logits_stride + row, job.count - row, job.logits_dtype, value);
    }
}

/* A state's [N] roles, as `Step.roles` gives them, or null if it has none. */
static TARGET const uint8_t *NAME(find_roles)(const Job *job, int64_t state) {
    int64_t probe_row = job->samplings[state].probe_row, count = job->count;
    if (!job->banned && probe_row < 0) return 0;
    uint8_t *restrict roles = job->roles + state * job->padded;
    memset(roles, 0, job->padded);
    if (job->banned) memcpy(roles, job->banned, count);
    if (probe_row < 0) return roles;
    const float *restrict probe = job->probe + probe_row * job->probe_stride;
    for (int64_t row = 0; row < count; row++)
        roles[row] |= (probe[row] != PROBE) * (UNRANKED + EXACT * (probe[row] != -INFINITY));
    return roles;
}

static TARGET void NAME(grade_ordinary_state)(const Job *job, int64_t state) {
    Seed seeds[MOST_SEEDS];
    const uint8_t *roles = NAME(find_roles)(job, state);
    int64_t found = NAME(find_seeds)(job, state, roles, seeds), top_k = job->samplings[state].top_k;
    float threshold = threshold_below(job, top_k <= found ? seeds[top_k - 1].value : -INFINITY);
    NAME(grade_rows)(job, state, roles, threshold);
}

/* For a state that is zero or not finite. See `certify` in reference.py. */
static TARGET void NAME(grade_blank_state)(const Job *job, int64_t state, int is_zero) {
    for (int64_t row = 0; row < job->padded; row += LANES) {
        Floats value = is_zero ? NAME(load)(job->values, state * job->padded + row, FLOAT32) : NAME(every)(NAN);
        NAME(store_some)(job->logits, state * job->logits_stride + row, job->count - row, job->logits_dtype, value);
        Ints is_broken = NAME(load)(job->error, row, BFLOAT16) == INFINITY;
        NAME(store_bits)(job->chosen + state * job->padded / 64, row, is_broken & -is_zero);
    }
}

/* Stage 3: for each state, write the estimates, and decide which rows are rescored. */
static TARGET void NAME(grade_states)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    for (int64_t state; (state = take_task(job)) < job->batch;) {
        const float *values = job->wide_states + state * job->hidden_size;
        int is_zero = 1, is_finite = 1;
        for (int64_t at = 0; at < job->hidden_size; at++) {
            is_zero &= values[at] == 0;
            is_finite &= fabsf(values[at]) < INFINITY;
        }
        if (is_finite && !is_zero) NAME(grade_ordinary_state)(job, state);
        else NAME(grade_blank_state)(job, state, is_zero);
        uint64_t *bitmap = job->chosen + state * job->padded / 64;
        for (int64_t row = job->count; row < job->padded; row++) bitmap[row / 64] &= ~((uint64_t)1 << row % 64);
        int32_t rescored = 0;
        for (int64_t word = 0; word < job->padded / 64; word++) rescored += __builtin_popcountll(bitmap[word]);
        job->rescored[state] = rescored;
    }
}

/* Rescore the chosen rows of one block. A row that several states need is fetched from memory once. */
static TARGET void NAME(rescore_block)(const Job *job, int64_t start) {
    int64_t words = job->padded / 64, listed = 0;
    int32_t list[BLOCK + FAR];
    for (int64_t word = start / 64; word < least((start + BLOCK) / 64, words); word++) {
        uint64_t wanted = 0;
        for (int64_t state = 0; state < job->batch; state++) wanted |= job->chosen[state * words + word];
        for (; wanted; wanted &= wanted - 1) list[listed++] = 64 * word + __builtin_ctzll(wanted);
    }
    if (!listed) return;
    for (int extra = 0; extra < FAR; extra++) list[listed + extra] = list[listed - 1];
    int64_t row_bytes = job->hidden_size * width_of(job->rows_dtype);
    for (int64_t one = 0; one < listed; one++) {
        int64_t row = list[one];
        /* The rows are scattered, so the page of a later one is looked up early. */
        __builtin_prefetch((const char *)job->rows + list[one + FAR] * row_bytes);
        for (int64_t first = 0; first < job->batch; first += 64) {
            uint64_t states = 0;
            for (int64_t state = first; state < least(first + 64, job->batch); state++)
                states |= (job->chosen[state * words + row / 64] >> row % 64 & 1) << (state - first);
            for (; states; states &= states - 1) {
                int64_t state = first + __builtin_ctzll(states);
                Floats exact = NAME(every)(NAME(exact_logit)(job, state, row, list[one + NEAR]));
                NAME(store_some)(job->logits, state * job->logits_stride + row, 1, job->logits_dtype, exact);
            }
        }
    }
}

/* Stage 4: overwrite the chosen rows' estimates with their exact logits. */
static TARGET void NAME(rescore_blocks)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    for (int64_t start; (start = BLOCK * take_task(job)) < job->count;) NAME(rescore_block)(job, start);
}
