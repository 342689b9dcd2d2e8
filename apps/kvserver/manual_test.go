package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTroubleshootingQuotesRealMessages(t *testing.T) {
	const root = "../.."
	var source strings.Builder
	for _, dir := range []string{"apps", "core", "kv", "mempool", "providers"} {
		require.NoError(t, filepath.WalkDir(filepath.Join(root, dir), func(path string, _ fs.DirEntry, err error) error {
			if err == nil && strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go") {
				var text []byte
				text, err = os.ReadFile(path)
				source.Write(text)
			}
			return err
		}))
	}
	page, err := os.ReadFile(filepath.Join(root, "docs/troubleshooting.md"))
	require.NoError(t, err)
	rows := regexp.MustCompile("(?m)^\\| `(.*?)` \\| ").FindAllSubmatch(page, -1)
	require.NotEmpty(t, rows)
	for _, row := range rows {
		for message := range strings.SplitSeq(string(row[1]), "`, `") {
			pattern := strings.ReplaceAll(regexp.QuoteMeta(message), "…", "%.*")
			assert.True(t, regexp.MustCompile(pattern).MatchString(source.String()), "nothing prints %q", message)
		}
	}
}
