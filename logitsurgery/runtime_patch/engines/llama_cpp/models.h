/* What is known only while a model loads: its file, and the bytes of a head that llama.cpp goes on to repack. */
#pragma once
#include <limits.h>

#include "contract.h"
#include "screen_files.h"

/* Hooks for llama_model_load_from_file, llama_model_load_from_splits and ggml_backend_tensor_set. */
void *load_from_file(const char *path, Opaque settings);
void *load_from_splits(const char **paths, size_t count, Opaque settings);
void set_tensor(Tensor *tensor, const void *data, size_t offset, size_t size);

/* How many rows of a weight are interleaved, and so must be multiplied together. 0 if the layout is unknown. */
int rows_in_group(const Tensor *weight);

/* Both functions return false if they need a record of the model's load, and the hooks made none. */
bool find_model_file(const void *model, char path[PATH_MAX]);
bool name_screen(const Tensor *weight, char name[NAME_BYTES]);
