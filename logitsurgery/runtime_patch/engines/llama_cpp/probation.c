#include "probation.h"

#include <math.h>
#include <string.h>

enum { FIRST_STEPS = 16, STEPS_BETWEEN_CHECKS = 256 };

/* Whether to check this step. Steps are counted by kind of request: its samplers' names, and whether it is masked. */
static bool is_due(Probation *probation, const SamplerChain *sampling, bool is_masked) {
    uint64_t hash = 1 + is_masked;
    for (int place = 0; place < api.llama_sampler_chain_n(sampling->chain); place++)
        for (const char *letter = name_of_sampler(stage_at(sampling, place)); *letter; letter++)
            hash = 131 * hash + *letter;
    __auto_type kind = probation->kinds + hash % KINDS;
    for (int tried = 1; tried < KINDS && kind->steps && kind->hash != hash; tried++)
        kind = probation->kinds + (hash + tried) % KINDS;
    kind->steps = kind->hash == hash ? kind->steps + 1 : 1;
    kind->hash = hash;
    return kind->steps <= FIRST_STEPS || kind->steps % STEPS_BETWEEN_CHECKS == 0;
}

/* The candidates that are still possible after the cut-offs. The later samplers see nothing else. */
static Candidates kept_of(const SamplerChain *sampling, const float *logits, Candidates some) {
    give_all(logits, &some);
    for (int place = 0; place <= sampling->cut_off || place <= sampling->min_p; place++)
        api.llama_sampler_apply(stage_at(sampling, place), &some);
    if (some.selected >= 0) return (Candidates){some.data + some.selected, 1};
    size_t count = 0;
    for (size_t at = 0; at < some.size; at++)
        if (some.data[at].logit != -INFINITY) some.data[count++] = some.data[at];
    return (Candidates){some.data, count};
}

static bool are_same(Candidates ours, Candidates theirs) {
    for (size_t at = 0; ours.size == theirs.size && at < ours.size; at++)
        if (ours.data[at].id != theirs.data[at].id || ours.data[at].logit != theirs.data[at].logit) return false;
    return ours.size == theirs.size;
}

static Candidates copy_of(Candidates some, Candidate *room) {
    some.data = memcpy(room, some.data, some.size * sizeof *room);
    return some;
}

Reason give_on_probation(Probation *probation, Postponed *postponed, int state, const SamplerChain *sampling,
                         bool is_masked, Candidates *all) {
    if (!is_due(probation, sampling, is_masked)) return give_shortlist(postponed, state, sampling, is_masked, all);
    Candidates ours = copy_of(*all, postponed->of_stock),
               theirs = copy_of(*all, postponed->of_stock + postponed->vocab);
    postponed->audit_credit += 1;
    Reason reason = give_shortlist(postponed, state, sampling, is_masked, &ours);
    if (reason) return reason;
    /* The audit has checked the shortlist's logits. Both sides get the dense logits here, so no last bit differs. */
    const float *logits = compute_dense(postponed, state);
    if (are_same(kept_of(sampling, logits, ours), kept_of(sampling, logits, theirs))) return PROBATION;
    postponed->has_mismatched = true;
    return MISMATCH;
}
