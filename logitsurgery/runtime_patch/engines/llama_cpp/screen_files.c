#define _GNU_SOURCE
#include "screen_files.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* FORMAT is hashed into every file name. Raise it whenever a screen's layout changes, so old files are not found. */
enum { FORMAT = 2 };
enum { LINE = 64, HEADER = LINE, HUGE_PAGE = 1 << 21, PARTS = 12 };

typedef struct {
    uint64_t lanes[4];
} Checksum;

static size_t round_up(size_t value, size_t multiple) { return (value + multiple - 1) / multiple * multiple; }

/* Each operation is invertible, so a change to one word always changes its lane. */
static inline void add_words(Checksum *sum, const void *words) {
    for (int lane = 0; lane < 4; lane++) {
        uint64_t word;
        memcpy(&word, (const char *)words + 8 * lane, 8);
        uint64_t mixed = sum->lanes[lane] + word * 0xB5AD4ECEDA1CE2A9;
        sum->lanes[lane] = (mixed << 29 | mixed >> 35) * 0xD1342543DE82EF95;
    }
}

/* The checksum detects accidental damage. It is not a cryptographic hash. */
static Checksum add_bytes(Checksum sum, const char *bytes, size_t count) {
    char last[sizeof sum] = {0};
    size_t whole = count / sizeof sum * sizeof sum;
    for (size_t at = 0; at < whole; at += sizeof sum) add_words(&sum, bytes + at);
    memcpy(last, bytes + whole, count - whole);
    add_words(&sum, last);
    return sum;
}

/* The file name is hashed too, so a file copied over another head's screen is seen as damaged. */
static Checksum checksum_of(const char *file, size_t bytes, const char *name) {
    return add_bytes(add_bytes((Checksum){{bytes}}, name, strlen(name)), file + HEADER, bytes - HEADER);
}

void logitsurgery_name_screen(const void *head, int64_t bytes, int64_t type, int64_t rows, char name[NAME_BYTES]) {
    Checksum sum = add_bytes((Checksum){{FORMAT, bytes, type, rows}}, head, bytes);
    for (int lane = 0; lane < 4; lane++) name += sprintf(name, "%016" PRIx64, sum.lanes[lane]);
    strcpy(name, ".screen");
}

void logitsurgery_seal_screen(void *file, int64_t bytes, const char *name) {
    *(Checksum *)file = checksum_of(file, bytes, name);
}

/* Where each part starts, and last the size of the file. */
static void lay_out(int64_t rows, int64_t hidden_size, size_t starts[PARTS + 1]) {
    size_t padded = round_up(rows, ROW_TILE), width = round_up(hidden_size, SIDE), height = width / SIDE;
    size_t sizes[PARTS] = {
        4 * width,
        4 * (LEAD + 1) * width,
        4 * LEAD,
        4 * ROUNDS * width,
        4 * ROUNDS * height * height,
        4 * ROUNDS * SIDE * SIDE,
        2 * padded,
        2 * padded,
        padded,
        padded * width / 8,
        padded * LEAD,
        padded * (width / 8 + SECOND_TERMS),
    };
    starts[0] = HEADER;
    for (int part = 0; part < PARTS; part++) starts[part + 1] = starts[part] + round_up(sizes[part], LINE);
}

size_t screen_bytes(int64_t rows, int64_t hidden_size) {
    size_t starts[PARTS + 1];
    lay_out(rows, hidden_size, starts);
    return starts[PARTS];
}

/* The file is copied and not mapped, so that nothing that happens to it later can reach a running server. */
static char *read_whole(const char *path, size_t bytes) {
    char *file = aligned_alloc(HUGE_PAGE, round_up(bytes, HUGE_PAGE));
    if (!file) return NULL;
    madvise(file, bytes, MADV_HUGEPAGE);
    FILE *stream = fopen(path, "rbe");
    bool is_read = stream && fread(file, 1, bytes, stream) == bytes && fgetc(stream) == EOF;
    if (stream) fclose(stream);
    if (is_read) {
        Checksum sum = checksum_of(file, bytes, basename(path));
        if (!memcmp(file, &sum, sizeof sum)) return file;
    }
    free(file);
    return NULL;
}

void *read_screen(const char *path, int64_t rows, int64_t hidden_size, Job *job) {
    size_t starts[PARTS + 1];
    lay_out(rows, hidden_size, starts);
    char *file = read_whole(path, starts[PARTS]);
    if (!file) return NULL;
    const void *parts[PARTS];
    for (int part = 0; part < PARTS; part++) parts[part] = file + starts[part];
    *job = (Job){
        .hidden_size = hidden_size,
        .count = rows,
        .padded = round_up(rows, ROW_TILE),
        .rest_size = round_up(hidden_size, SIDE),
        .column_scale = parts[0],
        .lead_basis = parts[1],
        .lead_balance = parts[2],
        .signs = parts[3],
        .left = parts[4],
        .right = parts[5],
        .scale = parts[6],
        .lead_scale = parts[7],
        .error = parts[8],
        .first_plane = parts[9],
        .lead_codes = parts[10],
        .second_plane = parts[11],
    };
    return file;
}

bool logitsurgery_screen_is_whole(const char *path, int64_t rows, int64_t hidden_size) {
    char *file = read_whole(path, screen_bytes(rows, hidden_size));
    bool is_whole = file;
    free(file);
    return is_whole;
}
