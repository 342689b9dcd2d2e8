// A stand-in for libcuda.so.1, compiled against the real cuda.h, that makes mistakes fail:
//
//   - a device address faults when the processor touches it;
//   - each stream is a thread, and does each piece of work late;
//   - a call that needs a context fails without one;
//   - what a card writes stays out of sight until it is flushed;
//   - a freed address is handed out again;
//   - each thread has a default stream of its own, for which the legacy one waits;
//   - allocating, freeing, locking host memory, closing a handle and loading kernels wait for every stream;
//   - a stream that is capturing a graph cannot be asked for its work, and that spoils the capture;
//   - freeing memory that another process has open ends this one.
//
// It has two GPUs of 256 MiB, and obeys CUDA_VISIBLE_DEVICES. With STANDIN_NO_IPC, no
// handle can be opened. With OLD defined, it lacks a symbol that Pinion needs.
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GPUS = 2, CAPACITY = 256 << 20, LATE_US = 20 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)

// Devices and contexts

struct CUctx_st {
	int physical;
	size_t used;
	CUstream default_stream;
};

static struct CUctx_st contexts[GPUS];
static _Atomic int started, visible;
static __thread CUcontext stack[8];
static __thread int depth;

#define NEEDS_START if (!started) return CUDA_ERROR_NOT_INITIALIZED
#define NEEDS_CONTEXT if (!depth) return CUDA_ERROR_INVALID_CONTEXT
#define CURRENT stack[depth - 1]

static void wait_for_device(void);

CUresult cuInit(unsigned flags) {
	LOCKED;
	const char *list = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1";
	for (; !started && visible < GPUS && *list >= '0' && *list < '0' + GPUS; list += list[1] ? 2 : 1)
		contexts[visible++].physical = *list - '0';
	started = visible > 0;
	return started ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
	switch (error) {
#define NAME(e) case e: *name = #e; return CUDA_SUCCESS;
	NAME(CUDA_ERROR_NO_DEVICE) NAME(CUDA_ERROR_INVALID_VALUE) NAME(CUDA_ERROR_INVALID_CONTEXT) NAME(CUDA_ERROR_MAP_FAILED)
	default: return CUDA_ERROR_INVALID_VALUE;
	}
}

