#define _GNU_SOURCE
#include "builder.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "contract.h"
#include "counts.h"

typedef struct Build {
    char model[PATH_MAX], screen[PATH_MAX];
    int output;
    _Atomic enum { FAILED, RUNNING, BUILT } state;
    struct Build *next;
} Build;

static Build *builds; /* screens.c calls into this file with its lock held. */

static Build *build_of(const char *screen) {
    Build *build = builds;
    while (build && strcmp(build->screen, screen)) build = build->next;
    return build;
}

bool was_built(const char *screen) { return build_of(screen) && build_of(screen)->state == BUILT; }

static void *await_build(void *argument) {
    Build *build = argument;
    char fault[1024] = "";
    FILE *output = fdopen(build->output, "r");
    while (output && fgets(fault, sizeof fault, output)) fault[strcspn(fault, "\n")] = 0;
    if (output) fclose(output);
    bool is_built = !*fault && !access(build->screen, F_OK);
    if (!is_built)
        log_line("no screen was built for %s. %s", basename(build->model),
                 *fault ? fault : "Memory may be short, or the file may not hold the head that was loaded.");
    build->state = is_built ? BUILT : FAILED;
    return NULL;
}

/* A shell starts the builder and exits, so the builder is not the host program's child. The builder inherits none of
 * the host's standard streams either, so a process that reads those to EOF does not wait for the build.
 */
static bool spawn(const char *python, const char *model, const char *cache, int output) {
    Dl_info ggml;
    if (access(python, X_OK) || !dladdr(api.ggml_get_type_traits, &ggml)) return false;
    const char *script = "\"$0\" -P -m logitsurgery.surgery.launch \"$@\" </dev/null 2>/dev/null &";
    const char *words[] = {"/bin/sh", "-c", script, python, model, cache, ggml.dli_fname, NULL};
    posix_spawn_file_actions_t streams;
    posix_spawn_file_actions_init(&streams);
    posix_spawn_file_actions_adddup2(&streams, output, STDOUT_FILENO);
    pid_t shell;
    int error = posix_spawn(&shell, words[0], &streams, NULL, (char *const *)words, environ);
    posix_spawn_file_actions_destroy(&streams);
    while (!error && waitpid(shell, NULL, 0) < 0 && errno == EINTR) continue;
    return !error;
}

/* Starts a thread that waits for the build. The thread blocks all signals, which are meant for the host program. */
static bool start_waiting(Build *build) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool is_started = !pthread_create(&thread, NULL, await_build, build);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return is_started && !pthread_detach(thread);
}

bool start_build(const char *python, const char *model, const char *cache, const char *screen) {
    Build *build = build_of(screen);
    if (build && build->state == RUNNING) return true;
    if (!build && (build = calloc(1, sizeof *build))) {
        snprintf(build->screen, sizeof build->screen, "%s", screen);
        build->next = builds;
        builds = build;
    }
    int ends[2];
    if (!build || pipe2(ends, O_CLOEXEC)) return false;
    snprintf(build->model, sizeof build->model, "%s", model);
    build->output = ends[0];
    build->state = RUNNING;
    bool is_started = spawn(python, model, cache, ends[1]);
    close(ends[1]);
    if (is_started && start_waiting(build)) return true;
    close(ends[0]);
    build->state = FAILED;
    return is_started;
}
