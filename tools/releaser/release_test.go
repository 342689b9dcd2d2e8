package main

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// toy makes a small repository: app requires lib, which requires base. go.work lists them in the wrong order.
func toy(t *testing.T) place {
	p := emptyPlace(t)
	const prefix, language = "github.com/pinion-ps/toy/", "\ngo 1.26.0\n"
	for name, text := range map[string]string{
		"go.work":     language + "use (\n./app\n./lib\n./base\n./lone\n)\nreplace (\n" + prefix + "base v0.1.0 => ./base\n" + prefix + "lib v0.1.0 => ./lib\n)\n",
		"lone/go.mod": "module " + prefix + "lone" + language,
		"lone/a.go":   "package lone\n",
		"base/go.mod": "module " + prefix + "base" + language,
		"base/a.go":   "package base\nimport \"" + prefix + "base/internal/hidden\"\ntype Stat = hidden.Stat\ntype Sender interface{ Send() }\nfunc Size() int { return 1 }\n",

		"base/internal/hidden/a.go": "package hidden\ntype Stat struct{ Parts []Part }\ntype Part struct{ Bytes int }\nfunc (*Part) Done() {}\ntype Private struct{ Field int }\n",
		"base/extra/a.go":           "package extra\nconst N = 1\n",

		"lib/go.mod":         "module " + prefix + "lib" + language + "require " + prefix + "base v0.1.0\n",
		"lib/a.go":           "package lib\nimport \"" + prefix + "base\"\nfunc Size() int { return base.Size() }\n",
		"app/go.mod":         "module " + prefix + "app" + language + "require " + prefix + "lib v0.1.0\nrequire " + prefix + "base v0.1.0 // indirect\n",
		"app/a.go":           "package main\nimport \"fmt\"\nimport \"" + prefix + "lib\"\nfunc main() { fmt.Print(lib.Size()) }\n",
		"app/pyproject.toml": "[project]\nversion = \"0.0.0\"\n",
	} {
		p.write(name, text)
	}
	p.must("git", "init", "--quiet")
	p.commit()
	return p
}

func (p place) release() []string {
	p.t.Helper()
	require.NoError(p.t, apply(p.t.Context(), p.folder, release, false, io.Discard))
	require.Empty(p.t, p.must("git", "status", "--porcelain"))
	return p.newTags()
}

func TestVersionsFollowWhatChanged(t *testing.T) {
	t.Parallel()
	p := toy(t)
	p.must("git", "checkout", "--quiet", "--detach")
	before := p.state()
	var out strings.Builder
	require.NoError(t, apply(t.Context(), p.folder, release, true, &out))
	assert.Regexp(t, `(?s)^base/v0.1.0 .*\nlone/v0.1.0 .*\nlib/v0.1.0 .*\napp/v0.1.0 `, out.String())
	require.Equal(t, before, p.state(), "after a dry run")

	assert.Equal(t, []string{"app/v0.1.0", "base/v0.1.0", "lib/v0.1.0", "lone/v0.1.0"}, p.release())
	before = p.state()
	p.release()
	assert.Equal(t, before, p.state(), "with nothing to release")

	p.edit("base/internal/hidden/a.go", "Field int", "Other string")
	p.commit()
	assert.Equal(t, []string{"app/v0.1.1", "base/v0.1.1", "lib/v0.1.1"}, p.release())

	p.write("lib/b.go", "package lib\nfunc More() {}\n")
	p.commit()
	assert.Equal(t, []string{"app/v0.1.2", "lib/v0.2.0"}, p.release())
	assert.Contains(t, p.read("app/go.mod"), "toy/lib v0.2.0")
	assert.Contains(t, p.read("app/go.sum"), "toy/lib v0.2.0 h1:")
	assert.Contains(t, p.read("app/pyproject.toml"), `version = "0.1.2"`)
	p.at(".", "GOPROXY=off").must("go", "vet", "work")

	for _, dir := range []string{".", "cache/download"} {
		assert.NoDirExists(t, filepath.Join(p.must("go", "env", "GOMODCACHE"), dir, "github.com/pinion-ps/toy"))
	}
}

func TestRefusalsChangeNothing(t *testing.T) {
	t.Parallel()
	released := toy(t)
	released.release()
	edit := func(name, from, to string) func(place) {
		return func(p place) { p.edit(name, from, to); p.commit() }
	}
	for want, change := range map[string]func(place){
		"Sender.Send: removed":  edit("base/a.go", "Send()", "Post()"),
		"Sender.Flush: added":   edit("base/a.go", "Send()", "Send(); Flush()"),
		"Part.Bytes: changed":   edit("base/internal/hidden/a.go", "Bytes int", "Bytes int64"),
		"(*Part).Done: removed": edit("base/internal/hidden/a.go", "Done", "End"),
		"base/extra: removed":   func(p place) { p.must("git", "rm", "-r", "base/extra"); p.commit() },
		"read the API of lib":   edit("lib/a.go", "base.Size()", "base.Missing()"),
		"lib/go.mod replaces":   edit("lib/go.mod", "require", "replace example.com/x => ../x\nrequire"),
		"hold a cycle":          edit("base/go.mod", "go 1.26.0", "go 1.26.0\nrequire github.com/pinion-ps/toy/lib v0.1.0"),
		"does not end in /lone": edit("lone/go.mod", "toy/lone", "toy/other"),
		"lone needs base":       edit("lone/a.go", "lone\n", "lone\nimport _ \"github.com/pinion-ps/toy/base\"\n"),
		"has 0 lines like":      edit("app/pyproject.toml", "version", "name"),
		"are not committed":     func(p place) { p.write("lib/new.go", "package lib\n") },
		"lacks the tag":         func(p place) { p.must("git", "tag", "--delete", "base/v0.1.0") },
		"is not in the history": func(p place) { p.must("git", "checkout", "--quiet", "HEAD^") },
		"git tag --annotate": func(p place) {
			edit("lib/a.go", "return", "return 1 +")(p)
			require.NoError(p.t, os.MkdirAll(p.file(".git/refs/tags/app/v0.1.1.lock"), 0o777))
		},
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			p := released.clone(t)
			change(p)
			before := p.state()
			assert.ErrorContains(t, apply(t.Context(), p.folder, release, false, io.Discard), want)
			assert.Equal(t, before, p.state())
		})
	}
}
