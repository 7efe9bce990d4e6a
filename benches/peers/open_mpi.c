// Usage: open_mpi COLLECTIVE BYTES CALLS. Times each of MPI's calls that does the job on f32, checks it, and
// prints the microseconds of the fastest, on the slowest rank.

#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#include "timing.h"

static int rank, size, count, slice;
static float *data, *output;

static void all_reduce(void) { MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }

static void reduce_scatter(void) { MPI_Reduce_scatter_block(data, output, slice, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }

static void reduce_scatter_by_counts(void) {
    int counts[size];
    for (int at = 0; at < size; at++) counts[at] = slice;
    MPI_Reduce_scatter(data, output, counts, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void reduce_scatter_in_place(void) {
    MPI_Reduce_scatter_block(MPI_IN_PLACE, data, slice, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void all_gather(void) { MPI_Allgather(MPI_IN_PLACE, 0, MPI_FLOAT, data, slice, MPI_FLOAT, MPI_COMM_WORLD); }

static void fill(void) {
    for (int at = 0; at < count; at++) data[at] = at % 5 + rank;
}

static double measure(void (*call)(void), int calls) {
    fill();
    double median = median_us(call, calls);
    fill();
    call();
    float *result = call == reduce_scatter_in_place ? data : output;
    int scatters = call != all_reduce && call != all_gather, first = scatters ? rank * slice : 0;
    for (int at = first; at < first + (scatters ? slice : count); at++) {
        int right = call == all_gather ? at % 5 + at / slice : size * (at % 5) + size * (size - 1) / 2;
        if ((scatters ? result[at - first] : data[at]) != right) MPI_Abort(MPI_COMM_WORLD, 1);
    }
    MPI_Allreduce(MPI_IN_PLACE, &median, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return median;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 4) MPI_Abort(MPI_COMM_WORLD, 2);
    count = atol(argv[2]) / sizeof(float), slice = count / size;
    data = malloc(count * sizeof *data), output = malloc(slice * sizeof *output);

    int calls = atoi(argv[3]);
    double best = measure(strcmp(argv[1], "all-gather") ? all_reduce : all_gather, calls);
    void (*scatters[])(void) = {reduce_scatter, reduce_scatter_in_place, reduce_scatter_by_counts};
    for (int at = 0; at < 3 && !strcmp(argv[1], "reduce-scatter"); at++) best = fmin(best, measure(scatters[at], calls));
    if (rank == 0) printf("%.3f\n", best);
    return MPI_Finalize();
}
