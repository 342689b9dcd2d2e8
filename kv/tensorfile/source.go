package tensorfile

import (
	"errors"
	"io/fs"
	"os"
	"syscall"
)

// A source is a file whose header has been read. A model may have more shards than
// a process has descriptors, so the file is opened again whenever its turn comes.
type source struct {
	*layout
	path   string
	format Format
	info   fs.FileInfo
}

// load opens a file, and reads its header. The file stays open until the next is wanted.
func (r *Reader) load(path string) (s *source, err error) {
	s = &source{path: path}
	if s.info, err = r.openFile(path); err == nil {
		r.source = s
		s.format, s.layout, err = readLayout(r.file, s.info.Size())
	}
	return s, named("read", path, err)
}

// reopen makes sure that the open file is the one whose header s has.
func (r *Reader) reopen(s *source) error {
	if r.source == s {
		return nil
	}
	info, err := r.openFile(s.path)
	if err != nil {
		return err
	}
	if !os.SameFile(info, s.info) || info.Size() != s.info.Size() || !info.ModTime().Equal(s.info.ModTime()) {
		return invalid("the file has changed since its header was read").Fix(awaitWriter)
	}
	r.source = s
	return nil
}

func (r *Reader) openFile(path string) (fs.FileInfo, error) {
	if err := r.closeFile(); err != nil {
		return nil, err
	}
	// Without O_NONBLOCK, opening a FIFO waits for a writer.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, bare(err)
	}
	r.file = file
	info, err := file.Stat()
	switch {
	case err != nil:
		return nil, bare(err)
	case info.IsDir():
		return nil, invalid("it is a directory").Fix("name the files in it")
	case !info.Mode().IsRegular():
		return nil, invalid("it is %s, and tensors are read out of order", special(info.Mode())).Fix("save the data to a regular file first")
	}
	return info, nil
}

func (r *Reader) closeFile() (err error) {
	if r.file != nil {
		err = bare(r.file.Close())
	}
	r.source, r.file = nil, nil
	return err
}

// special names the kind of a file that is neither regular nor a directory.
func special(mode fs.FileMode) string {
	switch {
	case mode&fs.ModeNamedPipe != 0:
		return "a pipe"
	case mode&fs.ModeSocket != 0:
		return "a socket"
	}
	return "a device"
}

func absent(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
}
