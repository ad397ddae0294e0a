/* The screen stored as two bit planes, on x86-64 and aarch64. planes.py defines what it computes, and cpu.h how it is
 * called.
 *
 * This file has the entry points, which run stages. The stages are compiled once for each instruction set. The kernel
 * links to neither Python nor torch. The caller hands over a parallel-for, so the work runs on torch's or on ggml's own
 * threads.
 */
#include "cpu.h"

#if !defined(__x86_64__) && !defined(__aarch64__)

EXPORT int64_t logitsurgery_paths(void) { return 0; }

#else

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cpu_shared.h"

#if defined(__x86_64__)

#include <immintrin.h>
#define PATH PATH_AVX512
#include "cpu_stages.h"
#undef PATH
#define PATH PATH_AVX2
#include "cpu_stages.h"
#define ON_PATH(path, name) (path == PATH_AVX512 ? name##_avx512 : name##_avx2)

EXPORT int64_t logitsurgery_paths(void) {
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    int wide = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return PATH_AVX2 | (wide ? PATH_AVX512 : 0);
}

#else

#include <arm_neon.h>
#define PATH PATH_NEON
#include "cpu_stages.h"
#define ON_PATH(path, name) name##_neon

EXPORT int64_t logitsurgery_paths(void) { return PATH_NEON; }

#endif

enum { WIDEST = 16 };      /* The most lanes in a vector, over all instruction sets. */
enum { DRAWN_AT_ONCE = 16 }; /* States per pass (or one per thread), so that their bounds stay cached. */

/* Lets cpu.py notice a library that was built from another version of this file. */
EXPORT int64_t logitsurgery_job_size(void) { return sizeof(Job); }

EXPORT int64_t logitsurgery_workspace_bytes(int64_t padded, int64_t rest_size) {
    return workspace_bytes(padded, rest_size);
}

/* Run one stage on `threads` threads. Each worker takes tasks until none is left. Returns 0, or the caller's error. */
static int32_t run(Job *job, int64_t threads, Worker worker) {
    job->next_task = 0;
    return job->parallel_for(0, threads, 1, worker, job);
}

#define RUN(stage) run(job, job->threads, ON_PATH(job->path, stage))
/* For a stage with one task for each state. Waiting for a thread that has no task can cost more than the stage. */
#define RUN_BY_STATE(stage) run(job, least(job->threads, job->batch), ON_PATH(job->path, stage))

/* Points the job's scratch buffers into `block`, and returns their total size in bytes. */
static size_t divide(Job *job, void *block, int is_for_draw) {
    size_t used = 0;
#define PART(member, bytes)                                                                                            \
    (job->member = (void *)((uintptr_t)block + used), used += (job->batch * (bytes) + 63) / 64 * 64)
    PART(wide_states, 4 * job->hidden_size);
    PART(moved, 8 * job->rest_size);
    PART(slots, sizeof(Slot));
    if (!is_for_draw) return used;
    PART(values, 4 * job->padded);
    PART(workspace, workspace_bytes(job->padded, job->rest_size));
    PART(uncapped, job->cap ? 4 * job->padded : 0);
    PART(highest, 2 * 4 * WIDEST * job->padded / TILE);
    PART(refined, job->padded / 8);
    return used;
}

/* Gives the job its scratch space, in one block that the caller frees. Returns null if there is no memory. */
static void *prepare(Job *job, int is_for_draw) {
    void *block = aligned_alloc(64, divide(job, 0, is_for_draw));
    divide(job, block, is_for_draw);
    return block;
}

EXPORT int64_t logitsurgery_estimate(Job *job) {
    void *scratch = prepare(job, 0);
    int failed = !scratch || RUN_BY_STATE(move_states) || RUN(estimate_blocks);
    free(scratch);
    return failed;
}

EXPORT int64_t logitsurgery_refine(Job *job) { return RUN(refine_all_blocks); }

EXPORT int64_t logitsurgery_certify(Job *job) {
    void *scratch = prepare(job, 0);
    int failed = !scratch || RUN_BY_STATE(find_thresholds) || RUN(certify_blocks);
    free(scratch);
    return failed;
}

EXPORT int64_t logitsurgery_fill_probe(Job *job) {
    void *scratch = prepare(job, 0);
    int failed = !scratch || RUN_BY_STATE(widen_states) || RUN(fill_probe_blocks);
    free(scratch);
    return failed;
}

static int draw_some(Job *job) {
    if (RUN_BY_STATE(move_states) || RUN(bound_blocks)) return 1;
    if (has_spare_threads(job) && (RUN_BY_STATE(set_goals) || RUN(tighten_parts))) return 1;
    return RUN_BY_STATE(draw_states);
}

/* Advances a job's per-state pointers to the next batch of states. */
static void advance(Job *job) {
    int64_t count = job->batch, is_table = job->noise_kind == EXPONENTIAL || job->noise_kind == UNIFORM;
    job->states = (const char *)job->states + count * job->hidden_size * width_of(job->states_dtype);
    job->samplings += count, job->tokens += count, job->token_logits += count, job->rescored += count;
    if (job->noise) job->noise = (const char *)job->noise + count * (is_table ? 4 * job->noise_stride : 8);
    if (job->positions) job->positions += count;
}

EXPORT int64_t logitsurgery_draw(Job *whole) {
    Job job = *whole;
    job.batch = least(whole->batch, job.threads > DRAWN_AT_ONCE ? job.threads : DRAWN_AT_ONCE);
    void *scratch = prepare(&job, 1);
    int failed = !scratch;
    for (int64_t left = whole->batch; left && !failed; left -= job.batch, advance(&job)) {
        job.batch = least(job.batch, left);
        failed = draw_some(&job);
    }
    free(scratch);
    return failed;
}

EXPORT int64_t logitsurgery_uniforms(int64_t path, uint32_t *words, int64_t used, float *uniforms, int64_t count) {
    return ON_PATH(path, twister_uniforms)(words, used, uniforms, count);
}

#if defined(__x86_64__)

typedef struct {
    const uint8_t *rows, *key;
    int64_t row_bytes;
    uint64_t *sums;
} ChecksumJob;

/* The NH hash of UMAC, by Black, Halevi, Krawczyk, Krovetz and Rogaway. Two rows collide with probability 2^-32. */
__attribute__((target("avx2"))) static void checksum_rows(int64_t begin, int64_t end, void *argument) {
    const ChecksumJob *job = argument;
    for (int64_t row = begin; row < end; row++) {
        const uint8_t *bytes = job->rows + row * job->row_bytes;
        __m256i sums = _mm256_setzero_si256();
        for (int64_t at = 0; at < job->row_bytes; at += sizeof(__m256i)) {
            __m256i words = _mm256_setzero_si256();
            if (job->row_bytes - at >= (int64_t)sizeof words) words = _mm256_loadu_si256((const void *)(bytes + at));
            else memcpy(&words, bytes + at, job->row_bytes - at);
            words = _mm256_add_epi32(words, _mm256_loadu_si256((const void *)(job->key + at)));
            sums = _mm256_add_epi64(sums, _mm256_mul_epu32(words, _mm256_srli_epi64(words, 32)));
        }
        job->sums[row] = sums[0] + sums[1] + sums[2] + sums[3];
    }
}

EXPORT int64_t logitsurgery_checksums(ParallelFor parallel_for, const void *rows, int64_t count, int64_t row_bytes,
                                      const void *key, uint64_t *sums) {
    ChecksumJob job = {rows, key, row_bytes, sums};
    return parallel_for(0, count, 64, checksum_rows, &job);
}

#endif
#endif
