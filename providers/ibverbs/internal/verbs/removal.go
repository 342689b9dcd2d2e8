//go:build cgo

package verbs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// A sysfsEntry is where the kernel lists an open device file.
type sysfsEntry struct {
	path string
	info fs.FileInfo // nil if there is none to be seen
}

func entryOf(fd int) (e sysfsEntry) {
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) == nil {
		e.path = fmt.Sprintf("/sys/dev/char/%d:%d", unix.Major(stat.Rdev), unix.Minor(stat.Rdev))
		e.info, _ = os.Stat(e.path)
	}
	return e
}

// Removed reports whether the kernel has begun to remove the device. Some drivers
// send no event for that: their removal waits until every process has closed it.
func (d *Device) Removed() bool {
	if d.entry.info == nil {
		return false
	}
	info, err := os.Stat(d.entry.path)
	return errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(info, d.entry.info)
}
