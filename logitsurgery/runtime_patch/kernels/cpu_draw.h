/* `Kernel.draw`. cpu.c includes this file once for each instruction set.
 *
 * A draw finds the token with the best score, and rescores rows from the top down until it is plain whether the
 * cut-offs keep that token. If the cut-offs drop the token, they drop every lower token too, and the search goes on
 * among the rest. A row is rescored only if the bounds from both planes show that the row could change the result.
 */

INLINE TARGET float NAME(logit_of)(const Search *search, int64_t row, int64_t next_row) {
    return is_edited(search, row) ? search->probe[row] : NAME(exact_final)(search->job, search->state, row, next_row);
}

/* Add a token to `Search.exact`. */
static TARGET Exact NAME(make_exact)(Search *search, int64_t row, int64_t next_row) {
    float logit = NAME(logit_of)(search, row, next_row);
    Exact token = search->exact[search->count++] = (Exact){logit, row};
    search->rescored += !is_edited(search, row);
    search->bounds[row] = -INFINITY;
    search->is_broken |= !(logit < INFINITY);
    if (logit > search->best.logit || (logit == search->best.logit && row < search->best.row)) search->best = token;
    int64_t top_k = search->sampling.top_k;
    if (top_k && (search->top_count < top_k || logit > search->top[top_k - 1].value))
        search->top_count = insert_seed(search->top, search->top_count, top_k, (Seed){logit, row});
    return token;
}

/* Rescore every token whose bound reaches `floor`. With `is_rising`, the floor rises with the best logit. */
static TARGET void NAME(rescore_above)(Search *search, float floor, int is_rising) {
    Seed list[MOST_LISTED];
    Goal goal = goal_of(0, floor);
    for (int64_t tile = 0, tiles = search->job->padded / TILE; tile < tiles && !search->is_broken;) {
        int64_t count = NAME(tighten)(search, goal, list, NAME(collect)(search, goal, &tile, tiles, list));
        for (int64_t one = 0; one < count; one++) {
            if (search->bounds[list[one].row] < goal.floor) continue;
            NAME(make_exact)(search, list[one].row, list[least(one + NEAR, count - 1)].row);
            if (is_rising) goal = goal_of(0, search->best.logit);
        }
    }
    search->depth = is_rising ? search->best.logit : goal.floor;
}

/* Lower `search->depth` by one stride, but not past a `target` below it. The stride doubles if it adds few rows. */
static TARGET void NAME(deepen)(Search *search, float target) {
    int64_t before = search->count;
    NAME(rescore_above)(search, fmaxf(search->depth - search->stride, target < search->depth ? target : -FLT_MAX), 0);
    if (4 * (search->count - before) <= before) search->stride *= 2;
}

/* Whether `token` ranks above `other` for the cut-offs: by logit, and in a tie by the higher row. */
INLINE int NAME(outranks)(Exact token, Exact other) {
    return token.logit > other.logit || (token.logit == other.logit && token.row > other.row);
}

/* The score is taken relative to `base`, which keeps the score precise at any temperature. */
INLINE TARGET double NAME(score_of)(const Search *search, Exact token, float base) {
    return ((double)token.logit - base) / search->sampling.temperature - log(NAME(exact_noise)(search, token.row));
}

/* The goal of beating `score`, which is relative to `base`, with a logit of `floor` or more. */
INLINE Goal NAME(goal_to_beat)(const Search *search, double score, float base, float floor) {
    double key = base + score * search->sampling.temperature;
    return (Goal){fmaxf(floor, -FLT_MAX), fmin(fmax(key - 1e-6 * fabs(key), -FLT_MAX), FLT_MAX), 1};
}

