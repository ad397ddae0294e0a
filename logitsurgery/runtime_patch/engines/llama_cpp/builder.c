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

typedef struct {
    pid_t process;
    int output;
    char model[PATH_MAX], screen[PATH_MAX];
} Build;

static void *await_build(void *argument) {
    Build *build = argument;
    char fault[1024] = "";
    FILE *output = fdopen(build->output, "r");
    while (output && fgets(fault, sizeof fault, output)) fault[strcspn(fault, "\n")] = 0;
    if (output) fclose(output);
    int status = 0;
    while (waitpid(build->process, &status, 0) < 0 && errno == EINTR) continue;
    const char *cause =
        status ? "The build ended early. Memory may be short." : "The file does not hold the loaded head.";
    if (*fault || access(build->screen, F_OK))
        log_line("no screen was built for %s. %s", basename(build->model), *fault ? fault : cause);
    free(build);
    return NULL;
}

/* The builder gets none of the program's streams, so whoever reads those to their end does not wait for it. */
static bool spawn(char *const *words, int output, pid_t *process) {
    posix_spawn_file_actions_t streams;
    posix_spawn_file_actions_init(&streams);
    posix_spawn_file_actions_adddup2(&streams, output, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&streams, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&streams, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    int error = posix_spawn(process, words[0], &streams, NULL, words, environ);
    posix_spawn_file_actions_destroy(&streams);
    return !error;
}

bool start_build(const char *python, const char *model, const char *cache, const char *screen) {
    Dl_info ggml;
    int ends[2];
    if (!dladdr(api.ggml_get_type_traits, &ggml) || pipe2(ends, O_CLOEXEC)) return false;
    const char *words[] = {python, "-P", "-m", "logitsurgery.surgery.launch", model, cache, ggml.dli_fname, NULL};
    Build *build = calloc(1, sizeof *build);
    bool is_started = build && spawn((char *const *)words, ends[1], &build->process);
    close(ends[1]);
    pthread_t thread;
    if (is_started) {
        build->output = ends[0];
        snprintf(build->model, sizeof build->model, "%s", model);
        snprintf(build->screen, sizeof build->screen, "%s", screen);
        /* The program's signals are not for this thread. */
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        bool is_awaited = !pthread_create(&thread, NULL, await_build, build);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (is_awaited) return !pthread_detach(thread);
    }
    close(ends[0]);
    free(build);
    return is_started;
}
