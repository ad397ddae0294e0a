/* Everything that the library assumes of llama.cpp and ggml: the layout of four structs, and the functions below.
 * It is written out here so that the library builds with none of llama.cpp's files.
 */
#pragma once
#if !defined(__x86_64__) || !defined(__linux__)
#error "Rescue in llama.cpp needs Linux on x86-64."
#endif

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q8_0 = 8,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_Q8_K = 15,
    TYPE_BF16 = 30
};
enum { FLAG_OUTPUT = 2, FLAG_COMPUTE = 16 }; /* A back end passes over a node that lacks FLAG_COMPUTE. */
enum { MOST_SOURCES = 10, ALL_THREADS = -1, PROCESS_DECODE = 1 };

/* struct ggml_tensor */
typedef struct Tensor {
    int32_t type;
    void *buffer;
    int64_t ne[4]; /* The shape, innermost first. */
    size_t nb[4];  /* The strides in bytes. */
    int32_t op;
    int32_t op_params[16];
    int32_t flags;
    struct Tensor *src[MOST_SOURCES];
    struct Tensor *view_src;
    size_t view_offs;
    void *data;
    char name[64];
    void *extra;
    char padding[8];
} Tensor;

/* struct ggml_type_traits_cpu */
typedef struct {
    void (*from_float)(const float *values, void *rounded, int64_t count);
    void (*vec_dot)(int count, float *sum, size_t, const void *row, size_t, const void *state, size_t, int rows);
    int32_t vec_dot_type; /* A state is rounded to this type before the product. */
} TypeTraits;

/* llama_token_data and llama_token_data_array */
typedef struct {
    int32_t id;
    float logit, p;
} Candidate;

typedef struct {
    Candidate *data;
    size_t size;
    int64_t selected;
    bool sorted;
} Candidates;

/* llama_batch and struct ggml_init_params. Both are passed by value. */
typedef struct {
    int32_t n_tokens;
    void *arrays[6];
} Batch;

typedef struct {
    size_t mem_size;
    void *mem_buffer;
    bool no_alloc;
} ArenaSettings;

typedef void (*CustomOp)(Tensor *node, int thread, int threads, void *argument);

/* The functions that are called or hooked. Every `void *` is a handle that is only passed on. */
#define FUNCTIONS(X)                                                                                                   \
    X(size_t, ggml_tensor_overhead, void)                                                                              \
    X(size_t, ggml_row_size, int32_t type, int64_t count)                                                              \
    X(const char *, ggml_type_name, int32_t type)                                                                      \
    X(const char *, ggml_op_desc, const Tensor *)                                                                      \
    X(bool, ggml_is_contiguous, const Tensor *)                                                                        \
    X(void, ggml_fp16_to_fp32_row, const void *, float *, int64_t count)                                               \
    X(void, ggml_bf16_to_fp32_row, const void *, float *, int64_t count)                                               \
    X(void *, ggml_init, ArenaSettings)                                                                                \
    X(void, ggml_free, void *arena)                                                                                    \
    X(Tensor *, ggml_custom_4d, void *arena, int32_t type, int64_t, int64_t, int64_t, int64_t, Tensor **, int,         \
      CustomOp, int threads, void *argument)                                                                           \
    X(size_t, ggml_graph_overhead_custom, size_t nodes, bool gradients)                                                \
    X(void *, ggml_new_graph_custom, void *arena, size_t nodes, bool gradients)                                        \
    X(void, ggml_graph_clear, void *graph)                                                                             \
    X(void, ggml_graph_add_node, void *graph, Tensor *)                                                                \
    X(int, ggml_graph_n_nodes, void *graph)                                                                            \
    X(Tensor **, ggml_graph_nodes, void *graph)                                                                        \
    X(const char *, ggml_backend_name, void *backend)                                                                  \
    X(int, ggml_backend_graph_compute, void *backend, void *graph)                                                     \
    X(void *, ggml_backend_get_device, void *backend)                                                                  \
    X(void *, ggml_backend_dev_backend_reg, void *device)                                                              \
    X(void *, ggml_backend_reg_get_proc_address, void *registry, const char *name)                                     \
    X(const char *, ggml_backend_buffer_name, void *buffer)                                                            \
    X(bool, ggml_backend_buffer_is_host, void *buffer)                                                                 \
    X(int, ggml_backend_sched_get_n_splits, void *scheduler)                                                           \
    X(void *, ggml_backend_sched_get_tensor_backend, void *scheduler, Tensor *)                                        \
    X(int, ggml_backend_sched_graph_compute_async, void *scheduler, void *graph)                                       \
    X(void *, llama_get_model, void *context)                                                                          \
    X(void *, llama_model_get_vocab, void *model)                                                                      \
    X(int32_t, llama_vocab_n_tokens, void *vocab)                                                                      \
    X(int32_t, llama_decode, void *context, Batch)                                                                     \
    X(void, llama_free, void *context)                                                                                 \
    X(float *, llama_get_logits, void *context)                                                                        \
    X(float *, llama_get_logits_ith, void *context, int32_t index)                                                     \
    X(int32_t, llama_sampler_sample, void *sampler, void *context, int32_t index)                                      \
    X(void, llama_sampler_apply, void *sampler, Candidates *)                                                          \
    X(const char *, llama_sampler_name, void *sampler)                                                                 \
    X(int32_t, llama_sampler_chain_n, void *chain)                                                                     \
    X(void *, llama_sampler_chain_get, void *chain, int32_t index)

#define COMMON_SAMPLER_SAMPLE "_Z21common_sampler_sampleP14common_samplerP13llama_contextib"

typedef struct {
#define MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
    FUNCTIONS(MEMBER)
#undef MEMBER
    int32_t (*common_sampler_sample)(void *sampler, void *context, int index, bool grammar_first);
    int32_t (*llama_process)(void *context, int type, void *batch); /* Null before llama.cpp had it. */
} Api;

extern Api api; /* llama.cpp's own functions, never our hooks. */

/* Fills `api`. Returns false, after a log line if there is a llama.cpp, unless this program and release are known. */
bool check_contract(void);

/* ggml's own product for a type, from the library that `backend` runs on. Null if that can't be found. */
const TypeTraits *traits_of(void *backend, int32_t type);
