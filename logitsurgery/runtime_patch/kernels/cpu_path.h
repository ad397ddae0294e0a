/* The five stages of a step, in the order in which they run. cpu.c includes this once for each instruction set. */
#include "cpu_vectors.h"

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

/* The same for a bf16 row and a paired state. Each 32-bit lane holds two weights, which spares a widening step. */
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

static TARGET float NAME(exact_logit)(const Job *job, int64_t state, int64_t row, int64_t next_row) {
    int64_t size = job->hidden_size, row_bytes = size * width_of(job->rows_dtype);
    const float *values = job->wide_states + state * size;
    const char *weights = (const char *)job->rows + row * row_bytes;
    const char *next = (const char *)job->rows + next_row * row_bytes;
    float bias = job->bias ? NAME(load_some)(job->bias, row, 1, job->bias_dtype)[0] : 0;
    /* Each call has a constant dtype, so that the compiler writes a loop for each. */
    if (job->rows_dtype == BFLOAT16) return NAME(paired_dot)(values, weights, next, size) + bias;
    if (job->rows_dtype == FLOAT16) return NAME(dot)(values, weights, next, size, FLOAT16) + bias;
    return NAME(dot)(values, weights, next, size, FLOAT32) + bias;
}

static TARGET void NAME(widen_states)(Job *job) {
    int64_t size = job->batch * job->hidden_size;
    for (int64_t at = 0; at < size; at += LANES) {
        Floats values = NAME(load_some)(job->states, at, size - at, job->states_dtype);
        NAME(store_some)(job->wide_states, at, size - at, FLOAT32, values);
    }
}

/* Stage 1: move the states into the rest directions, 8 directions to a task. */
static TARGET void NAME(move_states)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    int64_t size = job->hidden_size, whole = size / LANES * LANES;
    for (int64_t first; (first = 8 * take_task(job)) < job->rest_size;) {
        const int8_t *directions = job->rest_basis + first * size;
        for (int64_t state = 0; state < job->batch; state++) {
            const float *values = job->wide_states + state * size;
            Floats sums[8] = {{0}};
            for (int64_t at = 0; at < whole; at += LANES) {
                __builtin_prefetch(directions + 16 * size + 8 * at);
                __builtin_prefetch(directions + 16 * size + 8 * at + 64);
#pragma GCC unroll 8
                for (int one = 0; one < 8; one++)
                    sums[one] += NAME(to_floats)(NAME(load_bytes)(directions + one * size + at)) *
                                 NAME(load)(values, at, FLOAT32);
            }
#pragma GCC unroll 8
            for (int one = 0; one < 8; one++) {
                float sum = NAME(sum)(sums[one]);
                for (int64_t at = whole; at < size; at++) sum += directions[one * size + at] * values[at];
                job->moved[state * job->rest_size + first + one] = sum * job->rest_scale[first + one];
            }
        }
    }
}

