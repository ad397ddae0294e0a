/* Estimates from the planes, and their margins. cpu.c includes this file once for each instruction set. */

/* The sums of table entries for two vectors of the first plane, and for `states` states from `first` on. `states` is a
 * constant, so the sums stay in registers.
 *
 * Entries are added up as bytes over SUMMED columns, and those bytes as 16-bit lanes. A lane holds two rows, so `high`
 * adds up the second alone, and the first row's sum is `both` minus that part.
 */
INLINE TARGET void NAME(add_entries)(const Job *job, int64_t place, int64_t first, int states) {
    int64_t size = job->rest_size, places[2] = {place, place + 4 * LANES};
    const uint8_t *bits[2], *tables[STATES_AT_ONCE];
    for (int side = 0; side < 2; side++)
        bits[side] = job->first_plane + places[side] / TILE * TILE * (size / 8) + places[side] % TILE;
    for (int state = 0; state < states; state++) tables[state] = tables_of(job, first + state);
    Shorts both[STATES_AT_ONCE][2] = {{{0}}}, high[STATES_AT_ONCE][2] = {{{0}}};
    for (int64_t start = 0; start < size / 8; start += SUMMED / 8) {
        Bytes sums[STATES_AT_ONCE][2] = {{{0}}};
#pragma GCC unroll 4
        for (int64_t byte = start; byte < start + SUMMED / 8; byte++) {
            __builtin_prefetch(bits[0] + byte * TILE + FETCHED_AHEAD);
            if (4 * LANES == TILE) __builtin_prefetch(bits[1] + byte * TILE + FETCHED_AHEAD);
#pragma GCC unroll 2
            for (int half = 0; half < 2; half++) {
                Bytes nibbles[2];
                for (int side = 0; side < 2; side++)
                    nibbles[side] = (Bytes)(*(const Shorts *)(bits[side] + byte * TILE) >> 4 * half & 0x0F0F);
#pragma GCC unroll 8
                for (int state = 0; state < states; state++)
                    for (int side = 0; side < 2; side++) {
                        sums[state][side] += NAME(look_up)(tables[state] + 32 * byte + 16 * half, nibbles[side]);
                        KEEP_IN_ORDER(sums[state][side]);
                    }
            }
        }
#pragma GCC unroll 8
        for (int state = 0; state < states; state++)
            for (int side = 0; side < 2; side++) {
                both[state][side] += (Shorts)sums[state][side];
                high[state][side] += (Shorts)sums[state][side] >> 8;
            }
    }
    for (int state = 0; state < states; state++)
        for (int side = 0; side < 2; side++) {
            uint16_t *sums = sums_of(job, first + state) + places[side] / TILE * TILE + places[side] % TILE / 2;
            *(Shorts *)sums = both[state][side] - (high[state][side] << 8);
            *(Shorts *)(sums + TILE / 2) = high[state][side];
        }
}

/* Turn the sums of two vectors of rows into estimates, by adding the lead's part, the mean row's and the bias. */
INLINE TARGET void NAME(add_lead)(const Job *job, int64_t row, int64_t first, int states) {
    const int8_t *lead_codes = job->lead_codes + row / TILE * LEAD * TILE + row % TILE;
    const Summary *summaries[STATES_AT_ONCE];
    for (int state = 0; state < states; state++) summaries[state] = summary_of(job, first + state);
    Floats leads[STATES_AT_ONCE][2] = {{{0}}};
#pragma GCC unroll 4
    for (int one = 0; one < LEAD; one++)
        for (int side = 0; side < 2; side++) {
            Floats lead = NAME(to_floats)(NAME(load_bytes)(lead_codes + one * TILE + side * LANES));
#pragma GCC unroll 8
            for (int state = 0; state < states; state++) leads[state][side] += lead * summaries[state]->lead[one];
        }
#pragma GCC unroll 2
    for (int side = 0; side < 2; side++) {
        int64_t at = row + side * LANES;
        Floats scale = NAME(load)(job->scale, at, BFLOAT16), lead_scale = NAME(load)(job->lead_scale, at, BFLOAT16);
        Floats bias = job->bias ? NAME(load_some)(job->bias, at, job->count - at, job->bias_dtype) : (Floats){0};
#pragma GCC unroll 8
        for (int state = 0; state < states; state++) {
            const Summary *summary = summaries[state];
            Floats sums = NAME(to_floats)(NAME(widen)(*(const Halves *)(sums_of(job, first + state) + at)));
            *(Floats *)(job->values + (first + state) * job->padded + at) =
                (sums - summary->middle) * summary->step * scale + leads[state][side] * lead_scale + summary->shared +
                bias;
        }
    }
}

