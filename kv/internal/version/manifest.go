package version

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"unicode/utf8"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// format is that of a manifest. Every later release must read it.
const format = 1

// A Manifest describes a version, or one rank's share of it.
type Manifest struct {
	Format   int               `json:"format"`
	Metadata map[string]string `json:"metadata,omitempty"`
	Tensors  []Entry           `json:"tensors"` // by key
}

// An Entry is one tensor.
type Entry struct {
	Key    string  `json:"key"`
	Type   string  `json:"type"`
	Shape  []int64 `json:"shape"`
	Pieces []Piece `json:"pieces,omitempty"`
}

// A Piece is a slice that is not empty. Tensors that are tied have pieces with the same leaf.
type Piece struct {
	Leaf string `json:"leaf"`
	region
}

// A region is some indexes of a tensor.
type region struct {
	Start []int64 `json:"start"`
	Shape []int64 `json:"shape"`
}

func (r region) String() string {
	ranges := make([]string, len(r.Start))
	for i, start := range r.Start {
		ranges[i] = fmt.Sprint(start, ":", start+r.Shape[i])
	}
	return "[" + strings.Join(ranges, ", ") + "]"
}

func elements(shape []int64) int64 {
	n := int64(1)
	for _, length := range shape {
		n *= length
	}
	return n
}

func (r region) within(whole []int64) bool {
	ok := len(r.Start) == len(whole) && len(r.Shape) == len(whole)
	for i := 0; ok && i < len(whole); i++ {
		ok = r.Start[i] >= 0 && r.Shape[i] >= 0 && r.Start[i] <= whole[i] && r.Shape[i] <= whole[i]-r.Start[i]
	}
	return ok
}

func (r region) meets(other region) bool {
	for i, start := range r.Start {
		if max(start, other.Start[i]) >= min(start+r.Shape[i], other.Start[i]+other.Shape[i]) {
			return false
		}
	}
	return true
}

// common gives the shape of what two regions that meet share, and where that starts in each.
func (r region) common(other region) (shape, inThis, inOther []int64) {
	for i, start := range r.Start {
		from := max(start, other.Start[i])
		shape = append(shape, min(start+r.Shape[i], other.Start[i]+other.Shape[i])-from)
		inThis, inOther = append(inThis, from-start), append(inOther, from-other.Start[i])
	}
	return shape, inThis, inOther
}

// Info describes the whole tensor.
func (e *Entry) Info() tensor.Info {
	t, _ := dtype.Parse(e.Type) // Size then refuses one that is unknown.
	return tensor.Info{Key: e.Key, DType: t, Shape: e.Shape}
}

// A slice is a caller's tensor, with its place in the whole.
type slice struct {
	tensor.Tensor
	whole tensor.Info
	region
}

// newSlice checks a tensor. One that is streamed has no data.
func newSlice(t tensor.Tensor, streamed bool) (s slice, err error) {
	s.Tensor, s.whole.Shape, s.Start = tensor.Unslice(t)
	s.whole.Key, s.whole.DType, s.Shape = t.Key, t.DType, t.Shape
	if _, err = s.whole.Size(); err != nil {
		return s, err
	}
	switch _, ranged := tensor.Offset(&t); {
	case !utf8.ValidString(t.Key):
		return s, core.Errorf(core.ErrInvalid, "key %s is not UTF-8", wire.Quote(t.Key))
	case ranged:
		return s, core.Errorf(core.ErrInvalid, "key %s is a range, and a version takes slices", wire.Quote(t.Key))
	case !s.within(s.whole.Shape):
		return s, core.Errorf(core.ErrInvalid, "key %s is %v, and has no slice of the shape %v that starts at %v", wire.Quote(t.Key), tensor.Spec(s.whole), t.Shape, s.Start)
	case streamed:
		_, err = t.Size()
		return s, err
	}
	return s, tensor.Check(&s.Tensor)
}

// memory tells tied tensors.
type memory struct {
	address uintptr
	size    int
}

func (s *slice) memory() memory { return memory{tensor.Address(s.Data), len(s.Data)} }

// describe gives the manifest of one publisher's tensors, and those that it must store, each under its leaf.
func describe(tensors []tensor.Tensor, metadata map[string]string, streamed bool) (m *Manifest, pieces []tensor.Tensor, err error) {
	for name, value := range metadata {
		if !utf8.ValidString(name) || !utf8.ValidString(value) {
			return nil, nil, core.Errorf(core.ErrInvalid, "the metadata under %s is not UTF-8", wire.Quote(name)).Fix("encode binary data as text")
		}
	}
	m, leaves := &Manifest{Format: format, Metadata: maps.Clone(metadata)}, map[memory]string{}
	// In the order of the keys, tensors that are tied have the same leaf in every version.
	for _, t := range slices.SortedStableFunc(slices.Values(tensors), func(a, b tensor.Tensor) int { return strings.Compare(a.Key, b.Key) }) {
		s, err := newSlice(t, streamed)
		if err != nil {
			return nil, nil, err
		}
		e := Entry{Key: t.Key, Type: t.DType.String(), Shape: append([]int64{}, s.whole.Shape...)}
		if elements(t.Shape) > 0 {
			leaf := leaves[s.memory()]
			if leaf == "" || streamed {
				leaf = fmt.Sprintf("%.16x", sha256.Sum256(fmt.Appendf(nil, "%s %v %s", e.Type, s.region, e.Key)))
				leaves[s.memory()], s.Key = leaf, leaf
				pieces = append(pieces, s.Tensor)
			}
			e.Pieces = []Piece{{leaf, region{s.Start, append([]int64{}, t.Shape...)}}}
		}
		m.Tensors = append(m.Tensors, e)
	}
	m, err = merge(m)
	return m, pieces, err
}

