#include "models.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A string attached to a model or a tensor, by address. A later note for the same address replaces the earlier. */
typedef struct Note {
    const void *subject;
    char *text;
    struct Note *next;
} Note;

static Note *files, *screen_names;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void write_note(Note **link, const void *subject, const char *text) {
    pthread_mutex_lock(&lock);
    while (*link && (*link)->subject != subject) link = &(*link)->next;
    if (*link || (*link = calloc(1, sizeof **link))) {
        free((*link)->text);
        (*link)->subject = subject;
        (*link)->text = text ? strdup(text) : NULL;
    }
    pthread_mutex_unlock(&lock);
}

static bool read_note(Note *const *list, const void *subject, char *text, size_t room) {
    pthread_mutex_lock(&lock);
    const Note *note = *list;
    while (note && note->subject != subject) note = note->next;
    bool is_found = note && note->text && strlen(note->text) < room;
    if (is_found) strcpy(text, note->text);
    pthread_mutex_unlock(&lock);
    return is_found;
}

/* Links are not followed, because the parts of a split model in the Hub's cache are known by their links' names. */
static void *note_file(void *model, const char *path) {
    char folder[PATH_MAX] = "", whole[2 * PATH_MAX];
    if (!model) return NULL;
    bool is_relative = path[0] != '/' && getcwd(folder, sizeof folder);
    snprintf(whole, sizeof whole, "%s%s%s", folder, is_relative ? "/" : "", path);
    write_note(&files, model, whole);
    return model;
}

void *load_from_file(const char *path, Opaque settings) {
    return note_file(api.llama_model_load_from_file(path, settings), path);
}

void *load_from_splits(const char **paths, size_t count, Opaque settings) {
    return note_file(api.llama_model_load_from_splits(paths, count, settings), count ? paths[0] : "");
}

bool find_model_file(const void *model, char path[PATH_MAX]) { return read_note(&files, model, path, PATH_MAX); }

/* CPU_REPACK interleaves 4 or 8 rows, and AMX multiplies two tiles of 16 at a time. */
int rows_in_group(const Tensor *weight) {
    const char *buffer = api.ggml_backend_buffer_name(weight->buffer);
    if (!api.ggml_is_contiguous(weight)) return 0;
    if (api.ggml_backend_buffer_is_host(weight->buffer) && !weight->extra) return 1;
    int group = !strcmp(buffer, "AMX") ? 32 : strcmp(buffer, "CPU_REPACK") ? 0 : weight->ne[1] % 8 ? 4 : 8;
    return group && weight->ne[1] % group == 0 ? group : 0;
}

static bool may_be_head(const char *name) {
    return !strcmp(name, "output.weight") || !strcmp(name, "token_embd.weight") || strstr(name, ".shared_head_head.");
}

void set_tensor(Tensor *tensor, const void *data, size_t offset, size_t size) {
    if (may_be_head(tensor->name) && tensor->buffer && rows_in_group(tensor) > 1) {
        char name[NAME_BYTES];
        logitsurgery_name_screen(data, size, tensor->type, tensor->ne[1], name);
        write_note(&screen_names, tensor, size == tensor->ne[1] * tensor->nb[1] ? name : NULL);
    }
    api.ggml_backend_tensor_set(tensor, data, offset, size);
}

bool name_screen(const Tensor *weight, char name[NAME_BYTES]) {
    if (rows_in_group(weight) > 1)
        return may_be_head(weight->name) && read_note(&screen_names, weight, name, NAME_BYTES);
    logitsurgery_name_screen(weight->data, weight->ne[1] * weight->nb[1], weight->type, weight->ne[1], name);
    return true;
}
