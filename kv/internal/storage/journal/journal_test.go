package journal

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/record"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type report struct {
	position Position
	err      error
}

// A testLog is a log whose reports a test can wait for.
type testLog struct {
	*Log
	t       testing.TB
	reports chan report
	durable Position
}

func open(t testing.TB, dir string) *testLog {
	l := &testLog{t: t, reports: make(chan report, 1<<12)}
	var err error
	l.Log, err = Open(dir, func(p Position, err error) { l.reports <- report{p, err} })
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func (l *testLog) await(p Position) {
	for l.Sync(); l.durable < p; {
		r := <-l.reports
		require.NoError(l.t, r.err)
		require.Greater(l.t, r.position, l.durable)
		l.durable = r.position
	}
}

// batch makes the records durable, and gives the segment's bytes as a crash would then leave them.
func (l *testLog) batch(records ...[]byte) []byte {
	for _, p := range records {
		require.NoError(l.t, l.Reserve(len(p), false))
	}
	// The writer may be awake, and must not take a part of the batch.
	l.mu.Lock()
	for _, p := range records {
		l.queue.entries = append(l.queue.entries, entry{body: p})
		l.current.bound.Add(cost(len(p)))
	}
	l.mu.Unlock()
	l.appended, l.used = l.appended+Position(len(records)), true
	l.await(l.appended)
	return contents(l.t, l.dir, l.Segment())
}

func contents(t testing.TB, dir string, number uint64) []byte {
	p, err := os.ReadFile(segmentPath(dir, number))
	require.NoError(t, err)
	return p
}

func put(t testing.TB, dir string, number uint64, p []byte) {
	require.NoError(t, os.WriteFile(segmentPath(dir, number), p, 0o600))
}

func noise(n int) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8)}).Read(p)
	return p
}

func replay(dir string, from uint64) (records [][]byte, err error) {
	err = Replay(context.Background(), dir, from, func(_ uint64, p []byte) error {
		records = append(records, bytes.Clone(p))
		return nil
	})
	return records, err
}

func holds(t *testing.T, dir string, from uint64, want ...[]byte) {
	t.Helper()
	got, err := replay(dir, from)
	require.NoError(t, err)
	require.True(t, slices.EqualFunc(want, got, bytes.Equal), "got %d records, want %d", len(got), len(want))
}

// recovers checks that the log holds the records, and that it can be opened and go on after them.
func recovers(t *testing.T, dir string, want ...[]byte) {
	t.Helper()
	holds(t, dir, 1, want...)
	l := open(t, dir)
	l.Append([]byte("more"), nil)
	require.NoError(t, l.Close())
	holds(t, dir, 1, append(slices.Clone(want), []byte("more"))...)
}

func used(t *testing.T, dir string) bool {
	is, err := Used(dir)
	require.NoError(t, err)
	return is
}

func TestRecordsOfAnySizeComeBackAcrossSegmentsAndRestarts(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "data", "log")
	var want [][]byte
	for range 3 {
		l := open(t, dir)
		for i, n := range []int{0, 1, markSize, pageSize, blockSize, MaxRecord, 5, directMin + 1, MaxRecord - 1, 700_000} {
			p := noise(n)
			require.NoError(t, l.Reserve(n, false))
			head := bytes.Clone(p[:min(n, 9)])
			require.Equal(t, Position(i+1), l.Append(head, p[len(head):]))
			clear(head)
			want = append(want, p)
			switch i {
			case 3:
				l.await(4)
			case 6:
				before := l.Segment()
				require.NoError(t, l.Rotate())
				require.NoError(t, l.Rotate())
				require.Equal(t, before+1, l.Segment())
			}
		}
		require.ErrorIs(t, l.Reserve(MaxRecord+1, true), core.ErrInvalid)
		require.NoError(t, l.Close())
		require.ErrorIs(t, l.Reserve(1, true), core.ErrClosed)
		holds(t, dir, 1, want...)
	}
	for number := range uint64(4) {
		var stat unix.Stat_t
		require.NoError(t, unix.Stat(segmentPath(dir, number+1), &stat))
		require.Less(t, stat.Blocks*512, stat.Size+2*slack)
	}

	require.NoError(t, Prune(dir, 4))
	holds(t, dir, 4, want[27:]...)
	_, err := replay(dir, 3)
	require.ErrorContains(t, err, "00000003.log is missing")
	require.Equal(t, io.EOF, Replay(t.Context(), dir, 4, func(uint64, []byte) error { return io.EOF }))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, Replay(ctx, dir, 4, nil), context.Canceled)
}

