// Timing a call as `devicemesh bench` does.

#include <stdlib.h>
#include <time.h>

enum { WARM_UPS = 5 };

static double now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

// The median of back-to-back calls.
static double median_us(void (*call)(void), int calls) {
    double *times = calloc(calls, sizeof *times);
    for (int at = -WARM_UPS; at < calls; at++) {
        double start = now_us();
        call();
        if (at >= 0) times[at] = now_us() - start;
    }
    qsort(times, calls, sizeof *times, ascending);
    double median = (times[(calls - 1) / 2] + times[calls / 2]) / 2;
    free(times);
    return median;
}
