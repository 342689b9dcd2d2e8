package trust

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/textfile"
)

// maxChecksums limits the file.
const maxChecksums = 1 << 20

const checksumRemedy = "write the file with: sha256sum pinion-provider-*"

// Checksums are those that plugins must have, by the name of their file.
type Checksums struct {
	file string
	sums map[string]string
}

// ReadChecksums reads what sha256sum printed.
func ReadChecksums(file string) (*Checksums, error) {
	sums, err := readSums(file)
	if err != nil {
		return nil, core.Errorf(core.ErrInvalid, "read the plugins' checksums from %q: %w", file, err).Fix(checksumRemedy)
	}
	return &Checksums{file, sums}, nil
}

func readSums(file string) (map[string]string, error) {
	text, err := textfile.Read(file, maxChecksums)
	if err == nil && len(text) > maxChecksums {
		err = errors.New("it is larger than 1 MiB")
	}
	if err != nil {
		return nil, err
	}
	return parseSums(string(text))
}

var (
	plainLine  = regexp.MustCompile(`^(?P<sum>[[:xdigit:]]{64})\s+\*?(?P<name>.+)$`)
	taggedLine = regexp.MustCompile(`^SHA(?:2-)?256 ?\((?P<name>.+)\) ?= (?P<sum>[[:xdigit:]]{64})$`)
)

func parseSums(text string) (map[string]string, error) {
	sums := map[string]string{}
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text)
	for i, line := range strings.Split(text, "\n") {
		if line = strings.TrimSpace(line); line == "" || line[0] == '#' {
			continue
		}
		form := plainLine
		if strings.HasPrefix(line, "SHA") {
			form = taggedLine
		}
		match := form.FindStringSubmatch(line)
		if match == nil {
			return nil, fmt.Errorf("line %d is not a SHA-256 sum and a name", i+1)
		}
		name, sum := filepath.Base(match[form.SubexpIndex("name")]), strings.ToLower(match[form.SubexpIndex("sum")])
		if earlier := sums[name]; earlier != "" && earlier != sum {
			return nil, fmt.Errorf("line %d gives %q a second sum", i+1, name)
		}
		sums[name] = sum
	}
	return sums, nil
}

func (c *Checksums) check(name, program string) error {
	if c.sums[name] == "" {
		return core.Errorf(core.ErrRefused, "%q has no checksum for %s", c.file, name).Fix("if you trust it, " + checksumRemedy)
	}
	f, err := os.Open(program)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	hash := sha256.New()
	if _, err = io.Copy(hash, f); err != nil {
		return err
	}
	if got := hex.EncodeToString(hash.Sum(nil)); got != c.sums[name] {
		return core.Errorf(core.ErrRefused, "its SHA-256 is %s, and %q says %s", got, c.file, c.sums[name]).
			Fix("install it again, or if you meant to change it, " + checksumRemedy)
	}
	return nil
}
