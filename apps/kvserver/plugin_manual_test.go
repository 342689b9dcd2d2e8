package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// checkedIn joins the files that match patterns, which start at the top of the repository.
func checkedIn(t *testing.T, patterns ...string) (text string) {
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(filepath.Join("../..", pattern))
		require.NotEmpty(t, paths, pattern)
		for _, path := range paths {
			contents, err := os.ReadFile(path)
			require.NoError(t, err)
			text += string(contents)
		}
	}
	return text
}

// captures returns the pattern's group for each match, of which there must be some.
func captures(t *testing.T, pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	require.NotEmpty(t, found, pattern)
	return found
}

func TestTheManualQuotesTheExampleProvider(t *testing.T) {
	source := checkedIn(t, "examples/provider/*.go", "examples/provider/cmd/*/*.go")
	for _, excerpt := range captures(t, "(?s)```go\n(.*?)```", checkedIn(t, "docs/write-a-provider.md")) {
		assert.True(t, strings.Contains(source, excerpt), "the example does not have:\n%s", excerpt)
	}
}

func TestTheManualHasTheWholeTransport(t *testing.T) {
	page := checkedIn(t, "docs/internals/transport.md")
	has := func(format string, args ...any) {
		want := fmt.Sprintf(format, args...)
		assert.True(t, strings.Contains(page, want), "docs/internals/transport.md lacks %q", want)
	}
	version := func(file string) string { return captures(t, `const Version = (\d+)`, checkedIn(t, file))[0] }
	has("The wire protocol has version %s,", version("core/fabric/internal/handshake/auth.go"))
	has("a version of its own, which is %s.", version("providers/plugin/internal/protocol/protocol.go"))
	for _, file := range []string{"core/fabric/internal/channel/frame.go", "providers/plugin/internal/child/framed.go"} {
		kinds := captures(t, `(?s)const \((\n.*?)\t(?:kinds|frameKinds)\n`, checkedIn(t, file))[0]
		for i, kind := range captures(t, `(?m)^\t(?:frame)?(\w+)`, kinds) {
			has("| %d | `%s` |", i+1, kind)
		}
	}
	for _, step := range captures(t, `step = "(\w+)"`, checkedIn(t, "core/fabric/internal/handshake/bootstrap.go")) {
		has("| `%s` |", step)
	}
	for _, method := range captures(t, `(?m)^\t(\w+) +Method\[`, checkedIn(t, "providers/plugin/internal/protocol/protocol.go")) {
		has("`%s`", method)
	}
}
