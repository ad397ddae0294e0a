/* The upper bounds that a draw works with. cpu.c includes this file once for each instruction set.
 *
 * A token's *key* bounds its score, in the units of a logit: the key is the bound on the token's logit, plus the
 * *lift*, which is the most that the sampling noise can add. Each tile keeps the highest of its bounds and of its keys,
 * lane by lane, so that a search skips most tiles.
 */

/* Bounds on logits as the head gives them -> bounds on the final logits. A NaN becomes +inf, and so is rescored. */
INLINE TARGET Floats NAME(final_bounds)(const Job *job, Floats bound) {
    float cap = job->cap;
    bound *= (float)job->logit_scale;
    if (cap) bound = NAME(pick)(bound == bound, (NAME(tanh)(bound / cap) + 2e-5f) * cap, bound);
    bound *= 1 + (Floats)(((Ints)bound & INT32_MIN) | (Ints)NAME(every)(job->rounding));
    return NAME(smaller)(bound, NAME(every)(INFINITY));
}

/* An upper bound on -temperature * log(noise). A float's bits, read as an integer, give a lower bound on its log. */
INLINE TARGET Floats NAME(lifts)(const Search *search, int64_t row, int64_t kind) {
    Floats noise = NAME(least_noise)(search, row, kind);
    Floats lift = 127.002f * 0.693147181f - NAME(to_floats)((Ints)noise) * (0.693147181f * 0x1p-23f);
    lift = NAME(pick)(noise < FLT_MIN, NAME(every)(1e30f), lift);
    return NAME(smaller)(lift * search->sampling.temperature, NAME(every)(FLT_MAX));
}

/* Turns a block of a state's estimates into bounds, in place. `kind` is a constant, so each kind gets its own loop. */
INLINE TARGET void NAME(bound_block_with)(const Search *shared, int64_t start, int64_t end, int64_t kind) {
    const Job job = *shared->job; /* A local copy, so the compiler knows that no store aliases it. */
    Search search = *shared;
    search.job = &job;
    const Floats never = NAME(every)(-INFINITY);
    for (int64_t tile = start / TILE; tile < end / TILE; tile++) {
        Floats highest = never, highest_key = never;
        for (int64_t row = tile * TILE; row < (tile + 1) * TILE; row += LANES) {
            Floats bound = *(Floats *)(search.bounds + row) + NAME(first_margins)(&job, search.margins, row);
            if (search.uncapped) *(Floats *)(search.uncapped + row) = bound;
            bound = NAME(final_bounds)(&job, bound);
            if (search.probe) {
                Floats edited = NAME(load_some)(search.probe, row, job.count - row, FLOAT32);
                bound = NAME(pick)(edited == PROBE, bound, NAME(smaller)(edited, NAME(every)(INFINITY)));
            }
            if (job.banned) bound = NAME(pick)(NAME(load_bytes)(job.banned + row) == 0, bound, never);
            if (row + LANES > job.count)
                bound = NAME(pick)(NAME(lane_numbers)() < (int32_t)(job.count - row), bound, never);
            *(Floats *)(search.bounds + row) = bound;
            highest = NAME(larger)(bound, highest);
            if (kind != NO_NOISE) highest_key = NAME(larger)(bound + NAME(lifts)(&search, row, kind), highest_key);
        }
        *(Floats *)(search.highest + tile * LANES) = highest;
        if (kind != NO_NOISE) *(Floats *)(search.highest_keys + tile * LANES) = highest_key;
        search.refined[tile] = 0;
    }
}

static TARGET Search NAME(new_search)(const Job *job, int64_t state) {
    Sampling sampling = job->samplings[state];
    int64_t tiles = job->padded / TILE;
    /* Min-p leaves so few tokens that the noise of the others is not worth computing. */
    int has_keys = sampling.temperature && !sampling.min_p;
    return (Search){
        .job = job,
        .state = state,
        .sampling = sampling,
        .margins = margins_of(job, state),
        .probe = probe_of(job, state),
        .bounds = job->values + state * job->padded,
        .uncapped = job->cap ? job->uncapped + state * job->padded : 0,
        .highest = job->highest + 2 * state * tiles * LANES,
        .highest_keys = has_keys ? job->highest + (2 * state + 1) * tiles * LANES : 0,
        .refined = job->refined + state * tiles,
        .key = sampling.temperature ? NAME(noise_key)(job, state) : 0,
        .best = {-INFINITY, NO_TOKEN},
        .stride = 0.25f,
    };
}

/* A stage with one task for each block of rows. It reads the first plane, and bounds every logit. */
static TARGET void NAME(bound_blocks)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    for (int64_t start; (start = BLOCK * take_task(job)) < job->padded;) {
        int64_t stop = least(start + BLOCK, job->padded);
        NAME(estimate_block)(job, start, stop);
        for (int64_t state = 0; state < job->batch; state++) {
            Search search = NAME(new_search)(job, state);
            switch (search.highest_keys ? job->noise_kind : NO_NOISE) {
            case NO_NOISE: NAME(bound_block_with)(&search, start, stop, NO_NOISE); break;
            case VLLM_MURMUR: NAME(bound_block_with)(&search, start, stop, VLLM_MURMUR); break;
            case SGLANG_MURMUR: NAME(bound_block_with)(&search, start, stop, SGLANG_MURMUR); break;
            case SPLITMIX: NAME(bound_block_with)(&search, start, stop, SPLITMIX); break;
            default: NAME(bound_block_with)(&search, start, stop, EXPONENTIAL);
            }
        }
    }
}