CUresult cuDriverGetVersion(int *version) { return *version = 12040, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { NEEDS_START; return *count = visible, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int n) { return *device = n, n < visible ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { return snprintf(name, size, "Stand-in"), CUDA_SUCCESS; }

CUresult cuDeviceGetPCIBusId(char *bus, int size, CUdevice device) {
	return snprintf(bus, size, "00F0:%02X:00.0", 0xa0 + contexts[device].physical), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
	*value = attribute == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED || attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { NEEDS_START; return *context = &contexts[device], CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return stack[depth++] = context, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { NEEDS_CONTEXT; return *context = stack[--depth], CUDA_SUCCESS; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { return CUDA_SUCCESS; }

// Memory

struct allocation {
	CUdeviceptr start;
	size_t size;
	char *bytes;  // what kernels and copies see
	char *window; // what a card sees, or NULL
	CUcontext context;
	unsigned long long id;
	int fd, host, managed, opened;
	struct handle {
		int pid, fd;
		CUdeviceptr start;
		size_t size;
	} from; // if it is another process's
	struct allocation *next;
};

static struct allocation *allocations, last_freed;

static struct allocation *find(CUdeviceptr address) {
	struct allocation *a = allocations;
	while (a && address - a->start >= a->size)
		a = a->next;
	return a;
}

static struct allocation *add(struct allocation new) {
	static unsigned long long ids;
	new.context = CURRENT, new.id = ++ids, new.next = allocations;
	if (!new.host) {
		new.bytes = mmap(NULL, new.size, PROT_READ | PROT_WRITE, MAP_SHARED, new.fd, 0);
		if (new.size == last_freed.size)
			new.start = last_freed.start, last_freed.size = 0;
		else
			new.start = (CUdeviceptr)mmap(NULL, new.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	}
	return allocations = memcpy(malloc(sizeof new), &new, sizeof new);
}

// A window stays mapped, as a card that has it registered would keep it.
static CUresult drop(CUdeviceptr start, int host, int imported) {
	LOCKED;
	wait_for_device();
	struct allocation **at = &allocations;
	while (*at && (*at)->start != start)
		at = &(*at)->next;
	struct allocation *a = *at;
	if (!a || a->host != host || !a->from.pid != !imported)
		return CUDA_ERROR_INVALID_VALUE;
	if (imported && --a->opened)
		return CUDA_SUCCESS;
	if (!host && !imported && flock(a->fd, LOCK_EX | LOCK_NB)) {
		fprintf(stderr, "stand-in: memory was freed while another process had it open\n");
		abort();
	}
	if (!host) {
		munmap(a->bytes, a->size);
		close(a->fd);
		a->context->used -= imported ? 0 : a->size;
		last_freed = *a;
	}
	*at = a->next;
	free(a);
	return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *address, size_t size, int managed, int waits) {
	NEEDS_CONTEXT;
	LOCKED;
	if (waits)
		wait_for_device();
	if (size > CAPACITY - CURRENT->used)
		return CUDA_ERROR_OUT_OF_MEMORY;
	int fd = memfd_create("stand-in", MFD_CLOEXEC);
	if (!size || ftruncate(fd, size))
		return close(fd), CUDA_ERROR_INVALID_VALUE;
	CURRENT->used += size;
	return *address = add((struct allocation){.size = size, .fd = fd, .managed = managed})->start, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { return allocate(address, size, 0, 1); }
// Such memory can be neither exported nor pinned, as managed memory cannot.
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) { return allocate(address, size, 1, 0); }
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags) { return allocate(address, size, 1, 1); }
CUresult cuMemFree(CUdeviceptr address) { NEEDS_CONTEXT; return drop(address, 0, 0); }

CUresult cuMemHostRegister(void *host, size_t size, unsigned flags) {
	NEEDS_CONTEXT;
	LOCKED;
	wait_for_device();
	if (find((CUdeviceptr)host))
		return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
	add((struct allocation){.start = (CUdeviceptr)host, .size = size, .bytes = host, .host = 1});
	return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *host) { NEEDS_CONTEXT; return drop((CUdeviceptr)host, 1, 0); }

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *host, unsigned flags) {
	NEEDS_CONTEXT;
	LOCKED;
	struct allocation *a = find(*address = (CUdeviceptr)host);
	return a && a->host ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
	NEEDS_CONTEXT;
	LOCKED;
	struct allocation *a = find(address);
	return a ? (*start = a->start, *size = a->size, CUDA_SUCCESS) : CUDA_ERROR_NOT_FOUND;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **out, CUdeviceptr address) {
	NEEDS_START;
	LOCKED;
	struct allocation *found = find(address), a = found ? *found : (struct allocation){.context = contexts};
	for (unsigned i = 0; i < count; i++)
		switch (attributes[i]) {
		case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)out[i] = !found ? 0 : a.host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE; break;
		case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)out[i] = a.context - contexts; break;
		case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: *(char *)out[i] = found && !a.host && !a.managed; break;
		case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)out[i] = a.start; break;
		case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)out[i] = a.size; break;
		case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long *)out[i] = a.id; break;
		default: return CUDA_ERROR_INVALID_VALUE;
		}
	return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address) {
	LOCKED;
	return attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && find(address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// reach gives NULL for a range that runs past its allocation.
static char *reach(CUdeviceptr address, size_t size) {
	struct allocation *a = find(address);
	if (!a || a->host)
		return address - last_freed.start < last_freed.size ? NULL : (char *)address;
	return size > a->start + a->size - address ? NULL : a->bytes + (address - a->start);
}

static void store(CUdeviceptr address, const void *bytes, size_t size) {
	struct allocation *a = find(address);
	if (a && a->window)
		memcpy(a->window + (address - a->start), bytes, size);
	memmove(reach(address, size), bytes, size);
}

// Sharing with other processes and with cards

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
	NEEDS_CONTEXT;
	LOCKED;
	struct allocation *a = find(address);
	if (!a || a->start != address || a->host || a->managed || a->from.pid)
		return CUDA_ERROR_INVALID_VALUE;
	memcpy(memset(handle, 0, sizeof *handle), &(struct handle){getpid(), a->fd, a->start, a->size}, sizeof a->from);
	return CUDA_SUCCESS;
}

#ifndef OLD
CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
	NEEDS_CONTEXT;
	LOCKED;
	struct handle h;
	memcpy(&h, &handle, sizeof h);
	if (h.pid == getpid())
		return CUDA_ERROR_INVALID_CONTEXT;
	for (struct allocation *a = allocations; a; a = a->next)
		if (a->context == CURRENT && a->from.pid == h.pid && a->from.start == h.start)
			return a->opened++, *address = a->start, CUDA_SUCCESS;
	char path[64];
	snprintf(path, sizeof path, "/proc/%d/fd/%d", h.pid, h.fd);
	int fd = getenv("STANDIN_NO_IPC") ? -1 : open(path, O_RDWR | O_CLOEXEC);
	if (fd < 0 || flock(fd, LOCK_SH))
		return CUDA_ERROR_MAP_FAILED;
	return *address = add((struct allocation){.size = h.size, .fd = fd, .opened = 1, .from = h})->start, CUDA_SUCCESS;
}
#endif

