/* The named MPI figures in C. mpi.ts beside this file does the same on udapl/mpi. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGE = (1 << 20) / sizeof(double), WARM_UP = 30, ROUNDS = 15, MIN_ROUND_MICROS = 50000 };

static int rank, size;
static double *input, *output;

static void ping_pongs(int count, int steps) {
  output[count - 1] = 0;
  for (int i = 0; i < steps; i++) {
    if (rank == 0) MPI_Send(input, count, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(output, count, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(input, count, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD);
  }
  if (output[count - 1] != count + 1 - rank) MPI_Abort(MPI_COMM_WORLD, 1);
}

static void barriers(int count, int steps) {
  (void)count;
  for (int i = 0; i < steps; i++) MPI_Barrier(MPI_COMM_WORLD);
}

static void all_reduces(int count, int steps) {
  output[count - 1] = 0;
  for (int i = 0; i < steps; i++)
    MPI_Allreduce(input, output, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  if (output[count - 1] != size * (count + (size - 1) / 2.0)) MPI_Abort(MPI_COMM_WORLD, 1);
}

static void all_to_alls(int count, int steps) {
  output[size * count - 1] = 0;
  for (int i = 0; i < steps; i++)
    MPI_Alltoall(input, count, MPI_DOUBLE, output, count, MPI_DOUBLE, MPI_COMM_WORLD);
  if (output[size * count - 1] != (rank + 1) * count + size - 1) MPI_Abort(MPI_COMM_WORLD, 1);
}

static const struct figure {
  const char *name;
  void (*run)(int count, int steps);
  int count, steps;
} figures[] = {
    {"ping-pong-8", ping_pongs, 1, 30000},
    {"ping-pong-96", ping_pongs, 12, 10000},
    {"ping-pong-1000", ping_pongs, 125, 10000},
    {"ping-pong-large", ping_pongs, LARGE, 100},
    {"barrier", barriers, 0, 10000},
    {"all-reduce-24", all_reduces, 3, 10000},
    {"all-reduce-large", all_reduces, LARGE, 50},
    {"all-to-all-8", all_to_alls, 1, 10000},
    {"all-to-all-large", all_to_alls, 8192, 200},
};

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Prints the microseconds that a step takes in the median round, after warming up. */
static void measure(const struct figure *figure) {
  double micros[ROUNDS];
  int steps = size > 2 ? 1 : figure->steps;
  for (int round = -WARM_UP; round < ROUNDS; round++) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    figure->run(figure->count, steps);
    double elapsed = (MPI_Wtime() - start) * 1e6;
    if (round >= 0) micros[round] = elapsed / steps;
    else if (size > 2) {
      if (elapsed < MIN_ROUND_MICROS) steps *= 2;
      MPI_Bcast(&steps, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
  }
  qsort(micros, ROUNDS, sizeof *micros, ascending);
  if (rank == 0) printf("%s %f\n", figure->name, micros[ROUNDS / 2]);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Alloc_mem(LARGE * sizeof(double), MPI_INFO_NULL, &input);
  MPI_Alloc_mem(LARGE * sizeof(double), MPI_INFO_NULL, &output);
  for (int i = 0; i < LARGE; i++) input[i] = i + rank + 1;

  for (int arg = 1; arg < argc; arg++)
    for (size_t i = 0; i < sizeof figures / sizeof *figures; i++)
      if (strcmp(argv[arg], figures[i].name) == 0) measure(&figures[i]);
  return MPI_Finalize();
}
