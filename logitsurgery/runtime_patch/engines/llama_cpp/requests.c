#include "requests.h"

#include <math.h>
#include <string.h>

/* A min-p sampler's threshold is measured on RUNGS test logits, each RUNG below the last. */
enum { RUNGS = 96 };
#define RUNG 0.0625f

const char *name_of_sampler(void *sampler) {
    const SamplerStart *start = sampler;
    const char *name = start->iface && start->iface->name ? api.llama_sampler_name(sampler) : NULL;
    return name ? name : "";
}

static bool is_named(void *sampler, const char *name) { return !strcmp(name_of_sampler(sampler), name); }

bool is_all_llama_cpps(void *chain) {
    if (!is_named(chain, "chain") || !is_in_libllama(((SamplerStart *)chain)->iface)) return false;
    for (int place = 0; place < api.llama_sampler_chain_n(chain); place++) {
        SamplerStart *stage = api.llama_sampler_chain_get(chain, place);
        if (!is_in_libllama(stage->iface) || is_named(stage, "chain")) return false;
    }
    return true;
}

bool is_mask(void *sampler) { return is_named(sampler, "grammar") || is_named(sampler, "reasoning-budget"); }

/* llama.cpp replaces a sampler that is switched off by an empty one, whose name starts with a question mark. */
static bool is_off(void *sampler) { return name_of_sampler(sampler)[0] == '?'; }

/* These samplers change each logit independently. They have no side effects, so they can be tried on the blank row. */
static bool is_edit(void *sampler) {
    return is_named(sampler, "logit-bias") || is_named(sampler, "penalties") || is_named(sampler, "dry");
}

/* Finds a top-k sampler's k by applying the sampler to a sorted list of LARGEST_TOP_K + 1 candidates. */
static size_t top_k_of(void *sampler) {
    Candidate list[LARGEST_TOP_K + 1];
    for (int at = 0; at <= LARGEST_TOP_K; at++) list[at] = (Candidate){at, -at};
    Candidates some = {list, LARGEST_TOP_K + 1, -1, true};
    api.llama_sampler_apply(sampler, &some);
    return some.size;
}

void *stage_at(const SamplerChain *sampling, int place) {
    return api.llama_sampler_chain_get(sampling->chain, place);
}

static int find_min_p(const SamplerChain *sampling) {
    for (int place = sampling->cut_off + 1; place < api.llama_sampler_chain_n(sampling->chain); place++) {
        if (is_named(stage_at(sampling, place), "min-p")) return place;
        if (!is_off(stage_at(sampling, place)) && !is_named(stage_at(sampling, place), "top-p")) break;
    }
    return 0;
}

