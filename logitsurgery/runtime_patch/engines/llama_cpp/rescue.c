#define _GNU_SOURCE
#include "rescue.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hooks.h"
#include "models.h"
#include "probation.h"

enum { MOST_HEADS = 8 }; /* An MTP context may have a head for each of its layers. */
enum { NOT_POSTPONED = -1 };

/* llama.cpp copies and reorders rows of logits, so a postponed row carries the identity of its state. The row is all
 * NaN. The first NaN's bits are TAG, and the second NaN's payload is the state's serial number.
 */
enum { QUIET_NAN = 0x7FC00000, TAG = QUIET_NAN | 0x15C4EE, SERIALS = 1 << 22 };

typedef struct Context {
    void *handle;
    Head *heads[MOST_HEADS];
    Postponed postponed;
    Probation probation;
    uint32_t first_serial;
    int64_t rows;         /* Rows of logits in the latest decode. */
    bool is_new_decode;   /* No graph of the running decode has given logits yet. */
    /* A step is postponed only if the screen could have served all readers of the step before. */
    Reason forecast;
    Reason latest_readers;
    bool has_readers;
    bool has_met_sampler; /* A sampler has been followed from `llama_get_logits_ith` to its chain. */
    bool is_read_directly; /* A Python program has a pointer to the logits, which it may read after any decode. */
    pthread_mutex_t readers; /* Several threads may sample the rows of one decode. */
    struct Context *next;
} Context;

/* A call of `common_sampler_sample`, which reads one row, applies any masks to it, and then applies its chain. */
typedef struct {
    Context *context;
    bool awaits_chain; /* The call has read the row, and has not yet applied its chain. */
    int state;         /* The postponed state whose row was replaced by the blank row, or NOT_POSTPONED. */
    bool is_masked;
} Sampler;

static Settings settings;
static bool is_hooked; /* Until every hook is in place, a reader could bypass the hooks. */
static Context *contexts;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local Context *decoding;
static _Thread_local Sampler sampling;
static _Thread_local const float *lent_row; /* The row that `llama_sampler_sample` is reading. */

/* These cleanup functions also run when a C++ exception passes through a hook. */
static void leave_decode(Context **context) { decoding = NULL; }
static void leave_sampler(Context **context) { sampling = (Sampler){0}; }

static void unlock_readers(Context **context) { pthread_mutex_unlock(&(*context)->readers); }

/* Until the end of the block, no other thread reads this context's logits. */
#define LOCK_READERS(context)                                                                                          \
    pthread_mutex_lock(&context->readers);                                                                             \
    __attribute__((cleanup(unlock_readers))) Context *locked = context

/* Call with the lock held. */
static Context **link_to(void *handle) {
    Context **link = &contexts;
    while (*link && (*link)->handle != handle) link = &(*link)->next;
    return link;
}

static Context *context_of(void *handle, bool may_add) {
    pthread_mutex_lock(&lock);
    Context **link = link_to(handle);
    if (!*link && may_add && (*link = calloc(1, sizeof **link))) {
        (*link)->handle = handle;
        (*link)->forecast = FIRST_STEP;
        (*link)->readers = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
        (*link)->postponed.audit_share = settings.audit;
    }
    Context *context = *link;
    pthread_mutex_unlock(&lock);
    return context;
}

static Head *head_of(Context *context, const HeadNodes *nodes) {
    const Tensor *weight = nodes->nodes[0].src[0];
    for (Head **head = context->heads; head < context->heads + MOST_HEADS; head++) {
        if (!*head && (*head = open_head(api.llama_get_model(context->handle), weight, nodes->backend, &settings)))
            snprintf(context->postponed.counts.name, sizeof context->postponed.counts.name, "%s", name_of(*head));
        if (!*head || (*head)->weight == weight) return *head;
    }
    return NULL;
}

static void note_reader(Context *context, Reason reason) {
    context->has_readers = true;
    if (reason) context->latest_readers = reason;
    if (reason == CALLER && !api.common_sampler_sample) context->is_read_directly = true;
}

