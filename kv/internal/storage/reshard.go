package storage

import (
	"cmp"

	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/kv/reduce"
)

// When the number of servers has changed, each new server builds the store of each old one in turn, from its shard
// and its log. It leaves out the parts and rows that it will not hold, and moves the rest into its own store.

// A placement is the server for which another's files are read.
type placement struct{ rank, servers int }

// wantsPart reports whether this store's ith part of a tensor is to be loaded.
func (s *Store) wantsPart(key string, l wire.Layout, i int) bool {
	if s.wanted == nil {
		return true
	}
	now, start := wire.NewLayout(key, l.Size, s.wanted.servers), l.First(s.rank, 0)+int64(i)*l.Stride()
	return now.First(s.wanted.rank, start-start%now.Part) < start+int64(s.partSize(l, i))
}

func (s *Store) wantsRow(id uint64) bool {
	return s.wanted == nil || wire.RowHome(id, s.wanted.servers) == s.wanted.rank
}

// keepRows moves the rows that are to be loaded to the front of their columns, of which the first has the labels. It returns how many they are.
func (s *Store) keepRows(columns [][]byte) (kept int) {
	count := len(columns[0]) / rows.LabelSize
	if s.wanted == nil {
		return count
	}
	for i := range count {
		if !s.wantsRow(parseLabel(columns[0][rows.LabelSize*i:]).ID) {
			continue
		}
		for _, column := range columns {
			cell := len(column) / count
			copy(column[kept*cell:][:cell], column[i*cell:])
		}
		kept++
	}
	return kept
}

func (s *Storage) reshard(into *Store, c wire.CheckpointID, log wire.LogID, servers int) error {
	// What the logs leave open has committed if any server has a receipt for it.
	receipts := newStore(&s.Config, 0, 1)
	defer receipts.free()
	for rank := 0; rank < log.Servers; rank++ {
		shard, err := s.Disk.Shard(c, rank, servers)
		if err == nil {
			err = s.replay(&replayer{Store: receipts, receiptsOnly: true}, shard, log, rank)
		}
		if err != nil {
			return err
		}
	}
	m := &merger{loader: loader{Store: into}, filled: map[*part]int{}}
	for rank := range servers {
		old := newStore(&s.Config, rank, servers)
		old.wanted, old.disk = &placement{s.Rank, s.Servers}, nil
		r, err := s.loadShard(old, c, log)
		if err == nil {
			for _, b := range r.undecided() {
				err = cmp.Or(err, r.end(b, receipts.Commits.Receipt(b.ID)))
			}
		}
		for _, e := range old.entries {
			if err = cmp.Or(err, s.Life.Err()); err == nil {
				err = m.merge(old, e)
			}
			old.remove(e)
		}
		old.free()
		if err != nil {
			return err
		}
	}
	for p := range m.filled { // In format 1, a push that was cut short could leave a part that only some of the old ones had.
		into.put(&p.data, nil)
		into.put(&p.state, nil)
	}
	for e := range into.tables { // No server has the graves of the rows that it holds now.
		e.table.clock++
		for _, sh := range e.table.sheets() {
			sh.Gone = rows.Graves{Horizon: e.table.clock, Last: e.table.clock}
		}
	}
	into.orderTables()
	return nil
}

type merger struct {
	loader
	filled map[*part]int // how many bytes, of the parts that have yet to get all theirs
}

func (m *merger) merge(old *Store, from *Entry) error {
	if from.table != nil {
		return m.mergeTable(old, from)
	}
	was, now := from.layout(old.servers), from.layout(m.servers)
	if now.Share(m.rank) == 0 && now.Home != m.rank {
		return nil
	}
	e, err := m.declare(from.Key, from.Spec, from.size, from.kind)
	// Parts are powers of two, so a piece of the smaller size lies within one part of each layout.
	for i, piece := 0, min(was.Part, now.Part); i < len(from.parts) && err == nil; i++ {
		src, start := &from.parts[i], was.First(old.rank, 0)+int64(i)*was.Stride()
		for at := int64(0); at < int64(len(src.data.bytes())) && err == nil; at += piece {
			if now.Owner(start+at) == m.rank {
				index := int(now.Index(start + at))
				err = m.mergePiece(e, &e.parts[index], m.partSize(now, index), int((start+at)%now.Part), src, int(at), int(piece))
			}
		}
		old.put(&src.data, nil)
		old.put(&src.state, nil)
	}
	return err
}

// mergePiece copies up to n bytes from an offset in src to one in dst, which has size bytes, and the state that goes with them.
func (m *merger) mergePiece(e *Entry, dst *part, size, to int, src *part, from, n int) error {
	n = min(n, src.data.Len()-from)
	data, err := m.fill(e, &dst.data, size)
	if err != nil {
		return err
	}
	copy(data[to:], src.data.Bytes()[from:][:n])
	dst.steps = max(dst.steps, src.steps)
	if m.filled[dst] += n; m.filled[dst] == size {
		delete(m.filled, dst)
	}
	fresh := dst.state == nil
	if fresh && src.state == nil {
		return nil
	}
	state, err := m.fill(e, &dst.state, size*e.stateFactor())
	switch {
	case err != nil:
		return err
	case narrow(e.DType) && src.state == nil:
		return reduce.Widen(e.DType, state[2*to:][:2*n], data[to:][:n])
	case narrow(e.DType):
		if fresh {
			err = reduce.Widen(e.DType, state, data)
		}
		copy(state[2*to:], src.state.Bytes()[2*from:][:2*n])
	case src.state != nil:
		if fresh {
			clear(state)
		}
		for i := range e.stateFactor() {
			copy(state[i*size+to:], src.state.Bytes()[i*src.data.Len()+from:][:n])
		}
	}
	return err
}

func (m *merger) mergeTable(old *Store, from *Entry) error {
	t := from.table
	t.clock = t.mark
	if m.entries[from.Key] == nil {
		old.used, old.stored, old.payload, from.table = old.used-t.cost, old.stored-t.cost, old.payload-t.payload, nil
		t.cost, t.payload, t.TableCounts = 0, 0, wire.TableCounts{}
		m.insert(&Entry{Entry: from.Entry, table: t, kind: from.kind}, 0)
		m.recount(t)
		return nil
	}
	e, err := m.declareTable(t.head(from.Key))
	var taken []uint32
	var saved []byte
	for i, sh := range t.sheets() {
		each := int64(max(wire.MaxPart/sh.rowSize(sh.Kind), 1))
		for first := int64(0); err == nil && (first == 0 || first < sh.Rows()); first += each {
			taken = taken[:0]
			for row := first; row < min(first+each, sh.Rows()); row++ {
				taken = append(taken, uint32(row))
			}
			saved = sh.appendRows(saved[:0], taken, sh.Kind)
			err = m.putRows(e, e.table.sheets()[i], sh.Kind, sh.Steps, saved)
		}
	}
	return err
}