bool read_sampling(void *sampler, SamplerChain *sampling) {
    *sampling = (SamplerChain){.chain = sampler};
    if (!is_named(sampler, "chain")) return false;
    for (; sampling->cut_off < api.llama_sampler_chain_n(sampler); sampling->cut_off++) {
        void *stage = api.llama_sampler_chain_get(sampler, sampling->cut_off);
        if (is_named(stage, "top-k")) {
            sampling->top_k = top_k_of(stage);
            sampling->min_p = find_min_p(sampling);
            return sampling->top_k >= 1 && sampling->top_k <= LARGEST_TOP_K;
        }
        if (is_named(stage, "greedy")) { /* It leaves every candidate for any later stage to read. */
            sampling->top_k = 1;
            return sampling->cut_off + 1 == api.llama_sampler_chain_n(sampler);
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
            api.llama_sampler_apply(stage_at(sampling, stage), &some);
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

/* The shortlist as candidates. With `in_place` there are V of them, and tokens outside the shortlist have -inf. */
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

static void hand_over(Candidates some, Candidates *all) {
    memcpy(all->data, some.data, some.size * sizeof(Candidate));
    all->size = some.size;
}

/* An upper bound on how far below the best logit min-p cuts, found on test logits. 0 if too far to help. */
static float gap_of(const SamplerChain *sampling) {
    Candidate ladder[RUNGS];
    for (int rung = 0; rung < RUNGS; rung++) ladder[rung] = (Candidate){rung, -rung * RUNG};
    Candidates some = {ladder, RUNGS, -1, true};
    api.llama_sampler_apply(stage_at(sampling, sampling->min_p), &some);
    return some.size < RUNGS ? some.size * RUNG : 0;
}

/* How many of the `best` logits survive the samplers from top-k to min-p, when `unknown` more tokens have the logit
 * `ceiling`. Returns 0 if one of those extra tokens survives.
 */
static size_t count_kept(const SamplerChain *sampling, const float *best, int count, int unknown, float ceiling) {
    Candidate list[2 * LARGEST_TOP_K];
    for (int at = 0; at < count + unknown; at++) list[at] = (Candidate){at, at < count ? best[at] : ceiling};
    Candidates some = {list, count + unknown, -1, false};
    for (int place = sampling->cut_off; place <= sampling->min_p; place++)
        api.llama_sampler_apply(stage_at(sampling, place), &some);
    for (size_t at = 0; at < some.size; at++)
        if (some.data[at].id >= count) return 0;
    return some.size;
}

/* Whether the chain keeps the same tokens from a shortlist of the logits above `ceiling` as from the full top k.
 *
 * Min-p cuts every token outside the shortlist, but an earlier top-p counts their mass, and keeps more tokens as that
 * mass grows. So if the result is the same for no outside mass and for the most possible, the outside logits do not
 * matter.
 */
static bool is_settled(const SamplerChain *sampling, const float *logits, int64_t count, float ceiling) {
    float best[LARGEST_TOP_K + 1];
    int found = best_logits(logits, count, sampling->top_k, best);
    if (found < 1) return false;
    found = found < sampling->top_k ? found : sampling->top_k;
    size_t kept = count_kept(sampling, best, found, 0, ceiling);
    return kept && best[kept - 1] > ceiling && kept == count_kept(sampling, best, found, sampling->top_k, ceiling);
}

/* Hands over a shortlist of only the tokens that min-p can keep, if that is enough. Sets `*is_enough`. */
static Reason give_few(Postponed *postponed, int state, const SamplerChain *sampling, const float *probe,
                       Candidates *all, bool *is_enough) {
    float gap = gap_of(sampling), best = -INFINITY;
    Reason reason = gap ? certify(postponed, state, sampling->top_k, gap, probe) : SCREENED;
    if (!gap || reason) return reason;
    const Shortlist *list = &postponed->shortlist;
    for (int64_t at = 0; at < list->count; at++)
        if (!probe || probe[list->tokens[at]] == PROBE) best = fmaxf(best, list->logits[at]);
    Candidates some = candidates_of(postponed, all, sampling->has_bias);
    const float *logits = after_edits(postponed, sampling, some);
    *is_enough = isfinite(best) && has_clear_order(logits, some.size, sampling->top_k) &&
                 is_settled(sampling, logits, some.size, best - gap);
    if (*is_enough) hand_over(some, all);
    return SCREENED;
}

Reason give_shortlist(Postponed *postponed, int state, const SamplerChain *sampling, bool is_masked, Candidates *all) {
    bool has_probe = is_masked || sampling->has_edits, is_enough = false;
    Reason reason = SCREENED;
    if (sampling->min_p && sampling->top_k > 1)
        reason = give_few(postponed, state, sampling, has_probe ? probe_of(postponed, sampling, all) : NULL, all,
                          &is_enough);
    if (reason || is_enough) return reason;
    reason = certify(postponed, state, sampling->top_k, 0, has_probe ? probe_of(postponed, sampling, all) : NULL);
    if (reason) return reason;

    /* The logit-bias sampler sums two entries for one token only if the token's index equals its id. And with fewer
     * than k possible tokens, top-k keeps banned ones too. Both cases need the full array of V candidates.
     */
    bool in_place = sampling->has_bias || postponed->shortlist.count < sampling->top_k;
    Candidates some = candidates_of(postponed, all, in_place);
    const float *logits = after_edits(postponed, sampling, some);
    if (!has_clear_order(logits, some.size, sampling->top_k)) return TIE;
    if (!in_place && count_possible(logits, some.size) < sampling->top_k) return TIE;
    hand_over(some, all);
    return SCREENED;
}

void give_all(const float *logits, Candidates *all) {
    for (Candidate *one = all->data; one < all->data + all->size; one++)
        if (one->logit != -INFINITY) one->logit = logits[one->id];
}