func TestLongQueueIsSyncedInSteps(t *testing.T) {
	l, body := open(t, t.TempDir()), noise(MaxRecord)
	for range 9 {
		l.Append(nil, body)
	}
	l.Sync()
	require.Equal(t, report{position: 8}, <-l.reports)
	require.Equal(t, report{position: 9}, <-l.reports)
}

func TestUsed(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "log")
	require.False(t, used(t, dir))
	require.NoError(t, open(t, dir).Close())
	require.False(t, used(t, dir))
	l := open(t, dir)
	l.batch(noise(1))
	require.True(t, used(t, dir))
	require.NoError(t, l.Rotate())
	require.NoError(t, Prune(dir, 2))
	require.True(t, used(t, dir))
}

func TestCutAtEveryByte(t *testing.T) {
	l, dir := open(t, t.TempDir()), t.TempDir()
	records := [][]byte{noise(10), noise(20), noise(3)}
	var whole []byte
	var ends []int
	for _, p := range records {
		whole = l.batch(p)
		ends = append(ends, len(whole))
	}
	for size := range len(whole) + 1 {
		put(t, dir, 1, whole[:size])
		n, _ := slices.BinarySearch(ends, size+1)
		require.Equal(t, n > 0, used(t, dir))
		recovers(t, dir, records[:n]...)
	}
}

func TestFlipEveryByte(t *testing.T) {
	l, dir := open(t, t.TempDir()), t.TempDir()
	l.batch(noise(10), noise(11))
	vouched := len(l.batch(noise(12)))
	crashed := l.batch(noise(13))
	require.NoError(t, l.Close())
	for _, c := range []struct {
		log     []byte
		vouched int
		kept    int
	}{{crashed, vouched, 3}, {contents(t, l.dir, 1), len(crashed), 4}} {
		for i := range c.log {
			for _, bits := range []byte{1, 0xff} {
				flipped := bytes.Clone(c.log)
				flipped[i] ^= bits
				put(t, dir, 1, flipped)
				got, err := replay(dir, 1)
				if i >= c.vouched {
					require.NoError(t, err)
					require.Len(t, got, c.kept)
					continue
				}
				require.ErrorIs(t, err, ErrDamaged, "byte %d", i)
				require.ErrorIs(t, err, wire.ErrCheckpoint)
				require.ErrorContains(t, err, "00000001.log is damaged at offset")
				_, err = Open(dir, nil)
				require.ErrorIs(t, err, ErrDamaged)
				require.Equal(t, flipped, contents(t, dir, 1))
			}
		}
	}
}

func TestLastBatchTornInAnyOrder(t *testing.T) {
	const sector = 512
	l, dir := open(t, t.TempDir()), t.TempDir()
	records := [][]byte{noise(100)}
	old := l.batch(records...)
	// A copy of the log inside a record holds marks, which must not count.
	records = append(records, noise(300), old)
	// The records are small, because Pebble searches a bad chunk for a flipped bit in quadratic time.
	for i := range 70 {
		records = append(records, noise(i*30))
	}
	whole := l.batch(records[1:]...)
	for seed := range uint64(40) {
		random, torn, first := rand.New(rand.NewPCG(seed, 0)), bytes.Clone(whole), len(whole)
		for range 3 {
			at := random.IntN(len(whole)>>(seed%8)) / sector * sector
			lost := torn[max(at, len(old)):min(at+sector, len(whole))]
			copy(lost, [][]byte{make([]byte, sector), noise(sector)}[seed/8%2])
			first = min(first, at)
		}
		n := 1
		for end := after(int64(len(old)), markSize); after(end, len(records[n])) <= int64(first); n++ {
			end = after(end, len(records[n]))
		}
		put(t, dir, 1, torn)
		recovers(t, dir, records[:n]...)
	}
}

