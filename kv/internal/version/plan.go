package version

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/box"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// FilePrefix starts the keys that are no part of the model, and that a destination may therefore lack.
const FilePrefix = "__files__/"

// A read is a box of one piece, with the places to which it goes. It has several if tensors are tied in the version, and not in the destination.
type read struct {
	source
	entry   string // the first key that has it
	from    box.Box
	size    int64 // of the piece
	targets []target
}

// A source tells reads apart.
type source struct{ leaf, box string }

// A target is a box of one of the destination's tensors.
type target struct {
	index int
	box.Box
}

// An item is the bytes of a read that lie in one part of its piece.
type item struct {
	*read
	key    string
	server int
	part   int64 // where that starts
	at     int64 // where the item starts in the read
	length int
}

// reads finds what the slices at some indexes need, in an order that is the same for all readers which want the same.
func (m *Manifest) reads(wanted []slice, indexes []int) ([]*read, error) {
	found := map[source]*read{}
	for _, index := range indexes {
		s := &wanted[index]
		for _, p := range m.find(s.Key).Pieces {
			if !p.meets(s.region) {
				continue
			}
			shape, inPiece, inSlice := p.common(s.region)
			from, whole := box.New(s.DType.Bits(), p.Shape, inPiece, shape)
			to, wholeToo := box.New(s.DType.Bits(), s.Shape, inSlice, shape)
			if !whole || !wholeToo {
				return nil, core.Errorf(core.ErrInvalid, "key %s is %v, and the slices %v and %v of it do not meet between bytes", wire.Quote(s.Key), s.DType, s.region, p.region)
			}
			id := source{p.Leaf, string(from.Append(nil))}
			if found[id] == nil {
				size, _ := s.DType.Size(p.Shape) // The manifest has been checked.
				found[id] = &read{source: id, entry: s.Key, from: from, size: size}
			}
			r := found[id]
			r.entry, r.targets = min(r.entry, s.Key), append(r.targets, target{index, to})
		}
	}
	return slices.SortedFunc(maps.Values(found), func(a, b *read) int {
		return cmp.Or(strings.Compare(a.entry, b.entry), strings.Compare(a.leaf, b.leaf), strings.Compare(a.box, b.box))
	}), nil
}

// items cuts reads at the edges of their pieces' parts.
func items(reads []*read, name, id string, servers int) (all []item) {
	for _, r := range reads {
		key := wire.VersionKey(name, id, r.leaf)
		l := wire.NewLayout(key, r.size, servers)
		for at, end := int64(0), r.from.Before(r.size); at < end; {
			part := r.from.Offset(at) / l.Part * l.Part
			next := r.from.Before(part + l.Part)
			all, at = append(all, item{r, key, l.Owner(part), part, at, int(next - at)}), next
		}
	}
	return all
}

// digest is the same for the readers that get the same bytes for each item.
func digest(reads []*read, id, base string) string {
	h := sha256.New()
	_, _ = fmt.Fprint(h, id, " ", base) // A hash does not fail.
	for _, r := range reads {
		_, _ = fmt.Fprintf(h, " %s %x", r.leaf, r.box)
	}
	return fmt.Sprintf("%.16x", h.Sum(nil))
}

// match compares a destination with the version. It gives the indexes of the slices to fill, and of those that are the same
// memory as one of these although the version does not tie them.
func (m *Manifest) match(wanted []slice, subset bool) (fill, compare []int, err error) {
	var unknown, lacking []string
	given, owners := map[string]bool{}, map[memory]int{}
	for i := range wanted {
		s := &wanted[i]
		e := m.find(s.Key)
		if e == nil {
			continue
		}
		if stored := tensor.Spec(e.Info()); !stored.Equal(tensor.Spec(s.whole)) {
			return nil, nil, core.Errorf(wire.ErrMismatch, "key %s is %v there, and %v in the destination", wire.Quote(s.Key), stored, tensor.Spec(s.whole)).
				Fix("give a tensor of that type and shape")
		}
		given[s.Key] = true
		switch owner, tied := owners[s.memory()]; {
		case len(s.Data) == 0 || !tied:
			owners[s.memory()], fill = i, append(fill, i)
		case !m.ties(&wanted[owner], s):
			compare = append(compare, i)
		}
	}
	for i := range wanted {
		// A file of a model with tied weights has only one of their keys.
		if _, tied := owners[wanted[i].memory()]; !given[wanted[i].Key] && (!tied || len(wanted[i].Data) == 0) {
			unknown = append(unknown, wire.Quote(wanted[i].Key))
		}
	}
	for _, e := range m.Tensors {
		if !subset && !given[e.Key] && !strings.HasPrefix(e.Key, FilePrefix) {
			lacking = append(lacking, wire.Quote(e.Key))
		}
	}
	switch {
	case unknown != nil:
		return nil, nil, core.Errorf(wire.ErrMismatch, "it has no key %s", wire.Some(unknown)).Fix("leave those out of the destination")
	case lacking != nil:
		return nil, nil, core.Errorf(wire.ErrMismatch, "the destination lacks its key %s", wire.Some(lacking)).Fix("add those, or ask for a subset")
	}
	return fill, compare, checkApart(wanted, fill)
}

// ties reports whether two slices of one size have the same bytes in the version.
func (m *Manifest) ties(a, b *slice) bool {
	return a.DType == b.DType && a.String() == b.String() && slices.EqualFunc(m.find(a.Key).Pieces, m.find(b.Key).Pieces, func(p, q Piece) bool {
		return p.Leaf == q.Leaf && p.String() == q.String()
	})
}

func checkApart(wanted []slice, indexes []int) error {
	indexes = slices.DeleteFunc(slices.Clone(indexes), func(i int) bool { return len(wanted[i].Data) == 0 })
	slices.SortFunc(indexes, func(a, b int) int { return cmp.Compare(tensor.Address(wanted[a].Data), tensor.Address(wanted[b].Data)) })
	for i := 1; i < len(indexes); i++ {
		if a, b := &wanted[indexes[i-1]], &wanted[indexes[i]]; !tensor.Apart(a.Data, b.Data) {
			return core.Errorf(core.ErrInvalid, "the destinations of keys %s and %s share some of their memory", wire.Quote(a.Key), wire.Quote(b.Key)).
				Fix("give each its own, or leave one out and ask for a subset")
		}
	}
	return nil
}
