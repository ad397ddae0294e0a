/* The interface of the CPU kernel. cpu.py calls it for torch, and engines/llama_cpp/head.c for llama.cpp. */
#pragma once
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { PATH_AVX2 = 1, PATH_AVX512 = 2 };

/* These repeat constants of basis.py, interface.py, noise.py and sampling.py. The check at load fails if they differ. */
enum { LEAD = 16, SIDE = 64, ROUNDS = 3 };
enum { UNRANKED = 1, EXACT = 2, MOST_SEEDS = 512, GROUPS = 1024, NO_TOKEN = -1 };
enum { AFTER_TOP_K = 1, AFTER_MIN_P = 2 };
enum { EXPONENTIAL, UNIFORM, VLLM_MURMUR, SGLANG_MURMUR, SPLITMIX };
#define PROBE 1.2837461f
enum { FLOAT32, BFLOAT16, FLOAT16 };

typedef void (*Worker)(int64_t begin, int64_t end, void *job);
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain, Worker worker, void *job);
typedef float (*RowProduct)(const void *argument, int64_t state, int64_t row, int64_t next_row);

/* What `estimate` works out about one state. */
typedef struct {
    float lead[LEAD]; /* The state along the lead directions. */
    float shared;     /* Its product with the mean row. */
    float step;       /* The value of one of its codes. */
    float offset;     /* The sum of its codes, times the rows' middle code. */
} Summary;

/* One row of `Step.sampling_table`. */
typedef struct {
    float temperature, top_k, top_p, min_p, top_p_order;
    float probe_row; /* -1 if the state has no mask, bias or penalty. */
} Sampling;

/* The arguments of a step's entry points. cpu.py mirrors it field for field, and every field is 8 bytes wide. */
typedef struct {
    ParallelFor parallel_for;
    int64_t threads;
    int64_t path;        /* PATH_AVX2 or PATH_AVX512. */
    int64_t batch;       /* M, the number of states. */
    int64_t hidden_size; /* H. */
    int64_t count;       /* V, the number of rows. */
    int64_t padded;      /* N, the same padded to whole tiles. */
    int64_t rest_size;   /* D, which is H padded to a multiple of SIDE. */
    const void *states;  /* [M, H] in states_dtype. */
    int64_t states_dtype;
    const void *bias;    /* [V] in bias_dtype, or null. */
    int64_t bias_dtype;

    /* The screen, as basis.py and screen.py describe it. */
    const float *column_scale;  /* [D] */
    const float *lead_basis;    /* [LEAD + 1, D] */
    const float *lead_balance;  /* [LEAD] */
    const float *signs;         /* [ROUNDS, D] */
    const float *left;          /* [ROUNDS, D / SIDE, D / SIDE] */
    const float *right;         /* [ROUNDS, SIDE, SIDE] */
    const float *scale;         /* [N] */
    const uint16_t *lead_scale; /* [N] bf16 */
    const uint16_t *error;      /* [N] bf16 */
    const uint8_t *codes;       /* [N / TILE, D / 16, TILE, 4]. Bits 2 f and 2 f + 1 of byte b are column 4 f + b. */
    const int8_t *lead_codes;   /* [N / TILE, LEAD, TILE] */

    /* `estimate` writes these, and `certify` or `draw` reads them. */
    float *values;  /* [M, N] */
    float *lengths; /* [M, 2] */

    /* For rescoring. interface.py describes those that `Step` has too. */
    const void *rows; /* [V, H] in rows_dtype. */
    int64_t rows_dtype;
    RowProduct row_product; /* If it is set, it gives the exact logits, and `rows` is not read. */
    const void *row_product_argument;
    const Sampling *samplings; /* [M] */
    const uint8_t *banned;     /* [N], or null. */
    const float *probe;        /* [edited states, V], or null. */
    int64_t probe_stride;
    double sigmas;
    double logit_scale;
    double cap;
    double rounding;
    int64_t logits_dtype;
    int32_t *rescored; /* [M] the number of rows that were rescored. */

    /* Only `certify` uses these. */
    int64_t seeds;
    uint64_t *exact_rows; /* [M, N / 64] one bit for each row that was rescored, or null. */
    void *logits;         /* [M, V] in logits_dtype. */
    int64_t logits_stride;

    /* Only `fill_probe` and `draw` use these. For them, logits_dtype is the dtype that a logit is rounded to. */
    int64_t adds_bias_later; /* Whether the product is rounded too, before the bias is added. */
    const float *finals;     /* [65536], or null. */
    int64_t noise_kind;
    const void *noise; /* `Noise.values`. */
    int64_t noise_stride;
    const int64_t *positions; /* [M] */
    int64_t *tokens;          /* [M] */
    float *token_logits;      /* [M] */

    /* The kernel's own scratch space. */
    float *wide_states;  /* [M, H] */
    float *moved;        /* [M, 2, D] each state's rest, and room for rotating it. */
    int8_t *state_codes; /* [M, D] each state's rest, rounded. */
    Summary *summaries;  /* [M] */
    uint8_t *roles;      /* [M, N] written only for the states that have any. */
    uint64_t *chosen;    /* [M, N / 64] one bit for each row that is rescored. */
    int64_t next_task;   /* The threads draw their tasks from this counter, since tasks differ in length. */
} Job;

/* The paths that this CPU can run, as a sum of flags. */
EXPORT int64_t logitsurgery_paths(void);

/* The methods of `Kernel` in interface.py. Each returns 0 if it succeeds. */
EXPORT int64_t logitsurgery_estimate(Job *job);
EXPORT int64_t logitsurgery_certify(Job *job);
EXPORT int64_t logitsurgery_fill_probe(Job *job);
EXPORT int64_t logitsurgery_draw(Job *job);

/* Write `count` numbers as torch's generator makes them for `exponential_`, and advance its Mersenne Twister.
 * `words` are the generator's TWISTER_WORDS, of which `used` have been given out. Returns the new `used`.
 */
enum { TWISTER_WORDS = 624 };
EXPORT int64_t logitsurgery_uniforms(int64_t path, uint32_t *words, int64_t used, float *uniforms, int64_t count);

/* One checksum for each row. It needs AVX2. `key` holds random bytes, as many as a row has and 32 more. */
EXPORT int64_t logitsurgery_checksums(ParallelFor parallel_for, const void *rows, int64_t count, int64_t row_bytes,
                                      const void *key, uint64_t *sums);
