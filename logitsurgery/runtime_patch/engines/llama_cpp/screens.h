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
    char model[PATH_MAX];      /* The file that holds the weight, or else a description of the model. */
    const Settings *settings;
    int group;          /* From `rows_in_group`. 0 if this head can never be screened. */
    size_t group_bytes;
    Round round_state;  /* Round, then expand, to get the state that ggml multiplies. Both null if unrounded. */
    Expand expand_state;
    char screen_path[PATH_MAX];
    void *screen; /* Null until the screen has been read. */
    Job job;      /* The fields that describe the screen. */
    time_t looked_at;
    struct stat damaged; /* The file that was last found damaged, so that it is not read again. */
    int users;
    struct Head *next;
} Head;

/* Null if memory ran out. `backend` is the back end that multiplies by the weight. */
Head *open_head(const void *model, const Tensor *weight, void *backend, const Settings *settings);
void close_head(Head *head);

/* Looks for a missing screen at most once a second, so a screen that is built later gets loaded. */
bool has_screen(Head *head);
const char *name_of(const Head *head);
