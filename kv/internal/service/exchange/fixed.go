package exchange

import (
	"slices"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A CUDA graph reads the addresses at which it was captured. So a server may have each worker's key land at the same one
// every time. That is the first of the key's buffers that is long enough, and none is replaced, so any one size keeps its address.

// FixAddresses has the keys for which no memory has been named land in buffers of their own, from now on.
func (s *Service) FixAddresses() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fixes = true
}

// A fixed is one such buffer. It is a [core.Block] that the service and each tensor in it have a share of.
type fixed struct {
	buffer core.Buffer
	shares atomic.Int32
}

// A fixedShare is freed once.
type fixedShare struct {
	*fixed
	freed atomic.Uint32
}

func (f *fixed) share(n int) core.Buffer {
	f.shares.Add(1)
	return core.NewBuffer(&fixedShare{fixed: f}, 0, n)
}

func (s *fixedShare) Memory(uint32) []byte {
	if s.freed.Load() != 0 {
		return nil
	}
	return s.buffer.Bytes()
}

func (s *fixedShare) Free(uint32) error {
	switch {
	case s.freed.Swap(1) != 0:
		return core.ErrFreed
	case s.shares.Add(-1) == 0:
		return s.buffer.Free()
	}
	return nil
}

// target returns the memory for a worker's key, or nil for the pool's.
func (s *Service) target(at targetKey) *target {
	t := s.targets[at]
	if t == nil && s.fixes && len(s.targets) < wire.MaxKeys {
		t = &target{gpu: s.process.GPU}
		s.targets[at] = t
	}
	return t
}

// fix returns a share of the key's buffer for n bytes.
func (s *Service) fix(t *target, n int) (core.Buffer, error) {
	i := slices.IndexFunc(t.buffers, func(f *fixed) bool { return f.buffer.Len() >= n })
	if i < 0 {
		size := n
		if i = len(t.buffers); i > 0 {
			size = max(n, 2*t.buffers[i-1].buffer.Len())
		}
		buffer, err := tensor.Alloc(s.process.Pool, t.gpu, size)
		if err != nil {
			return buffer, err
		}
		f := &fixed{buffer: buffer}
		t.buffers, t.owned = append(t.buffers, f), append(t.owned, f.share(size))
	}
	return t.buffers[i].share(n), nil
}
