/* On a llama.cpp release newer than those tested, checks that samplers behave as requests.c assumes. */
#pragma once
#include "requests.h"

enum { KINDS = 61 };

/* How many steps each kind of request has had. Zero-initialize before use. */
typedef struct {
    struct {
        uint64_t hash;
        int64_t steps;
    } kinds[KINDS];
} Probation;

/* Wraps `give_shortlist`. For the first steps of each kind of request, and periodically later, gives no shortlist, and
 * instead checks that the samplers keep the same tokens from the shortlist as from all logits.
 */
Reason give_on_probation(Probation *probation, Postponed *postponed, int state, const SamplerChain *sampling,
                         bool is_masked, Candidates *all);
