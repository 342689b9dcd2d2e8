package wire

import (
	"encoding/binary"

	"github.com/pinion-ps/pinion/core/fabric"
)

// These let a round outlive its server. Package round says how.

// A Receipt follows the code in the header of a round's successful reply.
type Receipt struct {
	// Serial grows with each round that a server answers, and all workers get those answers in
	// the same order. Settled is the last that every worker is known to have received.
	Serial, Settled uint64

	// Keep says that some worker may not have the result yet. Otherwise it has landed in every output.
	Keep bool
}

// Append encodes r as two varints, so that a reply and the release of its grants share a cache line on shm.
func (r Receipt) Append(b []byte) []byte {
	unsettled := (r.Serial - min(r.Settled, r.Serial)) << 1
	if r.Keep {
		unsettled++
	}
	return binary.AppendUvarint(binary.AppendUvarint(b, r.Serial), unsettled)
}

// ParseReceipt decodes it from the header of a reply, if that has one.
func ParseReceipt(header []byte) (r Receipt, ok bool) {
	serial, n := binary.Uvarint(header[replyHead:])
	unsettled, m := binary.Uvarint(header[replyHead+max(n, 0):])
	return Receipt{serial, serial - unsettled>>1, unsettled&1 != 0}, n > 0 && m > 0
}

// AppendSpans encodes the payload of a round that is announced again. Its spans are in the server's share; see [Layout.InShare].
func AppendSpans(b []byte, spans fabric.Spans) []byte {
	for _, s := range spans {
		b = le.AppendUint64(le.AppendUint64(b, uint64(s.From)), uint64(s.To))
	}
	return b
}

// ParseSpans decodes it.
func ParseSpans(b []byte) (spans fabric.Spans) {
	for ; len(b) >= 16; b = b[16:] {
		spans.Add(max(int64(le.Uint64(b)), 0), int64(le.Uint64(b[8:])))
	}
	return spans
}
