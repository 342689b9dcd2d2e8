package commit

import "github.com/pinion-ps/pinion/kv/internal/container"

// Locks gives keys to one writer or to many readers, in order of arrival. The zero Locks is ready to use.
type Locks struct {
	sole   *Holder // the only holder, whose keys are entered only when another comes
	keys   map[string]*keyLock
	peak   int // of keys
	spare  container.FreeList[keyLock]
	ready  container.Queue[Holder] // they have their keys, and have yet to be told
	waking bool
}

// A Holder asks for all its keys at once. Its fields must not change until it has let them go.
type Holder struct {
	Keys   []string // which may repeat
	Writes bool

	claims  []claim
	missing int
	node    container.Node[Holder]
	granted func()
}

type keyLock struct {
	name    string
	last    *Holder // to ask for it
	waiting container.Queue[claim]
	holders int
	written bool
}

type claim struct {
	holder *Holder
	key    *keyLock
	node   container.Node[claim]
}

// Lock reports whether the holder has its keys now. If not, a later Wake calls granted when it has.
// Either way the caller ends that with Unlock.
func (l *Locks) Lock(h *Holder, granted func()) bool {
	h.granted = granted
	if l.sole == nil && len(l.keys) == 0 {
		l.sole = h
		return true
	}
	if sole := l.sole; sole != nil {
		l.sole = nil
		l.enter(sole)
	}
	l.enter(h)
	return h.missing == 0
}

func (l *Locks) enter(h *Holder) {
	if l.keys == nil {
		l.keys = map[string]*keyLock{}
	}
	h.claims = container.Zeroed(h.claims, len(h.Keys))[:0] // They must not move.
	for _, name := range h.Keys {
		k := l.keys[name]
		if k == nil {
			k = l.spare.Get()
			*k, l.keys[name] = keyLock{name: name}, k
		}
		if k.last == h {
			continue
		}
		k.last, h.claims = h, append(h.claims, claim{holder: h, key: k})
		if k.waiting.First() == nil && k.admits(h) {
			k.holders, k.written = k.holders+1, h.Writes
		} else {
			c := &h.claims[len(h.claims)-1]
			k.waiting.Push(&c.node, c)
			h.missing++
		}
	}
	l.peak = max(l.peak, len(l.keys))
}

func (k *keyLock) admits(h *Holder) bool { return k.holders == 0 || !k.written && !h.Writes }

// Unlock lets go of a holder's keys, or ends its wait. It does nothing to one that has not asked for them.
// It calls nobody: the caller goes on with Wake.
func (l *Locks) Unlock(h *Holder) {
	if l.sole == h {
		l.sole = nil
	}
	h.node.Remove()
	for i := range h.claims {
		k := h.claims[i].key
		if waited := h.claims[i].node.Remove(); !waited {
			k.holders--
		}
		if k.last == h {
			k.last = nil
		}
		l.passOn(k)
	}
	h.claims, h.missing = container.Emptied(h.claims), 0
	if len(l.keys) == 0 && l.peak > container.Kept { // A map never shrinks.
		l.keys, l.peak = nil, 0
	}
}

func (l *Locks) passOn(k *keyLock) {
	for c := k.waiting.First(); c != nil && k.admits(c.holder); c = k.waiting.First() {
		c.node.Remove()
		k.holders, k.written = k.holders+1, c.holder.Writes
		c.holder.missing--
		if c.holder.missing == 0 {
			l.ready.Push(&c.holder.node, c.holder)
		}
	}
	if k.holders == 0 {
		delete(l.keys, k.name)
		l.spare.Put(k)
	}
}

// Wake tells the holders that have got their keys. A call from within one of them does nothing, so the stack stays shallow.
func (l *Locks) Wake() {
	if l.waking {
		return
	}
	l.waking = true
	for h := l.ready.First(); h != nil; h = l.ready.First() {
		h.node.Remove()
		h.granted()
	}
	l.waking = false
}