CUresult cuIpcCloseMemHandle(CUdeviceptr address) { NEEDS_CONTEXT; return drop(address, 0, 1); }

// standin_window is for tools/guest/card.c. It gives what a card reaches at a device address, or NULL.
void *standin_window(CUdeviceptr address) {
	LOCKED;
	struct allocation *a = find(address);
	if (!a || a->host || a->managed)
		return NULL;
	if (!a->window)
		a->window = memcpy(mmap(NULL, a->size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), a->bytes, a->size);
	return a->window + (address - a->start);
}

// The file holds the range's address and size.
CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t size, CUmemRangeHandleType type, unsigned long long flags) {
	NEEDS_CONTEXT;
	if (type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || (address | size) % getpagesize() || !standin_window(address))
		return CUDA_ERROR_INVALID_VALUE;
	int fd = *(int *)handle = memfd_create("dma-buf", MFD_CLOEXEC);
	return write(fd, (CUdeviceptr[]){address, size}, 16) == 16 ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target, CUflushGPUDirectRDMAWritesScope scope) {
	NEEDS_CONTEXT;
	LOCKED;
	for (struct allocation *a = allocations; a; a = a->next)
		if (a->window && a->context == CURRENT)
			memcpy(a->bytes, a->window, a->size);
	return CUDA_SUCCESS;
}

// Streams

struct work {
	int (*run)(struct work *); // gives 0 to be run again
	CUdeviceptr a, b;
	size_t size;
	CUstream other; // or NULL; it must have done so many first
	unsigned long after;
	struct work *next;
};

struct CUstream_st {
	struct work *first, **end;
	unsigned long queued, done;
	CUresult failure;
	CUcontext context;
	int blocking; // the legacy stream waits for it
	CUstreamCaptureStatus capture;
	CUgraph graph;
	CUstream next;
};

struct CUgraph_st {
	struct work *first, **end;
};

static CUstream streams;

// The mutex is held.
static void wait_for_count(CUstream s, unsigned long count) {
	while (s->done < count)
		pthread_cond_wait(&changed, &mutex);
}

static void wait_for_device(void) {
	for (CUstream s = streams; s; s = s->next)
		if (s->context == CURRENT)
			wait_for_count(s, s->queued);
}

struct CUevent_st {
	CUstream stream;
	unsigned long after;
};

static void *run_stream(void *argument) {
	CUstream s = argument;
	for (LOCKED;;) {
		while (!s->first)
			pthread_cond_wait(&changed, &mutex);
		pthread_mutex_unlock(&mutex);
		usleep(LATE_US);
		pthread_mutex_lock(&mutex);
		struct work *w = s->first;
		if (w->other)
			wait_for_count(w->other, w->after);
		else if (!reach(w->a, w->size) || !reach(w->b, w->size))
			s->failure = CUDA_ERROR_INVALID_VALUE;
		else if (!w->run(w))
			continue;
		if (!(s->first = w->next))
			s->end = &s->first;
		free(w);
		s->done++;
		pthread_cond_broadcast(&changed);
	}
	return NULL;
}

// These four are called with the mutex.

static CUstream new_stream(int blocking) {
	CUstream s = calloc(1, sizeof *s);
	pthread_t thread;
	s->end = &s->first, s->context = CURRENT, s->blocking = blocking, s->next = streams;
	pthread_create(&thread, NULL, run_stream, s);
	return streams = s;
}

