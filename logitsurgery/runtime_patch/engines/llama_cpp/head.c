#include "head.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* These repeat kernels/interface.py. */
#define SIGMAS 6.0
#define ROUNDING 1e-5
enum { LEAST_SEEDS = 8 };
enum { Q8_0_BLOCK = 32, Q8_K_BLOCK = 256, CACHE_LINE = 64 };

/* The kernel's parallel-for takes no argument of ours. */
static _Thread_local struct {
    Runner *runner;
    void *backend;
} threads;

/* Hands out the parts of `postponed->memory`. Returns the bytes that they take together. */
static size_t divide_memory(Postponed *postponed, int64_t vocab, int64_t padded, int64_t width) {
    size_t used = 0;
#define PART(member, count)                                                                                            \
    postponed->member = (void *)((uintptr_t)postponed->memory + used);                                                 \
    used += ((count) * sizeof *postponed->member + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE
    PART(states, MOST_STATES * width);
    PART(rounded, MOST_STATES * 4 * width);
    PART(widened, MOST_STATES * width);
    PART(estimates, MOST_STATES * padded);
    PART(lengths, MOST_STATES * 2);
    PART(dense, MOST_STATES * vocab);
    PART(spare[0], padded);
    PART(spare[1], padded);
    PART(exact_rows, padded / 64);
    PART(shortlist.tokens, vocab);
    PART(shortlist.logits, vocab);
    PART(blank_row, vocab);
    PART(probe, vocab);
    PART(candidates, 2 * vocab);
    return used;
}

bool make_room(Postponed *postponed, const Head *head) {
    int64_t vocab = head->job.count, padded = head->job.padded, width = head->job.hidden_size;
    if (postponed->vocab) return vocab == postponed->vocab && width == postponed->width;
    if (!postponed->runner.arena && !open_runner(&postponed->runner)) return false;
    /* The pages of states that no step reaches are never touched, and so take no memory. */
    postponed->memory = aligned_alloc(CACHE_LINE, divide_memory(postponed, vocab, padded, width));
    if (!postponed->memory) return false;
    divide_memory(postponed, vocab, padded, width);
    /* Edits are found by their effect on this value. It is tiny, so that no sum of ordinary ones can give it back, and
     * it varies from run to run, so that no request can be made to.
     */
    float blank = 1e-30f * (1 + clock() % 1000003 / 1000003.f);
    for (int64_t token = 0; token < vocab; token++) postponed->blank_row[token] = blank;
    postponed->vocab = vocab;
    postponed->width = width;
    return true;
}

void free_room(Postponed *postponed) {
    close_runner(&postponed->runner);
    free(postponed->memory);
}

Step *postpone(Postponed *postponed, Head *head, const GraphEnd *end) {
    Step *step = postponed->steps + postponed->step_count++;
    *step = (Step){.head = head, .nodes = end->head, .first = postponed->state_count, .count = end->logits->ne[1]};
    const Tensor *states = end->nodes[0]->src[1];
    memcpy(postponed->states + step->first * postponed->width, states->data, step->count * states->nb[1]);
    postponed->state_count += step->count;
    return step;
}

void retire_steps(Postponed *postponed) {
    for (int step = 0; step < postponed->step_count; step++)
        count_step(&postponed->counts, postponed->steps[step].reason);
    postponed->step_count = postponed->state_count = 0;
}

static Step *step_of(Postponed *postponed, int state) {
    Step *step = postponed->steps;
    while (state >= step->first + step->count) step++;
    return step;
}

static const float *compute_dense(Postponed *postponed, Step *step, int state) {
    float *states = postponed->states + step->first * postponed->width;
    float *logits = postponed->dense + step->first * postponed->vocab;
    if (!step->has_dense_logits && run_dense_head(&postponed->runner, &step->nodes, states, logits)) {
        /* The decode that would have failed has already returned, and a reader has no way to fail. */
        log_line("ggml could not compute the head of %s.", name_of(step->head));
        abort();
    }
    step->has_dense_logits = true;
    return postponed->dense + state * postponed->vocab;
}

const float *dense_logits(Postponed *postponed, int state, Reason reason) {
    Step *step = step_of(postponed, state);
    if (!step->reason) step->reason = reason;
    return compute_dense(postponed, step, state);
}

/* Every block of a quantized state starts with its scale, and goes on with its 8-bit codes. */
static void widen(int32_t type, const char *rounded, float *values, int64_t count) {
    if (type == TYPE_F32) return (void)memcpy(values, rounded, count * sizeof *values);
    if (type == TYPE_F16) return api.ggml_fp16_to_fp32_row(rounded, values, count);
    if (type == TYPE_BF16) return api.ggml_bf16_to_fp32_row(rounded, values, count);
    int block = type == TYPE_Q8_K ? Q8_K_BLOCK : Q8_0_BLOCK;
    for (int64_t start = 0; start < count; start += block, rounded += api.ggml_row_size(type, block)) {
        float scale;
        if (type == TYPE_Q8_K) memcpy(&scale, rounded, sizeof scale);
        else api.ggml_fp16_to_fp32_row(rounded, &scale, 1);
        const int8_t *codes = (const int8_t *)rounded + (type == TYPE_Q8_K ? 4 : 2);
        for (int at = 0; at < block; at++) values[start + at] = scale * codes[at];
    }
}

/* Each worker draws tasks until none is left, so the number of threads does not matter. */
static int32_t parallel_for(int64_t begin, int64_t end, int64_t grain, Worker worker, void *job) {
    if (end - begin > 1) return run_on_all_threads(threads.runner, threads.backend, worker, job);
    worker(begin, end, job);
    return 0;
}

static Job job_for(Postponed *postponed, const Step *step, int first, int count) {
    threads.runner = &postponed->runner;
    threads.backend = step->nodes.backend;
    Job job = step->head->job;
    job.parallel_for = parallel_for;
    job.threads = 2; /* Any number above 1 stands for all of ggml's threads. */
    job.batch = count;
    job.states = postponed->widened + first * postponed->width;
    job.states_dtype = job.rows_dtype = job.logits_dtype = FLOAT32;
    job.values = postponed->estimates + first * job.padded;
    job.lengths = postponed->lengths + 2 * first;
    return job;
}

/* ggml rounds a state before its product, so the estimates and their bounds are for the rounded state too. */
static bool estimate(Postponed *postponed, Step *step) {
    int64_t width = postponed->width;
    for (int state = step->first; state < step->first + step->count; state++) {
        char *rounded = postponed->rounded + state * 4 * width;
        const float *values = postponed->states + state * width;
        if (step->head->traits->vec_dot_type == TYPE_F32) memcpy(rounded, values, width * sizeof *values);
        else step->head->state_traits->from_float(values, rounded, width);
        widen(step->head->traits->vec_dot_type, rounded, postponed->widened + state * width, width);
    }
    Job job = job_for(postponed, step, step->first, step->count);
    return step->is_estimated = !logitsurgery_estimate(&job);
}

typedef struct {
    const Head *head;
    const char *rounded_state;
} Factors;

static float ggml_product(const void *argument, int64_t state, int64_t row, int64_t next_row) {
    const Factors *factors = argument;
    const Tensor *weight = factors->head->weight;
    const char *rows = weight->data;
    for (size_t at = 0; at < weight->nb[1]; at += CACHE_LINE) __builtin_prefetch(rows + next_row * weight->nb[1] + at);
    float product;
    factors->head->traits->vec_dot(weight->ne[0], &product, 0, rows + row * weight->nb[1], 0, factors->rounded_state, 0,
                                   1);
    return product;
}

static Reason rescore(Postponed *postponed, const Step *step, int state, int top_k, const float *probe) {
    Job job = job_for(postponed, step, state, 1);
    int32_t rescored;
    /* The kernel overwrites its estimates, and a grammar may ask for the same state twice. */
    job.values = memcpy(postponed->spare[0], job.values, job.padded * sizeof(float));
    job.logits = postponed->spare[1];
    job.logits_stride = job.count;
    job.row_product = ggml_product;
    job.row_product_argument = &(Factors){step->head, postponed->rounded + state * 4 * postponed->width};
    job.samplings = &(Sampling){.top_k = top_k, .probe_row = probe ? 0 : -1};
    job.probe = probe;
    job.seeds = 2 * top_k > LEAST_SEEDS ? 2 * top_k : LEAST_SEEDS;
    job.sigmas = SIGMAS;
    job.rounding = ROUNDING;
    job.logit_scale = step->nodes.scale;
    job.cap = step->nodes.cap;
    job.rescored = &rescored;
    job.exact_rows = postponed->exact_rows;
    if (logitsurgery_certify(&job)) return ERROR;

    Shortlist *list = &postponed->shortlist;
    list->count = 0;
    for (int64_t word = 0; word < job.padded / 64; word++)
        for (uint64_t bits = job.exact_rows[word]; bits; bits &= bits - 1) {
            int32_t token = 64 * word + __builtin_ctzll(bits);
            if (!isfinite(postponed->spare[1][token])) return TIE;
            list->tokens[list->count] = token;
            list->logits[list->count++] = postponed->spare[1][token];
        }
    finish_logits(&step->nodes, list->logits, list->count);
    return list->count ? SCREENED : TIE; /* The kernel rescores nothing for a state that is zero or not finite. */
}

/* Whether the shortlist has stock's logits, and `top_k` tokens that beat every unchanged token that it lacks. */
static bool passes_audit(Postponed *postponed, Step *step, int state, int top_k, const float *probe) {
    const float *dense = compute_dense(postponed, step, state);
    const Shortlist *list = &postponed->shortlist;
    float largest = 0, best_left_out = -INFINITY;
    for (int64_t token = 0; token < postponed->vocab; token++) {
        largest = fmaxf(largest, fabsf(dense[token]));
        if (postponed->exact_rows[token / 64] >> token % 64 & 1) continue;
        if (!probe || probe[token] == PROBE) best_left_out = fmaxf(best_left_out, dense[token]);
        else if (probe[token] != -INFINITY) return false;
    }
    /* With several states stock may use another kernel, which adds in another order. */
    float slack = step->count > 1 ? 2e-5f * largest : 0;
    int64_t better = 0;
    for (int64_t at = 0; at < list->count; at++) {
        int32_t token = list->tokens[at];
        if (!(fabsf(list->logits[at] - dense[token]) <= slack)) return false;
        better += (!probe || probe[token] == PROBE) && dense[token] + slack > best_left_out;
    }
    return better >= top_k || best_left_out == -INFINITY;
}

Reason certify(Postponed *postponed, int state, int top_k, const float *probe) {
    Step *step = step_of(postponed, state);
    if (step->reason) return step->reason; /* Another reader has already paid for every row. */
    if (!step->is_estimated && !estimate(postponed, step)) return ERROR;
    Reason reason = rescore(postponed, step, state, top_k, probe);
    if (reason) return reason;
    /* The first state is always audited. That holds this build of ggml to what the code above assumes of it. */
    postponed->audit_credit += postponed->audit_share;
    if (postponed->counts.audits && postponed->audit_credit < 1) return SCREENED;
    postponed->audit_credit = fmax(0, postponed->audit_credit - 1);
    bool is_right = passes_audit(postponed, step, state, top_k, probe);
    count_audit(&postponed->counts, is_right, postponed->shortlist.count);
    postponed->has_mismatched |= !is_right;
    return is_right ? SCREENED : MISMATCH;
}

/* llama.cpp's sort is not stable, so where two logits tie, their order depends on logits that a shortlist lacks. */
bool has_clear_order(const float *logits, int64_t count, int top_k) {
    float best[LARGEST_TOP_K + 1];
    int found = 0;
    for (int64_t at = 0; at < count; at++) {
        if (isnan(logits[at])) return false;
        if (logits[at] <= (found > top_k ? best[top_k] : -INFINITY)) continue;
        int place = found > top_k ? top_k : found++;
        for (; place > 0 && best[place - 1] < logits[at]; place--) best[place] = best[place - 1];
        best[place] = logits[at];
    }
    for (int place = 1; place < found; place++)
        if (best[place] == best[place - 1]) return false;
    return true;
}