/* A decode that fails before its first logits leaves the previous logits readable, so they are dropped only here. */
static void start_decode(Context *context) {
    context->is_new_decode = false;
    context->first_serial = (context->first_serial + context->postponed.state_count) % SERIALS;
    context->rows = 0;
    if (settings.is_timed) time_steps(&context->postponed);
    retire_steps(&context->postponed);
    if (context->has_readers) context->forecast = context->latest_readers;
    context->has_readers = false;
    context->latest_readers = SCREENED;
}

/* Whether a graph whose head has a known form can be postponed. */
static Reason judge_step(Context *context, const GraphEnd *end, Head **head) {
    Postponed *postponed = &context->postponed;
    int32_t vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(api.llama_get_model(context->handle)));
    if (end->logits->ne[0] != vocab) return GRAPH;
    /* This comes first, because llama.cpp may multiply a large batch on another device than a small one. */
    if (postponed->state_count + end->logits->ne[1] > settings.max_states) return BATCH;
    if (!(*head = head_of(context, &end->head))) return ERROR;
    if (!has_screen(*head)) return NO_SCREEN;
    if (strcmp(api.ggml_backend_name(end->head.backend), "CPU")) return BATCH;
    if (postponed->has_mismatched) return MISMATCH;
    if (context->is_read_directly) return CALLER;
    if (context->forecast) return context->forecast;
    if (sits_out(postponed->races + end->logits->ne[1])) return SLOWER;
    return make_room(postponed, *head) ? SCREENED : ERROR;
}

/* For samplers in the graph: the logits of a shortlist, and -inf for every other token. */
static void write_top_k(Postponed *postponed, int state, int top_k, float *row) {
    const Shortlist *list = &postponed->shortlist;
    Reason reason = certify(postponed, state, top_k, 0, NULL);
    if (!reason && !has_clear_order(list->logits, list->count, top_k)) reason = TIE;
    if (reason) {
        memcpy(row, dense_logits(postponed, state, reason), postponed->vocab * sizeof(float));
        return;
    }
    for (int64_t token = 0; token < postponed->vocab; token++) row[token] = -INFINITY;
    for (int64_t at = 0; at < list->count; at++) row[list->tokens[at]] = list->logits[at];
}

static void write_tag(const Context *context, int state, float *row) {
    uint32_t words[2] = {TAG, QUIET_NAN | (context->first_serial + state) % SERIALS};
    memset(row, 0xFF, context->postponed.vocab * sizeof(float));
    memcpy(row, words, sizeof words);
}

static int state_in(const Context *context, const float *row) {
    uint32_t words[2] = {0};
    if (row && context->postponed.state_count) memcpy(words, row, sizeof words);
    uint32_t state = (words[1] - context->first_serial) % SERIALS;
    return words[0] == TAG && state < (uint32_t)context->postponed.state_count ? (int)state : NOT_POSTPONED;
}

static int compute_without_head(Context *context, void *scheduler, void *graph, const GraphEnd *end, Head *head) {
    Postponed *postponed = &context->postponed;
    int status = compute_body(scheduler, graph, end);
    if (status) return status;
    const Step *step = postpone(postponed, head, end);
    float *rows = end->logits->data;
    for (int at = 0; end->top_k && at < step->count; at++)
        write_top_k(postponed, step->first + at, end->top_k, rows + at * postponed->vocab);
    status =
        run_nodes(&postponed->runner, end->head.backend, end->nodes + end->head.count, end->count - end->head.count);
    for (int at = 0; at < step->count; at++) write_tag(context, step->first + at, rows + at * postponed->vocab);
    return status;
}

static int compute_graph(void *scheduler, void *graph) {
    Context *context = decoding;
    GraphEnd end = {0};
    Reason reason = context ? find_graph_end(scheduler, graph, &end) : CALLER;
    if (end.logits) {
        Head *head = NULL;
        if (context->is_new_decode) start_decode(context);
        context->rows += end.logits->ne[1];
        if (!reason) reason = judge_step(context, &end, &head);
        if (!reason) return compute_without_head(context, scheduler, graph, &end, head);
        Counts *counts = &context->postponed.counts;
        if (!counts->name[0]) strcpy(counts->name, "the model");
        count_step(counts, reason);
    }
    return api.ggml_backend_sched_graph_compute_async(scheduler, graph);
}

