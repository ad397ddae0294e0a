/* Has a screen built by another process, while the program goes on with its own head. */
#pragma once
#include <stdbool.h>

/* Starts `python -m logitsurgery.surgery.launch`, unless it is running for this screen. A failure is logged. */
bool start_build(const char *python, const char *model, const char *cache, const char *screen);
/* Whether the latest build of this screen has ended with the file in place. */
bool was_built(const char *screen);
