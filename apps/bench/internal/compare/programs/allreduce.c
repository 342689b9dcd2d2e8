// Times MPI_Allreduce of float32 values by two ranks.
//
//   allreduce BYTES COUNT in-place|apart CORE CORE        prints the mean and the median, in µs
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static int ascending(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

static void fail(const char *why) {
  fprintf(stderr, "allreduce: %s\n", why);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

// MPI_Wtime may count whole microseconds.
static long nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000L + now.tv_nsec;
}

int main(int argc, char **argv) {
  int rank;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (argc != 6 || rank > 1) fail("wrong usage");
  cpu_set_t cores;
  CPU_ZERO(&cores);
  CPU_SET(atoi(argv[4 + rank]), &cores);
  if (sched_setaffinity(0, sizeof cores, &cores)) fail("cannot choose a core");

  long length = atol(argv[1]) / 4;
  int count = atoi(argv[2]), in_place = !strcmp(argv[3], "in-place");
  float *in = malloc(4 * length), *out = in_place ? in : malloc(4 * length);
  double *times = malloc(count * sizeof *times), total = 0;
  if (!in || !out || !times || length != (int)length) fail("the tensor is too large");

  // Zeros keep the sums finite, and a last call checks them.
  explicit_bzero(in, 4 * length);
  for (int i = -2 - count / 10; i <= count; i++) {
    for (long j = 0; i == count && j < length; j++) in[j] = rank + 1;
    long start = nanoseconds();
    MPI_Allreduce(in_place ? MPI_IN_PLACE : in, out, length, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (i >= 0 && i < count) total += times[i] = nanoseconds() - start;
  }
  for (long j = 0; j < length; j++)
    if (out[j] != 3) fail("the sum is wrong");
  qsort(times, count, sizeof *times, ascending);
  if (rank == 0) printf("%.4f %.4f\n", total / count / 1000, times[count / 2] / 1000);
  return MPI_Finalize();
}
