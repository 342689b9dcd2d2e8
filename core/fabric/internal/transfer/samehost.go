package transfer

import (
	"errors"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/bulk"
	"github.com/pinion-ps/pinion/core/fabric/internal/channel"
)

// Between two GPUs of one host, the source's process sends a handle on a copy of the piece, and the destination's
// process copies. So no process ever writes another's GPU memory, which could not be revoked. Pool memory
// is written into a peer's own memory in the same way, which takes one copy where the link would take two. The other way,
// the owner of such memory copies it into the pool of a peer that allows that.

const (
	// minPoolCopy is the least that is worth the round trip of a CopyPool frame.
	minPoolCopy = 64 << 10

	// acceptsHandle is the key of a fetch that has no address, and may be answered by a GPUHandle frame.
	acceptsHandle = 1

	noGPUCopyWarning = "cannot copy from GPU to GPU, so the bytes are staged through host memory"
)

// betweenGPUs reports whether a piece and its window both lie on GPUs of this host.
func (e *Engine) betweenGPUs(pc *piece) bool {
	return pc.gpu != nil && e.conn.Mapper != nil && !e.noGPUCopy && e.windows[pc.slot].flags&flagGPU != 0
}

// sendHandle queues a frame whose body is a handle on mem, and reports whether it could.
func (l *lane) sendHandle(mem []byte, gpu core.GPU, kind channel.Kind, fields ...uint64) bool {
	e := l.engine
	loan, err := gpu.Share(mem)
	if errors.Is(err, core.ErrUnavailable) {
		e.warn(&e.node.warnedGPU, noGPUCopyWarning, err)
	}
	if loan == nil { // If the GPU has failed, streaming the piece reports that.
		return false
	}
	l.loans.push(loan)
	l.rail.QueueBody(loan.Handle(), kind, fields...)
	l.rail.Spill()
	return true
}

// copyFromHandle returns false if the source is out of reach. mem is nil if the piece is no longer wanted.
func (l *lane) copyFromHandle(mem []byte, gpu core.GPU, handle []byte) (done bool, err error) {
	e := l.engine
	defer l.rail.Queue(channel.Returned)
	if mem == nil {
		return true, nil
	}
	if err = gpu.CopyShared(mem, handle); errors.Is(err, core.ErrUnavailable) {
		e.warn(&e.node.warnedGPU, noGPUCopyWarning, err)
		return false, nil
	}
	e.node.counters.shared.Add(int64(len(mem)))
	e.node.Loop.MarkHeavy()
	return true, err
}

func (l *lane) onReturned() error {
	if l.loans.len() == 0 {
		return channel.Violation("back a handle that it did not have")
	}
	l.loans.pop().Release()
	return nil
}

// askToCopy asks the peer to copy a piece of a write by itself, and reports whether it could.
func (l *lane) askToCopy(pc *piece) bool {
	e := l.engine
	if e.betweenGPUs(pc) {
		return l.sendHandle(pc.mem, pc.gpu, channel.CopyGPU, uint64(pc.slot), uint64(pc.offset), uint64(pc.size))
	}
	return !e.noPoolCopy && pc.size >= minPoolCopy && l.sendPlace(pc, channel.CopyPool, copyingPool)
}

// askToFill is askToCopy for a piece of a fetch.
func (l *lane) askToFill(pc piece) bool {
	asked := pc.transfer.Open && l.sendPlace(&pc, channel.FetchPool, fillingPool)
	if asked {
		l.fetches.push(pc)
	}
	return asked
}

// fillPool answers a request by copying its piece to a place in the peer's pool, and reports whether it could.
func (l *lane) fillPool(at core.Place, mem []byte) bool {
	e := l.engine
	if at.Size == 0 || e.conn.Mapper == nil {
		return false
	}
	dst := e.mapPeer(at, uint64(len(mem)))
	if dst == nil {
		return false
	}
	bulk.Piece(dst, mem, false)
	l.filled += len(mem)
	e.node.counters.mapped.Add(int64(len(mem)))
	l.rail.Queue(channel.Written)
	if len(mem) >= minPoolCopy {
		l.rail.Flush()
	}
	return true
}

// sendPlace tells the peer where a piece lies in the pool, and reports whether it could.
func (l *lane) sendPlace(pc *piece, kind channel.Kind, next step) bool {
	e := l.engine
	if e.conn.Mapper == nil || pc.gpu != nil || pc.hold != nil || !pooled(pc.transfer.hold) {
		return false
	}
	if pc.hold, _ = e.node.Allocator.Hold(pc.mem); pc.hold == nil {
		return false
	}
	at := pc.hold.Place(pc.mem)
	l.rail.Queue(kind, uint64(pc.slot), uint64(pc.offset), uint64(pc.size), at.Segment, at.Size, at.Offset)
	pc.step = next
	return true
}

func (l *lane) onCopyGPU(x extent, handle []byte) error {
	e := l.engine
	mem, gpu, err := e.granted(x, true)
	if err != nil {
		return err
	}
	if gpu == nil || e.conn.Mapper == nil {
		return channel.Violation("a handle for memory that is on no GPU of its host")
	}
	done, err := l.copyFromHandle(mem, gpu, handle)
	switch {
	case err != nil:
	case done:
		e.record(uint32(x.slot), x.offset, len(mem))
		l.rail.Queue(channel.Copied, 1)
	default:
		l.rail.Queue(channel.Copied, 0)
	}
	return err
}

func (l *lane) onCopyPool(x extent, at core.Place) error {
	e := l.engine
	mem, gpu, err := e.granted(x, true)
	if err != nil {
		return err
	}
	if e.conn.Mapper == nil {
		return channel.Violation("a place in its pool, which is on another host")
	}
	switch src := e.mapPeer(at, x.size); {
	case src == nil:
		l.rail.Queue(channel.Copied, 0)
		return nil
	case mem != nil && gpu != nil:
		if err = gpu.Copy(mem, src); err != nil {
			return err
		}
	case mem != nil:
		bulk.Piece(mem, src, e.grants[x.slot].size >= bulk.Large)
	}
	e.record(uint32(x.slot), x.offset, len(mem))
	e.node.counters.mapped.Add(int64(len(mem)))
	e.node.Loop.MarkHeavy()
	l.rail.Queue(channel.Copied, 1)
	return nil
}

func (l *lane) onCopied(done bool) error {
	if l.copies.len() == 0 {
		return channel.Violation("the outcome of a copy that was not asked for")
	}
	l.engine.endCopy(l.copies.pop(), done)
	return nil
}

// endCopy ends a piece. If it could not be copied, it is streamed instead, and so are all that follow.
func (e *Engine) endCopy(pc piece, done bool) {
	switch {
	case done:
		e.endPiece(pc, nil)
		return
	case pc.step == copyingPool:
		e.noPoolCopy = true
	default:
		e.noGPUCopy = true
	}
	pc.lane.load -= pc.size
	e.retry(pc)
	e.conn.Schedule()
}