/* Lists rows that may meet a goal, each with its lift, from `*tile` on. Stops once LISTED are found, or at `end`. */
static TARGET int64_t NAME(collect)(const Search *search, Goal goal, int64_t *tile, int64_t end, Seed *list) {
    const float *keys = goal.is_of_score ? search->highest_keys : 0, *highest = search->highest;
    int64_t count = 0, at = *tile;
    for (; at < end && count < LISTED; at++) {
        Ints is_open = *(const Floats *)(highest + at * LANES) >= goal.floor;
        if (keys) is_open &= *(const Floats *)(keys + at * LANES) >= goal.key;
        if (!NAME(bits_of)(is_open)) continue;
        float lifts[TILE];
        uint64_t rows = 0;
        for (int within = 0; within < TILE; within += LANES) {
            Floats bounds = *(const Floats *)(search->bounds + at * TILE + within), lift = {0};
            if (goal.is_of_score) lift = NAME(lifts)(search, at * TILE + within, search->job->noise_kind);
            *(Floats *)(lifts + within) = lift;
            rows |= (uint64_t)NAME(bits_of)((bounds >= goal.floor) & (bounds + lift >= goal.key)) << within;
        }
        for (; rows; rows &= rows - 1)
            list[count++] = (Seed){lifts[__builtin_ctzll(rows)], at * TILE + __builtin_ctzll(rows)};
    }
    *tile = at;
    return count;
}

/* Tightens the bounds of listed rows with the second plane. Keeps the rows that may still meet the goal. */
static TARGET int64_t NAME(tighten)(const Search *search, Goal goal, Seed *list, int64_t count) {
    const Job *job = search->job;
    int32_t rows[2 * MOST_LISTED];
    int64_t loose = 0, left = 0;
    for (int64_t one = 0; one < count; one++) {
        uint32_t row = rows[loose] = list[one].row;
        loose += !(search->refined[row / TILE] >> row % TILE & 1) && !is_edited(search, row);
        search->refined[row / TILE] |= (uint64_t)1 << row % TILE;
    }
    Changes changes;
    if (loose) NAME(refine)(job, search->state, rows, loose, &changes);
    float unscale = 1 / job->logit_scale, bounds[2 * MOST_LISTED + LANES];
    float unround[2] = {unscale / (1 + (float)job->rounding), unscale / (1 - (float)job->rounding)};
    for (int64_t one = 0; one < loose; one++) {
        float bound = search->bounds[rows[one]];
        bound = search->uncapped ? search->uncapped[rows[one]] : bound * unround[bound < 0];
        bounds[one] = bound + changes.of_bound[one];
    }
    *(Floats *)(bounds + loose) = (Floats){0};
    for (int64_t one = 0; one < loose; one += LANES)
        *(Floats *)(bounds + one) = NAME(final_bounds)(job, *(Floats *)(bounds + one));
    for (int64_t one = 0; one < loose; one++) {
        float *bound = search->bounds + rows[one];
        *bound = bounds[one] < *bound ? bounds[one] : *bound; /* Never exceed the tile's stored maximum. */
    }
    for (int64_t one = 0; one < count; one++) {
        list[left] = list[one];
        left += may_meet(goal, search->bounds[list[one].row], list[one].value);
    }
    return left;
}

static TARGET void NAME(tighten_tiles)(const Search *search, Goal goal, int64_t tile, int64_t end) {
    Seed list[MOST_LISTED];
    while (tile < end) NAME(tighten)(search, goal, list, NAME(collect)(search, goal, &tile, end, list));
}

/* A row whose logit (or score) is likely the best: the best by both planes among the rows near the top. -1 if none. */
static TARGET int32_t NAME(find_seed)(const Search *search, int is_of_score) {
    const float *highest = is_of_score ? search->highest_keys : search->highest;
    int64_t tiles = search->job->padded / TILE, tile = 0;
    Floats tops = NAME(every)(-INFINITY);
    for (int64_t at = 0; at < tiles; at++) tops = NAME(larger)(*(const Floats *)(highest + at * LANES), tops);
    float top = -FLT_MAX;
    for (int lane = 0; lane < LANES; lane++) top = fmaxf(top, tops[lane]);
    Seed list[2 * MOST_LISTED];
    Goal goal = goal_of(is_of_score, top - 1e-5f * fminf(fabsf(top), FLT_MAX));
    int64_t count = NAME(collect)(search, goal, &tile, tiles, list);
    if (!count) return -1;
    int32_t row = list[0].row;
    goal = goal_of(is_of_score, top - first_margin_of(search, row) / 3), tile = 0;
    count += NAME(collect)(search, goal, &tile, tiles, list + count);
    count = NAME(tighten)(search, goal_of(0, -FLT_MAX), list, count);
    top = -INFINITY;
    for (int64_t one = 0; one < count; one++)
        if (search->bounds[list[one].row] + list[one].value > top)
            row = list[one].row, top = search->bounds[row] + list[one].value;
    return row;
}
