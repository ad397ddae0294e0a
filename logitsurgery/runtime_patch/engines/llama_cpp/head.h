/* A context's postponed head.
 *
 * llama.cpp computes logits before it knows who will read them. So a step stops short of the head, and keeps its
 * states. A reader then gets either the exact logits of a shortlist that holds its best tokens, or stock's whole row.
 * No estimate ever leaves this file.
 */
#pragma once
#include "graphs.h"
#include "race.h"
#include "screens.h"

enum { MOST_STATES = 64, GATHERED = 2048 }; /* So many rows are rescored at a time. */

/* One graph whose head was postponed. A decode may have several. */
typedef struct {
    Head *head;
    HeadNodes nodes;
    int first, count; /* Its states, among those of the decode. */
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
    int64_t vocab, width; /* V and H. Both are 0 until the memory is there. */
    Counts counts;
    double audit_share, audit_credit;
    bool has_mismatched;
    Race races[MOST_STATES + 1]; /* By the number of states. */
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
    float *blank_row;      /* [V] one value throughout. A sampler gets this in place of a postponed row. */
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
/* Times the dense product on the screened steps of the latest decode, where a race is running. */
void time_steps(Postponed *postponed);
/* Counts the steps of the latest decode, and drops them. */
void retire_steps(Postponed *postponed);

/* Fills `postponed->shortlist` with the `top_k` best tokens whose `probe` is PROBE, every token whose probe has been
 * changed to anything but -inf, and some more. `probe` may be null. With a `gap`, the tokens whose logits lie that near
 * the best of those take the place of the top k.
 */
Reason certify(Postponed *postponed, int state, int top_k, float gap, const float *probe);
/* [V] stock's logits, for a check. */
const float *compute_dense(Postponed *postponed, int state);
/* [V] stock's logits. The state's step is counted as dense. */
const float *dense_logits(Postponed *postponed, int state, Reason reason);

/* The best `top_k` + 1 of some logits that are not -inf, best first. Returns their number, or -1 if one is NaN. */
int best_logits(const float *logits, int64_t count, int top_k, float best[LARGEST_TOP_K + 1]);

/* Whether the best `top_k` of some logits, and their order, are the same however they are sorted. */
bool has_clear_order(const float *logits, int64_t count, int top_k);
