/* The interface of the CPU kernel. cpu.py calls it for torch, and engines/llama_cpp/head.c for llama.cpp. */
#pragma once
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

#define PATH_AVX2 1
#define PATH_AVX512 2
#define PATH_NEON 4

/* These constants repeat those of the Python files in this folder. The check at load fails if they differ. */
enum { LEAD = 16, SIDE = 64, ROUNDS = 3, ROW_TILE = 128 };
enum { ERROR_STEPS = 400, BROKEN = 255, SECOND_TERMS = 3 };
#define STATE_ROUNDING 0.045f
#define SIGMAS_FOR_EACH_PLANE 1.02 /* A factor on SIGMAS. */
enum { UNRANKED = 1, EXACT = 2, MOST_SEEDS = 512, GROUPS = 1024, NO_TOKEN = -1 };
enum { AFTER_TOP_K = 1, AFTER_MIN_P = 2 };
enum { EXPONENTIAL, UNIFORM, VLLM_MURMUR, SGLANG_MURMUR, SPLITMIX };
#define PROBE 1.2837461f
enum { FLOAT32, BFLOAT16, FLOAT16 };

typedef void (*Worker)(int64_t begin, int64_t end, void *job);
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain, Worker worker, void *job);
typedef void (*RowProducts)(void *argument, const int32_t *rows, int64_t count, float *products);

/* What `estimate` computes for one state. The summary fills the first SUMMARY_BYTES of the state's workspace.
 *
 * The *lead* is the state's projection on the LEAD leading directions of basis.py, and the *rest* is the residual.
 */
enum { SUMMARY_BYTES = 128 };
typedef struct {
    float length, lead_length; /* The norms of the rest and of the lead. They scale the rows' errors. */
    float lead[LEAD];          /* The state along the lead directions. */
    float shared;              /* The state's product with the mean row. */
    float step;                /* The quantization step of the rest's int8 codes. */
    float half_sum;            /* Half the sum of those codes. */
    float middle;              /* The sum of table entries that stands for a product of 0. */
} Summary;

/* One row of `Step.sampling_table`. */
typedef struct {
    float temperature, top_k, top_p, min_p, top_p_order;
    float probe_row; /* -1 if the state has no mask, bias or penalty. */
} Sampling;

/* The arguments of a step's entry points. cpu.py mirrors this struct field for field. Every field is 8 bytes wide. */
typedef struct {
    ParallelFor parallel_for;
    int64_t threads;
    int64_t path;        /* One of the PATH_ flags that `logitsurgery_paths` gives. */
    int64_t batch;       /* M, the number of states. */
    int64_t hidden_size; /* H. */
    int64_t count;       /* V, the number of rows. */
    int64_t padded;      /* N, which is V padded to whole tiles. */
    int64_t rest_size;   /* D, which is H padded to a multiple of SIDE. */
    const void *states;  /* [M, H] in states_dtype. */
    int64_t states_dtype;
    const void *bias;    /* [V] in bias_dtype, or null. */
    int64_t bias_dtype;

    /* The screen, as basis.py and planes.py describe it. */
    const float *column_scale;  /* [D] */
    const float *lead_basis;    /* [LEAD + 1, D] */
    const float *lead_balance;  /* [LEAD] */
    const float *signs;         /* [ROUNDS, D] */
    const float *left;          /* [ROUNDS, D / SIDE, D / SIDE] */
    const float *right;         /* [ROUNDS, SIDE, SIDE] */
    const uint16_t *scale;      /* [N] bf16, of the first plane. */
    const uint16_t *lead_scale; /* [N] bf16 */
    const uint8_t *error;       /* [N] the first plane's error, in 1 / ERROR_STEPS of the row's scale. */
    const uint8_t *first_plane;
    const int8_t *lead_codes;
    const uint8_t *second_plane;

    /* `estimate` writes these two buffers, and `refine` and `certify` read them. `draw` needs neither. */
    float *values;   /* [M, N] */
    void *workspace; /* [M, logitsurgery_workspace_bytes] */

    /* For rescoring. interface.py describes the fields that `Step` has too. */
    const void *rows; /* [V, H] in rows_dtype. */
    int64_t rows_dtype;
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

    /* Only `certify` uses these fields. */
    int64_t seeds;
    double gap; /* If nonzero, the tokens within `gap` of the best final logit are certified, not the top k. */
    void *logits; /* [M, V] in logits_dtype. */
    int64_t logits_stride;
    /* A caller with a product of its own sets these fields in place of `rows` and `logits`, for one state. The seeds
     * (the rows with the best estimates) are rescored with that product, on the caller's thread, and the other rows are
     * only marked.
     */
    RowProducts row_products;
    void *row_products_argument;
    uint64_t *marked_rows; /* [N / 64] one bit for each row that must be rescored. */

    /* Only `fill_probe` and `draw` use these fields. For both, logits_dtype is the dtype that a logit is rounded to. */
    int64_t adds_bias_later; /* Whether the product is rounded too, before the bias is added. */
    const float *finals;     /* [65536], or null. */
    int64_t noise_kind;
    const void *noise; /* `Noise.values`. */
    int64_t noise_stride;
    const int64_t *positions; /* [M] */
    int64_t *tokens;          /* [M] */
    float *token_logits;      /* [M] */

    /* The kernel's own scratch space. */
    float *wide_states; /* [M, H] */
    float *moved;       /* [M, 2, D] each state's rest, and room for rotating it. */
    struct Slot *slots; /* [M] */
    float *uncapped;    /* This buffer and the next two are split among the states. See `Search`. */
    float *highest;
    uint64_t *refined;
    int64_t next_task; /* The threads take their tasks from this counter, since tasks differ in length. */
} Job;

/* The instruction sets that this CPU supports, as a sum of PATH_ flags. */
EXPORT int64_t logitsurgery_paths(void);

EXPORT int64_t logitsurgery_workspace_bytes(int64_t padded, int64_t rest_size);

/* The methods of `Kernel` in interface.py. Each returns 0 if it succeeds. */
EXPORT int64_t logitsurgery_estimate(Job *job);
EXPORT int64_t logitsurgery_refine(Job *job); /* Refines every estimate with the second plane. */
EXPORT int64_t logitsurgery_certify(Job *job);
EXPORT int64_t logitsurgery_fill_probe(Job *job);
EXPORT int64_t logitsurgery_draw(Job *job);

/* Write `count` numbers as torch's generator makes them for `exponential_`, and advance its Mersenne Twister.
 * `words` are the generator's TWISTER_WORDS, of which `used` have been given out. Returns the new `used`.
 */
enum { TWISTER_WORDS = 624 };
EXPORT int64_t logitsurgery_uniforms(int64_t path, uint32_t *words, int64_t used, float *uniforms, int64_t count);

/* One checksum for each row. Needs AVX2. `key` holds random bytes, as many as a row has and 32 more. */
EXPORT int64_t logitsurgery_checksums(ParallelFor parallel_for, const void *rows, int64_t count, int64_t row_bytes,
                                      const void *key, uint64_t *sums);
