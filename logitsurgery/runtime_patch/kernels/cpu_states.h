/* Makes a state ready to be multiplied with the planes. cpu.c includes this file once for each instruction set. */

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

/* Splits a state: the rotated residual goes to `moved`, and the lead to the summary. Returns the lead's norm. */
static TARGET float NAME(move_state)(const Job *job, int64_t state, float *moved) {
    int64_t size = job->rest_size, height = size / SIDE;
    const float *values = job->wide_states + state * job->hidden_size;
    Summary *summary = summary_of(job, state);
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

/* The quantization step: the least at which no byte of table entries, and no sum of those bytes, can overflow. */
static TARGET float NAME(choose_step)(const float *moved, int64_t size) {
    float step = 0, total = 0;
    for (int64_t start = 0; start < size; start += SUMMED) {
        Floats sizes = {0};
        for (int64_t at = start; at < start + SUMMED; at += LANES)
            sizes += (Floats)((Ints)NAME(load)(moved, at, FLOAT32) & INT32_MAX);
        /* Rounding can add half a step for each column. */
        float part = NAME(sum)(sizes) * (1.f / (254 - SUMMED / 2));
        step = part > step ? part : step;
        total += part;
    }
    for (int64_t at = 0; at < size; at++) step = fabsf(moved[at]) > 127 * step ? fabsf(moved[at]) / 127 : step;
    float for_total = total * ((254.f - SUMMED / 2) / (65000 - size / 2));
    return for_total <= step ? step : for_total; /* A NaN in the state gives NaN. */
}

/* Entry n of a table adds up the codes of those of its four columns whose bit is set in n, less the least such sum. */
static TARGET void NAME(fill_tables)(const int8_t *codes, int64_t size, uint8_t *tables) {
    typedef int8_t Table __attribute__((vector_size(16), aligned(1), may_alias));
    const Table numbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (int64_t start = 0; start < size; start += 4) {
        Table table = {0};
        for (int bit = 0; bit < 4; bit++) {
            int8_t code = codes[start + bit], lowest = code < 0 ? code : 0;
            table += (((numbers & (int8_t)(1 << bit)) != 0) & code) - lowest;
        }
        *(Table *)(tables + 4 * start) = table;
    }
}

/* Quantizes a state's residual, and stores the codes in the workspace, as tables and in the second plane's order. */
static TARGET void NAME(round_state)(const Job *job, int64_t state, float *moved) {
    Summary *summary = summary_of(job, state);
    int64_t size = job->rest_size;
    float step = summary->step = NAME(choose_step)(moved, size);
    Floats sum = {0}, sizes = {0}, squares = {0}, lost = {0};
    for (int64_t at = 0; at < size; at += LANES) {
        Floats steps = NAME(clamp)(NAME(load)(moved, at, FLOAT32) / step, -127, 127);
        steps = NAME(pick)(steps == steps, steps, (Floats){0});
        Floats codes = *(Floats *)(moved + at) = NAME(to_floats)(NAME(nearest)(steps));
        sum += codes, sizes += (Floats)((Ints)codes & INT32_MAX);
        squares += codes * codes, lost += (steps - codes) * (steps - codes);
    }
    summary->half_sum = NAME(sum)(sum) / 2;
    summary->middle = NAME(sum)(sizes) / 2;
    /* The rows' errors allow for a relative rounding loss of STATE_ROUNDING. A larger loss inflates the norm. */
    summary->length = step * fmaxf(sqrtf(NAME(sum)(squares)), sqrtf(NAME(sum)(lost)) / STATE_ROUNDING);

    int8_t *restrict codes = (int8_t *)(moved + size), *in_eighths = codes_of(job, state);
    for (int64_t at = 0; at < size; at++) codes[at] = moved[at];
    NAME(fill_tables)(codes, size, tables_of(job, state));
    memset(in_eighths, 0, 8 * eighth_of(size));
    for (int bit = 0; bit < 8; bit++) memcpy(in_eighths + bit * eighth_of(size), codes + bit * size / 8, size / 8);
}

/* A stage with one task for each state. */
static TARGET void NAME(move_states)(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    for (int64_t state; (state = take_task(job)) < job->batch;) {
        float *moved = job->moved + 2 * state * job->rest_size;
        NAME(widen_state)(job, state);
        summary_of(job, state)->lead_length = NAME(move_state)(job, state, moved);
        NAME(round_state)(job, state, moved);
        NAME(pair_state)(job, state);
    }
}