/* Of the tokens that outrank `cut`, the token with the best score. */
static TARGET Exact NAME(find_candidate)(Search *search, Exact cut) {
    Exact candidate = search->best;
    float base = fmaxf(candidate.logit, -FLT_MAX);
    double score = NAME(outranks)(candidate, cut) ? NAME(score_of)(search, candidate, base) : -INFINITY;
    for (int64_t one = 0; one < search->count; one++) {
        Exact token = search->exact[one];
        double its_score = NAME(outranks)(token, cut) ? NAME(score_of)(search, token, base) : -INFINITY;
        if (its_score > score) candidate = token, score = its_score;
    }
    if (search->depth <= cut.logit) return candidate; /* Every token that outranks the cut is exact. */
    Seed list[MOST_LISTED];
    Goal goal = NAME(goal_to_beat)(search, score, base, cut.logit);
    for (int64_t tile = 0, tiles = search->job->padded / TILE; tile < tiles;) {
        int64_t count = NAME(tighten)(search, goal, list, NAME(collect)(search, goal, &tile, tiles, list));
        for (int64_t one = 0; one < count; one++) {
            if (!may_meet(goal, search->bounds[list[one].row], list[one].value)) continue;
            Exact token = NAME(make_exact)(search, list[one].row, list[least(one + NEAR, count - 1)].row);
            if (search->is_broken) return token;
            double its_score = NAME(score_of)(search, token, base);
            if (!NAME(outranks)(token, cut) || !(its_score > score)) continue;
            candidate = token, score = its_score;
            goal = NAME(goal_to_beat)(search, score, base, cut.logit);
        }
    }
    return candidate;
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
    /* Together, the loose bounds of the first plane would outweigh the true mass. Tighten the heaviest. */
    Goal near = goal_of(0, fmaxf(floor, search->depth - first_margin_of(search, search->best.row) / 2));
    NAME(tighten_tiles)(search, near, 0, search->job->padded / TILE);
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

INLINE int NAME(needs_best)(Sampling sampling) {
    return sampling.temperature == 0 || sampling.top_k || sampling.top_p < 1 || sampling.min_p;
}

static TARGET void NAME(find_seeds)(const Search *search, Slot *slot) {
    slot->seeds[0] = NAME(find_seed)(search, 0);
    slot->seeds[1] = search->highest_keys ? NAME(find_seed)(search, 1) : -1;
}

/* With more threads than states, the next two stages let all threads read the second plane for the search. `set_goals`
 * has a task for each state, and derives the search's goals from the seeds' exact logits.
 */
static TARGET void NAME(set_goals)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    for (int64_t state; (state = take_task(job)) < job->batch;) {
        Search search = NAME(new_search)(job, state);
        Slot *slot = job->slots + state;
        NAME(find_seeds)(&search, slot);
        slot->goals[0] = slot->goals[1] = goal_of(0, INFINITY);
        Exact seeds[2];
        for (int one = 0; one < 2; one++) {
            int32_t row = slot->seeds[one] < 0 ? slot->seeds[0] : slot->seeds[one];
            seeds[one] = (Exact){row < 0 ? NAN : NAME(logit_of)(&search, row, row), row};
        }
        if (!isfinite(seeds[0].logit) || !isfinite(seeds[1].logit)) continue;
        search.best = seeds[seeds[1].logit > seeds[0].logit];
        if (NAME(needs_best)(search.sampling)) slot->goals[0] = goal_of(0, search.best.logit);
        if (search.sampling.temperature == 0) continue;
        float base = search.best.logit;
        double score = fmax(NAME(score_of)(&search, seeds[0], base), NAME(score_of)(&search, seeds[1], base));
        slot->goals[1] = NAME(goal_to_beat)(&search, score, base, NAME(min_p_floor)(&search));
    }
}

/* A stage with one task for each part of each state's rows. It tightens the bounds that may meet the goals. */
static TARGET void NAME(tighten_parts)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    int64_t tiles = job->padded / TILE, size = 4 * BLOCK / TILE;
    for (int64_t task, tile; (tile = size * ((task = take_task(job)) / job->batch)) < tiles;) {
        Search search = NAME(new_search)(job, task % job->batch);
        for (int one = 0; one < 2; one++)
            NAME(tighten_tiles)(&search, job->slots[search.state].goals[one], tile, least(tile + size, tiles));
    }
}

static TARGET Exact NAME(draw_state)(Search *search, Slot *slot) {
    const Sampling *sampling = &search->sampling;
    if (!has_spare_threads(search->job)) NAME(find_seeds)(search, slot);
    for (int one = 0; one < 2; one++) {
        int32_t row = slot->seeds[one];
        if (row >= 0 && search->bounds[row] > -INFINITY) NAME(make_exact)(search, row, row);
    }
    if (search->is_broken) return search->best;
    search->depth = INFINITY;
    if (NAME(needs_best)(*sampling) || search->best.logit == -INFINITY)
        NAME(rescore_above)(search, search->best.logit, 1);
    if (sampling->temperature == 0 || search->is_broken || search->best.logit == -INFINITY) return search->best;

    int has_rank_cut_off = sampling->top_k || sampling->top_p < 1;
    Exact cut = {NAME(min_p_floor)(search), -1};
    for (;;) {
        Exact candidate = NAME(find_candidate)(search, cut);
        if (!has_rank_cut_off || search->is_broken || candidate.logit == -INFINITY) return candidate;
        if (NAME(is_kept)(search, candidate)) return candidate;
        float floor = NAME(top_k_floor)(search);
        cut = candidate.logit < floor ? (Exact){floor, -1} : candidate;
    }
}

/* A stage with one task for each state. */
static TARGET void NAME(draw_states)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    Exact *exact = malloc(job->count * (sizeof(Exact) + sizeof(Seed))); /* Few of its pages are ever touched. */
    for (int64_t state; (state = take_task(job)) < job->batch;) {
        Search search = NAME(new_search)(job, state);
        search.exact = exact, search.top = (Seed *)(exact + job->count);
        Exact token = exact ? NAME(draw_state)(&search, job->slots + state) : search.best;
        job->tokens[state] = search.is_broken || token.logit == -INFINITY ? NO_TOKEN : token.row;
        job->token_logits[state] = token.logit;
        job->rescored[state] = search.rescored;
    }
    free(exact);
}
