/* Defers a context's output head until its logits are read.
 *
 * llama.cpp computes logits before it knows who will read them. So a step stops before the head, and keeps the hidden
 * states. A reader then gets either the exact logits of a shortlist that holds the best tokens, or the whole row of
 * dense logits. No estimate ever leaves this file.
 */
#pragma once
#include "graphs.h"
#include "race.h"
#include "screens.h"

enum { MOST_STATES = 64, GATHERED = 2048 }; /* GATHERED rows are rescored at a time. */

/* One graph whose head was postponed. A decode may have several. */
typedef struct {
    Head *head;
    HeadNodes nodes;
    int first, count; /* The range of this step's states among the decode's. */
    bool is_estimated, has_dense_logits;
    Reason reason; /* Why a reader was given the dense logits. */
    double screen_seconds, dense_seconds;
} Step;

typedef struct {
    int32_t *tokens; /* In ascending order. */
    float *logits;
    int64_t count;
} Shortlist;

/* The steps of the latest decode, and the memory to answer their readers. M is MOST_STATES, and N is V padded. */
typedef struct {
    Step steps[MOST_STATES];
    int step_count, state_count;
    int64_t vocab, width; /* V and H. Both are 0 until the memory is allocated. */
    Counts counts;
    double audit_share, audit_credit;
    bool has_mismatched;
    Race races[MOST_STATES + 1]; /* Screen versus dense timings, by batch size. */
    Runner runner;

    void *memory;
    float *states;         /* [M, H] */
    char *rounded;         /* [4 H] a state, in the type that ggml rounds it to. */
    float *widened;        /* [M, H] each state's values after that rounding. */
    float *estimates;      /* [M, N] */
    char *workspaces;      /* [M, the kernel's workspace for a state] */
    float *dense;          /* [M, V] */
    uint64_t *marked_rows; /* [N / 64] the rows of the shortlist. */
    char *gathered;        /* [GATHERED, 4 H] rows to rescore, as the head stores them. */
    float *products;       /* [GATHERED] */
    Shortlist shortlist;   /* Room for V. */
    float *blank_row;      /* [V] one placeholder logit throughout, given to a sampler for a postponed row. */
    float *probe;          /* [V] */
    Candidate *candidates; /* [2, V] for requests.c. */
    Candidate *of_row;     /* [V] for a sampler that makes its own candidates from a row. */
    Candidate *of_stock;   /* [2, V] for probation.c. */
} Postponed;

/* Returns false if memory ran out, or if an earlier head had another shape. */
bool make_room(Postponed *postponed, const Head *head);
void free_room(Postponed *postponed);

/* Keeps the states of a graph whose body has been computed. */
Step *postpone(Postponed *postponed, Head *head, const GraphEnd *end);
/* Times the dense product on the screened steps of the latest decode, for batch sizes that are being timed. */
void time_steps(Postponed *postponed);
/* Counts the steps of the latest decode, and drops them. */
void retire_steps(Postponed *postponed);

/* Fills `postponed->shortlist` with the `top_k` best tokens whose `probe` is PROBE, every token whose probe has been
 * changed to anything but -inf, and some more. `probe` may be null. With a `gap`, the top k is replaced by the tokens
 * within `gap` of the best logit whose probe is PROBE.
 */
Reason certify(Postponed *postponed, int state, int top_k, float gap, const float *probe);
/* [V] the dense logits, for a check. The state's step is not counted as dense. */
const float *compute_dense(Postponed *postponed, int state);
/* [V] the dense logits. The state's step is counted as dense. */
const float *dense_logits(Postponed *postponed, int state, Reason reason);

/* Writes the `top_k` + 1 best logits above -inf to `best`, best first. Returns their count, or -1 for any NaN. */
int best_logits(const float *logits, int64_t count, int top_k, float best[LARGEST_TOP_K + 1]);

/* Whether the `top_k` best logits have no ties and none is NaN, so that any sort gives the same tokens in order. */
bool has_clear_order(const float *logits, int64_t count, int top_k);
