/* The 2-bit screen on x86-64 CPUs. reference.py defines what it computes, and cpu.h how it is called.
 *
 * This file has what does not depend on the instruction set. The other cpu_*.h files have the loops, and are
 * compiled twice: for AVX-512 with VNNI, and for AVX2. The kernel links to neither Python nor torch. The caller
 * hands over a parallel-for, so the work runs on torch's or on ggml's own threads.
 */
#include "cpu.h"

#if !defined(__x86_64__)

EXPORT int64_t logitsurgery_paths(void) { return 0; }

#else

#include <float.h>
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum {
    TILE = 32,        /* Rows whose codes lie together. */
    STEP_BYTES = 128, /* One step holds 16 columns of a tile, in 4 bytes for each row. */
    BLOCK = 4096,     /* Rows that a thread rescores at a time. */
    NEAR = 2,         /* While one row is rescored, the row this far down the list is fetched. */
    FAR = 8           /* The first bytes of the row this far down are fetched too. */
};

INLINE int64_t take_task(Job *job) { return __atomic_fetch_add(&job->next_task, 1, __ATOMIC_RELAXED); }

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t width_of(int64_t dtype) { return dtype == FLOAT32 ? 4 : 2; }

/* A final logit, but for its rounding. */
static double final_logit(const Job *job, double logit) {
    double scaled = logit * job->logit_scale;
    return job->cap ? tanh(scaled / job->cap) * job->cap : scaled;
}

/* The logit below which a row can neither beat `kth` nor tie with it. */
static float threshold_below(const Job *job, float kth) {
    double final = final_logit(job, kth);
    double lowered = final - job->rounding * fabs(final);
    if (job->cap) lowered = atanh(fmax(lowered / job->cap, -1)) * job->cap;
    return lowered / job->logit_scale;
}

typedef struct {
    float value;
    int32_t row;
} Seed;

/* Insert into a list that is sorted best first, and holds at most `room`. Returns its new length. */
static int64_t insert_seed(Seed *list, int64_t length, int64_t room, Seed seed) {
    int64_t place = length < room ? length++ : length - 1;
    for (; place > 0 && list[place - 1].value < seed.value; place--) list[place] = list[place - 1];
    list[place] = seed;
    return length;
}

/* A token whose logit is exact. */
typedef struct {
    float logit;
    int32_t row;
    float mass; /* Its probability, relative to the best token's. */
} Exact;

/* What `draw` knows of one state's logits so far. All logits here are final and edited. */
typedef struct {
    const Job *job;
    int64_t state;
    Sampling sampling;
    const float *probe; /* [V], or null. */
    float *bounds;      /* [N] an upper bound on each logit. It is -inf for a token that is banned or in `exact`. */
    Exact *exact;
    int64_t count;    /* The length of `exact`. */
    int64_t weighed;  /* So many of them have their mass. */
    int64_t rescored; /* An edited token is exact without being rescored. */
    Seed *top;        /* The best `top_k` of `exact`, best first. */
    int64_t top_count;
    Exact best;
    float depth;   /* Every token whose bound reaches this is in `exact`. */
    float stride;  /* The amount by which `depth` is lowered next. */
    uint64_t key;  /* The part of the noise's hash that all tokens share. */
    int is_broken; /* Some logit is NaN or +inf. */
} Search;

#define AVX512 1
#include "cpu_vectors.h"
#include "cpu_estimate.h"
#include "cpu_certify.h"
#include "cpu_noise.h"
#include "cpu_draw.h"
#undef AVX512
#define AVX512 0
#include "cpu_vectors.h"
#include "cpu_estimate.h"
#include "cpu_certify.h"
#include "cpu_noise.h"
#include "cpu_draw.h"

EXPORT int64_t logitsurgery_paths(void) {
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    int wide = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return PATH_AVX2 | (wide ? PATH_AVX512 : 0);
}

/* Lets cpu.py notice a library that was built from another version of this file. */
EXPORT int64_t logitsurgery_job_size(void) { return sizeof(Job); }

/* Run one stage on so many threads. Each worker draws tasks until none is left. Returns 0, or the caller's error. */
static int32_t run(Job *job, int64_t threads, Worker wide, Worker narrow) {
    job->next_task = 0;
    return job->parallel_for(0, threads, 1, job->path == PATH_AVX512 ? wide : narrow, job);
}

#define RUN(stage) run(job, job->threads, stage##_avx512, stage##_avx2)
/* For a stage with one task for each state. Waiting for a thread that has no task can cost more than the stage. */
#define RUN_BY_STATE(stage) run(job, least(job->threads, job->batch), stage##_avx512, stage##_avx2)

/* Gives the job its scratch space, in one block that the caller frees. Returns null if there is no memory. */
static void *prepare(Job *job) {
    int64_t roles = job->banned || job->probe ? job->padded : 0;
    int64_t sizes[] = {4 * job->hidden_size, 8 * job->rest_size, job->rest_size,
                       sizeof(Summary), roles, job->padded / 8};
    int64_t starts[7] = {0};
    for (int part = 0; part < 6; part++) starts[part + 1] = starts[part] + (job->batch * sizes[part] + 63) / 64 * 64;
    char *block = aligned_alloc(64, starts[6]);
    if (!block) return 0;
    job->wide_states = (void *)block;
    job->moved = (void *)(block + starts[1]);
    job->state_codes = (void *)(block + starts[2]);
    job->summaries = (void *)(block + starts[3]);
    job->roles = (void *)(block + starts[4]);
    job->chosen = (void *)(block + starts[5]);
    (job->path == PATH_AVX512 ? widen_states_avx512 : widen_states_avx2)(job);
    return block;
}

EXPORT int64_t logitsurgery_estimate(Job *job) {
    void *scratch = prepare(job);
    int failed = !scratch || RUN_BY_STATE(move_states) || RUN(estimate_tiles);
    free(scratch);
    return failed;
}

static void *prepare_to_rescore(Job *job) {
    void *scratch = prepare(job);
    if (scratch && job->rows_dtype == BFLOAT16) (job->path == PATH_AVX512 ? pair_states_avx512 : pair_states_avx2)(job);
    return scratch;
}

EXPORT int64_t logitsurgery_certify(Job *job) {
    void *scratch = prepare_to_rescore(job);
    int failed = !scratch || RUN_BY_STATE(grade_states) || RUN(rescore_blocks);
    if (!failed && job->exact_rows) memcpy(job->exact_rows, job->chosen, job->batch * job->padded / 8);
    free(scratch);
    return failed;
}

EXPORT int64_t logitsurgery_fill_probe(Job *job) {
    void *scratch = prepare_to_rescore(job);
    int failed = !scratch || RUN(fill_probe_blocks);
    free(scratch);
    return failed;
}

EXPORT int64_t logitsurgery_draw(Job *job) {
    void *scratch = prepare_to_rescore(job);
    int failed = !scratch || RUN_BY_STATE(draw_states);
    free(scratch);
    return failed;
}

EXPORT int64_t logitsurgery_uniforms(int64_t path, uint32_t *words, int64_t used, float *uniforms, int64_t count) {
    return (path == PATH_AVX512 ? twister_uniforms_avx512 : twister_uniforms_avx2)(words, used, uniforms, count);
}

typedef struct {
    const uint8_t *rows, *key;
    int64_t row_bytes;
    uint64_t *sums;
} ChecksumJob;

/* The NH hash of UMAC, by Black, Halevi, Krawczyk, Krovetz and Rogaway. Two rows share it with a chance of 2^-32. */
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
