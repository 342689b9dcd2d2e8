// Counts what a program does between the completion of a receive and its next doorbell, which in a
// ping-pong is all its work for one message. Give it to the program in LD_PRELOAD, as root, in a guest with VM_COUNT.
// It appends a line of instructions and system calls for each such span to the file SPANS. The instructions include the kernel's.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/perf_event.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <x86intrin.h>

static struct ibv_context_ops real;
static __thread uint64_t began, calls_before, in_driver, driver_calls;
static int out;

// system_calls counts this thread's, with the one that asks.
static uint64_t system_calls(void) {
	static __thread int counter;
	if (!counter) {
		struct perf_event_attr event = {.type = PERF_TYPE_TRACEPOINT, .size = sizeof event, .config = atol(getenv("SYS_ENTER"))};
		counter = syscall(SYS_perf_event_open, &event, 0, -1, -1, 0);
	}
	uint64_t count;
	if (read(counter, &count, sizeof count) != sizeof count)
		abort();
	return count;
}

// What Soft-RoCE's driver does within a span is taken out, because a card's does far less.
#define OUTSIDE_THE_SPAN(call) \
	({ \
		uint64_t start = __rdtsc(), before = system_calls(); \
		int result = call; \
		driver_calls += system_calls() - before + 1, in_driver += __rdtsc() - start; \
		result; \
	})

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions) {
	int count = OUTSIDE_THE_SPAN(real.poll_cq(cq, most, completions));
	for (int i = 0; i < count; i++)
		if (completions[i].opcode & IBV_WC_RECV && completions[i].byte_len)
			calls_before = system_calls() + 1, in_driver = driver_calls = 0, began = __rdtsc();
	if (!count && !began)
		sched_yield(); // The other side shares the guest's one CPU.
	return count;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
	uint64_t now = __rdtsc();
	if (began)
		dprintf(out, "%lu %lu\n", now - began - in_driver, system_calls() - calls_before - driver_calls);
	began = 0;
	return real.post_send(qp, first, bad);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad) { return OUTSIDE_THE_SPAN(real.post_recv(qp, first, bad)); }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
	__typeof__(ibv_open_device) *real_open = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_open_device");
	struct ibv_context *context = real_open(device);
	if (context) {
		out = out ?: open(getenv("SPANS"), O_WRONLY | O_CREAT | O_APPEND, 0644);
		real = context->ops;
		context->ops.poll_cq = poll_cq, context->ops.post_send = post_send, context->ops.post_recv = post_recv;
	}
	return context;
}

// Pinion finds the library's functions by dlvsym, which a preloaded name does not affect.
void *dlvsym(void *library, const char *name, const char *version) {
	__typeof__(dlvsym) *lookup = dlsym(RTLD_NEXT, "dlvsym");
	return strcmp(name, "ibv_open_device") ? lookup(library, name, version) : ibv_open_device;
}
