// Go's monitor thread wakes about 60 times after every call from C, and each time takes the core from the caller's
// computation. Timer slack lets those wakes fall together. A thread can only inherit it, so it is set while that one starts.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>

#define SLACK_NS 2000000

// The runtime starts its first thread when the library is loaded, and that thread starts the monitor before any other.
#define MONITOR 2

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

// On one core, a thread that has gone back to C keeps all of Go's others waiting until the monitor wakes.
static int has_one_core(void) {
	cpu_set_t cores;
	return !sched_getaffinity(0, sizeof cores, &cores) && CPU_COUNT(&cores) == 1;
}

__attribute__((visibility("hidden"))) int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *argument) {
	static int started;
	if (__atomic_add_fetch(&started, 1, __ATOMIC_RELAXED) != MONITOR || has_one_core())
		return __real_pthread_create(thread, how, run, argument);
	int usual = prctl(PR_GET_TIMERSLACK);
	prctl(PR_SET_TIMERSLACK, SLACK_NS);
	int status = __real_pthread_create(thread, how, run, argument);
	prctl(PR_SET_TIMERSLACK, usual);
	return status;
}
