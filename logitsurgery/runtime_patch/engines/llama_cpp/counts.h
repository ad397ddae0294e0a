/* Why a step took the dense product. Each reason is counted, and logged the first time. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef enum {
    SCREENED, /* The step was not dense. The value is 0, so `if (reason)` tests for a dense step. */
    FIRST_STEP,
    NO_SCREEN,
    BATCH,
    REQUEST,
    CALLER,
    GRAPH,
    TIE,
    SLOWER,
    PROBATION,
    MISMATCH,
    ERROR,
    REASONS
} Reason;

typedef struct {
    char name[256]; /* The model's name. */
    int64_t steps[REASONS];
    int64_t audits, mismatches, rescored; /* `rescored` sums the rows rescored for the audited states. */
} Counts;

__attribute__((format(printf, 1, 2))) void log_line(const char *format, ...);
void count_step(Counts *counts, Reason reason);
void count_audit(Counts *counts, bool is_right, int64_t rescored);
void log_counts(const Counts *counts);
