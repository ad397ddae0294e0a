/* `Kernel.fill_probe` and `Kernel.draw`. cpu.c includes this once for each instruction set.
 *
 * A draw finds the token with the best score, and rescores rows from the top down until it is plain whether the
 * cut-offs keep that token. If they cut it, they cut every lower token too, and the search goes on among the rest.
 */

INLINE TARGET float NAME(rounded)(const Job *job, float logit, uint16_t *bits) {
    if (job->logits_dtype == FLOAT32) return logit;
    uint16_t stored[2 * LANES]; /* The compiler can't tell that only the first is written. */
    NAME(store_some)(stored, 0, 1, job->logits_dtype, NAME(every)(logit));
    *bits = stored[0];
    return job->logits_dtype == FLOAT16 ? _cvtsh_ss(*bits) : ((Floats)((Words){0} + ((uint32_t)*bits << 16)))[0];
}

/* A row's final logit, rounded as the engine rounds it. */
static TARGET float NAME(exact_final)(const Job *job, int64_t state, int64_t row, int64_t next_row) {
    uint16_t bits = 0;
    float logit = NAME(exact_product)(job, state, row, next_row);
    if (job->adds_bias_later) logit = NAME(rounded)(job, logit, &bits);
    logit = NAME(rounded)(job, logit + NAME(bias_of)(job, row), &bits);
    return job->finals ? job->finals[bits] : final_logit(job, logit);
}

/* A task is one block of one state's row of the probe. */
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

/* Turn a state's estimates into `Search.bounds`. Returns the row with the highest bound, or -1 if all are banned. */
static TARGET int64_t NAME(find_bounds)(const Search *search) {
    const Job job = *search->job; /* The compiler knows that no store changes a copy. */
    const float *probe = search->probe;
    float *bounds = search->bounds, scale = job.logit_scale, cap = job.cap, rounding = job.rounding;
    int64_t state = search->state;
    Floats highest = NAME(every)(-INFINITY), banned = highest;
    Ints starts = {0};
    for (int64_t row = 0; row < job.padded; row += LANES) {
        Floats bound = NAME(upper_bounds)(&job, state, row) * scale;
        if (cap) bound = NAME(pick)(bound == bound, (NAME(tanh)(bound / cap) + 2e-5f) * cap, bound);
        bound *= 1 + (Floats)(((Ints)bound & INT32_MIN) | (Ints)NAME(every)(rounding));
        if (probe) {
            Floats edited = NAME(load_some)(probe, row, job.count - row, FLOAT32);
            bound = NAME(pick)(edited == PROBE, bound, edited);
        }
        bound = INTRINSIC(min_ps)(bound, NAME(every)(INFINITY)); /* A NaN becomes +inf, and so is rescored. */
        /* `banned` is padded to whole tiles. */
        if (job.banned) bound = NAME(pick)(NAME(load_bytes)(job.banned + row) == 0, bound, banned);
        if (row + LANES > job.count)
            bound = NAME(pick)(NAME(lane_numbers)() < (int32_t)(job.count - row), bound, banned);
        *(Floats *)(bounds + row) = bound;
        starts = NAME(pick_ints)(bound > highest, (Ints){0} + (int32_t)row, starts);
        highest = INTRINSIC(max_ps)(bound, highest);
    }
    int best = 0;
    for (int lane = 1; lane < LANES; lane++)
        if (highest[lane] > highest[best]) best = lane;
    return highest[best] > -INFINITY ? starts[best] + best : -1;
}

/* Add a token to `Search.exact`. */
static TARGET Exact NAME(make_exact)(Search *search, int64_t row, int64_t next_row) {
    int is_edited = search->probe && search->probe[row] != PROBE;
    float logit = is_edited ? search->probe[row] : NAME(exact_final)(search->job, search->state, row, next_row);
    Exact token = search->exact[search->count++] = (Exact){logit, row};
    search->rescored += !is_edited;
    search->bounds[row] = -INFINITY;
    search->is_broken |= !(logit < INFINITY);
    if (logit > search->best.logit || (logit == search->best.logit && row < search->best.row)) search->best = token;
    int64_t top_k = search->sampling.top_k;
    if (top_k && (search->top_count < top_k || logit > search->top[top_k - 1].value))
        search->top_count = insert_seed(search->top, search->top_count, top_k, (Seed){logit, row});
    return token;
}

/* Rescore every token that could be the best, or tie with it. */
static TARGET void NAME(find_best)(Search *search) {
    for (int64_t start = 0; start < search->job->padded && !search->is_broken; start += LANES) {
        Ints may_be_best = *(Floats *)(search->bounds + start) >= fmaxf(search->best.logit, -FLT_MAX);
        for (uint32_t bits = NAME(bits_of)(may_be_best); bits; bits &= bits - 1)
            NAME(make_exact)(search, start + __builtin_ctz(bits), start + __builtin_ctz(bits));
    }
    search->depth = search->best.logit;
}

