//go:build verbs || standin

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// hardware runs "make hardware" briefly, as the last words of a command if one is given.
// Its peer is reached by a shell's line in which $1 is the host and $2 the command. It returns the report.
func hardware(t *testing.T, under []string, rsh string, env ...string) string {
	dir := t.TempDir()
	report, words := filepath.Join(dir, "report.txt"), slices.Concat(under, []string{"../../tools/hardware"})
	require.NoError(t, os.WriteFile(filepath.Join(dir, "rsh"), []byte(rsh), 0o600))
	cmd := exec.CommandContext(t.Context(), words[0], append(words[1:], report)...)
	cmd.Env = slices.Concat(os.Environ(), env, []string{"QUICK=1", "LIMIT=300", "TMPDIR=" + dir, "BIN=" + os.Getenv("PINION_TEST_BIN"), "RSH=sh " + dir + "/rsh"})
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	t.Logf("%s", out)

	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, left, 2, "it leaves only the report, on either host")
	page, err := bench(t, "report --format table "+report)
	require.NoError(t, err)
	assert.Contains(t, page, "allreduce")
	text, err := os.ReadFile(report)
	require.NoError(t, err)
	assert.Regexp(t, `(?s)# == there kvserver doctor.*# == both allreduce.*# Everything passed`, string(text))
	assert.NotRegexp(t, `\b[0-9a-f]{32}\b`, string(text), "the token")
	return string(text)
}
