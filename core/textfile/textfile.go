// Package textfile decodes the text files that users write, such as settings, tokens and lists of checksums.
package textfile

import (
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// NewReader returns r's text without its byte order mark, converted to UTF-8 if the mark says UTF-16.
// Text with no mark is passed on unchanged.
func NewReader(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}
