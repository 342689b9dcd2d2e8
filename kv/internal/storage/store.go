package storage

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

var le = binary.LittleEndian

// A Store is one server's share of every key.
type Store struct {
	pool          *mempool.Pool
	rank, servers int

	entries map[string]*Entry
	changes uint64 // counts the writes

	tensors listing // whose home is here
	tables  listing
}

func (s *Store) free() {
	if s != nil {
		for _, e := range s.entries {
			e.free()
		}
	}
}

// An Entry is this server's share of one key: parts of a tensor, or rows of a table.
type Entry struct {
	wire.Entry
	dense
	Table *rows.Table

	exists bool   // something has been stored, or the key was declared
	serial uint64 // its place in a listing, or 0
	saving bool   // a snapshot reads it, and frees it if it is deleted meanwhile
	erased bool

	waiting container.Queue[Lock]
	readers int
	writing bool
}

func (e *Entry) free() {
	e.dense.free()
	if e.Table != nil {
		e.Table.Free()
	}
}

// A listing has entries in order of arrival, so that it can be read a page at a time while keys come and go.
type listing struct {
	entries []*Entry
	erased  int
	serials uint64
}

func (l *listing) remove() {
	l.erased++
	if 2*l.erased > len(l.entries) {
		l.entries, l.erased = slices.DeleteFunc(l.entries, func(e *Entry) bool { return e.erased }), 0
	}
}

// page gives the next cursor and then entries, or nothing at the end.
func (l *listing) page(cursor uint64, describe func(*Entry, []byte) []byte) []byte {
	i, _ := slices.BinarySearchFunc(l.entries, cursor, func(e *Entry, serial uint64) int { return cmp.Compare(e.serial, serial) })
	if i == len(l.entries) {
		return nil
	}
	page := make([]byte, 8)
	for ; i < len(l.entries) && len(page) < wire.PageSize; i++ {
		if e := l.entries[i]; !e.erased {
			page = describe(e, page)
		}
	}
	le.PutUint64(page, l.entries[i-1].serial+1)
	return page
}

// Tensors returns a page of the tensors whose home is this server; see [wire.List].
func (s *Store) Tensors(cursor uint64) []byte { return s.tensors.page(cursor, (*Entry).Append) }

// Tables returns a page of the tables; see [wire.Tables].
func (s *Store) Tables(cursor uint64) []byte {
	return s.tables.page(cursor, func(e *Entry, b []byte) []byte {
		return append(append(b, wire.JSON(wire.TableEntry{Key: []byte(e.Key), Width: e.Table.Width, Init: e.Table.Init, Rows: e.Table.Rows()})...), '\n')
	})
}

func (s *Store) listingOf(e *Entry) *listing {
	if e.Table != nil {
		return &s.tables
	}
	return &s.tensors
}

// list makes a key known to Stat and to the listings.
func (s *Store) list(e *Entry) {
	if l := s.listingOf(e); !e.exists && (e.Table != nil || e.layout.Home == s.rank) {
		l.serials++
		e.serial, l.entries = l.serials, append(l.entries, e)
	}
	e.exists = true
}

// Find returns the entry for a request's tensor or table, and makes it if create is set.
func (s *Store) Find(r *wire.Request, layout wire.Layout, create bool) (e *Entry, err error) {
	switch e = s.entries[string(r.Key)]; {
	case e != nil:
		return e, e.check(r)
	case !create && layout.Home == s.rank:
		return nil, wire.UnknownKey(r.Key)
	case !create:
		return nil, incomplete(r.Key)
	case len(s.entries) >= wire.MaxKeys:
		return nil, core.Errorf(core.ErrLimit, "server %d has no room for key %s: it holds %d keys, which is the limit",
			s.rank, wire.Quote(r.Key), wire.MaxKeys).Fix("delete some, or run more servers")
	}
	e = &Entry{Entry: wire.Entry{Key: string(r.Key)}}
	if r.Op.Rows() {
		e.Table, err = rows.New(s.pool, int(r.Shape[1]), r.Init)
	} else if e.data, err = s.pool.Alloc(int(layout.Share(s.rank))); err == nil {
		e.Spec, e.layout = r.Clone(), layout
		e.parts = slices.Repeat([]byte{partEmpty}, int((int64(e.data.Len())+layout.Part-1)/layout.Part))
	}
	if err != nil {
		return nil, fmt.Errorf("server %d has no room for key %s: %w", s.rank, wire.Quote(e.Key), err)
	}
	s.entries[e.Key] = e
	return e, nil
}

