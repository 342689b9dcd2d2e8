// Package textfile decodes the text files that users write, such as settings, tokens and lists of checksums.
package textfile

import (
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// NewReader returns r's text without its byte order mark, converted to UTF-8 if the mark says UTF-16.
// Text with no mark is passed on unchanged.
func NewReader(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// Read decodes a file as [NewReader] does. It stops one byte past limit, so a longer result means that the file is too long.
func Read(path string, limit int64) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	return io.ReadAll(io.LimitReader(NewReader(f), limit+1))
}
