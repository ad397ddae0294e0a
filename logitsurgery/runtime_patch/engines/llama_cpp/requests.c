#include "requests.h"

#include <math.h>
#include <string.h>

static bool is_named(void *sampler, const char *name) { return !strcmp(api.llama_sampler_name(sampler), name); }

bool is_mask(void *sampler) { return is_named(sampler, "grammar") || is_named(sampler, "reasoning-budget"); }

/* llama.cpp replaces a sampler that is switched off by an empty one, whose name starts with a question mark. */
static bool is_off(void *sampler) { return api.llama_sampler_name(sampler)[0] == '?'; }

/* These change each logit on its own. Applying one has no lasting effect, so it can be tried on the blank row. */
static bool is_edit(void *sampler) {
    return is_named(sampler, "logit-bias") || is_named(sampler, "penalties") || is_named(sampler, "dry");
}

/* Given candidates that claim to be sorted, top-k touches none of them, and only lowers their number. */
static size_t top_k_of(void *sampler, Candidates all) {
    all.sorted = true;
    api.llama_sampler_apply(sampler, &all);
    return all.size;
}

bool read_sampling(void *sampler, const Candidates *all, SamplerChain *sampling) {
    *sampling = (SamplerChain){.chain = sampler};
    if (!is_named(sampler, "chain")) return false;
    for (; sampling->cut_off < api.llama_sampler_chain_n(sampler); sampling->cut_off++) {
        void *stage = api.llama_sampler_chain_get(sampler, sampling->cut_off);
        if (is_named(stage, "top-k")) {
            sampling->top_k = top_k_of(stage, *all);
            return sampling->top_k <= LARGEST_TOP_K;
        }
        if (!is_off(stage) && !is_edit(stage)) return false;
        sampling->has_edits |= is_edit(stage);
        sampling->has_bias |= is_named(stage, "logit-bias");
    }
    return false;
}

/* The logits of some candidates as the cut-off will see them, in `postponed->probe`. */
static float *after_edits(Postponed *postponed, const SamplerChain *sampling, Candidates some) {
    if (sampling->has_edits) {
        some.data = memcpy(postponed->candidates + postponed->vocab, some.data, some.size * sizeof(Candidate));
        for (int stage = 0; stage < sampling->cut_off; stage++)
            api.llama_sampler_apply(api.llama_sampler_chain_get(sampling->chain, stage), &some);
    }
    for (size_t at = 0; at < some.size; at++) postponed->probe[at] = some.data[at].logit;
    return postponed->probe;
}

/* The kernel's probe: PROBE for a token that the masks and edits leave alone, -inf for one that they ban. */
static const float *probe_of(Postponed *postponed, const SamplerChain *sampling, const Candidates *all) {
    float *probe = after_edits(postponed, sampling, *all), blank = postponed->blank_row[0];
    for (size_t token = 0; token < all->size; token++)
        probe[token] = probe[token] == blank ? PROBE : probe[token] == -INFINITY ? -INFINITY : 0;
    return probe;
}

/* The shortlist as candidates. With `in_place` there are V of them, and the tokens that it lacks have -inf. */
static Candidates candidates_of(Postponed *postponed, const Candidates *all, bool in_place) {
    const Shortlist *list = &postponed->shortlist;
    Candidates some = {postponed->candidates, in_place ? postponed->vocab : list->count, -1, false};
    for (int32_t token = 0; in_place && token < postponed->vocab; token++)
        some.data[token] = (Candidate){token, -INFINITY};
    for (int64_t at = 0; at < list->count; at++) {
        int32_t token = list->tokens[at];
        bool is_banned = all->data[token].logit == -INFINITY;
        some.data[in_place ? token : at] = (Candidate){token, is_banned ? -INFINITY : list->logits[at]};
    }
    return some;
}

static int64_t count_possible(const float *logits, int64_t count) {
    int64_t possible = 0;
    for (int64_t at = 0; at < count; at++) possible += logits[at] != -INFINITY;
    return possible;
}

Reason give_shortlist(Postponed *postponed, int state, const SamplerChain *sampling, bool is_masked, Candidates *all) {
    const float *probe = is_masked || sampling->has_edits ? probe_of(postponed, sampling, all) : NULL;
    Reason reason = certify(postponed, state, sampling->top_k, probe);
    if (reason) return reason;

    /* A bias adds up two entries for one token only if that token stands in its own place. And where fewer than k
     * tokens are possible, the cut-off keeps banned ones too, so it must be given the very array that stock gives it.
     */
    bool in_place = sampling->has_bias || postponed->shortlist.count < sampling->top_k;
    Candidates some = candidates_of(postponed, all, in_place);
    const float *logits = after_edits(postponed, sampling, some);
    if (!has_clear_order(logits, some.size, sampling->top_k)) return TIE;
    if (!in_place && count_possible(logits, some.size) < sampling->top_k) return TIE;
    memcpy(all->data, some.data, some.size * sizeof(Candidate));
    all->size = some.size;
    return SCREENED;
}

void give_all(const float *logits, Candidates *all) {
    for (Candidate *one = all->data; one < all->data + all->size; one++)
        if (one->logit != -INFINITY) one->logit = logits[one->id];
}
