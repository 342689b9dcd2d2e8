package tensorfile

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// A safetensors file is the length of its header in 8 bytes, the header as a JSON
// object, and the tensors' bytes with no gap between them.
const (
	lengthBytes          = 8
	maxSafetensorsHeader = 100_000_000
	metadataKey          = "__metadata__"
)

var safetensorsTypes = []string{
	dtype.Float32: "F32", dtype.Float64: "F64", dtype.Float16: "F16", dtype.BFloat16: "BF16",
	dtype.Int8: "I8", dtype.Int16: "I16", dtype.Int32: "I32", dtype.Int64: "I64",
	dtype.Uint8: "U8", dtype.Uint16: "U16", dtype.Uint32: "U32", dtype.Uint64: "U64",
	dtype.Bool: "BOOL", dtype.Complex64: "C64",
	dtype.Float8E4M3: "F8_E4M3", dtype.Float8E5M2: "F8_E5M2", dtype.Float8E8M0: "F8_E8M0",
	dtype.Float8E4M3FNUZ: "F8_E4M3FNUZ", dtype.Float8E5M2FNUZ: "F8_E5M2FNUZ",
	dtype.Float6E2M3: "F6_E2M3", dtype.Float6E3M2: "F6_E3M2", dtype.Float4: "F4",
}

// A placed entry knows where it begins, counted from the end of the header.
type placed struct {
	Entry
	begin int64
}

// readSafetensors reads the header of a file that starts with head.
func readSafetensors(file io.ReaderAt, head []byte, size int64) (*layout, error) {
	length := binary.LittleEndian.Uint64(head)
	if length > uint64(size-lengthBytes) {
		return nil, cutOff("the safetensors header", int64(min(length, math.MaxInt64)), size-lengthBytes)
	}
	if length > maxSafetensorsHeader {
		return nil, headerTooLarge(int64(length))
	}
	s := jsonScanner{scanner{text: make([]byte, length)}}
	if err := readFull(file, s.text, lengthBytes); err != nil {
		return nil, err
	}

	var (
		l       layout
		tensors []placed
		seen    = map[string]bool{}
	)
	s.object(func(key string) {
		switch {
		case seen[key]:
			s.fail(invalid("the header has the key %s twice", quote(key)).Fix(copyAgain))
		case key == metadataKey:
			l.metadata = s.metadata()
		default:
			tensors = append(tensors, s.tensor(key))
		}
		seen[key] = true
	})
	if err := s.finish(); err != nil {
		return nil, err
	}
	if err := l.fill(tensors, lengthBytes+int64(length), size); err != nil {
		return nil, err
	}
	return &l, nil
}

func (s *jsonScanner) metadata() map[string]string {
	if s.err != nil || s.take("null") {
		return nil
	}
	metadata := map[string]string{}
	s.object(func(key string) {
		if _, twice := metadata[key]; twice {
			s.fail(invalid("the header has the key %s twice", quote(key)).Fix(copyAgain))
		}
		metadata[key] = s.str()
	})
	if s.err != nil {
		s.err = fmt.Errorf("%s: %w", metadataKey, s.err)
	}
	return metadata
}

func (s *jsonScanner) tensor(key string) placed {
	if s.err != nil {
		return placed{}
	}
	var (
		t       = placed{Entry: Entry{Key: key}}
		offsets []int64
	)
	s.object(func(field string) {
		switch {
		case field == "dtype" && t.DType == 0:
			t.DType = s.dtype()
		case field == "shape" && t.Shape == nil:
			t.Shape = s.naturals(dtype.MaxDims)
		case field == "data_offsets" && offsets == nil:
			offsets = s.naturals(2)
		case field == "dtype", field == "shape", field == "data_offsets":
			s.fail(invalid("the header gives its %s twice", field).Fix(copyAgain))
		default:
			s.skip()
		}
	})
	if s.err == nil {
		s.err = t.place(offsets)
	}
	if s.err != nil {
		s.err = fmt.Errorf("tensor %s: %w", quote(key), s.err)
	}
	return t
}

func (s *jsonScanner) dtype() dtype.Type {
	name := s.str()
	if t := slices.Index(safetensorsTypes, name); t > 0 {
		return dtype.Type(t)
	}
	s.fail(invalid("%s is not a known element type", quote(name)).Fix("convert the tensor to a type such as F32 or BF16"))
	return 0
}

// place checks a tensor's offsets against its type and shape.
func (t *placed) place(offsets []int64) error {
	if t.DType == 0 || t.Shape == nil || len(offsets) != 2 {
		return invalid("the header must give it a dtype, a shape and two data_offsets").Fix(copyAgain)
	}
	size, err := t.DType.Size(t.Shape)
	if err != nil {
		return invalid("%w", err).Fix(copyAgain)
	}
	if offsets[1]-offsets[0] != size {
		return invalid("%s takes %s, but its offsets run from %d to %d", t.DType.Describe(t.Shape), amount(size), offsets[0], offsets[1]).
			Fix(copyAgain)
	}
	t.begin, t.Size = offsets[0], size
	return nil
}

