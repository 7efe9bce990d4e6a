// Usage: floor COLLECTIVE BYTES CALLS. Two processes do their halves of the work on buffers that are already
// shared, with a spinning barrier and nothing else. Prints the microseconds of the first.

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "timing.h"

static long rank, half;
static float *buffers[2], *output;
static atomic_long *arrivals;

static void *shared(size_t bytes) {
    return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
}

static void barrier(void) {
    long all = atomic_fetch_add(arrivals, 1) / 2 * 2 + 2;
    while (atomic_load(arrivals) < all) {}
}

static void all_reduce(void) {
    float *restrict a = buffers[0] + rank * half, *restrict b = buffers[1] + rank * half;
    for (long at = 0; at < half; at++) a[at] = b[at] = a[at] + b[at];
    barrier();
}

static void reduce_scatter(void) {
    float *restrict a = buffers[0] + rank * half, *restrict b = buffers[1] + rank * half, *restrict sum = output;
    for (long at = 0; at < half; at++) sum[at] = a[at] + b[at];
    barrier();
}

static void all_gather(void) {
    memcpy(buffers[rank] + !rank * half, buffers[!rank] + !rank * half, half * sizeof(float));
    barrier();
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    void (*call)(void) = !strcmp(argv[1], "all-gather") ? all_gather : strcmp(argv[1], "all-reduce") ? reduce_scatter : all_reduce;
    long bytes = atol(argv[2]);
    half = bytes / sizeof(float) / 2;
    buffers[0] = shared(bytes), buffers[1] = shared(bytes), arrivals = shared(sizeof *arrivals);
    rank = fork() == 0;
    output = shared(bytes / 2);

    double median = median_us(call, atoi(argv[3]));
    for (long at = 0; at < 2 * half; at++) buffers[rank][at] = 1 + rank;
    barrier();
    call();
    float *result = call == reduce_scatter ? output : buffers[rank] + !rank * half;
    int status = 0;
    for (long at = 0; at < half; at++) status |= result[at] != (call == all_gather ? 2 - rank : 3);
    if (rank == 1 || status) return status;
    wait(&status);
    printf("%.3f\n", median);
    return status != 0;
}
