/* The hooks: they follow each context of llama.cpp from a decode to the readers of its logits. */
#pragma once
#include <stdbool.h>

typedef struct {
    const char *cache;  /* The folder of screens. */
    const char *python; /* The Python interpreter that builds screens, or null. */
    int max_states;
    double audit;
    bool is_timed; /* Whether the screen must show that it is faster than the dense product. */
    bool is_tested_release;
} Settings;

/* Call `check_contract` first. */
bool start_rescue(Settings settings);
/* Logs the counts of the contexts that the program has not freed. */
void finish_rescue(void);