/* Stage 2: round each moved state to 8 bits, and work out its summary. */
static TARGET void NAME(round_states)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    int64_t size = job->hidden_size;
    for (int64_t state; (state = take_task(job)) < job->batch;) {
        Summary *summary = job->summaries + state;
        double lead_squares = 0;
        for (int one = 0; one <= LEAD; one++) {
            const char *direction = (const char *)(job->lead_basis + one * size);
            float product = NAME(dot)(job->wide_states + state * size, direction, direction + 4 * size, size, FLOAT32);
            if (one == LEAD) {
                summary->shared = product;
            } else {
                summary->lead[one] = product;
                lead_squares += (double)product * product;
            }
        }
        const float *moved = job->moved + state * job->rest_size;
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
        job->lengths[2 * state + 1] = sqrt(lead_squares);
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

/* Stage 3: estimate every logit. A tile's codes are read from memory once, and from the cache for later states. */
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

/* Rescore the best groups' best rows. Returns how many there are, and leaves them sorted by their exact logits. */
static TARGET int64_t NAME(find_seeds)(const Job *job, int64_t state, const uint8_t *roles, Seed *seeds) {
    float *values = job->values + state * job->padded;
    float best[MOST_GROUPS];
    int32_t starts[MOST_GROUPS]; /* The first row of the vector in which each group's best was found. */
    for (int64_t group = 0; group < job->groups; group++) best[group] = -INFINITY, starts[group] = 0;
    for (int64_t row = job->count; row < job->padded; row++) values[row] = -INFINITY;
    for (int64_t row = 0; row < job->padded; row += LANES) {
        int64_t group = row & (job->groups - 1);
        Floats value = *(Floats *)(values + row), so_far = *(Floats *)(best + group);
        Ints better = value > so_far;
        if (roles) better &= (NAME(load_bytes)(roles + row) & UNRANKED) == 0;
        *(Floats *)(best + group) = NAME(pick)(better, value, so_far);
        *(Ints *)(starts + group) = NAME(pick_ints)(better, (Ints){0} + (int32_t)row, *(Ints *)(starts + group));
    }
    int64_t found = 0;
    for (int64_t group = 0; group < job->groups; group++)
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

/* Write every row's estimate to the logits, and mark the rows that must be exact. If `weighs`, also correct the
 * estimates, replace `values` by each row's harm, and return the tail's mass, as `_weigh_tail` in reference.py does.
 */
INLINE TARGET float NAME(grade_rows)(const Job *job, int64_t state, const uint8_t *roles, float threshold, float best,
                                     int weighs) {
    int64_t padded = job->padded, count = job->count, dtype = job->logits_dtype;
    float *values = job->values + state * padded;
    uint64_t *bitmap = job->chosen + state * padded / 64;
    void *logits = job->logits;
    const uint16_t *errors = job->error, *lead_scales = job->lead_scale;
    float rest_length = job->lengths[2 * state], lead_length = job->lengths[2 * state + 1] / 3;
    float sigmas = job->sigmas, scale = job->logit_scale, cap = job->cap, coldness = 1 / job->needs[3 * state + 1];
    float largest = dtype == FLOAT16 ? 65504 : 3e38f;
    Floats total = {0};
    for (int64_t row = 0; row < padded; row += LANES) {
        Floats value = *(Floats *)(values + row);
        Floats sigma = NAME(load)(errors, row, BFLOAT16) * rest_length;
        sigma += NAME(load)(lead_scales, row, BFLOAT16) * lead_length;
        Ints role = roles ? NAME(load_bytes)(roles + row) : (Ints){0};
        Ints ranked = (role & UNRANKED) == 0, is_seed = value == -INFINITY;
        /* The negation makes a row exact if a NaN is involved. */
        Ints chosen = is_seed | ((role & EXACT) != 0) | (ranked & ~(value + sigmas * sigma < threshold));
        if (weighs) {
            Floats final = value * scale, slope = NAME(every)(scale);
            if (cap) {
                Floats share = NAME(tanh)(final / cap);
                final = share * cap;
                slope *= 1 - share * share;
            }
            Floats spread = NAME(clamp)(sigma * slope * coldness, 0, sigmas);
            value -= sigma * spread / 2;
            Floats mass = NAME(exp)((final - best) * coldness - spread * spread / 2);
            mass = (Floats)((Ints)mass & ranked & ~is_seed);
            total += mass;
            Ints harm = (Ints)(mass * NAME(clamp)(0.4f * spread, 0, 1)) & INT32_MAX;
            harm = NAME(pick_ints)(ranked, harm, (Ints){0} + NEVER);
            *(Ints *)(values + row) = NAME(pick_ints)(chosen, (Ints){0} + ALWAYS, harm);
        } else {
            NAME(store_bits)(bitmap, row, chosen);
        }
        NAME(store_some)(logits, state * count + row, count - row, dtype, NAME(clamp)(value, -largest, largest));
    }
    return NAME(sum)(total);
}

/* Mark the rows from the lowest level on at which the harm of all rows below it is still within `allowed`. */
static TARGET void NAME(choose_harmful)(const Job *job, int64_t state, float allowed) {
    const int32_t *harms = (const int32_t *)(job->values + state * job->padded);
    int64_t padded = job->padded;
    int low = 0, high = LEVELS;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        int32_t limit = lowest_harm_of(middle);
        Floats sums[4] = {{0}};
        for (int64_t row = 0; row < padded; row += 4 * LANES)
#pragma GCC unroll 4
            for (int part = 0; part < 4; part++) {
                Ints harm = *(const Ints *)(harms + row + part * LANES);
                sums[part] += (Floats)(harm & (harm < limit));
            }
        if (NAME(sum)((sums[0] + sums[1]) + (sums[2] + sums[3])) <= allowed) low = middle;
        else high = middle - 1;
    }
    uint64_t *bitmap = job->chosen + state * padded / 64;
    int32_t limit = lowest_harm_of(low);
    for (int64_t row = 0; row < padded; row += LANES) NAME(store_bits)(bitmap, row, *(const Ints *)(harms + row) >= limit);
}

/* Stage 4: for each state, write the estimates, and decide which rows are rescored. */
static TARGET void NAME(grade_states)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    Seed seeds[MOST_SEEDS];
    for (int64_t state; (state = take_task(job)) < job->batch;) {
        const uint8_t *roles = job->roles ? job->roles + state * job->roles_stride : 0;
        int64_t found = NAME(find_seeds)(job, state, roles, seeds), top_k = job->needs[3 * state];
        float temperature = job->needs[3 * state + 1], tolerance = job->needs[3 * state + 2];
        float threshold = threshold_below(job, top_k <= found ? seeds[top_k - 1].value : -INFINITY);
        if (isinf(tolerance)) {
            NAME(grade_rows)(job, state, roles, threshold, 0, 0);
        } else {
            float best = final_logit(job, found ? seeds[0].value : -INFINITY);
            float total = NAME(grade_rows)(job, state, roles, threshold, best, 1);
            for (int64_t one = 0; one < found && seeds[one].value > -INFINITY; one++)
                total += expf((final_logit(job, seeds[one].value) - best) / temperature);
            NAME(choose_harmful)(job, state, tolerance * total);
        }
        uint64_t *bitmap = job->chosen + state * job->padded / 64;
        if (job->count % 64) bitmap[job->count / 64] &= ((uint64_t)1 << job->count % 64) - 1; /* Drop the padding. */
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
                NAME(store_some)(job->logits, state * job->count + row, 1, job->logits_dtype, exact);
            }
        }
    }
}

/* Stage 5: overwrite the chosen rows' estimates with their exact logits. */
static TARGET void NAME(rescore_blocks)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    for (int64_t start; (start = BLOCK * take_task(job)) < job->count;) NAME(rescore_block)(job, start);
}
