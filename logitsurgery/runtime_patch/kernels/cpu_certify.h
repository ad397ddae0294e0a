/* `Kernel.certify`: a step that ends in logits. cpu.c includes this file once for each instruction set. */

/* The UNRANKED and EXACT flags of a vector of rows, as `Step.roles` gives them. Padding rows are UNRANKED. */
INLINE TARGET Ints NAME(roles_of)(const Job *job, const float *probe, int64_t row) {
    Ints roles = job->banned ? NAME(load_bytes)(job->banned + row) : (Ints){0};
    if (probe) {
        Floats edited = NAME(load_some)(probe, row, job->count - row, FLOAT32);
        roles |= (edited != PROBE) & (UNRANKED | (EXACT & (edited != -INFINITY)));
    }
    if (row + LANES <= job->count) return roles;
    return NAME(pick_ints)(NAME(lane_numbers)() < (int32_t)(job->count - row), roles, (Ints){0} + UNRANKED);
}

/* The row with the best estimate in each group, of those groups that have a ranked row. Returns their number. */
static TARGET int64_t NAME(best_of_groups)(const Job *shared, int64_t state, Seed *bests) {
    const Job job = *shared;
    const float *values = job.values + state * job.padded, *probe = probe_of(&job, state);
    float best[GROUPS];
    int32_t starts[GROUPS]; /* The first row of the vector in which each group's best was found. */
    for (int64_t group = 0; group < GROUPS; group++) best[group] = -INFINITY, starts[group] = 0;
    for (int64_t row = 0; row < job.count; row += LANES) {
        int64_t group = row & (GROUPS - 1);
        Floats value = *(Floats *)(values + row), so_far = *(Floats *)(best + group);
        Ints better = (value > so_far) & ((NAME(roles_of)(&job, probe, row) & UNRANKED) == 0);
        *(Floats *)(best + group) = NAME(pick)(better, value, so_far);
        *(Ints *)(starts + group) = NAME(pick_ints)(better, (Ints){0} + (int32_t)row, *(Ints *)(starts + group));
    }
    int64_t count = 0;
    for (int64_t group = 0; group < GROUPS; group++)
        if (best[group] > -INFINITY) bests[count++] = (Seed){best[group], starts[group] + group % LANES};
    return count;
}

/* The logit that a row must be able to reach, from the exact logits of the rows that look best. */
static TARGET float NAME(find_threshold)(const Job *job, int64_t state) {
    Seed bests[GROUPS], seeds[MOST_SEEDS];
    int64_t count = NAME(best_of_groups)(job, state, bests), top_k = job->samplings[state].top_k, found = 0;
    if (top_k == 1 || job->gap) { /* The best logit is all that is needed, and a few groups are enough for that. */
        for (int64_t one = 0; one < count; one++)
            if (found < FEW_GROUPS || bests[one].value > seeds[found - 1].value)
                found = insert_seed(seeds, found, FEW_GROUPS, bests[one]);
        memcpy(bests, seeds, found * sizeof *seeds);
        count = found, found = 0;
    }
    int32_t rows[GROUPS];
    Changes changes;
    for (int64_t one = 0; one < count; one++) rows[one] = bests[one].row;
    if (count) NAME(refine)(job, state, rows, count, &changes);
    for (int64_t one = 0; one < count; one++) {
        bests[one].value += changes.of_estimate[one];
        if (found < job->seeds || bests[one].value > seeds[found - 1].value)
            found = insert_seed(seeds, found, job->seeds, bests[one]);
    }
    float exact[MOST_SEEDS];
    for (int64_t one = 0; one < found; one++) rows[one] = seeds[one].row;
    if (job->row_products && found) job->row_products(job->row_products_argument, rows, found, exact);
    for (int64_t one = 0; one < found; one++) {
        if (!job->row_products) exact[one] = NAME(exact_logit)(job, state, rows[one], rows[least(one + 1, found - 1)]);
        insert_seed(seeds, one, found, (Seed){isfinite(exact[one]) ? exact[one] : -INFINITY, rows[one]});
    }
    if (job->gap) return threshold_below(job, found ? seeds[0].value : -INFINITY, job->gap);
    return threshold_below(job, top_k <= found ? seeds[top_k - 1].value : -INFINITY, 0);
}

/* A stage with one task for each state. A state that is zero or not finite gets no threshold. See reference.py. */
static TARGET void NAME(find_thresholds)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    for (int64_t state; (state = take_task(job)) < job->batch;) {
        NAME(widen_state)(job, state), NAME(pair_state)(job, state);
        const float *values = job->wide_states + state * job->hidden_size;
        int is_zero = 1, is_finite = 1;
        for (int64_t at = 0; at < job->hidden_size; at++) {
            is_zero &= values[at] == 0;
            is_finite &= fabsf(values[at]) < INFINITY;
        }
        Slot *slot = job->slots + state;
        *slot = (Slot){.is_zero = is_zero, .is_finite = is_finite};
        if (is_finite && !is_zero) slot->threshold = NAME(find_threshold)(job, state);
        job->rescored[state] = 0;
    }
}

