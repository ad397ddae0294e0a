#include "graphs.h"

#include <string.h>

enum { MOST_LATER_NODES = 4096 }; /* Nodes after the head. In-graph samplers add some for each sequence. */

static bool is_op(const Tensor *node, const char *op) { return !strcmp(api.ggml_op_desc(node), op); }

static float parameter(const Tensor *node, int index) {
    float value;
    memcpy(&value, node->op_params + index, sizeof value);
    return value;
}

/* Fills in `scale` and `cap`. Returns false for any node that is not a positive scale or a single tanh. */
static bool read_transform(HeadNodes *head) {
    head->scale = 1;
    for (const Tensor *node = head->nodes + 1; node < head->nodes + head->count; node++) {
        if (is_op(node, "TANH") && !head->cap) {
            head->cap = 1;
        } else if (is_op(node, "SCALE") && parameter(node, 0) > 0 && parameter(node, 1) == 0) {
            head->scale *= parameter(node, 0);
            head->cap *= parameter(node, 0);
        } else {
            return false;
        }
    }
    return true;
}

static bool is_among(const Tensor *tensor, Tensor *const *tensors, int count) {
    for (int one = 0; one < count; one++)
        if (tensors[one] == tensor) return true;
    return false;
}

/* Whether the nodes after the head read the logits only through a top-k. Sets `end->top_k`. */
static bool read_later_nodes(void *scheduler, GraphEnd *end) {
    if (end->count == end->head.count) return true;
    /* With one split every node is on the CPU, and no copy between devices can overwrite the head's input. */
    if (end->count - end->head.count > MOST_LATER_NODES || api.ggml_backend_sched_get_n_splits(scheduler) != 1)
        return false;
    Tensor *whole[MOST_LATER_NODES + 1] = {end->logits}; /* The tensors that hold whole rows of logits. */
    int count = 1;
    for (int at = end->head.count; at < end->count; at++) {
        Tensor *node = end->nodes[at];
        if (!(node->flags & FLAG_COMPUTE)) continue;
        for (int source = 0; source < MOST_SOURCES; source++) {
            if (is_among(node->src[source], end->nodes, end->head.count - 1)) return false;
            if (source > 0 && is_among(node->src[source], whole, count)) return false;
        }
        if (!is_among(node->src[0], whole, count)) continue;
        if (is_op(node, "PAD") || is_op(node, "VIEW") || is_op(node, "RESHAPE")) {
            if (node->flags & FLAG_OUTPUT) return false;
            whole[count++] = node;
        } else if (is_op(node, "TOP_K") && node->src[0]->ne[0] == end->logits->ne[0]) {
            end->top_k = node->ne[0] > end->top_k ? node->ne[0] : end->top_k;
        } else if (!is_op(node, "GET_ROWS") || !is_op(node->src[1], "TOP_K")) {
            return false;
        }
    }
    return end->top_k <= LARGEST_TOP_K;
}

Reason find_graph_end(void *scheduler, void *graph, GraphEnd *end) {
    Tensor **nodes = api.ggml_graph_nodes(graph);
    int count = api.ggml_graph_n_nodes(graph), last = count - 1;
    *end = (GraphEnd){0};
    while (last >= 0 && strcmp(nodes[last]->name, "result_output")) last--;
    if (last < 0 || !nodes[last]->ne[1]) return GRAPH;
    end->logits = nodes[last];

    int first = last;
    for (; !is_op(nodes[first], "MUL_MAT"); first--)
        if (!first || nodes[first]->src[0] != nodes[first - 1] || last - first + 1 == MOST_HEAD_NODES) return GRAPH;
    const Tensor *weight = nodes[first]->src[0], *states = nodes[first]->src[1];
    if (!is_op(weight, "NONE") || states->type != TYPE_F32 || !api.ggml_is_contiguous(states)) return GRAPH;
    if (states->ne[2] * states->ne[3] != 1) return GRAPH;
    end->nodes = nodes + first;
    end->count = count - first;
    end->head.backend = api.ggml_backend_sched_get_tensor_backend(scheduler, nodes[first]);
    for (int at = first; at <= last; at++) {
        if (api.ggml_backend_sched_get_tensor_backend(scheduler, nodes[at]) != end->head.backend) return GRAPH;
        end->head.nodes[end->head.count++] = *nodes[at];
    }
    return read_transform(&end->head) && read_later_nodes(scheduler, end) ? SCREENED : GRAPH;
}

