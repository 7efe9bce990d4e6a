// MPI's in-place all-reduce of f32, timed as `devicemesh bench all-reduce` times ours.
// Usage: mpi_all_reduce BYTES CALLS. Prints the slowest rank's median, in microseconds.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { WARM_UPS = 5 };

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int rank, size;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 3) MPI_Abort(MPI_COMM_WORLD, 2);
    int count = atol(argv[1]) / sizeof(float), calls = atoi(argv[2]);
    float *data = malloc(count * sizeof *data);
    double *times = malloc(calls * sizeof *times);
    if (!data || !times || calls < 1) MPI_Abort(MPI_COMM_WORLD, 2);

    for (int i = 0; i < count; i++) data[i] = (i + rank) % 5;
    for (int call = -WARM_UPS; call < calls; call++) {
        double start = MPI_Wtime();
        MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        if (call >= 0) times[call] = MPI_Wtime() - start;
    }

    for (int i = 0; i < count; i++) data[i] = i % 5 + rank;
    MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++)
        if (data[i] != size * (i % 5) + size * (size - 1) / 2) MPI_Abort(MPI_COMM_WORLD, 1);

    qsort(times, calls, sizeof *times, ascending);
    double median = (times[(calls - 1) / 2] + times[calls / 2]) / 2;
    MPI_Allreduce(MPI_IN_PLACE, &median, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0) printf("%.2f\n", median * 1e6);
    return MPI_Finalize();
}
