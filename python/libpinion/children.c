// A forked child shares the pool, so a buffer that was there at the fork must not be reused while the child lives.
// Each fork locks one byte of a file, through a mapping that only the child keeps. The lock goes with the last process
// that has the mapping, when that exits or executes another program, whichever descriptors it has closed.

#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "children.h"

// The oldest C library that the wheel supports lacks these.
#ifndef F_OFD_GETLK
#define F_OFD_GETLK 36
#define F_OFD_SETLK 37
#endif

uint64_t fork_count;

static pthread_mutex_t forking = PTHREAD_MUTEX_INITIALIZER;
static int file = -1;
static void *mapping;
static uint64_t unwatched; // the count after the last fork that could not be watched

static void before(void) {
	pthread_mutex_lock(&forking);
	char path[32];
	snprintf(path, sizeof path, "/proc/self/fd/%d", file);
	int own = open(path, O_RDONLY | O_CLOEXEC);
	struct flock lock = {.l_type = F_RDLCK, .l_start = fork_count, .l_len = 1};
	mapping = own < 0 || fcntl(own, F_OFD_SETLK, &lock) ? MAP_FAILED : mmap(NULL, 1, PROT_NONE, MAP_SHARED, own, 0);
	if (own >= 0)
		close(own);
	if (mapping == MAP_FAILED)
		__atomic_store_n(&unwatched, fork_count + 1, __ATOMIC_SEQ_CST);
	__atomic_fetch_add(&fork_count, 1, __ATOMIC_SEQ_CST);
}

static void in_parent(void) {
	if (mapping != MAP_FAILED)
		munmap(mapping, 1);
	pthread_mutex_unlock(&forking);
}

static void in_child(void) { pthread_mutex_unlock(&forking); }

__attribute__((constructor)) static void watch_children(void) {
	file = syscall(SYS_memfd_create, "pinion-forks", 1 /* MFD_CLOEXEC */);
	pthread_atfork(before, in_parent, in_child);
}

int children_live(uint64_t from, uint64_t to) {
	struct flock lock = {.l_type = F_WRLCK, .l_start = from, .l_len = to - from};
	return from < __atomic_load_n(&unwatched, __ATOMIC_SEQ_CST) || fcntl(file, F_OFD_GETLK, &lock) || lock.l_type != F_UNLCK;
}
