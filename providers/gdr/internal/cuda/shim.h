// What Go calls. A goroutine can change threads between calls, so each function that
// takes a context makes it current for its own length. An int result is CUDA's.
//
// This file defines the functions, so only cuda.go may include it.

#include <dlfcn.h>
#include <stdio.h>

#include "abi.h"

// Results come back by value, because memory that Go lends to C moves to its heap.
struct pn_cu_value {
	int result;
	uint64_t value;
};

struct pn_cu_place {
	int result;
	int device;
	int plain; // it is from cuMemAlloc
	uint64_t start, size, id;
};

struct pn_cu_export {
	int result;
	pn_cu_ipc_handle handle;
};

struct pn_cu_device {
	int result, device, dma_buf, ordered, flushable;
	char name[128], bus[32];
};

static struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
	PN_CU_REQUIRED(DECLARE)
	PN_CU_OPTIONAL(DECLARE)
} cu;

// pn_cu_load gives 0, or -1 with the loader's complaint in why. Even then, pn_cu_present and pn_cu_on_device may be used.
int pn_cu_load(char *why, size_t size) {
	void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
	if (!library) {
		snprintf(why, size, "%s", dlerror());
		return -1;
	}
#define RESOLVE(name, ...) cu.name = dlsym(library, #name);
	PN_CU_REQUIRED(RESOLVE)
	PN_CU_OPTIONAL(RESOLVE)
#define REQUIRE(name, ...) \
	if (!cu.name) { \
		snprintf(why, size, "libcuda.so.1 lacks %s", #name); \
		return -1; \
	}
	PN_CU_REQUIRED(REQUIRE)
	return 0;
}

const char *pn_cu_error_name(int result) {
	const char *name;
	return cu.cuGetErrorName(result, &name) ? NULL : name;
}

int pn_cu_present(void) { return cu.cuPointerGetAttributes != NULL; }

// Before cuInit the query fails, and there is no GPU memory either.
int pn_cu_on_device(uint64_t address) {
	int attribute = PN_CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
	unsigned type = 0;
	void *out = &type;
	return !cu.cuPointerGetAttributes(1, &attribute, &out, address) && type == PN_CU_MEMORYTYPE_DEVICE;
}

struct pn_cu_place pn_cu_find(uint64_t address) {
	struct pn_cu_place p = {0};
	int attributes[] = {
		PN_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, PN_CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
		PN_CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, PN_CU_POINTER_ATTRIBUTE_RANGE_SIZE, PN_CU_POINTER_ATTRIBUTE_BUFFER_ID,
	};
	void *out[] = {&p.device, &p.plain, &p.start, &p.size, &p.id};
	p.result = cu.cuPointerGetAttributes(sizeof out / sizeof *out, attributes, out, address);
	return p;
}

// pn_cu_init gives the number of devices.
struct pn_cu_value pn_cu_init(void) {
	int count = 0, result = cu.cuInit(0);
	if (!result)
		result = cu.cuDeviceGetCount(&count);
	return (struct pn_cu_value){result, count};
}

int pn_cu_version(void) {
	int version = 0;
	cu.cuDriverGetVersion(&version);
	return version;
}

// A driver that is older than an attribute lacks its feature.
static int attribute(int which, int device) {
	int value;
	return cu.cuDeviceGetAttribute(&value, which, device) ? 0 : value;
}

struct pn_cu_device pn_cu_describe(int ordinal) {
	struct pn_cu_device d = {0};
	if ((d.result = cu.cuDeviceGet(&d.device, ordinal)) || (d.result = cu.cuDeviceGetName(d.name, sizeof d.name, d.device)) ||
	    (d.result = cu.cuDeviceGetPCIBusId(d.bus, sizeof d.bus, d.device)))
		return d;
	d.dma_buf = cu.cuMemGetHandleForAddressRange && attribute(PN_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, d.device);
	d.ordered = attribute(PN_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, d.device) >= PN_CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
	d.flushable = cu.cuFlushGPUDirectRDMAWrites &&
		      (attribute(PN_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS, d.device) & PN_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST);
	return d;
}

struct pn_cu_value pn_cu_context(int device) {
	pn_cu_handle context = 0;
	int result = cu.cuDevicePrimaryCtxRetain(&context, device);
	return (struct pn_cu_value){result, context};
}

// IN gives the result of a call in a context. The relaxed mode keeps that call from
// spoiling a graph that another thread is capturing.
#define IN(context, call) ({ \
	int mode_ = PN_CU_STREAM_CAPTURE_MODE_RELAXED, result_ = cu.cuCtxPushCurrent_v2(context); \
	if (!result_) { \
		pn_cu_handle popped_; \
		cu.cuThreadExchangeStreamCaptureMode(&mode_); \
		result_ = (call); \
		cu.cuThreadExchangeStreamCaptureMode(&mode_); \
		cu.cuCtxPopCurrent_v2(&popped_); \
	} \
	result_; \
})

