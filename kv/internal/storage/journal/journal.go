// Package journal keeps the files of a server's write-ahead log, and the data files of its checkpoints.
// Both hold opaque records, which Pebble's record package frames and checksums.
//
// The log is a folder of segments, numbered from 1. A segment begins with a header, which is synced
// alone and holds a random salt. Batches follow, each written and synced before the next begins.
//
// A loss of power can tear the last batch anywhere, so that good bytes follow bad ones. To tell that from
// damage, each batch begins with a mark: a record that holds the salt and its own offset, and so proves that
// all before it was synced. No user knows the salt, so marks can be found in raw bytes. A record that cannot
// be read is damage if a later mark vouches for it, and a torn tail if none does.
//
// A segment ends with a mark that says so. That mark is written once the next segment's name is durable,
// and the next segment stays empty until the mark is synced. So only the last segment that is not empty
// can be torn, and the loss of a whole segment is noticed. Up to 512 KiB of zeros may follow a segment's records.
package journal

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// MaxRecord is the size of the largest record.
const MaxRecord = 2 << 20

// Kinds of failure, for [errors.Is].
var (
	ErrFull    = fmt.Errorf("%w: the disk is full", core.ErrLimit)
	ErrDamaged = fmt.Errorf("%w: a file is damaged", wire.ErrCheckpoint)
)

// Pebble cuts a record into chunks, each with a header, so that none crosses the end of a block.
const (
	blockSize   = 32 << 10
	chunkHeader = 7
)

// A header holds the magic, the format (4 bytes), the segment's number (8) and the salt.
// A mark holds the salt, an offset (8 bytes) and its kind. Numbers are little-endian.
const (
	magic      = "pinion log"
	format     = 1
	saltSize   = 16
	headerSize = len(magic) + 4 + 8 + saltSize
	markSize   = saltSize + 8 + 1

	// markCost is the most that a mark takes in a file, where it may stand twice.
	markCost = 2*markSize + 3*chunkHeader
)

// The kinds of mark.
const (
	markSynced byte = iota
	markEnd
)

// after gives the offset at which a record of n bytes ends, if the one before it ends at offset.
func after(offset int64, n int) int64 {
	for rest := int64(n); ; {
		left := blockSize - offset%blockSize
		if rest+chunkHeader <= left {
			return offset + chunkHeader + rest
		}
		rest -= max(left-chunkHeader, 0)
		offset += left
	}
}

func segmentPath(dir string, number uint64) string {
	return filepath.Join(dir, fmt.Sprintf("%08d.log", number))
}

// list gives the numbers of the segments in dir, in order. A folder that does not exist has none.
func list(dir string) ([]uint64, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, diskError(err)
	}
	var numbers []uint64
	for _, entry := range entries {
		number, err := strconv.ParseUint(strings.TrimSuffix(entry.Name(), ".log"), 10, 63)
		if err == nil && number > 0 && segmentPath("", number) == entry.Name() {
			numbers = append(numbers, number)
		}
	}
	slices.Sort(numbers)
	return numbers, nil
}

// Prune removes the segments below before, oldest first. Any goroutine may call it.
// It first syncs the folder, so that the segments that stay are sure to be found.
func Prune(dir string, before uint64) error {
	numbers, err := list(dir)
	if err != nil || len(numbers) == 0 {
		return err
	}
	if err := syncFolder(dir); err != nil {
		return diskError(err)
	}
	for _, number := range numbers {
		if number >= before {
			break
		}
		if err := os.Remove(segmentPath(dir, number)); err != nil && !errors.Is(err, os.ErrNotExist) {
			return diskError(err)
		}
	}
	return nil
}

// Free gives the bytes that are available on the file system of dir. One that does not tell is taken to have plenty.
func Free(dir string) int64 {
	var fs unix.Statfs_t
	if unix.Statfs(dir, &fs) != nil || fs.Blocks == 0 {
		return math.MaxInt64 / 2
	}
	return int64(fs.Bavail) * fs.Bsize
}

func syncFolder(dir string) error {
	folder, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer folder.Close()
	return folder.Sync()
}

// diskError adds a kind and a remedy to an error of the os package, which names the call and the file.
func diskError(err error) error {
	switch {
	case err == nil:
		return nil
	case noRoom(err):
		return core.Errorf(wire.ErrCheckpoint, "%w", err).Fix("make room on that disk")
	}
	return core.Errorf(wire.ErrCheckpoint, "%w", err).Fix("check the disk, and that this user may read and write the data folder")
}

func noRoom(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }

func tooLarge(n int) error {
	return core.Errorf(core.ErrInvalid, "a record of %d bytes is larger than the %d that a file can hold", n, MaxRecord)
}
