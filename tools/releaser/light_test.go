package main

import (
	"debug/elf"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var heavy = regexp.MustCompile(`(?m)^(google\.golang\.org/grpc|github\.com/NVIDIA/go-nvml)\b`)

func heavyModules(p place) []string {
	names := heavy.FindAllString(p.must("go", "list", "-m", "all"), -1)
	return slices.Compact(names)
}

func withCgo(p place, args ...string) []string {
	return strings.Fields(p.must("go", append([]string{"list", "-deps", "-f", "{{if .CgoFiles}}{{.ImportPath}}{{end}}"}, args...)...))
}

// light builds with cgo enabled, because turning it off would hide whatever uses it.
func (u user) light(t *testing.T) {
	p := u.program(t, "pool.go")
	assert.Equal(t, "allocated", p.must("./program"))
	assert.Empty(t, heavyModules(p))
	assert.NotRegexp(t, heavy, p.must("go", "list", "-deps"))
	assert.Empty(t, withCgo(p, "."))

	program, err := elf.Open(p.file("program"))
	require.NoError(t, err)
	defer program.Close()
	assert.Nil(t, program.Section(".interp"), "the program is linked dynamically")

	p.must("go", "get", pinion+"/core/...", pinion+"/mempool/...")
	// Packages that open connections import net, which uses the C library's resolver unless the tag is given.
	assert.Empty(t, withCgo(p, "-tags", "netgo", pinion+"/core/...", pinion+"/mempool/..."))
}
