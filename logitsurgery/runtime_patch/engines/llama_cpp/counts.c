#include "counts.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

enum { FIRST_REPORT = 1024 }; /* From this many steps on, the counts are logged whenever they have doubled. */

static const struct {
    const char *word;
    const char *cause; /* Completes "a step takes the dense product, because". Null if no line is logged. */
} TEXTS[REASONS] = {
    [FIRST_STEP] = {"first step"},
    [NO_SCREEN] = {"no screen"}, /* screens.c has logged the cause. */
    [BATCH] = {"batch", "it has too many states for the screen"},
    [REQUEST] = {"request", "a request's samplers read more logits than the screen can certify"},
    [CALLER] = {"caller", "its logits are read outside the sampler, as for n_probs or logits_all"},
    [GRAPH] = {"graph", "more than a scale and a soft cap follow the head, such as a bias, an adapter or a sampler"},
    [TIE] = {"tie", "two of its best logits are equal, or one is not finite"},
    [SLOWER] = {"slower", "the screen was timed, and is no faster for this head at this batch size"},
    [PROBATION] = {"probation"}, /* contract.c has logged the cause. */
    [MISMATCH] = {"mismatch", "the screen has failed an audit, and is no longer used"},
    [ERROR] = {"error", "memory ran out"},
};

/* A model's file name may hold terminal control characters, as single bytes or in UTF-8. Each becomes a '?'. */
static void mask_controls(char *text) {
    for (unsigned char *at = (unsigned char *)text; *at; at++) {
        if (at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0) at[0] = at[1] = '?';
        if (*at < ' ' || *at == 0x7f) *at = '?';
    }
}

void log_line(const char *format, ...) {
    char text[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    mask_controls(text);
    fprintf(stderr, "logitsurgery: %s\n", text);
}

static int64_t all_steps(const Counts *counts) {
    int64_t steps = 0;
    for (Reason reason = SCREENED; reason < REASONS; reason++) steps += counts->steps[reason];
    return steps;
}

static bool is_power_of_2(int64_t number) { return !(number & (number - 1)); }

static void log_audits(const Counts *counts) {
    fprintf(stderr, "logitsurgery audit of %s: %" PRId64 " states checked, %" PRId64 " mismatches, a mean of %" PRId64
            " rows rescored.\n", counts->name, counts->audits, counts->mismatches, counts->rescored / counts->audits);
}

void log_counts(const Counts *counts) {
    char reasons[512] = "";
    int length = 0;
    for (Reason reason = SCREENED + 1; reason < REASONS; reason++)
        if (counts->steps[reason])
            length += sprintf(reasons + length, "%s%s: %" PRId64, length ? ", " : " (", TEXTS[reason].word,
                              counts->steps[reason]);
    int64_t screened = counts->steps[SCREENED], dense = all_steps(counts) - screened;
    if (screened || dense)
        log_line("%s took %" PRId64 " screened and %" PRId64 " dense steps%s%s.", counts->name, screened, dense,
                 reasons, length ? ")" : "");
    if (counts->audits > 1) log_audits(counts);
}

void count_step(Counts *counts, Reason reason) {
    if (!counts->steps[reason]++ && TEXTS[reason].cause)
        log_line("a step of %s takes the dense product, because %s.", counts->name, TEXTS[reason].cause);
    if (all_steps(counts) >= FIRST_REPORT && is_power_of_2(all_steps(counts))) log_counts(counts);
}

void count_audit(Counts *counts, bool is_right, int64_t rescored) {
    counts->audits++;
    counts->mismatches += !is_right;
    counts->rescored += rescored;
    if (!is_right || (counts->audits > 1 && is_power_of_2(counts->audits))) log_audits(counts);
}
