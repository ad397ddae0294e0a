/* Runs when the library is preloaded. Unless rescue is on and llama.cpp is present, nothing is changed. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "head.h"
#include "rescue.h"

enum { DEFAULT_MAX_STATES = 16 }; /* ggml's own products gain more from larger batches than the screen does. */

/* heads/switch.py takes the same words. */
static const char *const ON[] = {"1", "true", "yes", "on", NULL}, *const OFF[] = {"", "0", "false", "no", "off", NULL};

static bool is_one_of(const char *text, const char *const *words) {
    while (*words && strcasecmp(text, *words)) words++;
    return *words;
}

/* Leaves `value` as it is if the variable is not set. */
static bool read_number(const char *variable, double largest, const char *advice, double *value) {
    const char *text = getenv(variable);
    char rest;
    if (!text || !*text || (sscanf(text, "%lf %c", value, &rest) == 1 && *value >= 0 && *value <= largest)) return true;
    log_line("llama.cpp runs as stock, because %s is '%s'. Use %s.", variable, text, advice);
    return false;
}

static void attach(void *library) {
    Settings settings = {.cache = getenv("LOGITSURGERY_CACHE"), .python = getenv("LOGITSURGERY_PYTHON")};
    const char *wish = getenv("LOGITSURGERY_RESCUE");
    if (!wish || is_one_of(wish, OFF)) return; /* A Python program may have changed the variable. */
    if (!is_one_of(wish, ON)) {
        log_line("llama.cpp runs as stock, because LOGITSURGERY_RESCUE is '%s', which is neither 1 nor 0.", wish);
        return;
    }
    double max_states = -1;
    if (!read_number("LOGITSURGERY_MAX_STATES", INT_MAX, "a whole number of 0 or more", &max_states)) return;
    if (!read_number("LOGITSURGERY_AUDIT", 1, "a share of steps, such as 0.01", &settings.audit)) return;
    settings.is_timed = max_states < 0;
    settings.max_states = settings.is_timed ? DEFAULT_MAX_STATES : max_states < MOST_STATES ? max_states : MOST_STATES;
    if (!logitsurgery_paths()) {
        log_line("llama.cpp runs as stock, because this processor lacks AVX2.");
    } else if (!settings.cache) {
        log_line("llama.cpp runs as stock, because LOGITSURGERY_CACHE is not set. See logitsurgery run --print-env.");
    } else if (check_contract(library, &settings.is_tested_release) && !start_rescue(settings)) {
        log_line("llama.cpp runs as stock, because this system does not let its calls be redirected.");
    }
}

static int find_libllama(struct dl_phdr_info *object, size_t size, void *path) {
    *(const char **)path = object->dlpi_name;
    return !strncmp(basename(object->dlpi_name), "libllama.so", 11);
}

/* Python calls this audit hook before ctypes looks a function up, so llama-cpp-python finds the hooks in place of the
 * originals.
 */
static int on_python_event(const char *event, void *arguments, void *unused) {
    static bool has_met_llama_cpp;
    const char *path;
    if (has_met_llama_cpp || strcmp(event, "ctypes.dlsym") || !dl_iterate_phdr(find_libllama, &path)) return 0;
    has_met_llama_cpp = true;
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (library) attach(library);
    return 0;
}

/* Python frees an audit hook as it exits. That crashes if Python's allocator has changed since the hook was added. */
static bool may_change_allocator(int count, char **words) {
    const char *allocator = getenv("PYTHONMALLOC"), *dev_mode = getenv("PYTHONDEVMODE");
    for (int at = 1; at < count && words[at][0] == '-'; at++) {
        const char *option = strpbrk(words[at], "XWcm"); /* All four take a value. -c and -m end Python's options. */
        if (!option || words[at][1] == '-') continue;
        if (*option == 'c' || *option == 'm') break;
        const char *value = option[1] || at + 1 == count ? option + 1 : words[++at];
        if (*option == 'X' && (!strcmp(value, "dev") || !strncmp(value, "dev=", 4))) return true;
    }
    return (allocator && strstr(allocator, "debug")) || (dev_mode && *dev_mode);
}

/* glibc passes a constructor the program's arguments. */
__attribute__((constructor)) static void load(int count, char **words) {
    const char *wish = getenv("LOGITSURGERY_RESCUE");
    if (!wish || is_one_of(wish, OFF)) return;
    int (*add_python_hook)(int (*)(const char *, void *, void *), void *) = dlsym(RTLD_DEFAULT, "PySys_AddAuditHook");
    if (is_known_program()) attach(RTLD_DEFAULT);
    else if (!add_python_hook || strncmp(program_name(), "python", 6)) return;
    else if (may_change_allocator(count, words)) log_line("llama.cpp runs as stock in Python's development mode.");
    else add_python_hook(on_python_event, NULL);
}

__attribute__((destructor)) static void unload(void) { finish_rescue(); }
