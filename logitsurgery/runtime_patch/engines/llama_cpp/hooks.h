/* Sends every call of a shared library's function to a hook.
 *
 * This library could export functions under llama.cpp's names instead. Such exports would catch calls in every process
 * that inherits LD_PRELOAD, also where a program has loaded llama.cpp privately and the originals can't be found.
 */
#pragma once
#include <stdbool.h>
#include <stddef.h>

typedef struct {
    const char *name;
    void *original; /* Null if this release has no such function. */
    void *function;
} Hook;

/* Returns false if some calls still go to an original. */
bool install_hooks(const Hook *hooks, size_t count);
