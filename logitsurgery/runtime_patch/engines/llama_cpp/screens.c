#define _GNU_SOURCE
#include "screens.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "counts.h"
#include "screen_files.h"

static Head *heads;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

const char *name_of(const Head *head) { return basename(head->model); }

/* llama.cpp maps its models into memory, unless it is told not to or puts a tensor somewhere else. */
static void find_model(Head *head) {
    const Tensor *weight = head->weight;
    sprintf(head->model, "the model with a head of %" PRId64 " x %" PRId64, weight->ne[1], weight->ne[0]);
    char line[PATH_MAX];
    uintptr_t start, end, address = (uintptr_t)weight->data;
    FILE *maps = fopen("/proc/self/maps", "re");
    while (maps && fgets(line, sizeof line, maps)) {
        bool holds_weight =
            sscanf(line, "%" SCNxPTR "-%" SCNxPTR, &start, &end) == 2 && start <= address && address < end;
        if (holds_weight && strchr(line, '/')) strcpy(head->model, strtok(strchr(line, '/'), "\n"));
    }
    if (maps) fclose(maps);
}

static bool is_known_type(int32_t type) {
    return type == TYPE_Q4_K || type == TYPE_Q5_K || type == TYPE_Q6_K || type == TYPE_Q8_0 || type == TYPE_F16 ||
           type == TYPE_BF16;
}

/* Sets the head's traits, or says why it can't be screened. */
static bool find_product(Head *head, void *backend) {
    const Tensor *weight = head->weight;
    const char *name = name_of(head), *device = api.ggml_backend_name(backend);
    if (strcmp(device, "CPU")) {
        log_line("%s runs as stock, because its head is on %s.", name, device);
    } else if (!api.ggml_backend_buffer_is_host(weight->buffer) || weight->extra || !api.ggml_is_contiguous(weight)) {
        log_line("%s runs as stock, because llama.cpp has repacked its head (%s).", name,
                 api.ggml_backend_buffer_name(weight->buffer));
    } else if (!is_known_type(weight->type)) {
        log_line("%s runs as stock, because its head is in %s.", name, api.ggml_type_name(weight->type));
    } else {
        const TypeTraits *traits = traits_of(backend, weight->type);
        int32_t rounded = traits ? traits->vec_dot_type : -1;
        if (rounded == TYPE_Q8_K || rounded == TYPE_Q8_0 || rounded == TYPE_F32 || rounded == TYPE_F16 ||
            rounded == TYPE_BF16) {
            head->traits = traits;
            head->state_traits = traits_of(backend, rounded);
            return true;
        }
        log_line("%s runs as stock, because ggml multiplies by its head in a way that is not known.", name);
    }
    return false;
}

static void name_screen(Head *head, const char *cache) {
    const Tensor *weight = head->weight;
    char name[NAME_BYTES];
    logitsurgery_name_screen(weight->data, weight->ne[1] * weight->nb[1], weight->type, weight->ne[1], name);
    snprintf(head->screen_path, sizeof head->screen_path, "%s/%s", cache, name);
}

static void ask_for_screen(const Head *head, const char *fault) {
    char quoted[4 * PATH_MAX], *end = quoted; /* For a shell, between apostrophes. */
    for (const char *at = head->model[0] == '/' ? head->model : "FILE.gguf"; *at; at++)
        end += *at == '\'' ? sprintf(end, "'\\''") : sprintf(end, "%c", *at);
    log_line("%s is served on its own head, because its screen %s. This builds it, and needs no restart: "
             "logitsurgery run --model '%s'",
             name_of(head), fault, quoted);
}

Head *open_head(const Tensor *weight, void *backend, const char *cache) {
    pthread_mutex_lock(&lock);
    Head *head = heads;
    while (head && head->weight != weight) head = head->next;
    if (!head && (head = calloc(1, sizeof *head))) {
        head->weight = weight;
        head->next = heads;
        heads = head;
        find_model(head);
        if (find_product(head, backend)) {
            name_screen(head, cache);
            if (access(head->screen_path, F_OK)) ask_for_screen(head, "is not in the cache");
        }
    }
    if (head) head->users++;
    pthread_mutex_unlock(&lock);
    return head;
}

/* A model outlives its contexts. So when the last one goes, the head is forgotten before its address can be reused. */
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
    if (stat(head->screen_path, &file)) return;
    if (file.st_ino == head->damaged.st_ino && !memcmp(&file.st_ctim, &head->damaged.st_ctim, sizeof file.st_ctim))
        return;
    const Tensor *weight = head->weight;
    head->screen = read_screen(head->screen_path, weight->ne[1], weight->ne[0], &head->job);
    if (!head->screen) {
        head->damaged = file;
        ask_for_screen(head, "is damaged or can't be read");
        return;
    }
    head->job.path = logitsurgery_paths() & PATH_AVX512 ? PATH_AVX512 : PATH_AVX2;
    log_line("%s has a rescued head, with kernel %s. Its screen takes %.1f MB (%.0f%% of the head, which is in %s).",
             name_of(head), head->job.path == PATH_AVX512 ? "cpu-avx512" : "cpu-avx2", file.st_size / 1e6,
             100.0 * file.st_size / (weight->ne[1] * weight->nb[1]), api.ggml_type_name(weight->type));
}

bool has_screen(Head *head) {
    pthread_mutex_lock(&lock);
    if (head->traits && !head->screen && head->looked_at != time(NULL)) {
        head->looked_at = time(NULL);
        look_for_screen(head);
    }
    bool is_there = head->screen;
    pthread_mutex_unlock(&lock);
    return is_there;
}
