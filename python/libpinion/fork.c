// A forked child closes its copies of Pinion's sockets and locks, so that they end when the parent does. Package
// core/socket marks them. Closing a copy does nothing to the parent's, and the child never runs the Go code that owns them.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static int fork_mark;

static void close_if_marked(int fd) {
	if (fcntl(fd, F_GETSIG) == fork_mark && !(fcntl(fd, F_GETFL) & O_ASYNC))
		close(fd);
}

// What getdents64 gives. The child of a process with threads must not allocate, as opendir does.
struct entry {
	uint64_t inode, offset;
	uint16_t length;
	uint8_t type;
	char name[];
};

// close_listed returns 0 if /proc did not list every descriptor.
static int close_listed(void) {
	int folder = open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (folder < 0)
		return 0;
	_Alignas(struct entry) char entries[4096];
	long size;
	while ((size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0)
		for (long at = 0; at < size;) {
			const struct entry *e = (const struct entry *)(entries + at);
			at += e->length;
			if (e->name[0] == '.')
				continue;
			int fd = 0;
			for (const char *digit = e->name; *digit; digit++)
				fd = 10 * fd + (*digit - '0');
			close_if_marked(fd);
		}
	close(folder);
	return size == 0;
}

// Without the list, so many numbers are tried at most. A container's limit can be a billion.
enum { most_tried = 1 << 16 };

static void close_marked(void) {
	int saved = errno;
	struct rlimit limit;
	if (!close_listed() && getrlimit(RLIMIT_NOFILE, &limit) == 0)
		for (rlim_t fd = 0; fd < limit.rlim_max && fd < most_tried; fd++)
			close_if_marked(fd);
	errno = saved;
}

void close_in_children(int mark) {
	fork_mark = mark;
	pthread_atfork(NULL, NULL, close_marked);
}
