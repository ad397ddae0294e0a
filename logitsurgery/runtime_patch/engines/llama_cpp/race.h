/* Times the screen against the dense product on real steps, and falls back to dense where that is faster. */
#pragma once
#include <stdbool.h>

/* The timings for one batch size. Zero-initialize before use. */
typedef struct {
    int rounds, losses;
    int steps_left; /* Steps until timing starts again, since the machine's load and the requests change. */
    bool is_lost;
} Race;

double seconds_now(void);

/* Call once for each step. Returns whether the step should take the dense product. */
bool sits_out(Race *race);
/* Whether a screened step should be timed with the dense product too, and passed to `add_round`. */
bool is_running(const Race *race);
void add_round(Race *race, double screen_seconds, double dense_seconds);