static Context *enter_decode(void *handle) {
    decoding = is_hooked ? context_of(handle, true) : NULL;
    if (decoding) decoding->is_new_decode = true;
    return decoding;
}

static int32_t decode(void *handle, Opaque batch) {
    __attribute__((cleanup(leave_decode))) Context *context = enter_decode(handle);
    return api.llama_decode(handle, batch);
}

static int32_t process(void *handle, int type, void *batch) {
    __attribute__((cleanup(leave_decode))) Context *context = type == PROCESS_DECODE ? enter_decode(handle) : NULL;
    return api.llama_process(handle, type, batch);
}

/* Returns a row with its dense logits filled in, for any reader but the sampler. */
static float *exact_row(void *handle, int32_t index) {
    Context *context = context_of(handle, false);
    float *row = api.llama_get_logits_ith(handle, index);
    if (!context || row == lent_row) return row;
    LOCK_READERS(context);
    note_reader(context, CALLER);
    int state = state_in(context, row);
    if (state == NOT_POSTPONED) return row;
    return memcpy(row, dense_logits(&context->postponed, state, CALLER), context->postponed.vocab * sizeof(float));
}

static float *get_logits_ith(void *handle, int32_t index) {
    Context *context = sampling.context;
    if (!context || context->handle != handle) return exact_row(handle, index);
    float *row = api.llama_get_logits_ith(handle, index);
    sampling = (Sampler){.context = context, .awaits_chain = true, .state = state_in(context, row)};
    if (sampling.state == NOT_POSTPONED) return row;
    if (context->has_met_sampler) return context->postponed.blank_row;
    sampling.state = NOT_POSTPONED;
    return exact_row(handle, index);
}

static float *get_logits(void *handle) {
    Context *context = context_of(handle, false);
    float *rows = api.llama_get_logits(handle);
    if (!context) return rows;
    note_reader(context, CALLER);
    for (int32_t index = 1; context->postponed.state_count && index <= context->rows; index++)
        exact_row(handle, -index);
    return rows;
}

/* Replaces V candidates from the blank row by real ones for a chain. `request` is null if the chain is unknown. */
static void give(Context *context, int state, const SamplerChain *request, bool is_masked, Candidates *all) {
    LOCK_READERS(context);
    Postponed *postponed = &context->postponed;
    Reason reason = !request                    ? REQUEST
                    : postponed->has_mismatched ? MISMATCH
                    : settings.is_tested_release
                        ? give_shortlist(postponed, state, request, is_masked, all)
                        : give_on_probation(&context->probation, postponed, state, request, is_masked, all);
    if (reason) give_all(dense_logits(postponed, state, reason), all);
}

/* A row that holds a shortlist while a sampler reads it. Any later reader must find the row postponed again. */
typedef struct {
    Context *context;
    float *row;
    int state;
} Lent;

static void take_back(Lent *lent) {
    if (lent->state != NOT_POSTPONED) write_tag(lent->context, lent->state, lent->row);
    lent_row = NULL;
}

/* `llama_sampler_sample` makes its candidates from the row inside libllama, where a compiler may have inlined the
 * calls. So the row itself holds the shortlist meanwhile, and -inf for every other token.
 */
