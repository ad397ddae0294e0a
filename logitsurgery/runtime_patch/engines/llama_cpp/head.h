/* A context's postponed head.
 *
 * llama.cpp computes logits before it knows who will read them. So a step stops short of the head, and keeps its
 * states. A reader then gets either the exact logits of a shortlist that holds its best tokens, or stock's whole row.
 * No estimate ever leaves this file.
 */
#pragma once
#include "graphs.h"
#include "screens.h"

enum { MOST_STATES = 64 };

/* One graph whose head was postponed. A decode may have several. */
typedef struct {
    Head *head;
    HeadNodes nodes;
    int first, count; /* Its states, among those of the decode. */
    bool is_estimated, has_dense_logits;
    Reason reason; /* Why a reader was given the dense logits. */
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
    Runner runner;

    void *memory;
    float *states;         /* [M, H] */
    char *rounded;         /* [M, 4 H] each state, in the type that ggml rounds it to. */
    float *widened;        /* [M, H] the values of `rounded`. */
    float *estimates;      /* [M, N] */
    float *lengths;        /* [M, 2] */
    float *dense;          /* [M, V] */
    float *spare[2];       /* [N] each */
    uint64_t *exact_rows;  /* [N / 64] */
    Shortlist shortlist;   /* Room for V. */
    float *blank_row;      /* [V] one value throughout. A sampler gets this in place of a postponed row. */
    float *probe;          /* [V] */
    Candidate *candidates; /* [2, V] */
} Postponed;

/* Returns false if memory ran out, or if an earlier head had another shape. */
bool make_room(Postponed *postponed, const Head *head);
void free_room(Postponed *postponed);

/* Keeps the states of a graph whose body has been computed. */
Step *postpone(Postponed *postponed, Head *head, const GraphEnd *end);
/* Counts the steps of the latest decode, and drops them. */
void retire_steps(Postponed *postponed);

/* Fills `postponed->shortlist` with the `top_k` best tokens whose `probe` is PROBE, every token whose probe has been
 * changed to anything but -inf, and some more. `probe` may be null.
 */
Reason certify(Postponed *postponed, int state, int top_k, const float *probe);
/* [V] stock's logits. The state's step is counted as dense. */
const float *dense_logits(Postponed *postponed, int state, Reason reason);

/* Whether the best `top_k` of some logits, and their order, are the same however they are sorted. */
bool has_clear_order(const float *logits, int64_t count, int top_k);