// merge makes one manifest of several, with one entry for each key.
func merge(shares ...*Manifest) (*Manifest, error) {
	m, all := &Manifest{Format: format, Metadata: map[string]string{}}, []Entry{}
	for _, share := range shares {
		for name, value := range share.Metadata {
			if other, ok := m.Metadata[name]; ok && other != value {
				return nil, core.Errorf(wire.ErrMismatch, "the ranks give both %s and %s as the metadata %s", wire.Quote(other), wire.Quote(value), wire.Quote(name))
			}
			m.Metadata[name] = value
		}
		all = append(all, share.Tensors...)
	}
	slices.SortStableFunc(all, func(a, b Entry) int { return strings.Compare(a.Key, b.Key) })
	for _, e := range all {
		switch last := len(m.Tensors) - 1; {
		case last < 0 || m.Tensors[last].Key != e.Key:
			e.Pieces = slices.Clone(e.Pieces)
			m.Tensors = append(m.Tensors, e)
		case m.Tensors[last].Type != e.Type || !slices.Equal(m.Tensors[last].Shape, e.Shape):
			return nil, core.Errorf(wire.ErrMismatch, "key %s is given both as %v and as %v", wire.Quote(e.Key), tensor.Spec(m.Tensors[last].Info()), tensor.Spec(e.Info()))
		default:
			m.Tensors[last].Pieces = append(m.Tensors[last].Pieces, e.Pieces...)
		}
	}
	return m, nil
}

// checkCover fails unless each element of each tensor is in one piece.
func (m *Manifest) checkCover() error {
	for _, e := range m.Tensors {
		if a, b, found := overlap(e.Pieces); found {
			return core.Errorf(core.ErrInvalid, "key %s has the slices %v and %v, which overlap", wire.Quote(e.Key), a, b).
				Fix("give each element once, from one rank")
		}
		var covered int64
		for _, p := range e.Pieces {
			covered += elements(p.Shape)
		}
		if all := elements(e.Shape); covered < all {
			return core.Errorf(core.ErrInvalid, "key %s is %v, and its slices leave a gap of %d elements", wire.Quote(e.Key), tensor.Spec(e.Info()), all-covered).
				Fix("give each element once, from one rank")
		}
	}
	return nil
}

// overlap sorts pieces along the dimension in which they are thinnest, so that each is compared with few others.
func overlap(pieces []Piece) (a, b region, found bool) {
	if len(pieces) < 2 {
		return a, b, false
	}
	along, most := 0, 0
	for dim := range pieces[0].Start {
		starts := map[int64]bool{}
		for _, p := range pieces {
			starts[p.Start[dim]] = true
		}
		if len(starts) > most {
			along, most = dim, len(starts)
		}
	}
	if most == 0 { // They are scalars.
		return a, b, true
	}
	slices.SortStableFunc(pieces, func(a, b Piece) int { return cmp.Compare(a.Start[along], b.Start[along]) })
	for i, p := range pieces {
		for j := i + 1; j < len(pieces) && pieces[j].Start[along] < p.Start[along]+p.Shape[along]; j++ {
			if p.meets(pieces[j].region) {
				return p.region, pieces[j].region, true
			}
		}
	}
	return a, b, false
}

// Bytes counts tensors that are tied once.
func (m *Manifest) Bytes() (total int64) {
	counted := map[string]bool{}
	for _, e := range m.Tensors {
		for _, p := range e.Pieces {
			if size, _ := e.Info().DType.Size(p.Shape); !counted[p.Leaf] {
				total, counted[p.Leaf] = total+size, true
			}
		}
	}
	return total
}

// find returns nil for a key that the version lacks.
func (m *Manifest) find(key string) *Entry {
	if i, ok := slices.BinarySearchFunc(m.Tensors, key, func(e Entry, key string) int { return strings.Compare(e.Key, key) }); ok {
		return &m.Tensors[i]
	}
	return nil
}

// lastList is the last list of tensors that was parsed. A model's is the same in every version, and takes a millisecond to parse for each 200 tensors.
var lastList atomic.Pointer[list]

type list struct {
	text    []byte // from tensorsField to the manifest's end
	tensors []Entry
}

const tensorsField = `,"tensors":`

// parseManifest checks all but the cover, which a share lacks. The caller must not change its tensors.
func parseManifest(text []byte) (*Manifest, error) {
	if last := lastList.Load(); last != nil {
		if head, same := bytes.CutSuffix(text, last.text); same {
			m, err := decode(slices.Concat(head, []byte("}")))
			if err == nil {
				m.Tensors = last.tensors
			}
			return m, err
		}
	}
	m, err := decode(text)
	if err != nil {
		return nil, err
	}
	if tail := slices.Concat([]byte(tensorsField), wire.JSON(m.Tensors), []byte("}")); bytes.HasSuffix(text, tail) {
		lastList.Store(&list{tail, m.Tensors})
	}
	return m, nil
}

func decode(text []byte) (m *Manifest, err error) {
	if json.Unmarshal(text, &m) != nil || m == nil || m.Format != format {
		return nil, core.Errorf(core.ErrVersion, "its manifest is not of format %d", format).Fix("use the release of Pinion that published it")
	}
	for i, e := range m.Tensors {
		info := e.Info()
		_, err = info.Size()
		if err != nil || i > 0 && m.Tensors[i-1].Key >= e.Key || slices.ContainsFunc(e.Pieces, func(p Piece) bool {
			size, _ := info.DType.Size(p.Shape)
			return !p.within(e.Shape) || size == 0
		}) {
			return nil, core.Errorf(core.ErrInvalid, "its manifest is damaged at key %s", wire.Quote(e.Key))
		}
	}
	return m, nil
}