func TestBatchThatBeginsNearTheEndOfABlock(t *testing.T) {
	dir := t.TempDir()
	for left := range chunkHeader + markSize + 2 {
		l := open(t, t.TempDir())
		first := noise(blockSize - left - headerSize - markSize - 3*chunkHeader)
		old := l.batch(first)
		require.Len(t, old, blockSize-left)
		whole := l.batch(noise(5))
		put(t, dir, 1, old)
		recovers(t, dir, first)

		if left >= chunkHeader {
			put(t, dir, 1, slices.Concat(old, make([]byte, left), whole[blockSize:]))
			recovers(t, dir, first)
		}

		whole[headerSize+markSize+2*chunkHeader+6] = 0xff
		put(t, dir, 1, whole)
		_, err := replay(dir, 1)
		require.ErrorIs(t, err, ErrDamaged, "%d bytes left", left)
	}
}

func TestSegments(t *testing.T) {
	l := open(t, t.TempDir())
	unended := l.batch(noise(1), noise(2))
	require.NoError(t, l.Rotate())
	second := l.batch(noise(3))
	first := contents(t, l.dir, 1)
	folder := func(segments ...[]byte) string {
		dir := t.TempDir()
		for i, p := range segments {
			if p != nil {
				put(t, dir, uint64(i+1), p)
			}
		}
		return dir
	}
	refused := func(dir, text string) {
		t.Helper()
		_, err := replay(dir, 1)
		require.ErrorIs(t, err, wire.ErrCheckpoint)
		require.ErrorContains(t, err, text)
	}

	for i := range first {
		refused(folder(first[:i], second), "00000001.log is damaged")
		refused(folder(slices.Concat(first[:i], []byte{^first[i]}, first[i+1:]), second), "00000001.log is damaged")
	}
	refused(folder(), "00000001.log is missing")
	refused(folder(first), "00000002.log is missing")
	refused(folder(first, nil, second), "00000002.log is missing")
	refused(folder(first, first), "00000002.log is damaged")

	var later bytes.Buffer
	_, err := record.NewWriter(&later).WriteRecord(binary.LittleEndian.AppendUint32([]byte(magic), 2))
	require.NoError(t, err)
	refused(folder(later.Bytes()), "has format 2")

	// These are the states that a crash during a rotation can leave.
	recovers(t, folder(first, []byte{}), noise(1), noise(2))
	recovers(t, folder(first, second[:9]), noise(1), noise(2))
	dir := folder(unended[:len(unended)-1], []byte{}, []byte{})
	holds(t, dir, 3)
	recovers(t, dir, noise(1))
	holds(t, dir, 3, []byte("more"))
}

func TestZerosAheadOfSmallBatchesAreNoDamage(t *testing.T) {
	l := open(t, t.TempDir())
	require.NoError(t, l.Reserve(MaxRecord, false))
	var records [][]byte
	var padded []byte
	for i := range 9 {
		records = append(records, noise(100+i))
		padded = l.batch(records[i])
	}
	require.Greater(t, len(padded), len(zeros))
	require.NoError(t, l.Rotate())
	second := l.batch(noise(3))
	first, dir := contents(t, l.dir, 1), t.TempDir()
	require.Less(t, len(first), pageSize)

	put(t, dir, 1, padded)
	recovers(t, dir, records...)

	// The segment has ended, and its zeros have not been cut off.
	copy(padded, first)
	put(t, dir, 1, padded)
	put(t, dir, 2, second)
	recovers(t, dir, append(records, noise(3))...)

	padded[len(padded)-1] = 1
	put(t, dir, 1, padded)
	_, err := replay(dir, 1)
	require.ErrorIs(t, err, ErrDamaged)
}