// fill lists tensors in the file's order. They must cover it from start to size.
func (l *layout) fill(tensors []placed, start, size int64) error {
	slices.SortStableFunc(tensors, func(a, b placed) int {
		return cmp.Or(cmp.Compare(a.begin, b.begin), cmp.Compare(a.Size, b.Size))
	})
	l.entries, l.offsets = make([]Entry, len(tensors)), make([]int64, len(tensors))
	at := start
	for i, t := range tensors {
		switch gap := t.begin - (at - start); {
		case gap < 0:
			return invalid("tensors %s and %s overlap", quote(tensors[i-1].Key), quote(t.Key)).Fix(copyAgain)
		case gap > 0:
			return invalid("the offsets leave a hole of %s before tensor %s", amount(gap), quote(t.Key)).Fix(copyAgain)
		case t.Size > size-at:
			return cutOff("tensor "+quote(t.Key), t.Size, size-at)
		}
		l.entries[i], l.offsets[i] = t.Entry, at
		at += t.Size
	}
	if at < size {
		return invalid("the file ends with %s that no tensor claims", amount(size-at)).Fix(copyAgain)
	}
	return nil
}

// safetensorsHeader gives all that precedes the tensors, and the offset of each
// entry from there.
func safetensorsHeader(entries []Entry, metadata map[string]string) (header []byte, offsets []int64, err error) {
	if err := checkHeader(entries, metadata); err != nil {
		return nil, nil, err
	}
	// The members are joined here because a map would lose their order, which is all that orders empty tensors.
	var members []string
	if len(metadata) > 0 {
		members = append(members, toJSON(metadataKey)+":"+toJSON(metadata))
	}
	offsets = make([]int64, len(entries))
	var at int64
	for _, i := range alignedOrder(entries) {
		e := entries[i]
		members = append(members, fmt.Sprintf(`%s:{"dtype":"%s","shape":%s,"data_offsets":[%d,%d]}`,
			toJSON(e.Key), safetensorsTypes[e.DType], toJSON(append([]int64{}, e.Shape...)), at, at+e.Size))
		offsets[i] = at
		at += e.Size
	}
	header = fmt.Appendf(make([]byte, lengthBytes), "{%s}", strings.Join(members, ","))
	for len(header)%8 != 0 {
		header = append(header, ' ')
	}
	length := int64(len(header) - lengthBytes)
	if length > maxSafetensorsHeader {
		return nil, nil, headerTooLarge(length)
	}
	binary.LittleEndian.PutUint64(header, uint64(length))
	return header, offsets, nil
}

// toJSON encodes strings and integers, which cannot fail. It leaves <, > and & as they are, so that they take one byte of the limit.
func toJSON(value any) string {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value)
	return strings.TrimSuffix(text.String(), "\n")
}

// alignedOrder gives an order in which each entry starts at a multiple of its
// element's size, since the format allows no padding: the caller's order if that
// does, else the widest types first.
func alignedOrder(entries []Entry) []int {
	order, aligned := make([]int, len(entries)), true
	var at int64
	for i, e := range entries {
		order[i] = i
		aligned = aligned && at%int64(max(e.DType.Bits()/8, 1)) == 0
		at += e.Size
	}
	if !aligned {
		slices.SortStableFunc(order, func(a, b int) int { return entries[b].DType.Bits() - entries[a].DType.Bits() })
	}
	return order
}

// checkHeader refuses types, keys and metadata that a header cannot hold.
func checkHeader(entries []Entry, metadata map[string]string) error {
	keys, err := keySet(entries)
	if err != nil {
		return err
	}
	if keys[metadataKey] {
		return invalid("safetensors keeps the key %q for metadata", metadataKey).Fix("give the tensor another key, or write an .npz file")
	}
	for _, e := range entries {
		if int(e.DType) >= len(safetensorsTypes) {
			return invalid("tensor %s is %v, which safetensors has no type for", quote(e.Key), e.DType).Fix("use an .npz file")
		}
	}
	for key, value := range metadata {
		if !utf8.ValidString(key) || !utf8.ValidString(value) {
			return invalid("the metadata under %s is not UTF-8", quote(key)).Fix("encode binary data as text")
		}
	}
	return nil
}

func headerTooLarge(length int64) error {
	return core.Errorf(core.ErrLimit, "the header takes %s, and the limit of safetensors is %s", amount(length), humanize.Bytes(maxSafetensorsHeader)).
		Fix("spread the tensors over several files")
}
