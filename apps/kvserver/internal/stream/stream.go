// Package stream moves tensors of any size between files and a job, through a few
// pool buffers. One goroutine reads pieces and starts calls while another waits for
// them and writes, so reading, transfer and writing overlap.
package stream

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

// maxBuffers keeps several servers busy, and is small enough to stay in a
// processor's last cache between the file and the transfer.
const maxBuffers = 16

// A Stream is one pass over some tensors.
type Stream struct {
	Client  *kv.Client
	Entries []tensorfile.Entry

	// Read fills a piece before its call, and Write takes it afterwards. They name
	// a tensor by its index in Entries, and do not keep p. Either may be nil.
	Read, Write func(entry int, p []byte, offset int64) error

	// Start starts the call for one batch of pieces. A stream that both reads and writes has Round in its place.
	Start func(context.Context, ...kv.Tensor) (kv.Handle, error)
	Round func(ctx context.Context, in, out []kv.Tensor) (kv.Handle, error)

	// Moved hears of each call that has succeeded.
	Moved func(bytes int64)
}

// A call owns its buffers until it has been waited for.
type call struct {
	buffers
	handle kv.Handle
	pieces []piece
}

// buffers differ only in a round.
type buffers struct{ in, out []byte }

// overlapping is how many calls are needed for one to be read, one to be on its way and one to be written.
const overlapping = 3

// Run returns when every piece has been moved, or at the first failure. By then
// every call has ended, and the buffers are freed.
func (s *Stream) Run(ctx context.Context) (err error) {
	free, started := make(chan buffers, maxBuffers), make(chan call, maxBuffers)
	size, all := bufferSize(s.Entries), [][]byte{}
	for range s.count() {
		t, allocErr := s.Client.Alloc("buffer", dtype.Uint8, int64(size))
		if allocErr != nil {
			return fmt.Errorf("no room to stream the file: %w", allocErr)
		}
		defer func() { err = errors.Join(err, t.Free()) }()
		all = append(all, t.Data)
	}
	each := 1
	if s.Round != nil && len(all) >= 2*overlapping { // Over RDMA, the result of a round in place is copied.
		each = 2
	}
	for ; len(all) >= each; all = all[each:] {
		free <- buffers{all[0], all[each-1]}
	}

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var startErr, callErr error
	go func() {
		defer close(started)
		if startErr = s.startAll(ctx, free, started); startErr != nil {
			fail(startErr)
		}
	}()
	for c := range started {
		// After a failure the calls that remain are still waited for, which cancels them.
		if err := s.finish(ctx, c); err != nil {
			callErr = err
			fail(err)
		} else {
			free <- c.buffers
		}
	}
	if startErr == nil && callErr == nil {
		return nil // It is too late for ctx to undo anything.
	}
	return context.Cause(ctx)
}

// Buffers gives the sizes of those that a large file goes through. They take at most
// half the pool. They also keep within half of what can be pinned, where each is
// registered once and for all.
func Buffers(poolLimit, pinnable int64) []int64 {
	count := min(maxBuffers, poolLimit/2/pieceSize, max(pinnable/2/pieceSize, overlapping))
	return slices.Repeat([]int64{pieceSize}, int(max(count, 1)))
}

// count is how many buffers to use.
func (s *Stream) count() int {
	pool := s.Client.Stats().Pool
	most := len(Buffers(pool.Limit, pool.Pinnable))
	count := 0
	for range batches(s.Entries) {
		if count++; count >= most {
			break
		}
	}
	return count
}

func (s *Stream) startAll(ctx context.Context, free <-chan buffers, started chan<- call) (err error) {
	var in, out []kv.Tensor
	for pieces := range batches(s.Entries) {
		c := call{pieces: pieces}
		select {
		case c.buffers = <-free:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		in, out = in[:0], out[:0]
		for _, p := range pieces {
			e := s.Entries[p.entry]
			t := kv.Tensor{Info: kv.Info{Key: e.Key, DType: e.DType, Shape: e.Shape}, Data: c.in[p.at:][:p.length]}
			if int64(p.length) < e.Size {
				t = t.Range(p.offset)
			}
			if s.Read != nil {
				if err = s.Read(p.entry, t.Data, p.offset); err != nil {
					return err
				}
			}
			in = append(in, t)
			t.Data = c.out[p.at:][:p.length]
			out = append(out, t)
		}
		if s.Round != nil {
			c.handle, err = s.Round(ctx, in, out)
		} else {
			c.handle, err = s.Start(ctx, in...)
		}
		if err != nil {
			return err
		}
		started <- c
	}
	return nil
}

func (s *Stream) finish(ctx context.Context, c call) error {
	err := c.handle.Wait(ctx)
	var bytes int64
	for _, p := range c.pieces {
		if err == nil && s.Write != nil {
			err = s.Write(p.entry, c.out[p.at:][:p.length], p.offset)
		}
		bytes += int64(p.length)
	}
	if err == nil {
		s.Moved(bytes)
	}
	return err
}
