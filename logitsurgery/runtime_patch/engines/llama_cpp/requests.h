/* Reads what a request's samplers will do with the logits, and gives them just the candidates that they need. */
#pragma once
#include "head.h"

/* A chain of samplers that edits single logits, and then keeps its best few. */
typedef struct {
    void *chain;
    int cut_off; /* The position of the sampler that cuts the rest off. */
    int top_k;
    int min_p; /* The position of a min-p after `cut_off`, with only top-p between them, or 0. */
    bool has_edits, has_bias;
} SamplerChain;

const char *name_of_sampler(void *sampler);
void *stage_at(const SamplerChain *sampling, int place);

/* Whether a chain holds only llama.cpp's own samplers, which read nothing but their candidates. */
bool is_all_llama_cpps(void *chain);

/* Whether a sampler only bans tokens, whatever their logits are. */
bool is_mask(void *sampler);

/* Returns false for a sampler that may read any logit. */
bool read_sampling(void *sampler, SamplerChain *sampling);

/* Both functions take V candidates made from the blank row, possibly masked since. `give_shortlist` leaves the
 * candidates unchanged unless it returns SCREENED.
 */
Reason give_shortlist(Postponed *postponed, int state, const SamplerChain *sampling, bool is_masked, Candidates *all);
void give_all(const float *logits, Candidates *all);