func TestATurnToTheNextSegmentOpensNothing(t *testing.T) {
	l := open(t, t.TempDir())
	l.batch(noise(1))
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	next, err := openSegment(l.dir, 2, 0)
	require.NoError(t, err)
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}))
	l.mu.Lock()
	l.current, l.queue.entries = next, append(l.queue.entries, entry{next: next})
	l.mu.Unlock()
	l.Append(noise(2), nil)
	err = l.Close()
	require.NoError(t, errors.Join(err, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)))
	holds(t, l.dir, 1, noise(1), noise(2))
}

// replace makes later calls on the file go to a device: /dev/full fails writes, and /dev/null syncs.
func replace(t *testing.T, file *os.File, device string) {
	other, err := os.OpenFile(device, os.O_WRONLY, 0)
	require.NoError(t, err)
	defer other.Close()
	require.NoError(t, unix.Dup3(int(other.Fd()), int(file.Fd()), unix.O_CLOEXEC))
}

func TestFailureOfTheDisk(t *testing.T) {
	for device, call := range map[string]string{"/dev/full": "write ", "/dev/null": "sync "} {
		for _, n := range []int{10, MaxRecord} {
			l := open(t, t.TempDir())
			l.batch(noise(1))
			replace(t, l.current.file, device)
			l.Append(nil, noise(n))
			l.Sync()
			r := <-l.reports
			require.Equal(t, Position(1), r.position)
			require.ErrorIs(t, r.err, wire.ErrCheckpoint)
			require.ErrorContains(t, r.err, call+segmentPath(l.dir, 1))
			l.Append(noise(1), nil)
			l.Sync()
			require.Equal(t, r.err, l.Reserve(1, true))
			require.Equal(t, r.err, l.Rotate())
			require.Equal(t, r.err, l.Close())
			require.Empty(t, l.reports)
			recovers(t, l.dir, noise(1))

			path := filepath.Join(t.TempDir(), "data")
			f, err := Create(path)
			require.NoError(t, err)
			replace(t, f.w.file, device)
			require.NoError(t, f.Append(nil, noise(n)))
			_, _, err = f.Finish()
			require.ErrorContains(t, err, call+path)
			require.NoFileExists(t, path)
		}
	}
}

// TestFullDisk runs itself again in a mount namespace, where it can make a disk of 1 MiB.
func TestFullDisk(t *testing.T) {
	dir := os.Getenv("JOURNAL_TEST_DISK")
	if dir == "" {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestFullDisk$")
		cmd.Env = append(os.Environ(), "JOURNAL_TEST_DISK="+t.TempDir())
		cmd.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
		}
		out, err := cmd.CombinedOutput()
		if err != nil && cmd.Process == nil {
			t.Skipf("cannot make a mount namespace: %v", err)
		}
		require.NoError(t, err, "%s", out)
		return
	}
	require.NoError(t, unix.Mount("small", dir, "tmpfs", 0, "size=1m"))
	l := open(t, dir)
	var want [][]byte
	add := func(n int) {
		want = append(want, noise(n))
		l.await(l.Append(nil, noise(n)))
	}
	fill := func(n int, essential bool) (total int) {
		for ; ; total += n {
			if err := l.Reserve(n, essential); err != nil {
				require.ErrorIs(t, err, ErrFull)
				require.ErrorIs(t, err, core.ErrLimit)
				require.ErrorContains(t, err, "make room")
				return total
			}
			add(n)
		}
	}
	require.Greater(t, fill(10_000, false), 800_000)
	require.GreaterOrEqual(t, Free(dir), int64(headroom-pageSize))
	require.Greater(t, fill(1000, true), headroom)

	other := filepath.Join(dir, "other")
	require.ErrorIs(t, os.WriteFile(other, make([]byte, 1<<20), 0o600), unix.ENOSPC)
	require.ErrorIs(t, l.Rotate(), ErrFull)
	for range 300 {
		add(40)
	}
	require.NoError(t, l.Close())
	require.ErrorIs(t, os.WriteFile(other, make([]byte, 1<<20), 0o600), unix.ENOSPC)

	l = open(t, dir)
	require.Zero(t, fill(1, false))
	require.NoError(t, l.Close())
	holds(t, dir, 1, want...)

	require.NoError(t, unix.Mount("small", dir, "tmpfs", unix.MS_REMOUNT, "size=1200k"))
	l = open(t, dir)
	require.NoError(t, l.Rotate())
	add(1)
	require.NoError(t, Prune(dir, l.Segment()))
	require.Greater(t, fill(10_000, false), 800_000)
}