// check compares a request's tensor or table with the stored one.
func (e *Entry) check(r *wire.Request) error {
	switch t := e.Table; {
	case t == nil && r.Op.Rows():
		return wire.NotTable(r.Key, e.Spec)
	case t == nil && !e.Equal(r.Spec):
		return wire.StoredMismatch(r.Key, e.Spec, r.Spec)
	case t != nil && !r.Op.Rows():
		return wire.NotTensor(r.Key)
	case t != nil && (int64(t.Width) != r.Shape[1] || t.Init != r.Init):
		return core.Errorf(wire.ErrMismatch, "table %s has rows of %d from %v, but this call gives %d from %v",
			wire.Quote(r.Key), t.Width, t.Init, r.Shape[1], r.Init).Fix("describe the table the same way everywhere, or use another key")
	}
	return nil
}

func incomplete[K string | []byte](key K) error {
	return core.Errorf(wire.ErrIncomplete, "key %s is incomplete: its first push is still going on or was cut short, or it has been deleted", wire.Quote(key)).
		Fix("wait for that push, or push it again with --set")
}

// Stat returns a stored tensor's encoded [wire.Entry], or nil.
func (s *Store) Stat(key []byte) []byte {
	if e := s.entries[string(key)]; e != nil && e.exists && e.Table == nil {
		return e.Append(nil)
	}
	return nil
}

// Declare makes a tensor's key, or checks it against the stored one.
func (s *Store) Declare(r *wire.Request) error {
	e, err := s.Find(r, wire.NewLayout(r.Key, r.Size, s.servers), true)
	if err == nil {
		s.list(e)
	}
	return err
}

// Delete lets the holders of the key's locks, and those that wait for one, finish. Later requests find no key.
func (s *Store) Delete(key []byte) {
	e := s.entries[string(key)]
	if e == nil {
		return
	}
	delete(s.entries, e.Key)
	s.changes++
	e.erased = true
	if e.serial != 0 {
		s.listingOf(e).remove()
	}
	e.reap()
}

// reap frees an entry that has been deleted, once nothing uses it.
func (e *Entry) reap() {
	if e.erased && !e.saving && e.idle() {
		e.free()
		e.dense, e.Table = dense{}, nil
	}
}

// Describe adds the store's figures to a report, with up to most of the largest keys.
// A tensor's whole size is given on its home server, and a table's share on each server.
func (s *Store) Describe(r *wire.ServerReport, most int) {
	const keyLength = 256
	for _, e := range s.entries {
		size := e.layout.Size
		r.Bytes += int64(e.data.Len())
		if t := e.Table; t != nil {
			size = t.Rows() * 4 * int64(t.Width)
			r.Rows, r.Bytes = r.Rows+t.Rows(), r.Bytes+size
		}
		if e.serial == 0 {
			continue
		}
		if e.Table == nil || s.rank == 0 {
			r.Keys++
		}
		if len(r.Largest) < most || size > r.Largest[most-1].Bytes {
			i, _ := slices.BinarySearchFunc(r.Largest, size, func(k wire.KeySize, size int64) int { return cmp.Compare(size, k.Bytes) })
			r.Largest = slices.Insert(r.Largest, i, wire.KeySize{Key: []byte(e.Key[:min(len(e.Key), keyLength)]), Bytes: size, Table: e.Table != nil})
			r.Largest = r.Largest[:min(len(r.Largest), most)]
		}
	}
}
