package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// loaded is a store on its way to the first loop.
type loaded struct {
	*Store
	undecided []*Batch
	log       wire.LogID // that it has replayed

	// unsettled says that no client may write until all servers have saved what they hold. Otherwise
	// a log would have to be replayed on top of another, or of another number of servers' checkpoint.
	unsettled bool
}

// load carries out an assignment on a goroutine of its own. The caller frees the result, even after an error.
func (s *Storage) load(a wire.Assignment) (l loaded, err error) {
	l.Store = newStore(&s.Config, s.Rank, s.Servers)
	if s.Disk == nil {
		return l, nil
	}
	servers, err := s.Disk.Servers(a.Checkpoint)
	if err != nil {
		return l, err
	}
	if servers == 0 || servers == a.Log.Servers {
		l.log = a.Log
	}
	servers = cmp.Or(servers, l.log.Servers, s.Servers)
	replays, same := l.log.Servers > 0, servers == s.Servers
	l.unsettled = s.Logs && !same || !s.Logs && replays
	var r *replayer
	if same {
		r, err = s.loadShard(l.Store, a.Checkpoint, l.log)
	} else {
		err = s.reshard(l.Store, a.Checkpoint, l.log, servers)
	}
	switch {
	case err != nil:
	case same && replays && s.Logs:
		l.undecided, err = r.undecided(), l.openLog(s.Disk.LogPath(), r.weight)
	case same && replays:
		l.undecided = r.undecided()
	case s.Logs:
		err = s.Disk.StartLog(a.Origin, a.Checkpoint, func(path string) error { return l.openLog(path, 0) })
	}
	if seal, ok := s.Disk.Sealed(a.Checkpoint); ok && seal.Origin == a.Origin {
		for _, session := range seal.Sessions {
			l.Commits.Restore(time.Time{}, session)
		}
	}
	return l, err
}

// loadShard fills a store with what the server of its rank had: its shard, and then its log, if there is one to replay.
func (s *Storage) loadShard(store *Store, c wire.CheckpointID, log wire.LogID) (*replayer, error) {
	shard, err := s.Disk.Shard(c, store.rank, store.servers)
	if err != nil {
		return nil, err
	}
	l := &loader{Store: store, savedAt: rows.Time(max(shard.Time.UnixNano(), 1))}
	if err = s.Disk.Load(s.Life, shard, l.take, func(from checkpoint.Source) error { return l.takeItem(s.Life, from) }); err != nil {
		return nil, err
	}
	store.orderTables()
	if shard.Stamp != 0 {
		store.base, store.saved, store.lastCut = shard, shard.Stamp, shard.Stamp
		store.Commits.Raise(shard.Stamp)
	}
	r := &replayer{Store: store}
	return r, s.replay(r, shard, log, store.rank)
}

func (s *Storage) replay(r *replayer, shard *checkpoint.Shard, id wire.LogID, rank int) error {
	if id.Servers == 0 {
		return nil
	}
	log, from, err := s.Disk.OpenLog(id, rank, shard)
	if err != nil {
		return err
	}
	if log.Base != shard.CheckpointID {
		r.cut, r.carried = shard.Stamp, shard.Log.Carried
		for _, session := range shard.Sessions {
			r.Commits.Restore(time.Time{}, session)
		}
	}
	return r.replay(s.Life, log.Path, from)
}

// A loader takes the records of a checkpoint. A later one replaces what an earlier one gave.
type loader struct {
	*Store
	tensor  *Entry    // that the last record of one named
	savedAt rows.Time // when the checkpoint was written
	ids     []byte
	found   []uint32
	absent  []uint64
}

func (l *loader) take(record []byte) (err error) {
	if len(record) == 0 {
		return errRecord
	}
	d := &decoder{rest: record[1:]}
	switch kind := record[0]; {
	case kind == recordDeleted:
		if e := l.entries[string(d.text())]; e != nil {
			l.remove(e)
		}
		l.tensor = nil
	case kind == recordTensor:
		key := string(d.text())
		spec, size := d.spec()
		if kind := d.optimizer(); !d.bad {
			l.tensor, err = l.declare(key, spec, size, kind)
		}
	case kind == recordHead:
		err = l.takeHead(d)
	case kind == recordRows:
		err = l.takeRows(d)
	case (kind == recordValues || kind == recordState) && l.tensor != nil:
		err = l.takePart(kind, d)
	default:
		return errRecord
	}
	if d.bad {
		return errRecord
	}
	return err
}