func TestAppendAllocs(t *testing.T) {
	l, head, body := open(t, t.TempDir()), noise(30), noise(4096)
	for range 2 { // Each of the two queues grows once.
		for range 200 {
			l.Append(head, body)
		}
		l.await(l.appended)
	}
	var err error
	require.Zero(t, testing.AllocsPerRun(100, func() {
		err = errors.Join(err, l.Reserve(len(head)+len(body), false))
		l.Append(head, body)
	}))
	require.NoError(t, err)
}

func writeFile(t testing.TB, path string, records ...[]byte) (int64, uint32) {
	f, err := Create(path)
	require.NoError(t, err)
	defer f.Abort()
	for _, p := range records {
		require.NoError(t, f.Append(p[:len(p)/3], p[len(p)/3:]))
	}
	size, crc, err := f.Finish()
	require.NoError(t, err)
	return size, crc
}

func TestFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "data")
	ignore := func([]byte) error { return nil }
	for _, want := range [][][]byte{nil, {noise(0), noise(MaxRecord), noise(7), noise(MaxRecord), noise(directMin * 2)}} {
		size, crc := writeFile(t, path, want...)
		var got [][]byte
		require.NoError(t, Read(t.Context(), path, size, crc, func(p []byte) error {
			got = append(got, bytes.Clone(p))
			return nil
		}))
		require.True(t, slices.EqualFunc(want, got, bytes.Equal))
	}

	size, crc := writeFile(t, path, noise(20), noise(30))
	require.Equal(t, io.EOF, Read(t.Context(), path, size, crc, func([]byte) error { return io.EOF }))
	whole, err := os.ReadFile(path)
	require.NoError(t, err)
	for i := range whole {
		for _, bad := range [][]byte{whole[:i], slices.Concat(whole[:i], []byte{^whole[i]}, whole[i+1:])} {
			require.NoError(t, os.WriteFile(path, bad, 0o600))
			require.ErrorIs(t, Read(t.Context(), path, size, crc, ignore), ErrDamaged)
		}
	}
	writeFile(t, path, noise(30), noise(20))
	require.ErrorIs(t, Read(t.Context(), path, size, crc, ignore), ErrDamaged)

	f, err := Create(path)
	require.NoError(t, err)
	require.ErrorIs(t, f.Append(noise(1), noise(MaxRecord)), core.ErrInvalid)
	f.Abort()
	require.ErrorIs(t, Read(t.Context(), path, size, crc, ignore), os.ErrNotExist)
}

// FuzzReplay checks that any segment is either refused, or can be opened and go on.
func FuzzReplay(f *testing.F) {
	l := open(f, f.TempDir())
	f.Add(l.batch(noise(3), noise(markSize)))
	f.Add(l.batch(noise(40)))
	require.NoError(f, l.Close())
	f.Fuzz(func(t *testing.T, p []byte) {
		dir := t.TempDir()
		put(t, dir, 1, p)
		records, err := replay(dir, 1)
		if err != nil {
			require.ErrorIs(t, err, wire.ErrCheckpoint)
			return
		}
		recovers(t, dir, records...)
	})
}

// BenchmarkAppend keeps up to 128 records on their way to the disk that holds TMPDIR.
func BenchmarkAppend(b *testing.B) {
	for _, n := range []int{4 << 10, 512 << 10} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			l, head, body := open(b, b.TempDir()), noise(32), noise(n)
			b.SetBytes(int64(n))
			b.ResetTimer()
			for range b.N {
				require.NoError(b, l.Reserve(len(head)+n, false))
				l.await(max(l.Append(head, body), 128) - 128)
			}
			l.await(l.appended)
		})
	}
}
