package main

import (
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// stalePins lists the siblings that some module requires at a version without their current code.
func (p place) stalePins() (stale []string) {
	layers, err := readWorkspace(p.path)
	require.NoError(p.t, err)
	modules := slices.Concat(layers...)
	for _, sibling := range modules {
		if slices.ContainsFunc(modules, func(m module) bool {
			return m.needs(sibling) && !holdsCurrentCode(p.t.Context(), p.folder, sibling, m.requires[sibling.path])
		}) {
			stale = append(stale, sibling.dir)
		}
	}
	return stale
}

func TestPinsFollowTheCode(t *testing.T) {
	t.Parallel()
	p := toy(t)
	pinAndRun := func() string {
		require.NoError(t, apply(t.Context(), p.folder, pin, false, io.Discard))
		require.Empty(t, p.stalePins())
		require.Empty(t, p.must("git", "status", "--porcelain"))
		p.at(".", "GOPROXY=off").must("go", "vet", "work")
		env, err := fetchFrom(t.Context(), p.folder, "github.com/pinion-ps/toy", t.TempDir())
		require.NoError(t, err)
		return emptyPlace(t, env...).must("go", "run", "github.com/pinion-ps/toy/app@"+p.must("git", "rev-parse", "HEAD"))
	}
	require.Equal(t, []string{"base", "lib"}, p.stalePins())
	assert.Equal(t, "1", pinAndRun())
	assert.Empty(t, p.must("git", "tag"))

	p.write("base/a_test.go", "package base\n")
	p.commit()
	before := p.state()
	pinAndRun()
	assert.Equal(t, before, p.state(), "after a change to tests alone")

	p.edit("base/a.go", "return 1", "return 2")
	p.commit()
	require.Equal(t, []string{"base"}, p.stalePins())
	assert.Equal(t, "2", pinAndRun())

	rewritten := p.clone(t)
	rewritten.must("git", "checkout", "--quiet", "--orphan", "rewritten")
	rewritten.commit()
	assert.Equal(t, []string{"base", "lib"}, rewritten.stalePins(), "with the same files and another history")

	// A release replaces pins by tags, and a later pin replaces only the tags that are behind.
	assert.Equal(t, []string{"app/v0.1.0", "base/v0.1.0", "lib/v0.1.0", "lone/v0.1.0"}, p.release())
	assert.NotContains(t, p.read("app/go.mod")+p.read("go.work"), "v0.0.0-")
	p.edit("lib/a.go", "return", "return 1 +")
	p.commit()
	assert.Equal(t, "3", pinAndRun())
	assert.Contains(t, p.read("app/go.mod"), "toy/base v0.1.0 ")
	assert.Equal(t, []string{"app/v0.1.1", "lib/v0.1.1"}, p.release())
}