// declare returns the entry of a tensor, which it makes if need be.
func (s *Store) declare(key string, spec wire.Spec, size int64, kind optimize.Kind) (*Entry, error) {
	e := s.entries[key]
	if e == nil {
		e = s.newTensor(key, spec, size)
		s.insert(e, 0)
	}
	return e, errors.Join(e.check(&wire.Request{Op: wire.Push, Spec: spec}), e.adopt(kind))
}

// adopt gives an entry the optimiser of a saved share.
func (e *Entry) adopt(kind optimize.Kind) error {
	if kind == optimize.SGD {
		return nil
	}
	err := checkOptimizer(e.Key, e.kind, kind)
	e.kind = kind
	return err
}

// stateFactor is how many times as long as its values a part's state is, if it has any.
func (e *Entry) stateFactor() int {
	if narrow(e.DType) {
		return 2
	}
	return len(e.kind.States())
}

func (l *loader) takePart(kind byte, d *decoder) error {
	e, layout := l.tensor, l.tensor.layout(l.servers)
	i := int(d.below(int64(len(e.parts))))
	if d.bad || !l.wantsPart(e.Key, layout, i) {
		return nil
	}
	p, size := &e.parts[i], l.partSize(layout, i)
	at := &p.data
	if kind == recordState {
		at, size = &p.state, size*e.stateFactor()
	} else {
		p.steps = d.number()
		l.put(&p.state, nil)
	}
	if d.require(size > 0 && len(d.rest) == size); d.bad {
		return nil
	}
	mem, err := l.fill(e, at, size)
	copy(mem, d.rest)
	return err
}

// fill returns the memory of a part's values or state, which it takes if there is none.
func (s *Store) fill(e *Entry, at **Block, size int) ([]byte, error) {
	if *at == nil {
		b, err := s.alloc(size)
		if err != nil {
			return nil, s.errLoading(e.Key, err)
		}
		s.put(at, b)
	}
	return (*at).Bytes(), nil
}

func (s *Store) errLoading(key string, err error) error {
	return fmt.Errorf("server %d has no room for key %s: %w", s.rank, wire.Quote(key), err)
}

// takeItem takes a key of a checkpoint in format 1.
func (l *loader) takeItem(ctx context.Context, from checkpoint.Source) error {
	if from.Init != nil {
		return l.takeTable(ctx, from)
	}
	layout := from.Layout(l.servers)
	e, err := l.declare(from.Key, from.Spec(), layout.Size, from.Optimizer)
	for i := 0; err == nil && i < len(e.parts); i++ {
		if from.Parts[i] != checkpoint.PartEmpty && l.wantsPart(e.Key, layout, i) {
			err = l.takeItemPart(from, e, i, int64(i)*layout.Part, l.partSize(layout, i))
		}
	}
	return err
}

func (l *loader) takeItemPart(from checkpoint.Source, e *Entry, i int, offset int64, size int) error {
	p, roles := &e.parts[i], from.Optimizer.States()
	data, err := l.fill(e, &p.data, size)
	if err == nil {
		err = from.Read(checkpoint.Values, data, offset)
	}
	if narrow(e.DType) && from.Parts[i] == checkpoint.PartSummed {
		roles, offset, size = []string{checkpoint.Sums}, 2*offset, 2*size
	} else if len(roles) > 0 {
		p.steps = from.Steps[i]
	}
	if err != nil || len(roles) == 0 {
		return err
	}
	state, err := l.fill(e, &p.state, len(roles)*size)
	for j := 0; err == nil && j < len(roles); j++ {
		err = from.Read(roles[j], state[j*size:][:size], offset)
	}
	return err
}
