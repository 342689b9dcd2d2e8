package main

import (
	"context"
	"fmt"
	"io"
	"slices"

	gomodule "golang.org/x/mod/module"
)

// pin has every module require a version of each sibling that holds the sibling's current code. Without a tag,
// that is the pseudo-version of a commit. A go.mod cannot name the commit that holds it, and pinning a module
// changes it for those that require it, so each layer of modules takes a commit of its own.
func pin(ctx context.Context, clone scratch, out io.Writer) ([]string, error) {
	modules, versions := clone.modules(), map[string]string{}
	for _, layer := range clone.layers {
		for _, m := range layer {
			if err := clone.require(ctx, m, versions); err != nil {
				return nil, err
			}
		}
		const why = "\n\nOutside the workspace, Go builds a module with the versions that its go.mod names."
		if err := clone.commit(ctx, "Pin the siblings of "+folders(layer)+why); err != nil {
			return nil, err
		}
		for _, m := range layer {
			i := slices.IndexFunc(modules, func(user module) bool { return user.needs(m) })
			if i < 0 {
				continue
			}
			version, err := currentVersion(ctx, clone.folder, m, modules[i].requires[m.path])
			if err != nil {
				return nil, err
			}
			versions[m.path] = version
			fmt.Fprintf(out, "%-20s %s\n", m.dir, version)
		}
	}
	return nil, nil
}

// currentVersion returns pinned if that still holds m's code, and otherwise the version that Go gives m at HEAD.
func currentVersion(ctx context.Context, clone folder, m module, pinned string) (string, error) {
	if holdsCurrentCode(ctx, clone, m, pinned) {
		return pinned, nil
	}
	head, err := clone.run(ctx, "git", "rev-parse", "HEAD")
	if err != nil {
		return "", err
	}
	return clone.with("GOWORK=off").run(ctx, "go", "list", "-m", "-f", "{{.Version}}", m.path+"@"+head)
}

// holdsCurrentCode reports whether a version of m is in HEAD's history, and differs from HEAD in nothing but tests.
func holdsCurrentCode(ctx context.Context, repo folder, m module, version string) bool {
	commit, err := gomodule.PseudoVersionRev(version)
	if err != nil {
		commit = "refs/tags/" + m.dir + "/" + version
	}
	return repo.do(ctx, "git", "merge-base", "--is-ancestor", commit, "HEAD") == nil &&
		repo.do(ctx, "git", "diff", "--quiet", commit, "HEAD", "--", m.dir, ":!*_test.go", ":!*/testdata/*") == nil
}
