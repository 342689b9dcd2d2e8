#define _GNU_SOURCE
#include "watch.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// These came after the oldest headers that Pinion is built with.
enum { USER_MODE_ONLY = 1, MODE_WP = 2 };
struct protect {
	uint64_t start, length, mode;
};
#define WRITEPROTECT _IOWR(UFFDIO, 6, struct protect)

static int fd;
static uintptr_t page, sentinel;

// The mutex is held from before an event is read until its ranges are marked. Reading it lets the unmapping thread go on.
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct {
	uintptr_t start, end;
	int intact;
} watches[PN_MAX_WATCHES];

static void spoil(uintptr_t start, uintptr_t end) {
	for (int i = 0; i < PN_MAX_WATCHES; i++)
		if (watches[i].start < end && start < watches[i].end)
			watches[i].intact = 0;
}

// It is a thread of C's, because Go's collector may stop all goroutines while it waits for one that is discarding memory.
static void *listen_for_events(void *unused) {
	for (struct uffd_msg event;;) {
		poll(&(struct pollfd){fd, POLLIN}, 1, -1);
		pthread_mutex_lock(&mutex);
		while (read(fd, &event, sizeof event) == sizeof event)
			if (event.event == UFFD_EVENT_REMAP)
				spoil(event.arg.remap.from, event.arg.remap.from + event.arg.remap.len);
			else
				spoil(event.arg.remove.start, event.arg.remove.end);
		pthread_mutex_unlock(&mutex);
	}
	return NULL;
}

// No page is ever write-protected, so this mode brings events and no faults.
static int enrol(int events, uintptr_t start, uintptr_t end) {
	return ioctl(events, UFFDIO_REGISTER, &(struct uffdio_register){.range = {start, end - start}, .mode = MODE_WP});
}

int pn_watch_start(int keep) {
	int events = syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | USER_MODE_ONLY), size = getpagesize();
	if (events < 0)
		return errno;
	void *mem = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct uffdio_api api = {UFFD_API, UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP};
	int result = ioctl(events, UFFDIO_API, &api) || enrol(events, (uintptr_t)mem, (uintptr_t)mem + size) ? errno : 0;
	if (keep && !result) {
		fd = events, page = size, sentinel = (uintptr_t)mem;
		sigset_t all, old;
		pthread_t thread;
		sigfillset(&all);
		pthread_sigmask(SIG_SETMASK, &all, &old);
		result = pthread_create(&thread, NULL, listen_for_events, NULL);
		pthread_sigmask(SIG_SETMASK, &old, NULL);
	}
	if (!keep || result) {
		// A child that is being started shares the descriptor, and the unmapping would wait for its event to be read.
		ioctl(events, UFFDIO_UNREGISTER, &(struct uffdio_range){(uintptr_t)mem, size});
		close(events);
		munmap(mem, size);
	}
	return result;
}

// A range stays enrolled after its watch, because another may share its first or last page.
int pn_watch(uintptr_t start, size_t size) {
	uintptr_t end = (start + size + page - 1) & -page;
	int i = 0;
	start &= -page;
	pthread_mutex_lock(&mutex);
	while (i < PN_MAX_WATCHES && watches[i].end)
		i++;
	if (i < PN_MAX_WATCHES)
		watches[i].start = start, watches[i].end = end, watches[i].intact = 1;
	pthread_mutex_unlock(&mutex);
	if (i == PN_MAX_WATCHES)
		return -1;
	return enrol(fd, start, end) ? pn_unwatch(i), -1 : i;
}

void pn_unwatch(int i) {
	pthread_mutex_lock(&mutex);
	watches[i].start = watches[i].end = 0;
	pthread_mutex_unlock(&mutex);
}

// The kernel reports an unmapping after it has happened, when another thread may have been given the same address.
// From before it until the event has been read, this request fails with EAGAIN.
int pn_intact(int i) {
	int settled, tries = 0;
	while (!(settled = !ioctl(fd, WRITEPROTECT, &(struct protect){sentinel, page})) && errno == EAGAIN && ++tries < 1000)
		sched_yield();
	pthread_mutex_lock(&mutex);
	int intact = watches[i].intact &= settled;
	pthread_mutex_unlock(&mutex);
	return intact;
}
