package transfer

import (
	"errors"
	"sync"

	"github.com/pinion-ps/pinion/core"
)

// GPU memory that a link cannot reach goes through a bounce buffer, which is host memory for
// one piece. The driver copies one piece while the link moves the ones before it.
const (
	// gpuCredit is the credit of a lane for pieces of GPU memory, which bounds its bounce buffers.
	gpuCredit = 8

	// keptBounces is how many a node keeps for reuse. Further ones last for one piece.
	keptBounces = 4 * gpuCredit
)

type bounce struct {
	pool   *bouncePool // nil if it is not kept
	buffer core.Buffer // empty if the allocator was full, and mem is on Go's heap
	mem    []byte
	unlock func() error
	onGPU  core.GPUAllocation // in place of buffer
}

type bouncePools struct {
	mu    sync.Mutex
	pools map[core.GPU]*bouncePool // the host's is under nil
}

type bouncePool struct {
	mu   *sync.Mutex
	free []*bounce
	kept int
}

// takeBounce returns one for a piece on gpu, or on the host if that is nil. With onGPU it lies on that GPU itself, or is nil.
func (n *Node) takeBounce(gpu core.GPU, onGPU bool) *bounce {
	n.bounces.mu.Lock()
	defer n.bounces.mu.Unlock()
	var where core.GPU
	if onGPU {
		where = gpu
	}
	pool := n.bounces.pools[where]
	if pool == nil {
		if pool = (&bouncePool{mu: &n.bounces.mu}); n.bounces.pools == nil {
			n.bounces.pools = map[core.GPU]*bouncePool{}
		}
		n.bounces.pools[where] = pool
	}
	if last := len(pool.free) - 1; last >= 0 {
		b := pool.free[last]
		pool.free = pool.free[:last]
		return b
	}
	if onGPU {
		if pool.kept == keptBounces {
			return nil
		}
		a, err := gpu.Alloc(maxPiece)
		if err != nil {
			return nil
		}
		pool.kept++
		return &bounce{pool: pool, mem: a.Memory, onGPU: a}
	}
	buffer, err := n.Allocator.Alloc(maxPiece)
	b := &bounce{buffer: buffer, mem: buffer.Bytes()}
	if err != nil {
		b.mem = make([]byte, maxPiece)
	}
	if pool.kept < keptBounces {
		pool.kept++
		b.pool = pool
		if err == nil && gpu != nil {
			b.unlock, _ = gpu.Lock(b.mem) // A refusal costs only speed.
		}
	}
	return b
}

// release does nothing to nil.
func (b *bounce) release() {
	switch {
	case b == nil:
	case b.pool != nil:
		b.pool.mu.Lock()
		defer b.pool.mu.Unlock()
		b.pool.free = append(b.pool.free, b)
	default:
		_ = b.buffer.Free() // Nothing else frees it, so this cannot fail.
	}
}

// Close frees the bounce buffers. It is called when no connection is left.
func (n *Node) Close() (err error) {
	for gpu, pool := range n.bounces.pools {
		for _, b := range pool.free {
			if b.unlock != nil {
				err = errors.Join(err, b.unlock())
			}
			if gpu != nil {
				err = errors.Join(err, gpu.Free(b.onGPU))
			}
			err = errors.Join(err, b.buffer.Free())
		}
	}
	n.bounces.pools = nil
	return err
}

// bounceCopy copies between a GPU and the host. If that fails the connection is dropped, because
// such a GPU does no more work, and the peer may already count the bytes as delivered.
func (e *Engine) bounceCopy(gpu core.GPU, dst, src []byte) error {
	err := gpu.Copy(dst, src)
	if err != nil {
		e.conn.Abort(err)
	}
	e.node.counters.staged.Add(int64(len(src)))
	e.node.Loop.MarkHeavy()
	return err
}

// prepareWrite copies a piece into its bounce buffer, if it has one and that has not been done.
func (e *Engine) prepareWrite(p *pin, mem []byte, gpu core.GPU) error {
	if p.bounce == nil || p.filled {
		return nil
	}
	p.filled = true
	return e.bounceCopy(gpu, p.pinned(mem), mem)
}

// completeWrite makes a piece that a device has written visible to its GPU. mem is nil if it is no longer wanted.
func (e *Engine) completeWrite(p pin, mem []byte, gpu core.GPU) error {
	switch {
	case mem == nil || gpu == nil && p.bounce == nil:
		return nil
	case gpu == nil:
		e.node.counters.recopied.Add(int64(copy(mem, p.pinned(mem))))
		return nil
	case p.bounce == nil:
		return gpu.Flush()
	case p.bounce.onGPU.GPU == nil:
		return e.bounceCopy(gpu, mem, p.pinned(mem))
	}
	if err := gpu.Flush(); err != nil {
		return err
	}
	return gpu.Copy(mem, p.pinned(mem))
}

// readToGPU reads what the link has of a streamed piece. It keeps no bounce buffer between calls, so a peer that stops holds none.
func (e *Engine) readToGPU(link core.Link, mem []byte, gpu core.GPU) (n int, err error) {
	b := e.node.takeBounce(gpu, false)
	defer b.release()
	if n, err = fill(link, b.mem[:len(mem)]); n > 0 {
		err = errors.Join(e.bounceCopy(gpu, mem[:n], b.mem[:n]), err)
	}
	return n, err
}
