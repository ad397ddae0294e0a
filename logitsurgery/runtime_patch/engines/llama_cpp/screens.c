#define _GNU_SOURCE
#include "screens.h"

#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "builder.h"
#include "counts.h"
#include "models.h"

static Head *heads;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

const char *name_of(const Head *head) { return basename(head->model); }

static bool find_rounding(Head *head, void *backend) {
    const CpuTraits *traits = traits_of(backend, head->weight->type);
    if (!traits) return false;
    if (traits->vec_dot_type == TYPE_F32) return true;
    /* ggml can't expand Q8_1, which has the values of Q8_0 and their sums. */
    int32_t type = traits->vec_dot_type == TYPE_Q8_1 ? TYPE_Q8_0 : traits->vec_dot_type;
    head->round_state = traits_of(backend, type)->from_float;
    head->expand_state = type == TYPE_Q8_K ? api.dequantize_row_q8_K : api.ggml_get_type_traits(type)->to_float;
    return head->round_state && head->expand_state;
}

/* Finds how ggml multiplies by the head, and the path of its screen. Or logs why the head can't be screened. */
static bool examine(Head *head, void *backend) {
    const Tensor *weight = head->weight;
    const char *name = name_of(head), *device = api.ggml_backend_name(backend);
    char screen[NAME_BYTES];
    if (strcmp(device, "CPU")) {
        log_line("%s runs as stock, because its head is on %s.", name, device);
    } else if (!rows_in_group(weight) || !name_screen(weight, screen)) {
        log_line("%s runs as stock, because llama.cpp has repacked its head in a way that is not known (%s).", name,
                 api.ggml_backend_buffer_name(weight->buffer));
    } else if (!find_rounding(head, backend)) {
        log_line("%s runs as stock, because ggml multiplies by its head in a way that is not known.", name);
    } else {
        head->group = rows_in_group(weight);
        size_t bytes = api.ggml_backend_buffer_get_alloc_size(weight->buffer, weight);
        head->group_bytes = head->group == 1 ? weight->nb[1] : bytes / weight->ne[1] * head->group;
        snprintf(head->screen_path, sizeof head->screen_path, "%s/%s", head->settings->cache, screen);
    }
    return head->group;
}

static void ask_for_screen(const Head *head, const char *fault) {
    const Settings *settings = head->settings;
    bool can_build = settings->python && *settings->python && head->model[0] == '/';
    if (can_build && start_build(settings->python, head->model, settings->cache, head->screen_path))
        log_line("%s is served on its own head for now. Its screen %s, and is being built.", name_of(head), fault);
    else
        log_line("%s is served on its own head, because its screen %s and LOGITSURGERY_PYTHON can't build it. Build it "
                 "into %s with logitsurgery run --model. That needs no restart.",
                 name_of(head), fault, settings->cache);
}

Head *open_head(const void *model, const Tensor *weight, void *backend, const Settings *settings) {
    pthread_mutex_lock(&lock);
    Head *head = heads;
    while (head && head->weight != weight) head = head->next;
    if (!head && (head = calloc(1, sizeof *head))) {
        head->weight = weight;
        head->next = heads;
        heads = head;
        head->settings = settings;
        if (!find_model_file(model, head->model))
            sprintf(head->model, "the model with a head of %" PRId64 " x %" PRId64, weight->ne[1], weight->ne[0]);
        if (examine(head, backend) && access(head->screen_path, F_OK)) ask_for_screen(head, "is not in the cache");
    }
    if (head) head->users++;
    pthread_mutex_unlock(&lock);
    return head;
}

/* A model outlives its contexts. So the head is dropped with its last context, before its address can be reused. */
void close_head(Head *head) {
    pthread_mutex_lock(&lock);
    if (!--head->users) {
        Head **link = &heads;
        while (*link != head) link = &(*link)->next;
        *link = head->next;
        free(head->screen);
        free(head);
    }
    pthread_mutex_unlock(&lock);
}

static void look_for_screen(Head *head) {
    struct stat file;
    bool is_built = was_built(head->screen_path);
    if (stat(head->screen_path, &file)) {
        if (is_built) ask_for_screen(head, "was dropped from the cache");
        return;
    }
    if (file.st_ino == head->damaged.st_ino && !memcmp(&file.st_ctim, &head->damaged.st_ctim, sizeof file.st_ctim))
        return;
    const Tensor *weight = head->weight;
    head->screen = read_screen(head->screen_path, weight->ne[1], weight->ne[0], &head->job);
    if (!head->screen) {
        if (!head->damaged.st_ino) ask_for_screen(head, "is damaged or can't be read");
        head->damaged = file;
        return;
    }
    utimensat(AT_FDCWD, head->screen_path, NULL, 0); /* The cache drops the screens that were used longest ago. */
    int64_t path = head->job.path = logitsurgery_paths() & PATH_AVX512 ? PATH_AVX512 : logitsurgery_paths();
    const char *kernel = path == PATH_AVX512 ? "cpu-avx512" : path == PATH_AVX2 ? "cpu-avx2" : "cpu-neon";
    log_line("%s has a rescued head, with kernel %s. Its screen takes %.1f MB (%.0f%% of the head, which is in %s%s).",
             name_of(head), kernel, file.st_size / 1e6,
             100.0 * file.st_size / (weight->ne[1] * weight->nb[1]), api.ggml_type_name(weight->type),
             head->group > 1 ? ", repacked" : "");
}

bool has_screen(Head *head) {
    pthread_mutex_lock(&lock);
    if (head->group && !head->screen && head->looked_at != time(NULL)) {
        head->looked_at = time(NULL);
        look_for_screen(head);
    }
    bool is_there = head->screen;
    pthread_mutex_unlock(&lock);
    return is_there;
}
