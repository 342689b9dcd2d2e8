package wire

import (
	"time"
	_ "unsafe" // for go:linkname

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/dtype"
)

const (
	replyHead = 5
	entryHead = 4
)

// PageSize is where a page of a listing ends. It leaves room in a message for the entry that crosses it.
const PageSize = fabric.MaxMessage - 2*MaxKeyLength

// AppendReply encodes the header of a reply. With a code, the payload is the failure's text.
func AppendReply(b []byte, id uint32, code Code) []byte {
	return append(le.AppendUint32(b, id), byte(code))
}

// ParseReply decodes the header of a reply.
func ParseReply(b []byte) (id uint32, code Code, err error) {
	if len(b) < replyHead {
		return 0, 0, Malformed("reply")
	}
	return le.Uint32(b), Code(b[4]), nil
}

// Times are a server's part of an exchange's trace, on [Clock]. They follow the code in the header of its last reply.
type Times [4]time.Duration

// nanotime reads CLOCK_MONOTONIC with no system call. The runtime keeps it for outside callers.
//
//go:linkname nanotime runtime.nanotime
func nanotime() int64

// Clock reads CLOCK_MONOTONIC, which the processes of one host share.
func Clock() time.Duration { return time.Duration(nanotime()) }

// Append encodes t.
func (t *Times) Append(b []byte) []byte {
	for _, at := range t {
		b = le.AppendUint64(b, uint64(at))
	}
	return b
}

// ParseTimes decodes them from the header of a reply, if it has them.
func ParseTimes(header []byte) (t Times, ok bool) {
	if len(header) != replyHead+8*len(t) {
		return t, false
	}
	for i := range t {
		t[i] = time.Duration(le.Uint64(header[replyHead+8*i:]))
	}
	return t, true
}

// An Entry describes a stored tensor. It is encoded as the type and the number of dimensions (uint8),
// the key's length (uint16), each dimension (uint64), and the key.
type Entry struct {
	Key string
	Spec
}

// Append encodes e.
func (e Entry) Append(b []byte) []byte {
	b = le.AppendUint16(append(b, byte(e.DType), byte(len(e.Shape))), uint16(len(e.Key)))
	return append(appendShape(b, e.Shape), e.Key...)
}

// ParseEntries decodes and checks a list of entries.
func ParseEntries(b []byte) (entries []Entry, err error) {
	for len(b) > 0 {
		if len(b) < entryHead {
			return nil, Malformed("list of keys")
		}
		keyAt := entryHead + 8*int(b[1])
		end := keyAt + int(le.Uint16(b[2:]))
		if len(b) < end {
			return nil, Malformed("list of keys")
		}
		e := Entry{string(b[keyAt:end]), Spec{dtype.Type(b[0]), parseShape(nil, b[entryHead:keyAt])}}
		if _, err = e.DType.Size(e.Shape); err != nil {
			return nil, Malformed("list of keys")
		}
		entries, b = append(entries, e), b[end:]
	}
	return entries, nil
}
