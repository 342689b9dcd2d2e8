package tensorfile

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pinion-ps/pinion/kv/dtype"
)

// u8 is the header's text for a tensor of bytes.
func u8(begin, end int) string {
	return fmt.Sprintf(`{"dtype":"U8","shape":[%d],"data_offsets":[%d,%d]}`, end-begin, begin, end)
}

// alone makes a file of one byte with one tensor, "a", from the text of its fields.
func alone(fields string) []byte { return safetensorsFile(`{"a":{`+fields+`}}`, "x") }

var goodSafetensors = safetensorsFile(` { "late" : `+u8(2, 5)+`,
	"__metadata__": {"format": "pt", "": "\ud83d\ude00\/"},
	"\"\\\n\u0000é": {"data_offsets": [0, 2], "more": [{"x": "}"}, 1e3], "n": 7, "shape": [], "dtype": "BF16"},
	"": `+u8(2, 2)+`}   `, "abcde")

var badSafetensors = []badFile{
	{`the key "a" twice`, safetensorsFile(`{"a":`+u8(0, 1)+`,"\u0061":`+u8(1, 2)+`}`, "xy")},
	{`the key "__metadata__" twice`, safetensorsFile(`{"__metadata__":null,"__metadata__":{}}`, "")},
	{`__metadata__: the header has the key "k" twice`, safetensorsFile(`{"__metadata__":{"k":"","k":""}}`, "")},
	{"__metadata__: the header is malformed at its byte 21: expected a string", safetensorsFile(`{"__metadata__":{"k":1}}`, "")},
	{`tensors "a" and "b\n" overlap`, safetensorsFile(`{"a":`+u8(0, 2)+`,"b\n":`+u8(1, 3)+`}`, "xyz")},
	{`a hole of 1 B before tensor "b"`, safetensorsFile(`{"a":`+u8(0, 1)+`,"b":`+u8(2, 3)+`}`, "xyz")},
	{`a hole of 1 B before tensor "a"`, safetensorsFile(`{"a":`+u8(1, 2)+`}`, "xy")},
	{"2 B that no tensor claims", safetensorsFile(`{"a":`+u8(0, 1)+`}`, "xyz")},
	{`cut off: tensor "a" needs 1.0 GiB`, safetensorsFile(`{"a":`+u8(0, 1<<30)+`}`, "x")},
	{"float32[1] takes 4 B, but its offsets run from 0 to 1", alone(`"dtype":"F32","shape":[1],"data_offsets":[0,1]`)},
	{"run from 1 to 0", alone(`"dtype":"U8","shape":[1],"data_offsets":[1,0]`)},
	{"whole number of bytes", alone(`"dtype":"F4","shape":[1],"data_offsets":[0,1]`)},
	{"too large", alone(`"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]`)},
	{`tensor "a": "F128" is not a known element type`, alone(`"dtype":"F128"`)},
	{`"" is not a known element type`, alone(`"dtype":""`)},
	{"must give it a dtype", alone(`"DTYPE":"U8","shape":[1],"data_offsets":[0,1]`)},
	{"must give it a dtype", alone(`"dtype":"U8","data_offsets":[0,1]`)},
	{"two data_offsets", alone(`"dtype":"U8","shape":[1],"data_offsets":[1]`)},
	{"its shape twice", alone(`"shape":[],"shape":[]`)},
	{"at most 2 numbers", alone(`"data_offsets":[0,1,2]`)},
	{"at most 64 numbers", alone(`"shape":[1` + strings.Repeat(",1", 64) + `]`)},
	{"a whole number", alone(`"shape":[-1]`)},
	{"a whole number", alone(`"shape":[null]`)},
	{"a whole number", alone(`"shape":[01]`)},
	{`expected "]"`, alone(`"shape":[1.0]`)},
	{"a JSON value", alone(`"more":` + strings.Repeat("[", 20_000))},
	{"UTF-8", safetensorsFile("{\"\xff\":"+u8(0, 0)+"}", "")},
	{"surrogate pair", safetensorsFile(`{"\ud83d":`+u8(0, 0)+`}`, "")},
	{"surrogate pair", safetensorsFile(`{"\ud83d\u0041":`+u8(0, 0)+`}`, "")},
	{"an escape sequence", safetensorsFile(`{"\x":`+u8(0, 0)+`}`, "")},
	{"the rest of a string, found its end", safetensorsFile(`{"a`, "")},
	{"expected a string", safetensorsFile(`{"a":`+u8(0, 0)+`,}`, "")},
	{"only spaces", safetensorsFile("{}\x00", "")},
}

