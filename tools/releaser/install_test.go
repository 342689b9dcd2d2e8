package main

import (
	"bufio"
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A user has only the URL of a released repository, or what "make dist" wrote.
type user struct {
	repo     place
	env      []string
	versions map[string]string // by folder
}

func (u user) home(t *testing.T) place {
	return emptyPlace(t, u.env...).at(".", "PINION_TOKEN=a secret", "PINION_JOIN_TIMEOUT=2m", "PIP_CONFIG_FILE="+os.DevNull, "PIP_FIND_LINKS=")
}

func testdata(t *testing.T, name string) string {
	path, err := filepath.Abs(filepath.Join("testdata", name))
	require.NoError(t, err)
	return path
}

// program makes a module of a file in testdata, and builds it. It gets the named modules, and the latest of any others.
func (u user) program(t *testing.T, source string, modules ...string) place {
	p := u.home(t).at(".", "CGO_ENABLED=1")
	p.must("cp", testdata(t, source), "main.go")
	p.must("go", "mod", "init", "example.com/program")
	for _, module := range modules {
		p.must("go", "get", module)
	}
	p.must("go", "mod", "tidy")
	p.must("go", "build")
	return p
}

func (u user) installPrograms(t *testing.T, version string) place {
	p := u.home(t)
	for _, app := range []string{"kvserver", "bench"} {
		p.at(".", "GOBIN="+p.file("bin")).must("go", "install", pinion+"/apps/"+app+"@"+version)
	}
	p.must("install", "-D", u.repo.file("tools/demo"), "tools/demo")
	return p
}

func (u user) goInstall(t *testing.T) {
	p := u.installPrograms(t, "latest")
	u.checkPrograms(p)

	worker := u.program(t, "worker.go")
	round(p, "[1 0.5]", worker.file("program"))

	// This program has all that the light one must lack, which shows that those checks can fail.
	assert.Len(t, heavyModules(worker), 2)
	assert.Contains(t, withCgo(worker, "."), "runtime/cgo")
}

func (u user) dist(t *testing.T) {
	maker := u.repo.clone(t)
	maker.must("ln", "-s", filepath.Join(checkout(t), ".cache"))
	maker.must("tools/dist")
	name := "pinion-" + u.versions["apps/kvserver"] + "-linux-" + runtime.GOARCH
	home := u.home(t)
	home.must("tar", "-xf", maker.file("dist/"+name+".tar.gz"))
	p := home.at(name)
	for _, file := range []string{"LICENSE", "README.md", "docs/kvserver.md", "deploy/kvserver.service"} {
		assert.Equal(t, maker.read(file), p.read(file))
	}
	u.checkPrograms(p)

	p.must("cc", maker.file("python/examples/sum.c"), "-Iinclude", "-Llib", "-Wl,-rpath,"+p.file("lib"), "-lpinion", "-o", "sum")
	round(p, "the mean runs from 0.5 to 65535.5", "./sum")

	u.checkPip(t, "--only-binary", "pinion", "--find-links", maker.file("dist"), "pinion")
	u.checkPip(t, maker.file("dist/pinion-"+strings.TrimPrefix(u.versions["python"], "v")+".tar.gz"))
}

func (u user) pipFromGit(t *testing.T) {
	u.checkPip(t, "git+file://"+u.repo.path+"@python/"+u.versions["python"]+"#subdirectory=python")
}

// checkPrograms runs the main job on p's bin/kvserver and bin/bench.
func (u user) checkPrograms(p place) {
	u.checkVersions(p)
	assert.Contains(p.t, p.must("tools/demo"), "Both workers have the right sums.")
}

func (u user) checkVersions(p place) {
	var reported struct {
		Modules []struct{ Path, Version string }
	}
	require.NoError(p.t, json.Unmarshal([]byte(p.must("bin/kvserver", "version", "--json")), &reported))
	var dirs []string
	for _, m := range reported.Modules {
		dir := strings.TrimPrefix(m.Path, pinion+"/")
		dirs = append(dirs, dir)
		assert.Equal(p.t, u.versions[dir], m.Version, dir)
	}
	assert.Subset(p.t, dirs, []string{"apps/kvserver", "core", "kv", "mempool", "providers/all", "providers/shm"})
}

// checkPip installs into a new virtual environment, and runs a job with nothing but what pip put there.
func (u user) checkPip(t *testing.T, what ...string) {
	p, tools := u.home(t), filepath.Join(checkout(t), ".cache/wheel")
	p.must(tools+"/bin/python", "-m", "venv", "--without-pip", ".")
	// There may be no package index, so pip and the build backend are borrowed from the tools for this one command.
	borrowing := p.at(".", "PYTHONPATH="+p.must(tools+"/bin/python", "-c", "import site; print(site.getsitepackages()[0])"))
	// With the wheel's own compiler flags, most packages are in Go's build cache already.
	borrowing.must(checkout(t)+"/tools/target", append([]string{p.must("uname", "-m"), "bin/python", "-m", "pip", "install", "--no-index", "--no-cache-dir", "--no-build-isolation"}, what...)...)

	installed := p.must("bin/python", "-c", "import importlib.metadata as m; print(m.version('pinion'))")
	assert.Equal(t, u.versions["python"], "v"+installed)
	u.checkVersions(p)
	round(p, "[1.0, 0.5]", "bin/python", testdata(t, "worker.py"))
}

// round runs two workers against p's bin/kvserver. Each gets the argument scheduler=ADDRESS.
func round(p place, want, worker string, args ...string) {
	server := p.command(p.t.Context(), "bin/kvserver", "serve", "--listen", "127.0.0.1:0", "--workers", "2")
	server.Stderr = p.t.Output()
	out, err := server.StdoutPipe()
	require.NoError(p.t, err)
	require.NoError(p.t, server.Start())
	defer func() {
		_ = server.Process.Kill()
		_ = server.Wait()
	}()
	address, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(p.t, err)

	args = append(args, "scheduler="+strings.TrimSpace(address))
	var workers sync.WaitGroup
	for range 2 {
		workers.Go(func() {
			got, err := p.run(p.t.Context(), worker, args...)
			assert.NoError(p.t, err)
			assert.Contains(p.t, got, want)
		})
	}
	workers.Wait()
}
