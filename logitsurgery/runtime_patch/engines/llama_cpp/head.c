#include "head.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* These constants repeat those in kernels/interface.py. */
#define SIGMAS 6.0
#define ROUNDING 1e-5
enum { LEAST_SEEDS = 8 };
enum { CACHE_LINE = 64, LARGEST_GROUP = 32 };

/* The kernel's parallel-for callback has no user argument, so its runner and back end are thread-local. */
static _Thread_local struct {
    Runner *runner;
    void *backend;
} threads;

/* Points each buffer of `postponed` into `postponed->memory`. Returns the buffers' total size in bytes. */
static size_t divide_memory(Postponed *postponed, const Job *job) {
    int64_t vocab = job->count, padded = job->padded, width = job->hidden_size;
    size_t used = 0;
#define PART(member, count)                                                                                            \
    postponed->member = (void *)((uintptr_t)postponed->memory + used);                                                 \
    used += ((count) * sizeof *postponed->member + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE
    PART(states, MOST_STATES * width);
    PART(rounded, 4 * width);
    PART(widened, MOST_STATES * width);
    PART(estimates, MOST_STATES * padded);
    PART(workspaces, MOST_STATES * logitsurgery_workspace_bytes(job->padded, job->rest_size));
    PART(dense, MOST_STATES * vocab);
    PART(marked_rows, padded / 64);
    PART(gathered, GATHERED * 4 * width);
    PART(products, GATHERED);
    PART(shortlist.tokens, vocab);
    PART(shortlist.logits, vocab);
    PART(blank_row, vocab);
    PART(probe, vocab);
    PART(candidates, 2 * vocab);
    PART(of_row, vocab);
    PART(of_stock, 2 * vocab);
    return used;
}

bool make_room(Postponed *postponed, const Head *head) {
    int64_t vocab = head->job.count, width = head->job.hidden_size;
    if (postponed->vocab) return vocab == postponed->vocab && width == postponed->width;
    if (!postponed->runner.arena && !open_runner(&postponed->runner)) return false;
    /* The pages of states that no step reaches are never touched, and so take no memory. */
    postponed->memory = aligned_alloc(CACHE_LINE, divide_memory(postponed, &head->job));
    if (!postponed->memory) return false;
    divide_memory(postponed, &head->job);
    /* Biases and penalties are detected by their effect on this placeholder logit. The value is tiny, so no sum of
     * ordinary values restores it, and differs between runs, so no request can be crafted to restore it.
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

static void run_or_stop(Postponed *postponed, const Step *step, int nodes, Tensor *weight, int first, int count,
                        float *to) {
    if (!run_head(&postponed->runner, &step->nodes, nodes, weight, postponed->states + first * postponed->width, count,
                  to))
        return;
    /* The decode has already returned, and the functions that read logits can't report an error. */
    log_line("ggml could not compute the head of %s.", name_of(step->head));
    abort();
}

const float *compute_dense(Postponed *postponed, int state) {
    Step *step = step_of(postponed, state);
    if (!step->has_dense_logits) {
        double start = seconds_now();
        float *logits = postponed->dense + step->first * postponed->vocab;
        run_or_stop(postponed, step, step->nodes.count, step->nodes.nodes[0].src[0], step->first, step->count, logits);
        step->dense_seconds = seconds_now() - start;
    }
    step->has_dense_logits = true;
    return postponed->dense + state * postponed->vocab;
}

const float *dense_logits(Postponed *postponed, int state, Reason reason) {
    Step *step = step_of(postponed, state);
    if (!step->reason) step->reason = reason;
    return compute_dense(postponed, state);
}

void time_steps(Postponed *postponed) {
    for (Step *step = postponed->steps; step < postponed->steps + postponed->step_count; step++) {
        if (step->reason || !step->is_estimated || !is_running(postponed->races + step->count)) continue;
        compute_dense(postponed, step->first);
        add_round(postponed->races + step->count, step->screen_seconds, step->dense_seconds);
    }
}

/* Each worker takes tasks until none is left, so the number of threads does not matter. */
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
    job.workspace = postponed->workspaces + first * logitsurgery_workspace_bytes(job.padded, job.rest_size);
    return job;
}

