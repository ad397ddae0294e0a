/* Builds a screen in another process, while llama.cpp keeps serving with the dense head. */
#pragma once
#include <stdbool.h>

/* Starts `python -m logitsurgery.surgery.launch`, unless this screen is already being built. A failure is logged. */
bool start_build(const char *python, const char *model, const char *cache, const char *screen);
/* Whether the latest build of this screen has ended with the file in place. */
bool was_built(const char *screen);