static void append(struct work ***end, struct work w) {
	w.next = NULL;
	**end = memcpy(malloc(sizeof w), &w, sizeof w);
	*end = &(**end)->next;
}

static void push(CUstream s, struct work w) {
	append(&s->end, w);
	s->queued++;
	pthread_cond_broadcast(&changed);
}

static CUstream stream_of(CUstream s) {
	static __thread CUstream own[GPUS];
	if (s > CU_STREAM_PER_THREAD)
		return s;
	if (s == CU_STREAM_PER_THREAD)
		return own[CURRENT - contexts] = own[CURRENT - contexts] ?: new_stream(1);
	CUstream legacy = CURRENT->default_stream = CURRENT->default_stream ?: new_stream(0);
	for (s = streams; s; s = s->next)
		if (s->blocking && s->context == CURRENT && s->first)
			push(legacy, (struct work){.other = s, .after = s->queued});
	return legacy;
}

static CUresult queue(CUstream stream, struct work w) {
	NEEDS_CONTEXT;
	LOCKED;
	CUstream s = stream_of(stream);
	s->capture ? append(&s->graph->end, w) : push(s, w);
	return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { NEEDS_CONTEXT; LOCKED; return *stream = new_stream(!(flags & CU_STREAM_NON_BLOCKING)), CUDA_SUCCESS; }

#define NO_CAPTURE(s) if (s->capture) return s->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

CUresult cuStreamQuery(CUstream stream) {
	NEEDS_CONTEXT;
	LOCKED;
	CUstream s = stream_of(stream);
	NO_CAPTURE(s);
	return s->first ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
	NEEDS_CONTEXT;
	LOCKED;
	CUstream s = stream_of(stream);
	NO_CAPTURE(s);
	wait_for_count(s, s->queued);
	CUresult failure = s->failure;
	return s->failure = CUDA_SUCCESS, failure;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
	NEEDS_CONTEXT;
	LOCKED;
	return *status = stream > CU_STREAM_PER_THREAD ? stream->capture : CU_STREAM_CAPTURE_STATUS_NONE, CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream s, CUstreamCaptureMode mode) {
	LOCKED;
	s->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE, s->graph = calloc(1, sizeof *s->graph), s->graph->end = &s->graph->first;
	return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream s, CUgraph *graph) {
	LOCKED;
	CUresult result = s->capture == CU_STREAM_CAPTURE_STATUS_ACTIVE ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	return *graph = s->graph, s->capture = CU_STREAM_CAPTURE_STATUS_NONE, result;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph graph, unsigned long long flags) { return *made = (CUgraphExec)graph, CUDA_SUCCESS; }

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
	CUresult result = CUDA_SUCCESS;
	for (struct work *w = ((CUgraph)graph)->first; w && !result; w = w->next)
		result = queue(stream, *w);
	return result;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) { NEEDS_CONTEXT; return *event = calloc(1, sizeof **event), CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
	NEEDS_CONTEXT;
	LOCKED;
	event->stream = stream_of(stream), event->after = event->stream->queued;
	return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
	LOCKED;
	return event->stream && event->stream->done < event->after ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
	LOCKED;
	return wait_for_count(event->stream, event->after), CUDA_SUCCESS;
}

static int copy(struct work *w) { return store(w->a, reach(w->b, w->size), w->size), 1; }

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream) {
	return queue(stream, (struct work){copy, dst, src, size});
}

// Kernels are known by name, and do what providers/gdr/flags.ptx says.

static long long load(CUdeviceptr address) { return *(volatile long long *)reach(address, 8); }
static int wait_flag(struct work *w) { return load(w->a) >= load(w->b); }
static int advance_count(struct work *w) { return store(w->b, &(long long){load(w->b) + 1}, 8), 1; }

CUresult cuModuleLoadData(CUmodule *module, const void *source) { NEEDS_CONTEXT; LOCKED; wait_for_device(); return *module = (CUmodule)strdup(source), CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
	*function = (CUfunction)(!strcmp(name, "write_flag") ? copy : !strcmp(name, "wait_flag") ? wait_flag : !strcmp(name, "advance_count") ? advance_count : NULL);
	return *function && strstr((char *)module, name) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
			unsigned shared, CUstream stream, void **parameters, void **extra) {
	return queue(stream, (struct work){(void *)function, *(CUdeviceptr *)parameters[0], *(CUdeviceptr *)parameters[1], 8});
}