/* `grade` for a state that is zero or not finite. Returns the rows to rescore, in `list`. */
static TARGET int64_t NAME(grade_blank)(const Job *job, int64_t state, int64_t start, int64_t end, int32_t *list) {
    int64_t count = 0, is_zero = job->slots[state].is_zero;
    for (int64_t row = start; job->logits && row < end; row += LANES) {
        Floats value = is_zero ? NAME(load)(job->values, state * job->padded + row, FLOAT32) : NAME(every)(NAN);
        NAME(store_some)(job->logits, state * job->logits_stride + row, job->count - row, job->logits_dtype, value);
    }
    for (int64_t row = start; is_zero && row < least(end, job->count); row++)
        if (job->error[row] == BROKEN) list[count++] = row;
    return count;
}

/* Writes a block's estimates to the logits, and refines those that could reach the threshold. Returns the rows that
 * must be rescored, in `list`.
 */
static TARGET int64_t NAME(grade)(const Job *shared, int64_t state, int64_t start, int64_t end, int32_t *list) {
    const Job job = *shared;
    const float *values = job.values + state * job.padded, *probe = probe_of(&job, state);
    float largest = job.logits_dtype == FLOAT16 ? 65504 : 3e38f, threshold = job.slots[state].threshold;
    float estimates[BLOCK], bounds[BLOCK];
    Margins margins = margins_of(&job, state);
    int64_t doubtful = 0, count = 0;
    uint64_t tile = 0; /* Listing a whole tile at once spares most of the mispredicted branches. */
    for (int64_t row = start; row < end; row += LANES) {
        Floats value = *(Floats *)(estimates + row - start) = NAME(load)(values, row, FLOAT32);
        Floats bound = value + NAME(first_margins)(&job, margins, row);
        Ints roles = NAME(roles_of)(&job, probe, row), is_real = NAME(lane_numbers)() < (int32_t)(job.count - row);
        Ints is_wanted = ((roles & EXACT) != 0) | ((value == -INFINITY) & is_real);
        *(Floats *)(bounds + row - start) = NAME(pick)(is_wanted, NAME(every)(INFINITY), bound);
        /* The negation gets a row rescored if a NaN is involved. */
        Ints may_be_top = ((roles & UNRANKED) == 0) & ~(bound < threshold);
        tile |= (uint64_t)NAME(bits_of)(is_wanted | may_be_top) << (row & (TILE - 1));
        if ((row + LANES) & (TILE - 1)) continue;
        for (; tile; tile &= tile - 1) list[doubtful++] = row + LANES - TILE + __builtin_ctzll(tile);
    }
    Changes changes;
    NAME(refine)(shared, state, list, doubtful, &changes);
    for (int64_t one = 0; one < doubtful; one++) {
        int32_t row = list[count] = list[one];
        estimates[row - start] += changes.of_estimate[one];
        count += !(bounds[row - start] + changes.of_bound[one] < threshold);
    }
    for (int64_t row = start; job.logits && row < end; row += LANES) {
        Floats value = NAME(clamp)(*(Floats *)(estimates + row - start), -largest, largest);
        NAME(store_some)(job.logits, state * job.logits_stride + row, job.count - row, job.logits_dtype, value);
    }
    return count;
}

/* A stage with one task for each block of rows. Rows that several states need are read from memory once. */
static TARGET void NAME(certify_blocks)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    int32_t list[BLOCK];
    for (int64_t start; (start = BLOCK * take_task(job)) < job->padded;)
        for (int64_t state = 0, stop = least(start + BLOCK, job->padded); state < job->batch; state++) {
            int is_blank = job->slots[state].is_zero || !job->slots[state].is_finite;
            int64_t count = (is_blank ? NAME(grade_blank) : NAME(grade))(job, state, start, stop, list);
            if (job->marked_rows) memset(job->marked_rows + start / 64, 0, (stop - start) / 8);
            for (int64_t one = 0; one < count; one++) {
                int64_t row = list[one];
                if (job->marked_rows) {
                    job->marked_rows[row / 64] |= (uint64_t)1 << row % 64;
                    continue;
                }
                Floats exact = NAME(every)(NAME(exact_logit)(job, state, row, list[least(one + NEAR, count - 1)]));
                NAME(store_some)(job->logits, state * job->logits_stride + row, 1, job->logits_dtype, exact);
            }
            if (count) __atomic_fetch_add(job->rescored + state, count, __ATOMIC_RELAXED);
        }
}
