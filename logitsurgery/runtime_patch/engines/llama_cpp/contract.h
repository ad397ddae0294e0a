/* Everything that the library assumes of llama.cpp and ggml: the layout of a few structs, and the functions below. They
 * are declared here so that the library builds with none of llama.cpp's files.
 */
#pragma once
#if !(defined(__x86_64__) || defined(__aarch64__)) || !defined(__linux__)
#error "Rescue in llama.cpp needs Linux on x86-64 or aarch64."
#endif

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TYPE_F32 = 0, TYPE_F16 = 1, TYPE_Q8_0 = 8, TYPE_Q8_1 = 9, TYPE_Q8_K = 15 };
enum { FLAG_OUTPUT = 2, FLAG_COMPUTE = 16 }; /* A back end skips a node that lacks FLAG_COMPUTE. */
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

typedef void (*Expand)(const void *rounded, float *values, int64_t count);
typedef void (*Round)(const float *values, void *rounded, int64_t count);

/* The start of struct ggml_type_traits. surgery/launch/rows.py repeats this layout. */
typedef struct {
    const char *type_name;
    int64_t blck_size, blck_size_interleave;
    size_t type_size;
    bool is_quantized;
    Expand to_float;
} TypeTraits;

/* The start of struct ggml_type_traits_cpu. */
typedef struct {
    Round from_float;
    void *vec_dot;
    int32_t vec_dot_type; /* A state is rounded to this type before the product. */
} CpuTraits;

/* The start of struct llama_sampler, and of the table of its functions. A sampler written in Python has no `name`. */
typedef struct {
    const struct {
        void *name;
    } *iface;
} SamplerStart;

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

/* llama_batch or llama_model_params, which a hook only passes on. Both are passed by value in memory, not in registers,
 * so a larger struct can stand in for either.
 */
typedef struct {
    uint64_t words[32];
} Opaque;

/* struct ggml_init_params */
typedef struct {
    size_t mem_size;
    void *mem_buffer;
    bool no_alloc;
} ArenaSettings;

typedef void (*CustomOp)(Tensor *node, int thread, int threads, void *argument);

/* The functions that are called or hooked. Every `void *` is a handle that is only passed on. */
#define FUNCTIONS(X)                                                                                                   \
    X(size_t, ggml_tensor_overhead, void)                                                                              \
    X(const TypeTraits *, ggml_get_type_traits, int32_t type)                                                          \
    X(void, dequantize_row_q8_K, const void *, float *, int64_t count)                                                 \
    X(const char *, ggml_type_name, int32_t type)                                                                      \
    X(const char *, ggml_op_desc, const Tensor *)                                                                      \
    X(bool, ggml_is_contiguous, const Tensor *)                                                                        \
    X(void, ggml_fp16_to_fp32_row, const void *, float *, int64_t count)                                               \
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
    X(void *, ggml_backend_dev_init, void *device, const char *settings)                                               \
    X(void, ggml_backend_free, void *backend)                                                                          \
    X(void *, ggml_backend_dev_backend_reg, void *device)                                                              \
    X(void *, ggml_backend_reg_get_proc_address, void *registry, const char *name)                                     \
    X(const char *, ggml_backend_buffer_name, void *buffer)                                                            \
    X(bool, ggml_backend_buffer_is_host, void *buffer)                                                                 \
    X(size_t, ggml_backend_buffer_get_alloc_size, void *buffer, const Tensor *)                                        \
    X(void, ggml_backend_tensor_set, Tensor *, const void *data, size_t offset, size_t size)                           \
    X(int, ggml_backend_sched_get_n_splits, void *scheduler)                                                           \
    X(void *, ggml_backend_sched_get_tensor_backend, void *scheduler, Tensor *)                                        \
    X(int, ggml_backend_sched_graph_compute_async, void *scheduler, void *graph)                                       \
    X(void *, llama_model_load_from_file, const char *path, Opaque)                                                    \
    X(void *, llama_model_load_from_splits, const char **paths, size_t count, Opaque)                                  \
    X(void *, llama_get_model, void *context)                                                                          \
    X(void *, llama_model_get_vocab, void *model)                                                                      \
    X(int32_t, llama_vocab_n_tokens, void *vocab)                                                                      \
    X(int32_t, llama_decode, void *context, Opaque)                                                                    \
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
    int32_t (*common_sampler_sample)(void *sampler, void *context, int index, bool grammar_first); /* Null in Python. */
    int32_t (*llama_process)(void *context, int type, void *batch); /* Null before llama.cpp had it. */
} Api;

extern Api api; /* llama.cpp's own functions, never our hooks. */

const char *program_name(void);
/* Whether this process is one of llama.cpp's own programs. Logs a line for any other program that links llama.cpp. */
bool is_known_program(void);

/* Fills `api` from a dlopen handle. Logs why and returns false if an assumption of this header does not hold. */
bool check_contract(void *library, bool *is_tested_release);

/* Whether an address lies in the library that has llama.cpp's own samplers. */
bool is_in_libllama(const void *address);

/* ggml's CPU traits for a tensor type, from the library that `backend` runs on. Null if they can't be found. */
const CpuTraits *traits_of(void *backend, int32_t type);
