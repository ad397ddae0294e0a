/* On a release that is newer than those tested, holds a request's samplers to what requests.c assumes of them. */
#pragma once
#include "requests.h"

enum { KINDS = 61 };

/* How many steps each kind of request has had. It starts as all zeros. */
typedef struct {
    struct {
        uint64_t hash;
        int64_t steps;
    } kinds[KINDS];
} Probation;

/* `give_shortlist`. For the first steps of each kind of request, and now and then later, it gives no shortlist. It
 * checks that the samplers would have kept the same tokens from one as from all logits.
 */
Reason give_on_probation(Probation *probation, Postponed *postponed, int state, const SamplerChain *sampling,
                         bool is_masked, Candidates *all);
