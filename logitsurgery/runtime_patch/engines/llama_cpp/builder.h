/* Has a screen built by another process, while the program goes on with its own head. */
#pragma once
#include <stdbool.h>

/* Starts `python -m logitsurgery.surgery.launch`. If no file appears at `screen`, a log line says why. */
bool start_build(const char *python, const char *model, const char *cache, const char *screen);
