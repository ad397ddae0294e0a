/* Runs when the library is preloaded. Unless rescue is on and the process is a known llama.cpp, it changes nothing. */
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

__attribute__((constructor)) static void load(void) {
    const char *wish = getenv("LOGITSURGERY_RESCUE");
    if (!wish || is_one_of(wish, OFF) || !check_contract()) return;
    if (!is_one_of(wish, ON)) {
        log_line("llama.cpp runs as stock, because LOGITSURGERY_RESCUE is '%s', which is neither 1 nor 0.", wish);
        return;
    }
    const char *cache = getenv("LOGITSURGERY_CACHE");
    double max_states = DEFAULT_MAX_STATES, audit = 0;
    if (!read_number("LOGITSURGERY_MAX_STATES", INT_MAX, "a whole number of 0 or more", &max_states)) return;
    if (!read_number("LOGITSURGERY_AUDIT", 1, "a share of steps, such as 0.01", &audit)) return;
    if (!logitsurgery_paths()) {
        log_line("llama.cpp runs as stock, because this processor lacks AVX2.");
    } else if (!cache) {
        log_line("llama.cpp runs as stock, because LOGITSURGERY_CACHE is not set. See logitsurgery run --print-env.");
    } else if (!start_rescue((Settings){cache, max_states < MOST_STATES ? max_states : MOST_STATES, audit})) {
        log_line("llama.cpp runs as stock, because this system does not let its calls be redirected.");
    }
}

__attribute__((destructor)) static void unload(void) { finish_rescue(); }