INLINE TARGET void NAME(estimate_rows)(const Job *job, int64_t start, int64_t first, int states) {
    for (int64_t place = start; place < start + ROW_TILE; place += 8 * LANES)
        NAME(add_entries)(job, place, first, states);
    for (int64_t row = start; row < start + ROW_TILE; row += 2 * LANES) NAME(add_lead)(job, row, first, states);
}

/* Estimate a block's logits from the first plane. The bits are read from memory once, for all states. */
static TARGET void NAME(estimate_block)(const Job *shared, int64_t start, int64_t end) {
    const Job job = *shared; /* A local copy, so the compiler knows that no store aliases it. */
    for (int64_t row = start; row < end; row += ROW_TILE) {
        for (int line = 0; line < ROW_TILE * LEAD; line += 64) __builtin_prefetch(job.lead_codes + row * LEAD + line);
        for (int at = 0; at < ROW_TILE; at += 32) {
            __builtin_prefetch(job.scale + row + at);
            __builtin_prefetch(job.lead_scale + row + at);
            __builtin_prefetch(job.error + row + at);
        }
        int64_t state = 0;
        for (; state + STATES_AT_ONCE <= job.batch; state += STATES_AT_ONCE)
            NAME(estimate_rows)(&job, row, state, STATES_AT_ONCE);
        for (; state + 2 <= job.batch; state += 2) NAME(estimate_rows)(&job, row, state, 2);
        for (; state < job.batch; state++) NAME(estimate_rows)(&job, row, state, 1);
    }
}

/* A stage with one task for each block of rows. */
static TARGET void NAME(estimate_blocks)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    for (int64_t start; (start = BLOCK * take_task(job)) < job->padded;)
        NAME(estimate_block)(job, start, least(start + BLOCK, job->padded));
}

/* By how much the first plane's estimates of a vector of rows can be too low. */
INLINE TARGET Floats NAME(first_margins)(const Job *job, Margins margins, int64_t row) {
    Ints steps = NAME(load_bytes)(job->error + row) & 255;
    Floats error = NAME(to_floats)(steps) * NAME(load)(job->scale, row, BFLOAT16);
    error = NAME(pick)(steps == BROKEN, NAME(every)(INFINITY), error);
    return error * margins.rest + NAME(load)(job->lead_scale, row, BFLOAT16) * margins.lead;
}

static __attribute__((noinline)) TARGET Bytes NAME(last_bytes)(const uint8_t *bytes, int64_t count) {
    Bytes some = {0};
    memcpy(&some, bytes, least(count, sizeof some));
    return some;
}

/* The product of a row's second-plane bits with the state's codes. Bytes past the row's end meet codes of 0, but bytes
 * past the plane's end must not be read. `is_near_end`, a compile-time constant, selects that guard.
 */
INLINE TARGET Ints NAME(second_product)(SecondPlane plane, const uint8_t *bytes, int is_near_end) {
    Ints sums = {0};
    for (int64_t at = 0; at < plane.size; at += sizeof(Bytes)) {
        Bytes packed =
            is_near_end ? NAME(last_bytes)(bytes + at, plane.end - (bytes + at)) : *(const Bytes *)(bytes + at);
        Bytes flags[8];
#pragma GCC unroll 8
        for (int bit = 0; bit < 8; bit++) flags[bit] = (Bytes)((Shorts)packed >> bit & 0x0101);
        sums = NAME(add_products)(sums, flags, plane.codes + at, plane.stride);
    }
    return sums;
}