// GIVE returns what a call in a context has left in out.
#define GIVE(type, context, call) \
	type out = 0; \
	int result = IN(context, call); \
	return (struct pn_cu_value){result, out}

struct pn_cu_value pn_cu_stream(pn_cu_handle context) { GIVE(pn_cu_handle, context, cu.cuStreamCreate(&out, PN_CU_STREAM_NON_BLOCKING)); }
struct pn_cu_value pn_cu_alloc(pn_cu_handle context, size_t size) { GIVE(pn_cu_address, context, cu.cuMemAlloc_v2(&out, size)); }

// Where the driver has no allocation in a stream's order, this is an ordinary one.
struct pn_cu_value pn_cu_alloc_in_stream(pn_cu_handle context, pn_cu_handle stream, size_t size) {
	GIVE(pn_cu_address, context, cu.cuMemAllocAsync ? cu.cuMemAllocAsync(&out, size, stream) ?: cu.cuStreamSynchronize(stream) : cu.cuMemAlloc_v2(&out, size));
}

int pn_cu_free(pn_cu_handle context, uint64_t address) { return IN(context, cu.cuMemFree_v2(address)); }

int pn_cu_copy(pn_cu_handle context, pn_cu_handle stream, uint64_t dst, uint64_t src, size_t size) {
	return IN(context, cu.cuMemcpyAsync(dst, src, size, stream) ?: cu.cuStreamSynchronize(stream));
}

int pn_cu_lock(pn_cu_handle context, uint64_t host, size_t size) {
	return IN(context, cu.cuMemHostRegister_v2((void *)host, size, PN_CU_MEMHOSTREGISTER_PORTABLE));
}

int pn_cu_unlock(pn_cu_handle context, uint64_t host) { return IN(context, cu.cuMemHostUnregister((void *)host)); }

struct pn_cu_value pn_cu_map_host(pn_cu_handle context, uint64_t host) {
	GIVE(pn_cu_address, context, cu.cuMemHostGetDevicePointer_v2(&out, (void *)host, 0));
}

struct pn_cu_value pn_cu_dma_buf(pn_cu_handle context, uint64_t address, size_t size) {
	GIVE(int, context, cu.cuMemGetHandleForAddressRange(&out, address, size, PN_CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
}

int pn_cu_sync_memops(pn_cu_handle context, uint64_t address) {
	unsigned on = 1;
	return IN(context, cu.cuPointerSetAttribute(&on, PN_CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address));
}

int pn_cu_flush(pn_cu_handle context) {
	return IN(context, cu.cuFlushGPUDirectRDMAWrites(PN_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, PN_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER));
}

struct pn_cu_export pn_cu_export(pn_cu_handle context, uint64_t start) {
	struct pn_cu_export e = {0};
	e.result = IN(context, cu.cuIpcGetMemHandle(&e.handle, start));
	return e;
}

int pn_cu_unimport(pn_cu_handle context, uint64_t start) { return IN(context, cu.cuIpcCloseMemHandle(start)); }

struct pn_cu_place pn_cu_import(pn_cu_handle context, pn_cu_ipc_handle handle) {
	pn_cu_address address = 0, start = 0;
	size_t size = 0;
	int result = IN(context, cu.cuIpcOpenMemHandle_v2(&address, handle, PN_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
	if (!result && (result = IN(context, cu.cuMemGetAddressRange_v2(&start, &size, address))))
		pn_cu_unimport(context, address);
	return (struct pn_cu_place){.result = result, .start = address, .size = start + size - address};
}

struct pn_cu_value pn_cu_event(pn_cu_handle context) { GIVE(pn_cu_handle, context, cu.cuEventCreate(&out, PN_CU_EVENT_DISABLE_TIMING)); }
struct pn_cu_value pn_cu_capture_status(pn_cu_handle context, pn_cu_handle stream) { GIVE(int, context, cu.cuStreamIsCapturing(stream, &out)); }
int pn_cu_query_stream(pn_cu_handle context, pn_cu_handle stream) { return IN(context, cu.cuStreamQuery(stream)); }
int pn_cu_record(pn_cu_handle context, pn_cu_handle event, pn_cu_handle stream) { return IN(context, cu.cuEventRecord(event, stream)); }
int pn_cu_query_event(pn_cu_handle context, pn_cu_handle event) { return IN(context, cu.cuEventQuery(event)); }

struct pn_cu_value pn_cu_module(pn_cu_handle context, const char *source) { GIVE(pn_cu_handle, context, cu.cuModuleLoadData(&out, source)); }

struct pn_cu_value pn_cu_function(pn_cu_handle context, pn_cu_handle module, const char *name) {
	GIVE(pn_cu_handle, context, cu.cuModuleGetFunction(&out, module, name));
}

int pn_cu_launch(pn_cu_handle context, pn_cu_handle function, pn_cu_handle stream, uint64_t a, uint64_t b) {
	void *parameters[] = {&a, &b};
	return IN(context, cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, parameters, NULL));
}
