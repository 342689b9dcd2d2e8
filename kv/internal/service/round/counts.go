package round

import (
	"encoding/binary"
	"slices"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Each worker counts its rounds of each key. If the keys are ever new, those counts must go, but all workers must agree on when.
// So a worker leaves a count that it has not used for long with the key's home server, and asks for it if the key comes again.
// When all workers have left the same count, the server drops it, and the key starts from 0 for all.

type count struct {
	rounds uint64
	left   bool // and not asked for since
}

// key returns nil at the limit.
func (g *generation) key(name []byte) *key {
	k := g.keys[string(name)]
	if k == nil && len(g.keys) < wire.MaxKeys {
		k = &key{name: string(name), generation: g}
		g.keys[k.name] = k
	}
	return k
}

func (k *key) dropIfIdle() {
	if g := k.generation; len(g.keys) > wire.RoundKeys && len(k.open) == 0 && k.counts == nil {
		delete(g.keys, k.name)
	}
}

func (s *Service) forget(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	g := s.generations[c.Membership.Generation]
	if g == nil {
		return nil
	}
	k := g.key(r.Key)
	if k == nil {
		return wire.Malformed("number of keys")
	}
	if r.Flags.Has(wire.FlagKept) {
		g.resumption.told(k, c.Membership.Index, r.Seq)
		return nil
	}
	if k.counts == nil {
		k.counts = make([]count, g.size)
	}
	left := count{r.Seq, true}
	k.counts[c.Membership.Index] = left
	if !slices.ContainsFunc(k.counts, func(other count) bool { return other != left }) {
		k.counts = nil
		k.dropIfIdle()
	}
	return nil
}

// A recall is a worker's question for a count.
type recall struct {
	conn  *service.Conn
	id    uint32
	index int
	key   string
}

func (s *Service) recall(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	question, g := recall{c, r.ID, c.Membership.Index, string(r.Key)}, s.generations[c.Membership.Generation]
	if g != nil && g.resumption != nil && g.broken == nil {
		g.resumption.recalls = append(g.resumption.recalls, question)
	} else {
		question.answer(g)
	}
	return nil
}

func (q recall) answer(g *generation) {
	var rounds uint64
	if g != nil && g.keys[q.key] != nil && g.keys[q.key].counts != nil {
		own := &g.keys[q.key].counts[q.index]
		rounds, own.left = own.rounds, false
	}
	q.conn.Reply(q.id, binary.LittleEndian.AppendUint64(nil, rounds), nil)
}
