package store

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
)

const (
	// diskWrite is how much is appended for each sync. It is large, so that the sync costs the disk little.
	diskWrite = 32 << 20
	// diskFile is the size at which a file is emptied, between two batches.
	diskFile = 2 << 30
)

// disk times appends that are each synced, with O_DIRECT and through the page cache in turns, and gives the faster.
func disk(ctx context.Context, dir string, duration time.Duration) (r measure.Result, err error) {
	block, err := syscall.Mmap(-1, 0, diskWrite, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		return r, os.NewSyscallError("mmap", err)
	}
	defer func() { err = errors.Join(err, syscall.Munmap(block)) }()
	_ = syscall.Madvise(block, syscall.MADV_HUGEPAGE) // With O_DIRECT, a disk can be twice as fast from huge pages.
	rand.Read(block)
	var works []measure.Work
	for _, flag := range []int{0, syscall.O_DIRECT} {
		file, err := os.OpenFile(filepath.Join(dir, fmt.Sprint("disk-", flag)), os.O_WRONLY|os.O_CREATE|flag, 0o600)
		if flag != 0 && errors.Is(err, syscall.EINVAL) {
			break
		} else if err != nil {
			return r, err
		}
		defer file.Close()
		var size int64
		works = append(works, func(count int, clock *measure.Clock) (batch measure.Batch, err error) {
			if size >= diskFile {
				size, err = 0, errors.Join(file.Truncate(0), file.Sync())
			}
			clock.Start()
			for ; count > 0 && err == nil; count-- {
				_, err = file.WriteAt(block, size)
				err = cmp.Or(err, syscall.Fdatasync(int(file.Fd())), ctx.Err())
				size += diskWrite
				clock.Lap(1)
			}
			batch = clock.Stop()
			batch.Verified = true
			return batch, err
		})
	}
	results, err := measure.Run(duration, diskWrite, works...)
	if err != nil {
		return r, err
	}
	r = slices.MaxFunc(results, func(a, b measure.Result) int { return cmp.Compare(a.GBPerSecond, b.GBPerSecond) })
	r.Test, r.Provider, r.Bytes = "disk", measure.NoProvider, diskWrite
	return r, nil
}