/* ggml rounds a state before its product, so the estimates and their bounds are for the rounded state too. */
static bool estimate(Postponed *postponed, Step *step) {
    int64_t width = postponed->width;
    for (int state = step->first; state < step->first + step->count; state++) {
        float *values = memcpy(postponed->widened + state * width, postponed->states + state * width, 4 * width);
        if (!step->head->round_state) continue;
        step->head->round_state(values, postponed->rounded, width);
        step->head->expand_state(postponed->rounded, values, width);
    }
    Job job = job_for(postponed, step, step->first, step->count);
    return step->is_estimated = !logitsurgery_estimate(&job);
}

typedef struct {
    Postponed *postponed;
    const Step *step;
    int state;
} Rescoring;

/* Gathers the groups that hold `rows` into a small weight matrix, and runs llama.cpp's own head nodes on it. */
static void run_on_rows(const Rescoring *job, int nodes, const int32_t *rows, int64_t count, float *values) {
    const Head *head = job->step->head;
    const char *weights = head->weight->data;
    char *gathered = job->postponed->gathered;
    for (int64_t done = 0, end; done < count; done = end) {
        int32_t places[GATHERED], groups = 0;
        for (end = done; end < count && end - done < GATHERED && groups < GATHERED / head->group; end++) {
            const char *next = weights + rows[end + 1 < count ? end + 1 : end] / head->group * head->group_bytes;
            for (size_t at = 0; at < head->weight->nb[1]; at += CACHE_LINE) __builtin_prefetch(next + at);
            int32_t group = rows[end] / head->group;
            if (end == done || group != rows[end - 1] / head->group)
                memcpy(gathered + groups++ * head->group_bytes, weights + group * head->group_bytes, head->group_bytes);
            places[end - done] = (groups - 1) * head->group + rows[end] % head->group;
        }
        /* Pad to whole tiles, since a ggml kernel may compute a partial tile differently. */
        for (; groups * head->group % LARGEST_GROUP; groups++)
            memcpy(gathered + groups * head->group_bytes, gathered, head->group_bytes);
        Tensor some = *head->weight;
        some.data = gathered;
        some.ne[1] = groups * head->group;
        some.nb[2] = some.nb[3] = some.ne[1] * some.nb[1];
        run_or_stop(job->postponed, job->step, nodes, &some, job->state, 1, job->postponed->products);
        for (int64_t at = done; at < end; at++) values[at] = job->postponed->products[places[at - done]];
    }
}

static void products_of(void *job, const int32_t *rows, int64_t count, float *products) {
    run_on_rows(job, 1, rows, count, products);
}

static Reason rescore(Postponed *postponed, const Step *step, int state, int top_k, float gap, const float *probe) {
    Job job = job_for(postponed, step, state, 1);
    int32_t rescored;
    Rescoring rescoring = {postponed, step, state};
    job.row_products = products_of;
    job.row_products_argument = &rescoring;
    job.samplings = &(Sampling){.top_k = top_k, .probe_row = probe ? 0 : -1};
    job.probe = probe;
    job.gap = gap;
    job.seeds = !gap && 2 * top_k > LEAST_SEEDS ? 2 * top_k : LEAST_SEEDS;
    job.sigmas = SIGMAS * SIGMAS_FOR_EACH_PLANE;
    job.rounding = ROUNDING;
    job.logit_scale = step->nodes.scale;
    job.cap = step->nodes.cap;
    job.rescored = &rescored;
    job.marked_rows = postponed->marked_rows;
    if (logitsurgery_certify(&job)) return ERROR;

    Shortlist *list = &postponed->shortlist;
    list->count = 0;
    for (int64_t word = 0; word < job.padded / 64; word++)
        for (uint64_t bits = job.marked_rows[word]; bits; bits &= bits - 1)
            list->tokens[list->count++] = 64 * word + __builtin_ctzll(bits);
    run_on_rows(&rescoring, step->nodes.count, list->tokens, list->count, list->logits);
    for (int64_t at = 0; at < list->count; at++)
        if (!isfinite(list->logits[at])) return TIE;
    return list->count ? SCREENED : TIE; /* The kernel rescores nothing for a state that is zero or not finite. */
}

