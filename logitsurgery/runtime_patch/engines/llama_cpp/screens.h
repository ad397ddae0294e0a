/* Finds the screen of each head that a process has loaded. Contexts that share a head share its screen. */
#pragma once
#include <limits.h>
#include <sys/stat.h>
#include <time.h>

#include "../../kernels/cpu.h"
#include "contract.h"
#include "rescue.h"

typedef struct Head {
    const Tensor *weight;
    char model[PATH_MAX];      /* The file that holds the weight, or words that describe it. */
    const Settings *settings;
    int group;          /* `rows_in_group`. It is 0 if this head can never be screened. */
    size_t group_bytes;
    Round round_state;  /* These two give a state as ggml multiplies by it. Both are null if it is not rounded. */
    Expand expand_state;
    char screen_path[PATH_MAX];
    void *screen; /* Null until the screen has been read. */
    Job job;      /* The fields that describe the screen. */
    time_t looked_at;
    struct stat damaged; /* The file that was last found damaged, so that it is not read again. */
    int users;
    struct Head *next;
} Head;

/* Null if memory ran out. `backend` is the one that multiplies by the weight. */
Head *open_head(const void *model, const Tensor *weight, void *backend, const Settings *settings);
void close_head(Head *head);

/* A screen that is missing is looked for again every second, so one that is built later is taken up. */
bool has_screen(Head *head);
const char *name_of(const Head *head);
