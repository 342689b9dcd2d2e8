package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// A scratch is a clone of the repository in which changes are rehearsed. Go commands that run in it take the
// repository's modules from it, so nothing needs to be published first.
type scratch struct {
	folder
	head   string // the commit that was cloned
	layers [][]module
}

func (s scratch) modules() []module { return slices.Concat(s.layers...) }

// newScratch clones repo into dir. It refuses a repository with uncommitted changes.
func newScratch(ctx context.Context, repo folder, dir string) (s scratch, err error) {
	status, err := repo.run(ctx, "git", "status", "--porcelain", "--untracked-files=normal")
	if err != nil {
		return s, err
	}
	if status != "" {
		return s, fmt.Errorf("these changes are not committed, so no version would hold them:\n%s\ncommit or remove them", status)
	}
	if s.head, err = repo.run(ctx, "git", "rev-parse", "HEAD"); err != nil {
		return s, err
	}
	if s.layers, err = readWorkspace(repo.path); err != nil {
		return s, err
	}
	author, err := repo.run(ctx, "git", "var", "GIT_AUTHOR_IDENT") // NAME <EMAIL> TIME
	if err != nil {
		return s, err
	}
	name, rest, _ := strings.Cut(author, " <")
	email, _, _ := strings.Cut(rest, ">")
	s.folder = folder{filepath.Join(dir, "clone"), repo.env}.with(plainGit(name, email)...).with("GOWORK=")
	if err := repo.do(ctx, "git", "clone", "--quiet", "--no-checkout", "--template=", ".", s.path); err != nil {
		return s, err
	}
	if err := s.do(ctx, "git", "checkout", "--quiet", "-B", "release", s.head); err != nil {
		return s, err
	}
	env, err := fetchFrom(ctx, s.folder, s.layers[0][0].repository(), filepath.Join(dir, "modules"))
	s.folder = s.with(env...)
	return s, err
}

// plainGit gives the variables that keep the user's hooks, signing and line endings out of a rehearsal.
func plainGit(name, email string) []string {
	return []string{
		"GIT_CONFIG_GLOBAL=" + os.DevNull, "GIT_CONFIG_NOSYSTEM=1",
		"GIT_AUTHOR_NAME=" + name, "GIT_AUTHOR_EMAIL=" + email, "GIT_COMMITTER_NAME=" + name, "GIT_COMMITTER_EMAIL=" + email,
	}
}

// fetchFrom gives the variables with which Go fetches the repository's modules from clone, into a new module cache.
// The user's own cache would remember a version for ever, even one that is never published.
func fetchFrom(ctx context.Context, clone folder, repository, cache string) ([]string, error) {
	settings := map[string]string{}
	for _, name := range []string{"GOMODCACHE", "GONOPROXY", "GONOSUMDB"} {
		value, err := clone.with("GOWORK=off").run(ctx, "go", "env", name)
		if err != nil {
			return nil, err
		}
		settings[name] = value
	}
	for _, dir := range []string{".", "cache/download"} {
		if err := linkAllBut(filepath.Join(settings["GOMODCACHE"], dir), filepath.Join(cache, dir), repository); err != nil {
			return nil, err
		}
	}
	return []string{
		"GOMODCACHE=" + cache,
		"GONOPROXY=" + repository + "," + settings["GONOPROXY"],
		"GONOSUMDB=" + repository + "," + settings["GONOSUMDB"],
		// With -trimpath, what was compiled in another folder is found in the build cache.
		"GOFLAGS=-modcacherw -trimpath -buildvcs=false",
		// Go would index every module again for each new path.
		"GODEBUG=goindex=0",
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + clone.path + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + repository,
	}, nil
}

// linkAllBut mirrors a module cache without the repository, so that other modules are not fetched and unpacked again.
func linkAllBut(from, to, repository string) error {
	if err := os.MkdirAll(to, 0o777); err != nil {
		return err
	}
	entries, err := os.ReadDir(from)
	if err != nil && !os.IsNotExist(err) {
		return err
	}
	first, rest, more := strings.Cut(repository, "/")
	for _, e := range entries {
		if name, _, _ := strings.Cut(e.Name(), "@"); name != first && name != "cache" {
			if err := os.Symlink(filepath.Join(from, e.Name()), filepath.Join(to, e.Name())); err != nil {
				return err
			}
		}
	}
	if !more {
		return nil
	}
	return linkAllBut(filepath.Join(from, first), filepath.Join(to, first), rest)
}
