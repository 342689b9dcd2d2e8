package ibverbs

import "slices"

// A mailbox is pinned memory for the small slots of one link.
type mailbox struct {
	mem []byte
	key uint32
}

// mailboxes is such memory that no link has, in no order.
type mailboxes []mailbox

// take reports whether there were so many bytes in one piece.
func (m *mailboxes) take(size int) (taken mailbox, ok bool) {
	i := slices.IndexFunc(*m, func(b mailbox) bool { return len(b.mem) >= size })
	if i < 0 {
		return taken, false
	}
	free := &(*m)[i]
	if taken, free.mem = (mailbox{free.mem[:size], free.key}), free.mem[size:]; len(free.mem) == 0 {
		*m = slices.Delete(*m, i, i+1)
	}
	return taken, true
}

// put joins memory to its neighbours. Each piece's capacity reaches to the end of what was pinned with it.
func (m *mailboxes) put(b mailbox) {
	*m = slices.DeleteFunc(*m, func(free mailbox) bool {
		switch {
		case free.key != b.key:
			return false
		case cap(free.mem)-len(free.mem) == cap(b.mem):
			b.mem = free.mem[:len(free.mem)+len(b.mem)]
		case cap(b.mem)-len(b.mem) == cap(free.mem):
			b.mem = b.mem[:len(b.mem)+len(free.mem)]
		default:
			return false
		}
		return true
	})
	*m = append(*m, b)
}
