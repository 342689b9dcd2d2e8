// The part of the CUDA driver's ABI that Pinion uses. abi_test.go compares it with cuda.h.

#ifndef PINION_CUDA_ABI_H
#define PINION_CUDA_ABI_H

#include <stddef.h>
#include <stdint.h>

#define PN_CU_CONSTANTS(X) \
	X(CUDA_ERROR_OUT_OF_MEMORY, 2) \
	X(CUDA_ERROR_NOT_READY, 600) \
	X(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906) \
	X(CU_MEMORYTYPE_DEVICE, 2) \
	X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2) \
	X(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 6) \
	X(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7) \
	X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9) \
	X(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10) \
	X(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11) \
	X(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12) \
	X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS, 117) \
	X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 118) \
	X(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 124) \
	X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST, 1) \
	X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, 0) \
	X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER, 100) \
	X(CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER, 100) \
	X(CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 1) \
	X(CU_MEMHOSTREGISTER_PORTABLE, 1) \
	X(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1) \
	X(CU_IPC_HANDLE_SIZE, 64) \
	X(CU_STREAM_NON_BLOCKING, 1) \
	X(CU_STREAM_CAPTURE_MODE_RELAXED, 2) \
	X(CU_EVENT_DISABLE_TIMING, 2)

enum {
#define PN_CU_DEFINE(name, value) PN_##name = value,
	PN_CU_CONSTANTS(PN_CU_DEFINE)
};

// Contexts, streams, events, modules and functions are pointers, and enums are ints.
typedef uintptr_t pn_cu_handle;
typedef unsigned long long pn_cu_address;
typedef struct {
	char bytes[PN_CU_IPC_HANDLE_SIZE];
} pn_cu_ipc_handle;

// Each gives an int: 0 or an error. Drivers since CUDA 11.1 have all of these.
#define PN_CU_REQUIRED(X) \
	X(cuPointerGetAttributes, unsigned, int *, void **, pn_cu_address) \
	X(cuGetErrorName, int, const char **) \
	X(cuInit, unsigned) \
	X(cuDriverGetVersion, int *) \
	X(cuDeviceGetCount, int *) \
	X(cuDeviceGet, int *, int) \
	X(cuDeviceGetName, char *, int, int) \
	X(cuDeviceGetPCIBusId, char *, int, int) \
	X(cuDeviceGetAttribute, int *, int, int) \
	X(cuDevicePrimaryCtxRetain, pn_cu_handle *, int) \
	X(cuCtxPushCurrent_v2, pn_cu_handle) \
	X(cuCtxPopCurrent_v2, pn_cu_handle *) \
	X(cuThreadExchangeStreamCaptureMode, int *) \
	X(cuPointerSetAttribute, const void *, int, pn_cu_address) \
	X(cuMemAlloc_v2, pn_cu_address *, size_t) \
	X(cuMemFree_v2, pn_cu_address) \
	X(cuMemGetAddressRange_v2, pn_cu_address *, size_t *, pn_cu_address) \
	X(cuMemHostRegister_v2, void *, size_t, unsigned) \
	X(cuMemHostUnregister, void *) \
	X(cuMemHostGetDevicePointer_v2, pn_cu_address *, void *, unsigned) \
	X(cuMemcpyAsync, pn_cu_address, pn_cu_address, size_t, pn_cu_handle) \
	X(cuStreamCreate, pn_cu_handle *, unsigned) \
	X(cuStreamIsCapturing, pn_cu_handle, int *) \
	X(cuStreamQuery, pn_cu_handle) \
	X(cuStreamSynchronize, pn_cu_handle) \
	X(cuEventCreate, pn_cu_handle *, unsigned) \
	X(cuEventRecord, pn_cu_handle, pn_cu_handle) \
	X(cuEventQuery, pn_cu_handle) \
	X(cuIpcGetMemHandle, pn_cu_ipc_handle *, pn_cu_address) \
	X(cuIpcOpenMemHandle_v2, pn_cu_address *, pn_cu_ipc_handle, unsigned) \
	X(cuIpcCloseMemHandle, pn_cu_address) \
	X(cuModuleLoadData, pn_cu_handle *, const void *) \
	X(cuModuleGetFunction, pn_cu_handle *, pn_cu_handle, const char *) \
	X(cuLaunchKernel, pn_cu_handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, pn_cu_handle, void **, void **)

#define PN_CU_OPTIONAL(X) \
	X(cuMemAllocAsync, pn_cu_address *, size_t, pn_cu_handle) \
	X(cuFlushGPUDirectRDMAWrites, int, int) \
	X(cuMemGetHandleForAddressRange, void *, pn_cu_address, size_t, int, unsigned long long)

#endif
