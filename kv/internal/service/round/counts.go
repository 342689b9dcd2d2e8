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

func (s *Service) recall(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	var rounds uint64
	if g := s.generations[c.Membership.Generation]; g != nil {
		if k := g.keys[string(r.Key)]; k != nil && k.counts != nil {
			own := &k.counts[c.Membership.Index]
			rounds, own.left = own.rounds, false
		}
	}
	c.Reply(r.ID, binary.LittleEndian.AppendUint64(nil, rounds), nil)
	return nil
}