static int32_t sampler_sample(void *chain, void *handle, int32_t index) {
    Context *context = context_of(handle, false);
    if (!context || sampling.context) {
        exact_row(handle, index);
        return api.llama_sampler_sample(chain, handle, index);
    }
    Postponed *postponed = &context->postponed;
    LOCK_READERS(context);
    float *row = api.llama_get_logits_ith(handle, index);
    SamplerChain request;
    bool is_known = is_all_llama_cpps(chain) && read_sampling(chain, &request);
    note_reader(context, is_known ? SCREENED : REQUEST);
    int state = state_in(context, row);
    if (state != NOT_POSTPONED) {
        Candidates all = {postponed->of_row, postponed->vocab, -1, false};
        for (int32_t token = 0; token < postponed->vocab; token++)
            all.data[token] = (Candidate){token, postponed->blank_row[0]};
        give(context, state, is_known ? &request : NULL, false, &all);
        for (int32_t token = 0; token < postponed->vocab; token++) row[token] = -INFINITY;
        for (size_t at = 0; at < all.size; at++) row[all.data[at].id] = all.data[at].logit;
    }
    if (!is_known) state = NOT_POSTPONED; /* The row stays dense, as the host's own sampler may read it too. */
    __attribute__((cleanup(take_back))) Lent lent = {context, row, state};
    lent_row = row;
    return api.llama_sampler_sample(chain, handle, index);
}

static int32_t common_sampler_sample(void *sampler, void *handle, int index, bool grammar_first) {
    __attribute__((cleanup(leave_sampler))) Context *context = sampling.context = context_of(handle, false);
    int32_t token = api.common_sampler_sample(sampler, handle, index, grammar_first);
    if (context) note_reader(context, sampling.awaits_chain ? CALLER : SCREENED);
    return token;
}

static void meet_chain(void *chain, Candidates *all) {
    Context *context = sampling.context;
    SamplerChain request;
    bool is_known = read_sampling(chain, &request);
    context->has_met_sampler = true;
    note_reader(context, is_known ? SCREENED : REQUEST);
    if (sampling.state != NOT_POSTPONED)
        give(context, sampling.state, is_known ? &request : NULL, sampling.is_masked, all);
}

static void sampler_apply(void *sampler, Candidates *candidates) {
    if (sampling.awaits_chain && sampler) {
        sampling.awaits_chain = is_mask(sampler);
        if (sampling.awaits_chain) sampling.is_masked = true;
        else meet_chain(sampler, candidates);
    }
    api.llama_sampler_apply(sampler, candidates);
}

static void free_context(void *handle) {
    pthread_mutex_lock(&lock);
    Context **link = link_to(handle), *context = *link;
    if (context) *link = context->next;
    pthread_mutex_unlock(&lock);
    if (context) {
        retire_steps(&context->postponed);
        log_counts(&context->postponed.counts);
        free_room(&context->postponed);
        for (int head = 0; head < MOST_HEADS && context->heads[head]; head++) close_head(context->heads[head]);
        free(context);
    }
    api.llama_free(handle);
}

bool start_rescue(Settings chosen) {
#define HOOK(name, function) {#name, api.name, function}
    const Hook HOOKS[] = {
        HOOK(llama_model_load_from_file, load_from_file),
        HOOK(llama_model_load_from_splits, load_from_splits),
        HOOK(ggml_backend_tensor_set, set_tensor),
        HOOK(llama_decode, decode),
        HOOK(llama_process, process),
        HOOK(ggml_backend_sched_graph_compute_async, compute_graph),
        HOOK(llama_get_logits, get_logits),
        HOOK(llama_get_logits_ith, get_logits_ith),
        HOOK(llama_sampler_sample, sampler_sample),
        {COMMON_SAMPLER_SAMPLE, api.common_sampler_sample, common_sampler_sample},
        HOOK(llama_sampler_apply, sampler_apply),
        HOOK(llama_free, free_context),
    };
    settings = chosen;
    settings.cache = strdup(chosen.cache); /* A Python program may change its variables. */
    settings.python = chosen.python ? strdup(chosen.python) : NULL;
    if (!settings.is_tested_release) settings.audit = fmax(settings.audit, 1 / 256.);
    return is_hooked = install_hooks(HOOKS, sizeof HOOKS / sizeof *HOOKS);
}

/* A signal's handler may call `exit` in the middle of a step, so this function takes no lock and changes nothing. */
void finish_rescue(void) {
    for (const Context *context = contexts; context; context = context->next) log_counts(&context->postponed.counts);
}
