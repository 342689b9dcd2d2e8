package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// release tags the modules that changed since their last tags, and those that require them.
func release(ctx context.Context, clone scratch, out io.Writer) (tags []string, err error) {
	steps, err := plan(ctx, clone.folder, clone.head, clone.modules())
	if err != nil {
		return nil, err
	}
	versions := map[string]string{}
	for _, s := range steps {
		versions[s.path] = s.version
	}
	steps = slices.DeleteFunc(steps, func(s step) bool { return s.reason == "" })
	if len(steps) == 0 {
		fmt.Fprintln(out, "No module has changed since its last tag.")
		return nil, nil
	}
	for _, s := range steps {
		if err := refuseReleased(clone, s); err != nil {
			return nil, err
		}
		tags = append(tags, s.tag())
		fmt.Fprintf(out, "%-28s %s\n", s.tag(), s.reason)
	}
	// A go.sum holds the hashes of the siblings' tags, so the modules are tagged one at a time.
	for _, s := range steps {
		if err := releaseModule(ctx, clone, s, versions); err != nil {
			return nil, err
		}
	}
	// Go hashes a module's files and not its commit, so the hashes stay true when those commits become one.
	if err := clone.do(ctx, "git", "reset", "--soft", clone.head); err != nil {
		return nil, err
	}
	subject := fmt.Sprintf("Release %d modules", len(tags))
	if len(tags) == 1 {
		subject = "Release " + tags[0]
	}
	return tags, clone.do(ctx, "git", "commit", "--quiet", "--allow-empty", "-m", subject, "-m", strings.Join(tags, "\n"))
}

func releaseModule(ctx context.Context, clone scratch, s step, versions map[string]string) error {
	if err := setWheelVersion(filepath.Join(clone.path, s.dir, "pyproject.toml"), s); err != nil {
		return err
	}
	if err := clone.require(ctx, s.module, versions); err != nil {
		return err
	}
	if err := clone.commit(ctx, "Rehearse "+s.tag()); err != nil {
		return err
	}
	return clone.do(ctx, "git", "tag", s.tag())
}

// refuseReleased keeps a clone that lacks tags from giving a version a second content.
func refuseReleased(clone scratch, s step) error {
	for _, m := range clone.modules() {
		sums, err := os.ReadFile(filepath.Join(clone.path, m.dir, "go.sum"))
		if err != nil && !os.IsNotExist(err) {
			return err
		}
		if strings.Contains(string(sums), s.path+" "+s.version+"/go.mod") {
			return fmt.Errorf("%s/go.sum shows that %s was released, but this repository lacks the tag\nrun \"git fetch --tags\"", m.dir, s.tag())
		}
	}
	return nil
}

var wheelVersion = regexp.MustCompile(`(?m)^version = ".*"$`)

func setWheelVersion(name string, s step) error {
	text, err := os.ReadFile(name)
	if os.IsNotExist(err) {
		return nil
	} else if err != nil {
		return err
	}
	if n := len(wheelVersion.FindAll(text, -1)); n != 1 {
		return fmt.Errorf("%s/pyproject.toml has %d lines like version = \"0.1.0\"\ngive it one, for the wheel to follow the tag", s.dir, n)
	}
	return os.WriteFile(name, wheelVersion.ReplaceAll(text, fmt.Appendf(nil, "version = %q", strings.TrimPrefix(s.version, "v"))), 0o666)
}