/* Lane i of the result adds up the lanes of vector i. Overwrites `vectors`. */
INLINE TARGET Ints NAME(sum_each)(Words vectors[LANES]) {
#pragma GCC unroll 4
    for (int count = LANES / 2; count; count /= 2)
#pragma GCC unroll 8
        for (int one = 0; one < count; one++)
            vectors[one] = NAME(every_other)(vectors[2 * one], vectors[2 * one + 1], 0) +
                           NAME(every_other)(vectors[2 * one], vectors[2 * one + 1], 1);
    return (Ints)vectors[0];
}

/* Reads the second plane of each listed row. `count` is at most BLOCK. */
static __attribute__((noinline)) TARGET void NAME(refine)(const Job *job, int64_t state, const int32_t *rows,
                                                          int64_t count, Changes *restrict changes) {
    const SecondPlane plane = second_plane_of(job, state);
    const uint8_t *near_end = plane.end - plane.size - sizeof(Bytes);
    for (int64_t one = 0; one < least(FAR, count); one++) fetch_row(plane, rows[one]);
    float rest = margins_of(job, state).rest;
    for (int64_t start = 0; start < count; start += LANES) {
        Words products[LANES] = {{0}};
        uint32_t first_terms[LANES] = {0}, second_terms[LANES] = {0}, sums[LANES] = {0}; /* Terms: scale<<16 | error */
        for (int64_t lane = 0; lane < least(LANES, count - start); lane++) {
            int64_t row = rows[start + lane], ahead = rows[least(start + lane + FAR, count - 1)];
            fetch_row(plane, ahead);
            __builtin_prefetch(plane.sums + ahead);
            const uint8_t *bytes = bytes_of(plane, row), *terms = bytes + plane.size;
            if (__builtin_expect(bytes < near_end, 1)) products[lane] = (Words)NAME(second_product)(plane, bytes, 0);
            else products[lane] = (Words)NAME(second_product)(plane, bytes, 1);
            first_terms[lane] = job->scale[row] << 16 | job->error[row];
            second_terms[lane] = (terms[0] | terms[1] << 8) << 16 | terms[2];
            sums[lane] = plane.sums[row];
        }
        Floats first = NAME(to_floats)(*(Ints *)sums) - plane.middle;
        Floats second = 2 * first + NAME(to_floats)(NAME(sum_each)(products)) - plane.half_sum;
        Ints first_error = *(Ints *)first_terms & 255, error = *(Ints *)second_terms & 255;
        Floats first_scale = (Floats)(*(Ints *)first_terms & -65536), scale = (Floats)(*(Ints *)second_terms & -65536);
        Floats change = second * plane.step * scale - first * plane.step * first_scale;
        Floats gain = (NAME(to_floats)(error) * scale - NAME(to_floats)(first_error) * first_scale) * rest;
        gain = NAME(pick)((error == BROKEN) | (first_error == BROKEN), NAME(every)(INFINITY), gain);
        *(Floats *)(changes->of_estimate + start) = change;
        *(Floats *)(changes->of_bound + start) = change + gain;
    }
}

/* A stage with one task for each block of rows. It refines every estimate, so that checks can see them all. */
static TARGET void NAME(refine_all_blocks)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    int32_t rows[BLOCK];
    Changes changes;
    for (int64_t start; (start = BLOCK * take_task(job)) < job->padded;) {
        int64_t count = least(BLOCK, job->padded - start);
        for (int64_t one = 0; one < count; one++) rows[one] = start + one;
        for (int64_t state = 0; state < job->batch; state++) {
            NAME(refine)(job, state, rows, count, &changes);
            for (int64_t one = 0; one < count; one++)
                job->values[state * job->padded + start + one] += changes.of_estimate[one];
        }
    }
}
