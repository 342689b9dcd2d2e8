package tensorfile

import (
	"archive/zip"
	"bytes"
	"compress/flate"
	"context"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// A zipped is a member of a test's archive. Its header may lie.
type zipped struct {
	zip.FileHeader
	packed []byte
}

func stored(name string, data []byte) zipped {
	size := uint64(len(data))
	return zipped{zip.FileHeader{Name: name, CRC32: crc32.ChecksumIEEE(data), CompressedSize64: size, UncompressedSize64: size}, data}
}

func deflated(t require.TestingT, name string, data []byte) zipped {
	var packed bytes.Buffer
	w, err := flate.NewWriter(&packed, flate.BestSpeed)
	require.NoError(t, err)
	_, err = w.Write(data)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	z := stored(name, data)
	z.Method, z.CompressedSize64, z.packed = zip.Deflate, uint64(packed.Len()), packed.Bytes()
	return z
}

func (z zipped) with(change func(*zipped)) zipped {
	change(&z)
	return z
}

func archiveOf(t require.TestingT, members ...zipped) []byte {
	var file bytes.Buffer
	archive := zip.NewWriter(&file)
	for _, m := range members {
		w, err := archive.CreateRaw(&m.FileHeader)
		require.NoError(t, err)
		_, err = w.Write(m.packed)
		require.NoError(t, err)
	}
	require.NoError(t, archive.Close())
	return file.Bytes()
}

func byteArray(data []byte) []byte {
	return npyOf("'|u1'", fmt.Sprintf("(%d,)", len(data)), string(data))
}

func goodNPZ(t require.TestingT) []byte {
	return archiveOf(t, stored("dir/", nil), stored("dir/first.npy", npyOf("'>i2'", "(2,)", "abcd")), deflated(t, "second", byteArray([]byte("efg"))))
}

func badNPZ(t require.TestingT) []badFile {
	small := byteArray([]byte("abcd"))
	a, b, packed := stored("a.npy", small), stored("b.npy", small), deflated(t, "a.npy", small)
	vast := npyOf("'|u1'", "(1000000000000,)", "")

	// The second entry of the directory points at the first's data.
	shared := archiveOf(t, a, b)
	binary.LittleEndian.PutUint32(shared[bytes.LastIndex(shared, []byte("PK\x01\x02"))+42:], 0)

	return []badFile{
		{`the name "a" twice`, archiveOf(t, a, b, a)},
		{`the name "a" twice`, archiveOf(t, a, stored("a", small))},
		{`member "o.npy": it holds an object array`, archiveOf(t, a, stored("o.npy", npyOf("'|O'", "(1,)", "pickle")))},
		{`member "s.npy": it holds strings`, archiveOf(t, deflated(t, "s.npy", npyOf("'<U1'", "(1,)", "abcd")))},
		{"the CRC is", archiveOf(t, a.with(func(z *zipped) { z.CRC32 = 0 }))},
		{"not UTF-8", archiveOf(t, stored("\xff.npy", small))},
		{"encrypted", archiveOf(t, a.with(func(z *zipped) { z.Flags = zipEncrypted }))},
		{"method 14", archiveOf(t, a.with(func(z *zipped) { z.Method = 14 }))},
		{"another name", bytes.Replace(archiveOf(t, a), []byte("a.npy"), []byte("c.npy"), 1)},
		{"compressed data is damaged", archiveOf(t, packed.with(func(z *zipped) { z.packed = bytes.Repeat([]byte{0xff}, len(z.packed)) }))},

		// These claim more than they hold, or less.
		{"overlap", shared},
		{"overlap", archiveOf(t, a.with(func(z *zipped) { z.CompressedSize64 += 50; z.UncompressedSize64 += 50 }), b)},
		{"cut off: uint8[1000000000000]", archiveOf(t, deflated(t, "a.npy", vast))},
		{"cannot", archiveOf(t, deflated(t, "a.npy", vast).with(func(z *zipped) { z.UncompressedSize64 += 1e12 }))},
		{"cannot", archiveOf(t, stored("a.npy", vast).with(func(z *zipped) { z.UncompressedSize64 += 1e12 }))},
		{"cannot", archiveOf(t, packed.with(func(z *zipped) { z.UncompressedSize64 = 1 << 63 }))},
		{"the archive is cut off", archiveOf(t, a.with(func(z *zipped) { z.CompressedSize64, z.UncompressedSize64 = 1<<63, 1<<63 }))},
		{"is cut off after", archiveOf(t, packed.with(func(z *zipped) { z.UncompressedSize64++ }))},
		{"unpacks to more", archiveOf(t, packed.with(func(z *zipped) { z.UncompressedSize64-- }))},
		{"several arrays", archiveOf(t, deflated(t, "a.npy", append(small, make([]byte, 1<<16)...)))},
		{"more than NumPy reads", archiveOf(t, deflated(t, "a.npy", npyFile(2, strings.Repeat(" ", 1<<16), "")))},
	}
}

func TestNPZ(t *testing.T) {
	r := open(t, save(t, goodNPZ(t)))
	assert.Equal(t, NPZ, r.Format())
	require.Equal(t, []Entry{{"dir/first", dtype.Int16, []int64{2}, 4}, {"second", dtype.Uint8, []int64{3}, 3}}, r.Entries())
	assert.Equal(t, "efg", string(readEntry(t, r, 1)))
	assert.Equal(t, "badc", string(readEntry(t, r, 0)))
	assert.Empty(t, open(t, save(t, archiveOf(t))).Entries())
}

func TestBadNPZ(t *testing.T) { assertRefused(t, badNPZ(t)) }

func TestNoDamageToAnArchiveGoesUnseen(t *testing.T) {
	whole := goodNPZ(t)
	read := func(file []byte) (found []string, _ error) {
		_, l, err := readLayout(bytes.NewReader(file), int64(len(file)))
		if err != nil {
			return nil, err
		}
		for i, m := range l.members { // They are small enough to be checked with their headers.
			found = append(found, fmt.Sprint(l.entries[i], m.crc))
		}
		return found, nil
	}
	want, err := read(whole)
	require.NoError(t, err)
	for i := range whole {
		_, err = read(whole[:i])
		require.ErrorIs(t, err, core.ErrInvalid, "cut at %d", i)
		for _, bit := range []byte{1, 0x80} {
			file := slices.Clone(whole)
			file[i] ^= bit
			if got, err := read(file); err == nil {
				require.Equal(t, want, got, "byte %d", i)
			} else {
				require.ErrorIs(t, err, core.ErrInvalid, "byte %d", i)
			}
		}
	}
}

func TestALargeMemberIsCheckedWhenItIsRead(t *testing.T) {
	const size = 3 * maxMemberHeader
	data := byteArray(noise(0, size))
	badCRC := func(z *zipped) { z.CRC32++ }
	short := deflated(t, "a.npy", data[:len(data)-1]).with(func(z *zipped) { z.UncompressedSize64++ })
	long := deflated(t, "a.npy", append(data, 0)).with(func(z *zipped) { z.UncompressedSize64-- })
	for want, members := range map[string][]zipped{
		"the CRC is": {stored("a.npy", data).with(badCRC), deflated(t, "a.npy", data).with(badCRC)}, "is cut off after": {short}, "unpacks to more": {long},
	} {
		for _, m := range members {
			path := save(t, archiveOf(t, m))
			inOrder, p := open(t, path), make([]byte, size/2)
			require.NoError(t, inOrder.ReadAt(0, p, 0))
			for _, err := range []error{inOrder.ReadAt(0, p, size/2), inOrder.ReadAt(0, p, 0), open(t, path).ReadAt(0, p, 1)} {
				assert.ErrorIs(t, err, core.ErrInvalid)
				assert.ErrorContains(t, err, want)
			}
		}
	}
}

func TestAnyOrderOfReadsTakesTwoPassesAtMost(t *testing.T) {
	scratch := t.TempDir()
	t.Setenv("TMPDIR", scratch)
	const rows, columns, width = 40, 50, 16
	data := noise(0, rows*columns*width)
	want := inCOrder(data, width, []int64{rows, columns})
	swap(want, width/2)
	npy := npyFile(1, fmt.Sprintf("{'descr': '>c16', 'fortran_order': True, 'shape': (%d, %d)}", rows, columns), string(data))
	for _, z := range []zipped{stored("a.npy", npy), deflated(t, "a.npy", npy)} {
		archive := archiveOf(t, z)
		_, l, err := readLayout(bytes.NewReader(archive), int64(len(archive)))
		require.NoError(t, err)
		m, file, u := &l.members[0], &counter{ReaderAt: bytes.NewReader(archive)}, new(unpacker)
		require.NoError(t, u.open(file, m, m.array.offsets[0]))
		a, got := newArray(u, m.array, 0), make([]byte, len(want))
		a.transposer.tile = []int64{8, 8}
		for off := 0; off < len(got); off += 333 {
			require.NoError(t, a.read(got[off:min(off+333, len(got))], int64(off)))
		}
		assert.Equal(t, want, got)
		assert.LessOrEqual(t, file.bytes, 2*len(archive))
		require.NoError(t, a.transposer.close())
		require.NoError(t, u.close())
	}
	assert.Empty(t, names(t, scratch))
}

func TestAnArchiveTakesPiecesInAnyOrder(t *testing.T) {
	path := filepath.Join(t.TempDir(), "out")
	rapid.Check(t, func(t *rapid.T) {
		var entries []Entry
		var want [][]byte
		for i, size := range rapid.SliceOfN(rapid.Int64Range(0, 9000), 1, 3).Draw(t, "sizes") {
			entries, want = append(entries, Entry{fmt.Sprint(i), dtype.Uint8, []int64{size}, size}), append(want, noise(byte(i), size))
		}
		w, err := Create(path, rapid.SampledFrom([]Format{NPZ, CompressedNPZ}).Draw(t, "format"), entries, nil)
		require.NoError(t, err)
		for i, e := range entries {
			cut := rapid.Int64Range(0, e.Size).Draw(t, "cut")
			require.NoError(t, w.WriteAt(i, make([]byte, rapid.Int64Range(0, e.Size).Draw(t, "overwritten")), 0))
			for _, s := range rapid.Permutation([]span{{0, cut}, {cut, e.Size}}).Draw(t, "order") {
				require.NoError(t, w.WriteAt(i, want[i][s.begin:s.end], s.begin))
			}
		}
		require.NoError(t, w.Commit())

		r, err := Open(path)
		require.NoError(t, err)
		require.Equal(t, entries, r.Entries())
		for i := range entries {
			require.Equal(t, want[i], readEntry(t, r, i))
		}
		require.NoError(t, r.Close())
	})
	assert.Len(t, names(t, filepath.Dir(path)), 1)
}

func TestACancelledCommitLeavesNothing(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for _, format := range []Format{NPY, CompressedNPZ} {
		dir := t.TempDir()
		w, err := Create(filepath.Join(dir, "out"), format, bytesEntry(1), nil)
		require.NoError(t, err)
		require.NoError(t, w.WriteAt(0, []byte{1}, 0))
		assert.ErrorIs(t, w.CommitContext(ctx), context.Canceled)
		assert.Empty(t, names(t, dir))
	}
}

func TestAnArchiveBeyondFourGiB(t *testing.T) {
	const size = 5 << 30
	entries := []Entry{{"vast", dtype.Uint8, []int64{size}, size}, {"after", dtype.Uint8, []int64{2}, 2}}
	p, total, err := newPacker(entries)
	require.NoError(t, err)
	file, err := os.Create(filepath.Join(t.TempDir(), "sparse"))
	require.NoError(t, err)
	_, err = file.WriteAt([]byte("ab"), p.offsets[1])
	require.NoError(t, err)
	p.sums[0].bytes = size // Its CRC is wrong, and is not looked at.
	require.NoError(t, p.finish(file))
	end, err := file.Seek(0, io.SeekEnd)
	require.NoError(t, err)
	require.Equal(t, total, end)
	require.NoError(t, file.Close())

	r := open(t, file.Name())
	require.Equal(t, entries, r.Entries())
	assert.Equal(t, "ab", string(readEntry(t, r, 1)))
}

func TestTheNullDeviceTakesAnyType(t *testing.T) {
	for _, format := range []Format{Safetensors, CompressedNPZ} {
		write(t, os.DevNull, format, []Entry{{Key: "a", DType: dtype.Complex128}, {Key: "b", DType: dtype.BFloat16}}, nil)
	}
	assert.True(t, isNullDevice(os.DevNull))
}