/* Lower the depth, but not past `target` if that lies below it. The stride grows until the work does. */
static TARGET void NAME(deepen)(Search *search, float target) {
    float depth = fmaxf(search->depth - search->stride, target < search->depth ? target : -FLT_MAX);
    const float *bounds = search->bounds;
    Exact *waiting = search->exact + search->count;
    int64_t count = 0;
    for (int64_t start = 0, padded = search->job->padded; start < padded; start += LANES)
        for (uint32_t bits = NAME(bits_of)(*(const Floats *)(bounds + start) >= depth); bits; bits &= bits - 1)
            waiting[count++].row = start + __builtin_ctz(bits);
    if (4 * count <= search->count) search->stride *= 2;
    for (int64_t one = 0; one < count; one++)
        NAME(make_exact)(search, waiting[one].row, waiting[least(one + NEAR, count - 1)].row);
    search->depth = depth;
}

/* Whether the cut-offs reach `token` after `other`, as they go up from the lowest logit. */
INLINE int NAME(outranks)(Exact token, Exact other) {
    return token.logit > other.logit || (token.logit == other.logit && token.row > other.row);
}

/* The score is taken relative to `base`, which keeps it precise at any temperature. */
INLINE TARGET double NAME(score_of)(const Search *search, Exact token, float base) {
    return ((double)token.logit - base) / search->sampling.temperature - log(NAME(exact_noise)(search, token.row));
}

/* Of the tokens that outrank `cut`, the one with the best score. `kind` is a constant, so each noise gets a loop. */
INLINE TARGET Exact NAME(find_candidate_with)(Search *search, Exact cut, int64_t kind) {
    Exact candidate = search->best;
    float base = fmaxf(candidate.logit, -FLT_MAX), coldness = 1 / search->sampling.temperature;
    double score = NAME(outranks)(candidate, cut) ? NAME(score_of)(search, candidate, base) : -INFINITY;
    for (int64_t one = 0; one < search->count; one++) {
        Exact token = search->exact[one];
        double its_score = NAME(outranks)(token, cut) ? NAME(score_of)(search, token, base) : -INFINITY;
        if (its_score > score) candidate = token, score = its_score;
    }
    const Search start_of_pass = *search;
    float to_beat = score;
    for (int64_t start = 0, count = search->job->count; start < count; start += LANES) {
        Floats bounds = *(Floats *)(start_of_pass.bounds + start);
        /* A token wins if its noise is below exp(lead). Read as a float's bits, 2^x comes out a little too high. */
        Floats lead = NAME(clamp)((bounds - base) * coldness - to_beat, -80, 80);
        Floats limit = (Floats)INTRINSIC(cvtps_epi32)(lead * (1.44269504f * 0x1p23f) + 127.01f * 0x1p23f);
        Ints may_win = (bounds >= cut.logit) & ~(NAME(least_noise)(&start_of_pass, start, kind) > limit);
        for (uint32_t bits = NAME(bits_of)(may_win); bits; bits &= bits - 1) {
            int32_t row = start + __builtin_ctz(bits);
            if (NAME(score_of)(search, (Exact){search->bounds[row], row}, base) < score) continue;
            Exact token = NAME(make_exact)(search, row, row);
            if (search->is_broken) return token;
            double its_score = NAME(score_of)(search, token, base);
            if (NAME(outranks)(token, cut) && its_score > score) candidate = token, to_beat = score = its_score;
        }
    }
    return candidate;
}

static TARGET Exact NAME(find_candidate)(Search *search, Exact cut) {
    switch (search->job->noise_kind) {
    case VLLM_MURMUR: return NAME(find_candidate_with)(search, cut, VLLM_MURMUR);
    case SGLANG_MURMUR: return NAME(find_candidate_with)(search, cut, SGLANG_MURMUR);
    case SPLITMIX: return NAME(find_candidate_with)(search, cut, SPLITMIX);
    default: return NAME(find_candidate_with)(search, cut, EXPONENTIAL);
    }
}

/* A lower bound on the k-th best logit. */
INLINE float NAME(top_k_floor)(const Search *search) {
    int64_t top_k = search->sampling.top_k;
    return top_k && search->top_count == top_k ? fmaxf(search->top[top_k - 1].value, -FLT_MAX) : -FLT_MAX;
}

INLINE float NAME(min_p_floor)(const Search *search) {
    return fmax(search->best.logit + search->sampling.temperature * log(search->sampling.min_p), -FLT_MAX);
}

