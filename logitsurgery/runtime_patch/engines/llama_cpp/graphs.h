/* Finds the head in a graph of llama.cpp's, and runs nodes on the CPU back end's own threads. */
#pragma once
#include "../../kernels/cpu.h"
#include "contract.h"
#include "counts.h"

enum { MOST_HEAD_NODES = 5, LARGEST_TOP_K = 256 };

/* The product with the head, and the scales and the soft cap that follow it. */
typedef struct {
    Tensor nodes[MOST_HEAD_NODES]; /* Copies, which outlive the graph. */
    int count;
    double scale, cap; /* Together the nodes give `cap * tanh(scale * product / cap)`. A cap of 0 means no cap. */
    void *backend;
} HeadNodes;

typedef struct {
    HeadNodes head;
    Tensor *logits;  /* [states, V] */
    Tensor **nodes;  /* The graph's own nodes, from the product to the end. */
    int count;
    int top_k;       /* Samplers in the graph read this many logits of each state. 0 if there are none. */
} GraphEnd;

/* Runs this library's own graphs. Each context has a runner, since ggml's back ends serve one thread at a time. */
typedef struct {
    void *arena, *graph;
    Tensor *task; /* A node that calls `worker` on every thread. */
    Worker worker;
    void *job;
} Runner;

/* Leaves `end->logits` null if the graph gives no logits. */
Reason find_graph_end(void *scheduler, void *graph, GraphEnd *end);
/* Computes a graph as far as the head's input. Returns ggml's status, which is 0 for success. */
int compute_body(void *scheduler, void *graph, const GraphEnd *end);

bool open_runner(Runner *runner);
void close_runner(Runner *runner);
int run_nodes(Runner *runner, void *backend, Tensor *const *nodes, int count);
int run_on_all_threads(Runner *runner, void *backend, Worker worker, void *job);
/* Runs the head's first `nodes` nodes on `count` states, which matches unpatched llama.cpp to the last bit. `weight` is
 * the head's weight, or some of its rows.
 */
int run_head(Runner *runner, const HeadNodes *head, int nodes, Tensor *weight, float *states, int count, float *logits);