/* Whether the shortlist's logits match the dense ones, and the shortlist has every token that `certify` promises. */
static bool passes_audit(Postponed *postponed, Step *step, int state, int top_k, float gap, const float *probe) {
    const float *dense = compute_dense(postponed, state);
    const Shortlist *list = &postponed->shortlist;
    float largest = 0, best = -INFINITY, best_left_out = -INFINITY;
    for (int64_t token = 0; token < postponed->vocab; token++) {
        largest = fmaxf(largest, fabsf(dense[token]));
        if (postponed->marked_rows[token / 64] >> token % 64 & 1) continue;
        if (!probe || probe[token] == PROBE) best_left_out = fmaxf(best_left_out, dense[token]);
        else if (probe[token] != -INFINITY) return false;
    }
    /* With several states the dense product may use another kernel, which adds in another order. */
    float slack = step->count > 1 ? 2e-5f * largest : 0;
    int64_t better = 0;
    for (int64_t at = 0; at < list->count; at++) {
        int32_t token = list->tokens[at];
        if (!(fabsf(list->logits[at] - dense[token]) <= slack)) return false;
        if (probe && probe[token] != PROBE) continue;
        better += dense[token] + slack > best_left_out;
        best = fmaxf(best, dense[token]);
    }
    return (gap ? best_left_out <= best - gap + slack : better >= top_k) || best_left_out == -INFINITY;
}

Reason certify(Postponed *postponed, int state, int top_k, float gap, const float *probe) {
    Step *step = step_of(postponed, state);
    if (step->reason) return step->reason; /* An earlier reader already had the dense logits computed. */
    double start = seconds_now();
    if (!step->is_estimated && !estimate(postponed, step)) return ERROR;
    Reason reason = rescore(postponed, step, state, top_k, gap, probe);
    step->screen_seconds += seconds_now() - start;
    if (reason) return reason;
    /* The first state is always audited. That tests this file's assumptions against the loaded build of ggml. */
    postponed->audit_credit += postponed->audit_share;
    if (postponed->counts.audits && postponed->audit_credit < 1) return SCREENED;
    postponed->audit_credit = fmax(0, postponed->audit_credit - 1);
    bool is_right = passes_audit(postponed, step, state, top_k, gap, probe);
    count_audit(&postponed->counts, is_right, postponed->shortlist.count);
    postponed->has_mismatched |= !is_right;
    return is_right ? SCREENED : MISMATCH;
}

int best_logits(const float *logits, int64_t count, int top_k, float best[LARGEST_TOP_K + 1]) {
    int found = 0;
    for (int64_t at = 0; at < count; at++) {
        if (isnan(logits[at])) return -1;
        if (logits[at] <= (found > top_k ? best[top_k] : -INFINITY)) continue;
        int place = found > top_k ? top_k : found++;
        for (; place > 0 && best[place - 1] < logits[at]; place--) best[place] = best[place - 1];
        best[place] = logits[at];
    }
    return found;
}

/* llama.cpp's sort is not stable, so where two logits tie, their order depends on logits that a shortlist lacks. */
bool has_clear_order(const float *logits, int64_t count, int top_k) {
    float best[LARGEST_TOP_K + 1];
    int found = best_logits(logits, count, top_k, best);
    for (int place = 1; place < found; place++)
        if (best[place] == best[place - 1]) return false;
    return found >= 0;
}
