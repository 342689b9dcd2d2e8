package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/mod/modfile"
)

// require has m require these versions of its siblings, by path. It then tidies and builds m as a user gets it,
// without the workspace.
func (s scratch) require(ctx context.Context, m module, versions map[string]string) error {
	const remedy = "run tools/tidy, and commit what it changes"
	alone := s.in(m.dir).with("GOWORK=off")
	edit := []string{"mod", "edit", "-fmt"}
	for path, version := range versions {
		if m.requires[path] != "" {
			edit = append(edit, "-require="+path+"@"+version)
		}
	}
	for _, args := range [][]string{edit, {"mod", "tidy"}, {"build", "-o", os.DevNull, "./..."}} {
		if err := alone.do(ctx, "go", args...); err != nil {
			return fmt.Errorf("%s does not build outside the workspace: %w\nmend that, or if a requirement is missing, %s", m.dir, err, remedy)
		}
	}
	tidied, err := readModule(s.path, m.dir)
	for _, sibling := range s.modules() {
		if tidied.needs(sibling) && !m.needs(sibling) {
			return fmt.Errorf("%s needs %s, but its go.mod does not say so, and the plan follows go.mod\n%s", m.dir, sibling.dir, remedy)
		}
	}
	return err
}

// commit commits the changes, if there are any, with a go.work that suits them.
func (s scratch) commit(ctx context.Context, message string) error {
	if status, err := s.run(ctx, "git", "status", "--porcelain"); err != nil || status == "" {
		return err
	}
	if err := s.replaceRequiredVersions(); err != nil {
		return err
	}
	// Loading the workspace checks it, and brings go.work.sum up to date.
	if err := s.do(ctx, "go", "list", "-deps", "-test", "work"); err != nil {
		return err
	}
	return errors.Join(s.do(ctx, "git", "add", "--all"), s.do(ctx, "git", "commit", "--quiet", "--message", message))
}

// replaceRequiredVersions has go.work replace every version at which a sibling is required by that sibling's folder.
// Go would otherwise fetch the go.mod of that version, which may not be published.
func (s scratch) replaceRequiredVersions() error {
	name := filepath.Join(s.path, "go.work")
	work, err := parse(name, modfile.ParseWork)
	if err != nil {
		return err
	}
	layers, err := readWorkspace(s.path)
	if err != nil {
		return err
	}
	modules, outdated := slices.Concat(layers...), slices.Clone(work.Replace)
	for _, sibling := range modules {
		for _, m := range modules {
			if version := m.requires[sibling.path]; version != "" {
				err = errors.Join(err, work.AddReplace(sibling.path, version, "./"+sibling.dir, ""))
				outdated = slices.DeleteFunc(outdated, func(r *modfile.Replace) bool { return r.Old.Path == sibling.path && r.Old.Version == version })
			}
		}
	}
	for _, r := range outdated {
		if slices.ContainsFunc(modules, func(m module) bool { return m.path == r.Old.Path }) {
			err = errors.Join(err, work.DropReplace(r.Old.Path, r.Old.Version))
		}
	}
	work.Cleanup()
	return errors.Join(err, os.WriteFile(name, modfile.Format(work.Syntax), 0o666))
}
