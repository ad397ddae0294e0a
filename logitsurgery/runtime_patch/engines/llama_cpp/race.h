/* Times the screen against the dense product on real steps, and steps aside where it loses. */
#pragma once
#include <stdbool.h>

/* For the steps of one batch size. It starts as all zeros. */
typedef struct {
    int rounds, losses;
    int steps_left; /* Until the next race. The machine's load and the requests change, so no result lasts. */
    bool is_lost;
} Race;

double seconds_now(void);

/* Call this once for each step. Returns whether the step should take the dense product. */
bool sits_out(Race *race);
/* Whether a screened step should be timed in both ways, and passed to `add_round`. */
bool is_running(const Race *race);
void add_round(Race *race, double screen_seconds, double dense_seconds);
