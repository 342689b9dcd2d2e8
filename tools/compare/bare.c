// Times two processes that answer each other with no library, as the floor for Pinion's figures.
//
//   bare socket SECONDS          prints the median µs of 8 bytes, one way, on a socket whose calls block
//   bare socket-mean SECONDS     prints their mean
//   bare exchange SECONDS        prints the p99 over the p50 of an exchange in shared memory: both spin, and one copies 32 KiB
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { TENSOR = 32 << 10, MOST = 1 << 22 };

static struct {
  _Alignas(4096) char sent[TENSOR], reply[TENSOR];
  _Alignas(128) atomic_long asked;
  _Alignas(128) atomic_long answered;
} *shared;

static int ends[2];
static double times[MOST];

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) { return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b); }

// trip is one side's part in a round trip, and returns whether it worked.
static int trip(int spins, int leads, long turn) {
  if (!spins && leads) return write(ends[0], &turn, 8) == 8 && read(ends[0], &turn, 8) == 8;
  if (!spins) return read(ends[1], &turn, 8) == 8 && write(ends[1], &turn, 8) == 8;
  if (leads) shared->asked = turn;
  while ((leads ? shared->answered : shared->asked) != turn) continue;
  if (leads) return 1;
  memcpy(shared->reply, shared->sent, TENSOR);
  shared->answered = turn;
  return 1;
}

int main(int argc, char **argv) {
  if (argc != 3) return fputs("usage: bare socket|socket-mean|exchange SECONDS\n", stderr), 2;
  int spins = strcmp(argv[1], "exchange") == 0;
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pid_t child = shared == MAP_FAILED || socketpair(AF_UNIX, SOCK_STREAM, 0, ends) ? -1 : fork();
  if (child < 0) return perror("bare"), 1;
  long turn = 1, count = 0;
  if (child == 0) {
    close(ends[0]);
    while (trip(spins, 0, turn++)) continue;
    return 0;
  }
  double span = atof(argv[2]) * 1e6, start = now() + span / 2, sum = 0;
  for (double last = now(), t; count < MOST && (count == 0 || last < start + span) && trip(spins, 1, turn++); last = t) {
    t = now();
    if (last >= start) sum += times[count++] = t - last;
  }
  kill(child, SIGKILL);
  if (count == 0) return perror("bare"), 1;
  qsort(times, count, sizeof *times, ascending);
  printf("%.4g\n", spins ? times[count * 99 / 100] / times[count / 2] : strcmp(argv[1], "socket") ? sum / count / 2 : times[count / 2] / 2);
  return 0;
}