/* An upper bound on the mass of the tokens from `floor` on that are not exact yet. */
static TARGET double NAME(unknown_mass)(const Search *search, float floor) {
    float coldness = 1 / search->sampling.temperature, best = search->best.logit;
    Floats sums = {0};
    for (int64_t start = 0; start < search->job->padded; start += LANES) {
        Floats bounds = *(Floats *)(search->bounds + start);
        sums += (Floats)((Ints)NAME(exp)((bounds - best) * coldness) & (bounds >= floor));
    }
    return 1.001 * NAME(sum)(sums);
}

/* Whether top-k and top-p keep a token. The best logit must be known. */
static TARGET int NAME(is_kept)(Search *search, Exact token) {
    const Sampling *sampling = &search->sampling;
    int order = sampling->top_p_order, is_of_top_k = sampling->top_k && order & AFTER_TOP_K;
    for (;; NAME(deepen)(search, token.logit)) {
        if (token.logit < NAME(top_k_floor)(search) || search->is_broken) return 0;
        int knows_rank = search->depth <= token.logit;
        if (sampling->top_p >= 1) {
            if (knows_rank) return 1;
            continue;
        }
        /* Top-p is a share of the mass of the tokens from `floor` on. */
        float floor = is_of_top_k ? NAME(top_k_floor)(search) : -FLT_MAX;
        if (order & AFTER_MIN_P) floor = fmaxf(floor, NAME(min_p_floor)(search));
        double above = 0, total = 0, at_floor = 0;
        for (int64_t one = 0; one < search->count; one++) {
            Exact *other = search->exact + one;
            if (one >= search->weighed) other->mass = expf((other->logit - search->best.logit) / sampling->temperature);
            if (NAME(outranks)(*other, token)) above += other->mass;
            if (other->logit > floor) total += other->mass;
            if (other->logit == floor) at_floor += other->mass;
        }
        search->weighed = search->count;
        /* Tokens at the floor may yet drop out of the top k, and more of them than enter it. */
        if (knows_rank && (above == 0 || above < sampling->top_p * total)) return 1;
        total += at_floor;
        if (search->depth <= floor) return above < sampling->top_p * total;
        if (above < sampling->top_p * total) continue;
        double at_depth = exp((search->depth - search->best.logit) / sampling->temperature);
        double unknown = is_of_top_k ? sampling->top_k * at_depth : NAME(unknown_mass)(search, floor);
        if (above >= sampling->top_p * (total + unknown)) return 0;
    }
}

static TARGET Exact NAME(draw_state)(Search *search) {
    const Sampling *sampling = &search->sampling;
    int64_t highest = NAME(find_bounds)(search);
    if (highest < 0) return search->best;
    NAME(make_exact)(search, highest, highest);
    if (search->is_broken) return search->best;
    int has_rank_cut_off = sampling->top_k || sampling->top_p < 1;
    if (sampling->temperature == 0 || has_rank_cut_off || sampling->min_p) NAME(find_best)(search);
    if (sampling->temperature == 0 || search->is_broken) return search->best;

    search->key = NAME(noise_key)(search->job, search->state);
    Exact cut = {NAME(min_p_floor)(search), -1};
    for (;;) {
        Exact candidate = NAME(find_candidate)(search, cut);
        if (!has_rank_cut_off || search->is_broken || candidate.logit == -INFINITY) return candidate;
        if (NAME(is_kept)(search, candidate)) return candidate;
        float floor = NAME(top_k_floor)(search);
        cut = candidate.logit < floor ? (Exact){floor, -1} : candidate;
    }
}

static TARGET void NAME(draw_states)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    Exact *exact = malloc(job->count * (sizeof(Exact) + sizeof(Seed))); /* Few of its pages are ever touched. */
    for (int64_t state; (state = take_task(job)) < job->batch;) {
        Sampling sampling = job->samplings[state];
        Search search = {
            .job = job,
            .state = state,
            .sampling = sampling,
            .probe = sampling.probe_row < 0 ? 0 : job->probe + (int64_t)sampling.probe_row * job->probe_stride,
            .bounds = job->values + state * job->padded,
            .exact = exact,
            .top = (Seed *)(exact + job->count),
            .best = {-INFINITY, NO_TOKEN},
            .stride = 0.25f,
        };
        Exact token = exact ? NAME(draw_state)(&search) : search.best;
        job->tokens[state] = search.is_broken || token.logit == -INFINITY ? NO_TOKEN : token.row;
        job->token_logits[state] = token.logit;
        job->rescored[state] = search.rescored;
    }
    free(exact);
}
