// Times the loops that kv/reduce is compared with: two inputs, summed as Pinion sums them.
//
//   sum TYPE BYTES SECONDS        prints the inputs' GB/s
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static inline float widen(uint16_t half) {
  uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline uint16_t narrow(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define LOOP(name, type, sum)                                                                  \
  __attribute__((noipa)) static void name(void *out, const void *x, const void *y, size_t n) { \
    type *restrict dst = out;                                                                  \
    const type *restrict a = x, *restrict b = y;                                               \
    for (size_t i = 0; i < n / sizeof(type); i++) dst[i] = sum;                                \
  }

LOOP(float32, float, a[i] + b[i])
LOOP(float64, double, a[i] + b[i])
LOOP(float16, _Float16, (float)a[i] + (float)b[i])
LOOP(bfloat16, uint16_t, narrow(widen(a[i]) + widen(b[i])))
LOOP(int32, uint32_t, a[i] + b[i])
LOOP(int64, uint64_t, a[i] + b[i])

#define ENTRY(name) {#name, name}
static const struct {
  const char *name;
  void (*run)(void *, const void *, const void *, size_t);
} loops[] = {ENTRY(float32), ENTRY(float64), ENTRY(float16), ENTRY(bfloat16), ENTRY(int32), ENTRY(int64)};

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
  for (size_t i = 0; argc == 4 && i < sizeof loops / sizeof *loops; i++) {
    size_t size = strtoull(argv[2], NULL, 10);
    if (strcmp(argv[1], loops[i].name) != 0 || size == 0) continue;
    char *memory = aligned_alloc(4096, 3 * size);
    if (!memory) return perror("sum"), 1;
    memset(memory, 0x3c, 3 * size); // a normal number in every type
    double bytes = 0, seconds = atof(argv[3]), start = now(), elapsed;
    do {
      for (size_t lap = 0; lap < 1 << 20; lap += size, bytes += 2 * size) loops[i].run(memory, memory + size, memory + 2 * size, size);
    } while ((elapsed = now() - start) < seconds);
    printf("%.4g\n", bytes / elapsed / 1e9);
    return 0;
  }
  fputs("usage: sum TYPE BYTES SECONDS\n", stderr);
  return 2;
}