int compute_body(void *scheduler, void *graph, const GraphEnd *end) {
    int32_t flags[MOST_HEAD_NODES + MOST_LATER_NODES];
    for (int at = 0; at < end->count; at++) {
        flags[at] = end->nodes[at]->flags;
        end->nodes[at]->flags &= ~FLAG_COMPUTE;
    }
    int status = api.ggml_backend_sched_graph_compute_async(scheduler, graph); /* The CPU back end is synchronous. */
    for (int at = 0; at < end->count; at++) end->nodes[at]->flags = flags[at];
    return status;
}

static void call_worker(Tensor *node, int thread, int threads, void *argument) {
    const Runner *runner = argument;
    runner->worker(thread, thread + 1, runner->job);
}

bool open_runner(Runner *runner) {
    size_t bytes = api.ggml_graph_overhead_custom(MOST_LATER_NODES, false) + api.ggml_tensor_overhead();
    runner->arena = api.ggml_init((ArenaSettings){.mem_size = bytes, .no_alloc = true});
    if (!runner->arena) return false;
    runner->graph = api.ggml_new_graph_custom(runner->arena, MOST_LATER_NODES, false);
    runner->task = api.ggml_custom_4d(runner->arena, TYPE_F32, 1, 1, 1, 1, NULL, 0, call_worker, ALL_THREADS, runner);
    runner->task->flags |= FLAG_COMPUTE;
    return true;
}

void close_runner(Runner *runner) {
    if (runner->arena) api.ggml_free(runner->arena);
}

int run_nodes(Runner *runner, void *backend, Tensor *const *nodes, int count) {
    if (!count) return 0;
    api.ggml_graph_clear(runner->graph);
    for (int at = 0; at < count; at++) api.ggml_graph_add_node(runner->graph, nodes[at]);
    int status = api.ggml_backend_graph_compute(backend, runner->graph);
    /* The host's abort callback stops any graph on its back end, even after the decode. Retry on a fresh back end. */
    if (status && (backend = api.ggml_backend_dev_init(api.ggml_backend_get_device(backend), NULL))) {
        status = api.ggml_backend_graph_compute(backend, runner->graph);
        api.ggml_backend_free(backend);
    }
    return status;
}

int run_on_all_threads(Runner *runner, void *backend, Worker worker, void *job) {
    runner->worker = worker;
    runner->job = job;
    return run_nodes(runner, backend, &runner->task, 1);
}

static void set_shape(Tensor *tensor, int64_t width, int64_t count, float *data) {
    size_t bytes = 4 * width * count;
    memcpy(tensor->ne, (int64_t[]){width, count, 1, 1}, sizeof tensor->ne);
    memcpy(tensor->nb, (size_t[]){4, 4 * width, bytes, bytes}, sizeof tensor->nb);
    tensor->buffer = tensor->view_src = NULL;
    tensor->data = data;
}

int run_head(Runner *runner, const HeadNodes *head, int nodes, Tensor *weight, float *states, int count,
             float *logits) {
    Tensor input = {.type = TYPE_F32}, copies[MOST_HEAD_NODES], *in_order[MOST_HEAD_NODES];
    set_shape(&input, weight->ne[0], count, states);
    for (int at = 0; at < nodes; at++) {
        in_order[at] = memcpy(copies + at, head->nodes + at, sizeof(Tensor));
        set_shape(copies + at, weight->ne[1], count, logits);
        copies[at].src[0] = at ? copies + at - 1 : weight;
    }
    copies[0].src[1] = &input;
    return run_nodes(runner, head->backend, in_order, nodes);
}
