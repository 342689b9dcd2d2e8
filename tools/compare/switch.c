// A switch with a rate and a delay, for kernels that have no netem. It makes the TUN devices host1, host2 and so on,
// prints a line, and forwards IPv4 packets to the device whose number is the last byte of their destination.
// Each port has the rate in each direction, and drops what would wait in it for longer than 20 ms.
//
//   switch HOSTS GBIT_PER_S DELAY_MS
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { MAX_HOSTS = 16 };
static const double BUFFER = 0.02, NEVER = 1e18;

struct packet {
  struct packet *next;
  double due;
  size_t size;
  unsigned char bytes[];
};

// A queue is one direction of a port.
static struct queue {
  struct packet *first, *last;
  double free_at;
} ups[MAX_HOSTS], downs[MAX_HOSTS];

static double bytes_per_s;

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

static double due(const struct queue *q) { return q->first ? q->first->due : NEVER; }

// push takes a packet that arrives at its due time.
static void push(struct queue *q, struct packet *p, double delay) {
  if (q->free_at > p->due + BUFFER) return free(p);
  q->free_at = (q->free_at > p->due ? q->free_at : p->due) + p->size / bytes_per_s;
  p->due = q->free_at + delay, p->next = NULL;
  *(q->first ? &q->last->next : &q->first) = p;
  q->last = p;
}

static struct packet *pop(struct queue *q) {
  struct packet *p = q->first;
  q->first = p->next;
  return p;
}

int main(int argc, char **argv) {
  int hosts = argc == 4 ? atoi(argv[1]) : 0;
  if (hosts < 2 || hosts > MAX_HOSTS) return fputs("usage: switch HOSTS GBIT_PER_S DELAY_MS\n", stderr), 2;
  bytes_per_s = atof(argv[2]) * 1e9 / 8;
  double delay = atof(argv[3]) / 1e3;
  struct pollfd ports[MAX_HOSTS];
  for (int i = 0; i < hosts; i++) {
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI};
    snprintf(request.ifr_name, IFNAMSIZ, "host%d", i + 1);
    ports[i] = (struct pollfd){open("/dev/net/tun", O_RDWR | O_NONBLOCK), POLLIN};
    if (ports[i].fd < 0 || ioctl(ports[i].fd, TUNSETIFF, &request)) return perror("switch: /dev/net/tun"), 1;
  }
  puts("ready");
  fflush(stdout);
  for (;;) {
    static unsigned char bytes[1 << 16];
    for (int i = 0; i < hosts; i++) {
      for (ssize_t n; (n = read(ports[i].fd, bytes, sizeof bytes)) > 0;) {
        if (n < 20 || bytes[0] >> 4 != 4 || bytes[19] < 1 || bytes[19] > hosts) continue;
        struct packet *p = malloc(sizeof *p + n);
        if (!p) return perror("switch"), 1;
        p->due = now(), p->size = n;
        memcpy(p->bytes, bytes, n);
        push(&ups[i], p, 0);
      }
    }
    double t = now(), next;
    for (;;) {
      struct queue *oldest = ups;
      for (int i = 1; i < hosts; i++) oldest = due(&ups[i]) < due(oldest) ? &ups[i] : oldest;
      if ((next = due(oldest)) > t) break;
      struct packet *p = pop(oldest);
      push(&downs[p->bytes[19] - 1], p, delay);
    }
    for (int i = 0; i < hosts; i++) {
      while (due(&downs[i]) <= t) {
        struct packet *p = pop(&downs[i]);
        if (write(ports[i].fd, p->bytes, p->size) < 0) perror("switch");
        free(p);
      }
      next = due(&downs[i]) < next ? due(&downs[i]) : next;
    }
    double wait = next - now();
    ppoll(ports, hosts, next == NEVER ? NULL : &(struct timespec){0, wait < 0 ? 0 : wait > 0.5 ? 5e8 : wait * 1e9}, NULL);
  }
}
