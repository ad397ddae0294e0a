/* A cached screen file: a header with a checksum, then each of `Screen.tensors()`, padded to a multiple of 64 bytes. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "../../kernels/cpu.h"

enum { NAME_BYTES = 80 };

/* Reads a screen file into memory, and points the screen fields of `job` there. Returns the memory, or null if the file
 * is damaged or unreadable.
 */
void *read_screen(const char *path, int64_t rows, int64_t hidden_size, Job *job);
size_t screen_bytes(int64_t rows, int64_t hidden_size);

/* surgery/launch/library.py calls these three functions too. */
EXPORT void logitsurgery_name_screen(const void *head, int64_t bytes, int64_t type, int64_t rows,
                                     char name[NAME_BYTES]);
EXPORT void logitsurgery_seal_screen(void *file, int64_t bytes, const char *name);
EXPORT bool logitsurgery_screen_is_whole(const char *path, int64_t rows, int64_t hidden_size);
