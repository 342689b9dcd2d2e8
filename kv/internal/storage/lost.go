package storage

import (
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A server that replaces one without a data folder must not take what that held to be new: an add would start from zero.
// The other servers name those keys, since each key has a witness. If the witness has gone too, the server is blind,
// and takes every key that it does not know to be lost, until that has been set or deleted.
type losses struct {
	replaces bool // it has been told of some
	blind    bool
	cleared  map[string]struct{} // keys that a blind server has seen deleted
}

// lacks reports whether some of what was lost has not been set again.
func (e *Entry) lacks() bool {
	return e.lost && (e.table != nil || slices.ContainsFunc(e.parts, func(p part) bool { return p.data == nil }))
}

func (s *Store) mayBeLost(key string) bool {
	if !s.blind {
		return false
	}
	_, cleared := s.cleared[key]
	return !cleared
}

func (s *Store) clear(key string) {
	if s.mayBeLost(key) {
		s.cleared[key] = struct{}{}
		s.chargeStored(keyHeap + 2*int64(len(key)))
	}
}

func (s *Store) unclear(key string) {
	if s.blind && !s.mayBeLost(key) {
		delete(s.cleared, key)
		s.chargeStored(-keyHeap - 2*int64(len(key)))
	}
}

func (s *Store) errLost(key string, known bool) error {
	if known {
		return core.Errorf(wire.ErrLost, "key %s was lost, wholly or in part: server %d was replaced, and had no --data", wire.Quote(key), s.rank).
			Fix("set it again, or delete it; with --data, a server loses nothing")
	}
	return core.Errorf(wire.ErrLost, "key %s may have been lost: server %d was replaced, it had no --data, and no other server can say what it held", wire.Quote(key), s.rank).
		Fix("set the key or delete it first, even if it is new; or restart the scheduler and all servers")
}

// LoseTensors takes tensors that another server knows, and notes those that this one's predecessor knew too.
func (s *Store) LoseTensors(entries []wire.Entry) {
	for _, known := range entries {
		size, _ := known.DType.Size(known.Shape)
		l := wire.NewLayout(known.Key, size, s.servers)
		if s.entries[known.Key] == nil && (l.Share(s.rank) > 0 || l.Home == s.rank || l.Witness() == s.rank) {
			e := s.newTensor(known.Key, known.Spec, size)
			e.lost, s.replaces = true, true
			s.insert(e, 0)
		}
	}
}

// LoseTable does the same for a table, of which every server had rows.
func (s *Store) LoseTable(known wire.TableEntry) error {
	if s.entries[string(known.Key)] != nil {
		return nil
	}
	e, err := s.newTable(tableHead{key: string(known.Key), width: known.Width, init: known.Init, seed: core.NewID(), policy: known.Policy})
	if err == nil {
		e.lost = true
		s.insert(e, 0)
	}
	return err
}
