//go:build cgo

package ibverbs

import (
	"encoding/binary"
	"math"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/sendq"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

func (l *link) Write(parts [][]byte) (int, error) {
	if err := l.failure.get(); err != nil {
		return 0, err
	}
	d := l.dev
	total, taken := 0, 0
	for _, part := range parts {
		total += len(part)
	}
	var part []byte // what is left of the part before parts[0]
	for taken < total {
		d.mu.Lock()
		batch := l.queue.Send(total-taken, l.batch[:])
		d.mu.Unlock()
		if len(batch) == 0 {
			break
		}
		planned := 0
		for _, r := range batch {
			for room := l.addMessage(r); len(room) > 0; {
				if len(part) == 0 {
					part, parts = parts[0], parts[1:]
				}
				n := copy(room, part)
				room, part = room[n:], part[n:]
			}
			planned += r.Len
		}
		if err := l.qp.Post(); err != nil {
			return taken, l.failPost("send", err)
		}
		taken += planned
	}
	return taken, nil
}

// addMessage adds r to the next post, and returns its payload for the caller to fill.
func (l *link) addMessage(r sendq.Request) []byte {
	var message []byte
	if d := l.dev; r.Slot == sendq.NoSlot {
		message = l.qp.AddInline(r.ID, tagSize+r.Len, r.Signal)
	} else {
		message = d.sendMem[r.Slot*d.layout.slotSize:][:tagSize+r.Len]
		l.qp.AddSend(r.ID, message, d.key, r.Signal)
	}
	binary.LittleEndian.PutUint64(message, l.peerTag)
	return message[tagSize:]
}

func (l *link) Registrar() core.Registrar { return l.dev }

func (l *link) WriteRemote(src []byte, local, addr, remote uint64) (bool, error) {
	if err := l.failure.get(); err != nil {
		return false, err
	}
	if most := l.maxMessage * min(len(l.batch), l.queue.MaxPieces()); len(src) == 0 || len(src) > most {
		return false, core.Errorf(core.ErrInvalid, "RDMA write on %s: %d bytes is not between 1 B and %s",
			l, len(src), humanize.IBytes(uint64(most)))
	}
	if local > math.MaxUint32 || remote > math.MaxUint32 {
		return false, core.Errorf(core.ErrInvalid, "RDMA write on %s: the keys %#x and %#x must fit in 32 bits", l, local, remote)
	}
	l.dev.mu.Lock()
	batch := l.queue.Write(sendq.Buffer{Len: len(src), From: verbs.Address(src), To: addr}, l.maxMessage, l.batch[:])
	l.dev.mu.Unlock()
	if len(batch) == 0 {
		return false, nil
	}
	for _, r := range batch {
		l.qp.AddWrite(r.ID, src[:r.Len], uint32(local), addr, uint32(remote), r.Signal)
		src, addr = src[r.Len:], addr+uint64(r.Len)
	}
	if err := l.qp.Post(); err != nil {
		return false, l.failPost("RDMA write", err)
	}
	return true, nil
}

func (l *link) Written() uint64 { return l.written.Load() }

// sent takes the completion of a send or a remote write. The caller holds the device's mu.
func (l *link) sent(c *verbs.Completion) {
	if c.Status() != verbs.Success {
		l.failCompletion(l.queue.Describe(c.ID()), c)
		return
	}
	l.queue.Complete(c.ID())
	l.written.Store(l.queue.Written())
}
