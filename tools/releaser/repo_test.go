package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// A place is a folder whose commands must succeed.
type place struct {
	folder
	t *testing.T
}

func emptyPlace(t *testing.T, env ...string) place {
	return place{folder{path: t.TempDir()}.with(plainGit("Tester", "tester@example.com")...).with("GOWORK=").with(env...), t}
}

func (p place) must(name string, args ...string) string {
	p.t.Helper()
	out, err := p.run(p.t.Context(), name, args...)
	require.NoError(p.t, err, out)
	return out
}

func (p place) at(dir string, env ...string) place { return place{p.in(dir).with(env...), p.t} }

func (p place) file(name string) string { return filepath.Join(p.path, name) }

func (p place) read(name string) string {
	p.t.Helper()
	text, err := os.ReadFile(p.file(name))
	require.NoError(p.t, err)
	return string(text)
}

func (p place) write(name, text string) {
	p.t.Helper()
	require.NoError(p.t, os.MkdirAll(filepath.Dir(p.file(name)), 0o777))
	require.NoError(p.t, os.WriteFile(p.file(name), []byte(text), 0o666))
}

func (p place) edit(name, from, to string) {
	p.t.Helper()
	text := p.read(name)
	require.Contains(p.t, text, from)
	p.write(name, strings.Replace(text, from, to, 1))
}

func (p place) commit() {
	p.t.Helper()
	p.must("git", "add", "--all")
	p.must("git", "commit", "--quiet", "--message", "Change")
}

func (p place) clone(t *testing.T) place {
	clone := emptyPlace(t)
	clone.must("git", "clone", "--quiet", "file://"+p.path, ".")
	return clone
}

// state is all that a refusal or a dry run must leave alone.
func (p place) state() string {
	return p.must("git", "show-ref", "--head") + p.must("git", "status", "--porcelain")
}

func (p place) newTags() []string {
	return strings.Fields(p.must("git", "tag", "--points-at", "HEAD"))
}
