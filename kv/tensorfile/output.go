package tensorfile

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// An output is a temporary file that will take the place of its target. Where the
// file system allows, it has no name until then, so a killed process leaves nothing.
//
// Paths are joined here but never cleaned, because "link/.." is not ".".
type output struct {
	file   *os.File
	target string // "" for the null device
	temp   string // the file's own name, while it has one
}

// createOutput makes the temporary file, with room for size bytes.
func createOutput(path string, size int64) (*output, error) {
	if isNullDevice(path) {
		file, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
		return &output{file: file}, err
	}
	old, err := replaceable(path)
	if err != nil {
		return nil, err
	}
	o := &output{}
	if o.target, err = followLinks(path); err != nil {
		return nil, err
	}
	mode := fs.FileMode(0o666)
	if old != nil {
		mode = old.Mode().Perm()
	}
	if !o.openUnnamed(mode) {
		if err := o.openNamed(mode); err != nil {
			return nil, fmt.Errorf("create a file in %s: %w", folder(o.target), bare(err))
		}
	}
	if old != nil {
		// This gives back what the umask took. Some file systems have no modes to set.
		_ = o.file.Chmod(mode)
	}
	if err := o.reserve(size); err != nil {
		o.discard()
		return nil, err
	}
	return o, nil
}

// WriteFile writes any file whole or not at all, as a [Writer] does.
func WriteFile(path string, content []byte) error {
	o, err := createOutput(path, int64(len(content)))
	if err == nil {
		defer o.discard()
		if _, err = o.file.Write(content); err == nil {
			err = o.publish()
		}
	}
	return named("write", path, outputError(err))
}

func isNullDevice(path string) bool {
	var file, null unix.Stat_t
	return unix.Stat(path, &file) == nil && unix.Stat(os.DevNull, &null) == nil &&
		file.Mode&unix.S_IFMT == unix.S_IFCHR && file.Rdev == null.Rdev
}

// replaceable checks that path is a regular file, which it describes, or is absent.
func replaceable(path string) (fs.FileInfo, error) {
	info, err := os.Stat(path)
	switch {
	case path == "":
		return nil, invalid("the name is empty")
	case strings.HasSuffix(path, "/"), err == nil && info.IsDir():
		return nil, invalid("it is a directory").Fix("name a file in it")
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, invalid("it is %s, which cannot be written whole or not at all", special(info.Mode())).Fix("write to a regular file")
	}
	return info, nil
}

// followLinks gives the absolute path that a write to path would reach. Unlike
// filepath.EvalSymlinks, it also follows a link to a file that does not exist yet.
func followLinks(path string) (string, error) {
	const maxLinks = 40 // as in the kernel
	if !filepath.IsAbs(path) {
		dir, err := os.Getwd()
		if err != nil {
			return "", err
		}
		path = dir + "/" + path
	}
	for range maxLinks + 1 {
		next, err := os.Readlink(path)
		switch {
		case errors.Is(err, unix.EINVAL), errors.Is(err, fs.ErrNotExist):
			return path, nil
		case err != nil:
			return "", err
		case filepath.IsAbs(next):
			path = next
		default:
			path = folder(path) + next
		}
	}
	return "", unix.ELOOP
}

// folder gives path up to and including its last slash.
func folder(path string) string {
	dir, _ := filepath.Split(path)
	return dir
}

// openUnnamed reports false if the file system has no unnamed files, or if there
// is no /proc through which to name one later.
func (o *output) openUnnamed(mode fs.FileMode) bool {
	file, err := os.OpenFile(folder(o.target), os.O_RDWR|unix.O_TMPFILE, mode)
	if err != nil {
		return false
	}
	if _, err := os.Stat(procPath(file)); err != nil {
		_ = file.Close() // it is empty
		return false
	}
	o.file = file
	return true
}

func (o *output) openNamed(mode fs.FileMode) error {
	temp := o.tempName()
	file, err := os.OpenFile(temp, os.O_RDWR|os.O_CREATE|os.O_EXCL, mode)
	if err == nil {
		o.file, o.temp = file, temp
	}
	return err
}

// tempName leaves out the target's name, which may be as long as a name can be.
func (o *output) tempName() string { return folder(o.target) + ".pinion-" + rand.Text() + ".tmp" }

func procPath(file *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", file.Fd()) }

// reserve finds a full disk before the work that makes the tensors is done.
func (o *output) reserve(size int64) error {
	// A fallocate that cannot succeed first takes all the space there is, from
	// everyone. Some file systems report no sizes at all.
	var disk unix.Statfs_t
	if unix.Fstatfs(int(o.file.Fd()), &disk) == nil && disk.Blocks > 0 && disk.Bsize > 0 {
		if block := uint64(disk.Bsize); uint64(size)/block > disk.Bfree {
			return fmt.Errorf("the file takes %s, and its disk has %s free: %w", amount(size), amount(int64(disk.Bavail*block)), unix.ENOSPC)
		}
	}
	err := unix.Fallocate(int(o.file.Fd()), 0, 0, size)
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) || errors.Is(err, unix.EFBIG) {
		return fmt.Errorf("the file takes %s: %w", amount(size), err)
	}
	return nil // where space cannot be reserved, the writes report a full disk
}

// publish puts the file at its target. The caller still calls discard.
func (o *output) publish() error {
	if o.target == "" {
		return nil
	}
	if err := o.file.Sync(); err != nil {
		return err
	}
	if _, err := replaceable(o.target); err != nil {
		return err
	}
	if err := o.rename(); err != nil {
		return err
	}
	// The file is in place, and an error now would wrongly say that the old one is.
	// Not every folder can be opened or synced.
	if dir, err := os.Open(folder(o.target)); err == nil {
		_ = dir.Sync()
		_ = dir.Close()
	}
	return nil
}

func (o *output) rename() error {
	if o.temp == "" {
		// A link cannot replace a file. Only then does the output need a name of its own.
		if err := o.link(o.target); !errors.Is(err, fs.ErrExist) {
			return err
		}
		temp := o.tempName()
		if err := o.link(temp); err != nil {
			return err
		}
		o.temp = temp
	}
	if err := unix.Rename(o.temp, o.target); err != nil {
		return fmt.Errorf("move the finished file into place: %w", err)
	}
	o.temp = ""
	return nil
}

func (o *output) link(name string) error {
	return unix.Linkat(unix.AT_FDCWD, procPath(o.file), unix.AT_FDCWD, name, unix.AT_SYMLINK_FOLLOW)
}

// discard closes the file, and removes it unless it was published. Its bytes are
// either synced or unwanted, so errors are of no use.
func (o *output) discard() {
	_ = o.file.Close()
	if o.temp != "" {
		_ = os.Remove(o.temp)
	}
}
