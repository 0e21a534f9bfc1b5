/* The MPI figures in C, for two ranks. mpi.ts beside this file does the same on udapl/mpi. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { LARGE = 1 << 20, COUNT = LARGE / sizeof(double), WARM_UP = 30, ROUNDS = 15 };

static int rank;
static double *input, *output;

static void ping_pong(int count) {
  if (rank == 0) MPI_Send(input, count, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD);
  MPI_Recv(output, count, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (rank == 1) MPI_Send(input, count, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD);
}

static void small_ping_pong(void) { ping_pong(1); }
static void large_ping_pong(void) { ping_pong(COUNT); }
static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }
static void all_reduce(void) {
  MPI_Allreduce(input, output, COUNT, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Prints the microseconds that a step takes in the median round, after warming up. */
static void measure(const char *name, void (*step)(void), int steps) {
  double micros[ROUNDS];
  for (int round = -WARM_UP; round < ROUNDS; round++) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < steps; i++) step();
    if (round >= 0) micros[round] = (MPI_Wtime() - start) * 1e6 / steps;
  }
  qsort(micros, ROUNDS, sizeof *micros, ascending);
  if (rank == 0) printf("%s %f\n", name, micros[ROUNDS / 2]);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Alloc_mem(LARGE, MPI_INFO_NULL, &input);
  MPI_Alloc_mem(LARGE, MPI_INFO_NULL, &output);
  for (int i = 0; i < COUNT; i++) input[i] = i + rank;

  measure("small-ping-pong", small_ping_pong, 30000);
  measure("barrier", barrier, 10000);
  measure("large-ping-pong", large_ping_pong, 100);
  if (output[COUNT - 1] != COUNT - rank) MPI_Abort(MPI_COMM_WORLD, 1);
  measure("all-reduce", all_reduce, 50);
  if (output[COUNT - 1] != 2 * COUNT - 1) MPI_Abort(MPI_COMM_WORLD, 1);
  return MPI_Finalize();
}
