package trust

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

const name, contents = "pinion-provider-x", "a program"

var sum = fmt.Sprintf("%x", sha256.Sum256([]byte(contents)))

func write(t *testing.T, dir, name, text string) string {
	path := filepath.Join(dir, name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o700))
	return path
}

var spellings = []string{
	sum + "  " + name + "\n",
	sum + " *" + name,
	strings.ToUpper(sum) + "\t/opt/my plugins/" + name + " \r\n",
	"\uFEFF# plugins\r\r" + sum + "  ./" + name + "\r" + sum + "  " + name,
	"\xff\xfe" + strings.Join(strings.Split(sum+"  "+name+"\r\n", ""), "\x00") + "\x00", // UTF-16, as PowerShell writes it
	"SHA256 (" + name + ") = " + sum,
	"SHA256(" + name + ")= " + sum,
	"SHA2-256(" + name + ")= " + sum,
}

func TestChecksumsAsToolsAndEditorsWriteThem(t *testing.T) {
	dir := t.TempDir()
	plugin := write(t, dir, name, contents)
	for _, text := range spellings {
		checksums, err := ReadChecksums(write(t, dir, "sums", text))
		require.NoError(t, err, text)
		_, err = Check(plugin, checksums)
		assert.NoError(t, err, text)
	}
}

func TestAPluginNeedsItsOwnChecksum(t *testing.T) {
	dir := t.TempDir()
	checksums, err := ReadChecksums(write(t, dir, "sums", spellings[0]))
	require.NoError(t, err)
	_, err = Check(write(t, dir, "pinion-provider-y", contents), checksums)
	assert.ErrorIs(t, err, core.ErrRefused)
	assert.ErrorContains(t, err, "has no checksum for pinion-provider-y")
	_, err = Check(write(t, dir, name, contents+"!"), checksums)
	assert.ErrorIs(t, err, core.ErrRefused)
	assert.ErrorContains(t, err, "says "+sum)
}

func TestBadChecksumFiles(t *testing.T) {
	for text, want := range map[string]string{
		"\n" + sum[:32] + "  " + name: "line 2 is not a SHA-256 sum and a name",
		sum:                           "line 1 is not",
		sum + sum + "  " + name:       "line 1 is not",
		spellings[0] + strings.Repeat("0", 64) + "  old/" + name: `line 2 gives "pinion-provider-x" a second sum`,
		strings.Repeat("\n", maxChecksums+1):                     "larger than 1 MiB",
	} {
		_, err := ReadChecksums(write(t, t.TempDir(), "sums", text))
		assert.ErrorIs(t, err, core.ErrInvalid)
		assert.ErrorContains(t, err, want)
	}
	_, err := ReadChecksums(t.TempDir())
	assert.ErrorContains(t, err, "is a directory")
}

func FuzzChecksums(f *testing.F) {
	for _, text := range spellings {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		sums, err := parseSums(text)
		if err != nil {
			require.Regexp(t, `^line \d+ `, err)
		}
		for name, sum := range sums {
			require.Equal(t, filepath.Base(name), name)
			require.Regexp(t, `^[0-9a-f]{64}$`, sum)
		}
	})
}
