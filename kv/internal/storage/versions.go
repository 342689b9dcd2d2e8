package storage

import (
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Published versions are tensors whose keys never change; see package version. This file has the little that the store knows of them.

// A Follower hears of the keys of versions that have no leaf.
type Follower interface {
	// Replaced says that the store is a new one, and has these keys.
	Replaced(keys []string)

	// Changed follows each commit that touches some, once that is applied. logged says when it will be durable.
	Changed(keys []string, logged journal.Position)
}

func leafless(key string) bool { return wire.IsVersion(key) && strings.HasSuffix(key, "/") }

func (s *Store) follow(f Follower) {
	if f == nil || s.rank != wire.Registrar(s.servers) {
		return
	}
	var keys []string
	for _, e := range s.listing {
		if !e.deleted && leafless(e.Key) {
			keys = append(keys, e.Key)
		}
	}
	s.follower = f
	f.Replaced(keys)
}

// announce follows when a batch has been applied.
func (s *Store) announce(b *Batch) {
	if s.follower != nil && slices.ContainsFunc(b.Keys, leafless) {
		s.follower.Changed(slices.DeleteFunc(slices.Clone(b.Keys), func(key string) bool { return !leafless(key) }), b.Logged)
	}
}

// Peek returns a tensor's shape, and its first part here. The bytes are valid until the store next changes, and are nil if they were lost.
func (s *Store) Peek(key string) (shape []int64, first []byte, stored bool) {
	e := s.entries[key]
	if e == nil {
		return nil, nil, false
	}
	if len(e.parts) > 0 {
		first = e.parts[0].data.bytes()
	}
	return e.Shape, first, true
}

// holdVersions keeps the keys with some prefixes if they are deleted. Those never change, so the servers need no common cut.
// Each only waits for the writes that it has locked, among which may be the version's own. ready is told if the first version has been lost.
func (s *Store) holdVersions(prefixes [][]byte, ready func(error)) *Hold {
	h := s.Pause(maxPause)
	for _, prefix := range prefixes {
		h.only = append(h.only, string(prefix))
	}
	s.Cut(h, h.Stamp, func(bool) {
		err := s.CheckHold(h)
		if err == nil && s.replaces && slices.ContainsFunc(s.listing, func(e *Entry) bool { return e.lacks() && strings.HasPrefix(e.Key, h.only[0]) }) {
			err = core.Errorf(wire.ErrLost, "server %d was replaced, and had no --data", s.rank)
		}
		ready(err)
	})
	return h
}

func (h *Hold) covers(key string) bool {
	return slices.ContainsFunc(h.only, func(prefix string) bool { return strings.HasPrefix(key, prefix) })
}

// Part returns the part of a version's key that starts at an offset, or nil. The caller releases it.
func (s *Store) Part(key string, offset int64, h *Hold) *Block {
	e := h.kept[key]
	if e == nil {
		e = s.entries[key]
	}
	if e == nil || e.table != nil || offset >= e.size {
		return nil
	}
	l := e.layout(s.servers)
	if offset%l.Part != 0 || l.Owner(offset) != s.rank {
		return nil
	}
	return e.parts[l.Index(offset)].data.share()
}
