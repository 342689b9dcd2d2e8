package settings

import (
	"errors"
	"regexp"
	"strings"

	"github.com/dustin/go-humanize"
)

var sizeSyntax = regexp.MustCompile(`^(\d{1,30}(?:\.\d{1,30})?) *(?:([kmgtpe])(i|ib|b)?|b)?$`)

// ParseSize reads a number of bytes. 8m and 8MiB are binary, 8MB is decimal, and a
// bare number is bytes. Case does not matter, and 1.1k is rounded down.
// The error does not repeat the text.
func ParseSize(text string) (int64, error) {
	match := sizeSyntax.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if match == nil || match[2] == "" && strings.Contains(match[1], ".") {
		return 0, errors.New("write a size as 8MiB or 8m (binary), 8MB (decimal), or a whole number of bytes")
	}
	number, prefix, unit := match[1], match[2], match[3]
	if prefix != "" && unit == "" {
		unit = "ib" // humanize would take a bare prefix as decimal.
	}
	n, err := humanize.ParseBigBytes(number + prefix + unit)
	if err != nil {
		return 0, err
	}
	if !n.IsInt64() {
		return 0, errors.New("a size must be less than 8 EiB")
	}
	return n.Int64(), nil
}

// parsePinBudget takes 0 to mean that nothing may be pinned. In a kv.Config it means the default.
func parsePinBudget(text string) (int64, error) {
	n, err := ParseSize(text)
	return max(n, 1), err
}

func parsePoolLimit(text string) (int64, error) {
	n, err := ParseSize(text)
	if err == nil && n == 0 {
		err = errors.New("the pool needs some memory: leave the limit out to allow all of the machine's")
	}
	return n, err
}
