/* Makes one call of the CPU kernel for emulated.py, which runs this program under qemu.
 *
 * It reads a job and the blocks of memory that the job points into, and writes the blocks back after the call.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../logitsurgery/runtime_patch/kernels/cpu.h"

typedef struct {
    uint64_t address, size; /* In the caller's process. */
} Block;

static int32_t in_turn(int64_t begin, int64_t end, int64_t grain, Worker worker, void *job) {
    for (int64_t thread = begin; thread < end; thread++) worker(thread, thread + 1, job);
    return 0;
}

static void *take(size_t size) {
    void *bytes = malloc(size);
    if (size && fread(bytes, size, 1, stdin) != 1) exit(2);
    return bytes;
}

static int64_t call(const char *name, Job *job) {
    if (!strcmp(name, "logitsurgery_estimate")) return logitsurgery_estimate(job);
    if (!strcmp(name, "logitsurgery_refine")) return logitsurgery_refine(job);
    if (!strcmp(name, "logitsurgery_certify")) return logitsurgery_certify(job);
    if (!strcmp(name, "logitsurgery_fill_probe")) return logitsurgery_fill_probe(job);
    return logitsurgery_draw(job);
}

int main(int count, char **words) {
    uint64_t *given = take(sizeof(Job)), fields[sizeof(Job) / 8], number = *(uint64_t *)take(8);
    Block *blocks = take(number * sizeof *blocks);
    char *copies[number];
    memcpy(fields, given, sizeof fields);
    for (uint64_t one = 0; one < number; one++) {
        copies[one] = take(blocks[one].size);
        for (size_t at = 0; at < sizeof(Job) / 8; at++)
            if (given[at] - blocks[one].address < blocks[one].size)
                fields[at] = (uint64_t)copies[one] + given[at] - blocks[one].address;
    }
    Job job;
    memcpy(&job, fields, sizeof job);
    job.parallel_for = in_turn;
    if (!(logitsurgery_paths() & job.path) || call(words[1], &job)) return 1;
    for (uint64_t one = 0; one < number; one++) fwrite(copies[one], blocks[one].size, 1, stdout);
    return 0;
}
