#include "race.h"

#include <time.h>

enum { ROUNDS = 8, MOST_LOSSES = 5, STEPS_BETWEEN_RACES = 2048 };

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

bool sits_out(Race *race) {
    if (race->steps_left && !--race->steps_left) *race = (Race){0};
    return race->is_lost;
}

bool is_running(const Race *race) { return race->rounds < ROUNDS; }

void add_round(Race *race, double screen_seconds, double dense_seconds) {
    race->losses += screen_seconds >= dense_seconds;
    if (++race->rounds < ROUNDS) return;
    race->is_lost = race->losses > MOST_LOSSES;
    race->steps_left = STEPS_BETWEEN_RACES;
}
