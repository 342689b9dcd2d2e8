package tensorfile

import (
	"errors"
	"fmt"
	"io/fs"
	"strconv"
	"syscall"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
)

const (
	copyAgain   = "copy or save the file again"
	awaitWriter = "try again when nothing is writing to it"
)

func invalid(format string, args ...any) *core.Error {
	return core.Errorf(core.ErrInvalid, format, args...)
}

// cutOff is the error for a file that ends before something that it announces.
func cutOff(what string, need, have int64) error {
	return invalid("the file is cut off: %s needs %s, and the file has only %s for it", what, amount(need), amount(have)).
		Fix(copyAgain)
}

// named puts the file's name before an error, which may be nil.
func named(verb, path string, err error) error {
	if err == nil {
		return nil
	}
	if path == "" {
		path = `""`
	}
	return fmt.Errorf("%s %s: %w", verb, path, err)
}

// bare drops the path from an error of package os, since it would repeat the
// file's name or show that of a temporary file.
func bare(err error) error {
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		return e.Err
	}
	return err
}

// outputError adds the remedy to an error of the operating system, which may be nil.
func outputError(err error) error {
	var remedy string
	switch {
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		remedy = "free some space, or write to another disk"
	case errors.Is(err, syscall.EFBIG):
		remedy = `raise the limit on a file's size ("ulimit -f"), or write to another disk`
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.EROFS):
		remedy = "choose a folder in which you may create and replace files"
	case errors.Is(err, fs.ErrNotExist):
		remedy = "create the folder first"
	default:
		return bare(err)
	}
	return fmt.Errorf("%w\n%s", bare(err), remedy)
}

// amount prints a size. It keeps the exact count, because the two sizes in one
// error often round alike.
func amount(n int64) string {
	if n < 1024 {
		return fmt.Sprintf("%d B", n)
	}
	return fmt.Sprintf("%s (%d bytes)", humanize.IBytes(uint64(n)), n)
}

// quote prints text from a file, which may hold anything and be of any length.
func quote(text string) string {
	const most = 256
	if len(text) > most {
		return strconv.Quote(text[:most]) + "..."
	}
	return strconv.Quote(text)
}
