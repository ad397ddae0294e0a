/* What is known only while a model loads: its file, and the bytes of a head that llama.cpp goes on to repack. */
#pragma once
#include <limits.h>

#include "contract.h"
#include "screen_files.h"

/* These three are hooks. */
void *load_from_file(const char *path, Opaque settings);
void *load_from_splits(const char **paths, size_t count, Opaque settings);
void set_tensor(Tensor *tensor, const void *data, size_t offset, size_t size);

/* How many rows of a weight lie together, so that they can be multiplied only as a group. 0 if that is not known. */
int rows_in_group(const Tensor *weight);

/* Both return false if the load was not seen. */
bool find_model_file(const void *model, char path[PATH_MAX]);
bool name_screen(const Tensor *weight, char name[NAME_BYTES]);
