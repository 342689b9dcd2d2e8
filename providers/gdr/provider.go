// Package gdr supplies the memory of NVIDIA GPUs to the pool, and through it to the
// other providers. It makes no links of its own.
//
//	two GPUs of one host   CUDA IPC: the destination's process copies from the source
//	RDMA                   a dma-buf, else the peer-memory module, else a bounce buffer
//	TCP, or GPU and host   a bounce buffer in host memory
//
// libcuda and NVML are opened at run time. Where libcuda is missing or too old, or the
// program was built without cgo, the provider is unavailable. CUDA is started only
// when GPU memory is asked for or met, and a context is made only on a GPU that is used.
package gdr

import "github.com/pinion-ps/pinion/core"

// New returns the provider. It touches no driver until it is used.
func New() core.GPUProvider { return provider{} }

type provider struct{}

func (provider) Name() string { return "gdr" }

func (provider) Open(core.Env) (core.Endpoint, error) {
	return nil, core.Errorf(core.ErrUnavailable, "gdr supplies GPU memory, and makes no links").Fix("allow shm, ibverbs or tcp beside it")
}
