package main

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const pinion = "github.com/pinion-ps/pinion"

func checkout(t *testing.T) string {
	path, err := filepath.Abs("../..")
	require.NoError(t, err)
	return path
}

// TestInstallFromACommit is a user who has only the repository's URL, and the commit that is checked out here.
func TestInstallFromACommit(t *testing.T) {
	t.Parallel()
	repo := place{folder{path: checkout(t)}, t}.clone(t)
	require.Empty(t, repo.stalePins(), "\"go install\" at HEAD would not get the current code of these modules\ncommit your changes, and run: tools/release --pin")
	env, err := fetchFrom(t.Context(), repo.folder, pinion, t.TempDir())
	require.NoError(t, err)
	u, commit := user{repo: repo, env: env}, repo.must("git", "rev-parse", "HEAD")

	p := u.installPrograms(t, commit)
	assert.Contains(t, p.must("tools/demo"), "Both workers have the right sums.")
	worker := u.program(t, "worker.go", pinion+"/kv@"+commit, pinion+"/providers/all@"+commit)
	round(p, "[1 0.5]", worker.file("program"))
}

// unreleasedClone clones the checkout as it is now, committed or not, without any trace of its own releases.
func unreleasedClone(t *testing.T) place {
	snapshot := emptyPlace(t)
	snapshot.must("git", "init", "--quiet")
	snapshot.must("git", "--work-tree", checkout(t), "add", "--all")
	snapshot.must("git", "checkout-index", "--all")
	hashes := regexp.MustCompile(`(?m)^` + regexp.QuoteMeta(pinion) + `/.*\n`)
	for name := range strings.FieldsSeq(snapshot.must("git", "ls-files", "*go.sum")) {
		snapshot.write(name, hashes.ReplaceAllString(snapshot.read(name), ""))
	}
	snapshot.commit()
	return snapshot.clone(t)
}

// TestPinion releases a clone twice, so that its modules have different versions, and then is its user.
func TestPinion(t *testing.T) {
	t.Parallel()
	repo := unreleasedClone(t)
	layers, err := readWorkspace(repo.path)
	require.NoError(t, err)
	versions := map[string]string{}
	tags := func() (list []string) {
		for dir, version := range versions {
			list = append(list, dir+"/"+version)
		}
		return list
	}

	repo.must("tools/release")
	for _, m := range slices.Concat(layers...) {
		versions[m.dir] = "v0.1.0"
	}
	require.ElementsMatch(t, tags(), repo.newTags())

	repo.write("providers/all/added.go", "package all\n\nfunc Added() {}\n")
	repo.commit()
	repo.must("tools/release")
	require.Equal(t, []string{"apps/bench/v0.1.1", "apps/kvserver/v0.1.1", "providers/all/v0.2.0", "python/v0.1.1"}, repo.newTags())
	for _, tag := range repo.newTags() {
		versions[filepath.Dir(tag)] = filepath.Base(tag)
	}
	require.Empty(t, repo.must("git", "status", "--porcelain"))

	env, err := fetchFrom(t.Context(), repo.folder, pinion, t.TempDir())
	require.NoError(t, err)
	u := user{repo: repo, env: env, versions: versions}
	for name, test := range map[string]func(*testing.T){
		"go install": u.goInstall, "make dist": u.dist, "pip from git": u.pipFromGit, "core and mempool are light": u.light,
		"a break is refused": func(t *testing.T) {
			p := repo.clone(t)
			require.NoError(t, os.Remove(p.file("providers/all/added.go")))
			p.commit()
			before := p.state()
			_, err := p.run(t.Context(), "tools/release")
			assert.ErrorContains(t, err, "providers/all/v0.2.0 would break:\n  Added: removed")
			assert.Equal(t, before, p.state())
		},
		"the checkout still works": func(t *testing.T) {
			p := repo.clone(t)
			p.must("tools/tidy", "mempool", "providers/all")
			p.at("examples/provider").must("go", "list", "-deps", "-test", "./...")
			assert.Empty(t, p.must("git", "status", "--porcelain"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t)
		})
	}
}
