//go:build cgo

package verbs

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// openEntry opens one of the sysfs files of an open device file. It gives -1 if there is none to be seen.
func openEntry(device int) int {
	var stat unix.Stat_t
	if unix.Fstat(device, &stat) != nil {
		return -1
	}
	fd, _ := unix.Open(fmt.Sprintf("/sys/dev/char/%d:%d/dev", unix.Major(stat.Rdev), unix.Minor(stat.Rdev)), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	return fd
}

// Removed reports whether the kernel has begun to remove the device. Some drivers
// send no event for that: their removal waits until every process has closed it.
func (d *Device) Removed() bool {
	_, err := unix.Pread(d.entry, d.entryText[:], 0)
	return errors.Is(err, unix.ENODEV)
}