func TestSafetensorsFromAnotherWriter(t *testing.T) {
	r := open(t, save(t, goodSafetensors))
	assert.Equal(t, Safetensors, r.Format())
	assert.Equal(t, map[string]string{"format": "pt", "": "😀/"}, r.Metadata())
	require.Equal(t, []Entry{
		{"\"\\\n\x00é", dtype.BFloat16, []int64{}, 2},
		{"", dtype.Uint8, []int64{0}, 0},
		{"late", dtype.Uint8, []int64{3}, 3},
	}, r.Entries())
	for i, want := range []string{"ab", "", "cde"} {
		assert.Equal(t, want, string(readEntry(t, r, i)))
	}
}

func TestBadSafetensors(t *testing.T) { assertRefused(t, badSafetensors) }

func TestHeaderLengthsThatSpellAnotherFormat(t *testing.T) {
	for _, length := range []int{0x0280, 0x0480, 0x088b1f} { // pickles and gzip
		r := open(t, save(t, safetensorsFile("{}"+strings.Repeat(" ", length-2), "")))
		assert.Empty(t, r.Entries())
	}
}

func TestEveryTypeHasAFormat(t *testing.T) {
	for dt := dtype.Float32; dt.Valid(); dt++ {
		format, e := Safetensors, Entry{"a", dt, []int64{4}, int64(dt.Bits() / 2)}
		if dt == dtype.Complex128 {
			format = NPZ
		}
		path := filepath.Join(t.TempDir(), "out")
		write(t, path, format, []Entry{e}, nil)
		assert.Equal(t, []Entry{e}, open(t, path).Entries())
	}
}

func TestSafetensorsRoundTrip(t *testing.T) {
	path := filepath.Join(t.TempDir(), "out")
	anyEntry := rapid.Custom(func(t *rapid.T) Entry {
		e := Entry{
			Key:   rapid.String().Draw(t, "key"),
			DType: dtype.Type(rapid.IntRange(1, len(safetensorsTypes)-1).Draw(t, "type")),
			Shape: append([]int64{}, rapid.SliceOfN(rapid.Int64Range(0, 5), 0, 3).Draw(t, "shape")...),
		}
		if e.DType.Bits() < 8 {
			e.Shape = append(e.Shape, 4)
		}
		var err error
		e.Size, err = e.DType.Size(e.Shape)
		require.NoError(t, err)
		return e
	})
	rapid.Check(t, func(t *rapid.T) {
		entries := rapid.SliceOfNDistinct(anyEntry, 0, 8, func(e Entry) string { return e.Key }).Draw(t, "entries")
		metadata := rapid.MapOfN(rapid.String(), rapid.String(), 1, 3).Draw(t, "metadata")
		write(t, path, Safetensors, entries, metadata)

		r, err := Open(path)
		require.NoError(t, err)
		defer func() { require.NoError(t, r.Close()) }()
		require.Equal(t, metadata, r.Metadata())
		require.ElementsMatch(t, entries, r.Entries())
		data := map[string][]byte{}
		for i, e := range r.Entries() {
			data[e.Key] = readEntry(t, r, i)
			require.Zero(t, r.source.offsets[i]%int64(max(e.DType.Bits()/8, 1)), "%q is aligned", e.Key)
		}
		for i, e := range entries {
			require.Equal(t, noise(byte(i), e.Size), data[e.Key])
		}

		header, _, err := safetensorsHeader(entries, metadata)
		require.NoError(t, err)
		require.Zero(t, len(header)%8)
		require.EqualValues(t, len(header)-8, binary.LittleEndian.Uint64(header))
		var members map[string]json.RawMessage
		require.NoError(t, json.Unmarshal(header[8:], &members))
		for _, e := range entries {
			require.Contains(t, members, e.Key)
		}
	})
}

func TestEntriesKeepTheirOrderWhereAligned(t *testing.T) {
	bytesThenFloat := func(n int64) []Entry {
		return []Entry{{"z", dtype.Uint8, []int64{n}, n}, {"a", dtype.Float32, []int64{}, 4}}
	}
	assert.Equal(t, []int{0, 1}, alignedOrder(bytesThenFloat(4)))
	assert.Equal(t, []int{1, 0}, alignedOrder(bytesThenFloat(3)))
}

// Quadratic work on this many keys would take minutes.
func TestManyKeys(t *testing.T) {
	entries := make([]Entry, 100_000)
	for i := range entries {
		entries[i] = Entry{fmt.Sprint(i), dtype.Uint8, []int64{}, 1}
	}
	header, _, err := safetensorsHeader(entries, nil)
	require.NoError(t, err)
	file := append(header, make([]byte, len(entries))...)
	_, l, err := readLayout(bytes.NewReader(file), int64(len(file)))
	require.NoError(t, err)
	require.Len(t, l.entries, len(entries))
	assert.Equal(t, entries[len(entries)-1], l.entries[len(entries)-1])
}
