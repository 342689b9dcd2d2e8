package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/exp/apidiff"
	"golang.org/x/mod/semver"
)

const firstVersion = "v0.1.0"

// A step gives a module's version after the release. If the reason is empty, that is the version it already has.
type step struct {
	module
	version, reason string
}

func (s step) tag() string { return s.dir + "/" + s.version }

// plan gives a step for each module, in their order. It reports the breaks of all at once.
func plan(ctx context.Context, clone folder, head string, modules []module) ([]step, error) {
	var steps []step
	var refusals []error
	for _, m := range modules {
		s, err := planModule(ctx, clone, head, m, steps)
		steps, refusals = append(steps, s), append(refusals, err)
	}
	return steps, errors.Join(refusals...)
}

func planModule(ctx context.Context, clone folder, head string, m module, earlier []step) (step, error) {
	last, err := lastVersion(ctx, clone, m)
	if err != nil || last == "" {
		return step{m, firstVersion, "its first release"}, err
	}
	tag := m.dir + "/" + last
	if _, err := clone.run(ctx, "git", "merge-base", "--is-ancestor", "refs/tags/"+tag, head); err != nil {
		return step{}, fmt.Errorf("%s is not in the history of this commit, so a release could undo it\nmerge that tag, or in a shallow clone run \"git fetch --unshallow\"", tag)
	}
	changed, err := clone.run(ctx, "git", "diff", "--name-only", "refs/tags/"+tag, head, "--", m.dir)
	if err != nil {
		return step{}, err
	}
	if changed == "" {
		// "go install" takes a fix in a library only once the program's go.mod asks for it.
		if i := slices.IndexFunc(earlier, func(s step) bool { return s.reason != "" && m.needs(s.module) }); i >= 0 {
			return step{m, next(last, false), "follows " + earlier[i].dir}, nil
		}
		return step{m, last, ""}, nil
	}

	changes, err := apiChanges(ctx, clone, m, "refs/tags/"+tag, head)
	if err != nil {
		return step{}, err
	}
	if err := refuseBreaks(tag, changes); err != nil {
		return step{}, err
	}
	if len(changes) > 0 {
		return step{m, next(last, true), "adds to the API of " + last}, nil
	}
	return step{m, next(last, false), "changed, with the API of " + last}, nil
}

func refuseBreaks(tag string, changes []apidiff.Change) error {
	var breaks strings.Builder
	for _, c := range changes {
		if !c.Compatible {
			fmt.Fprintf(&breaks, "  %s\n", c.Message)
		}
	}
	if breaks.Len() == 0 {
		return nil
	}
	return fmt.Errorf("programs written against %s would break:\n%skeep what was released, and add the new form under another name", tag, &breaks)
}

// lastVersion is "" for a module that was never released. Pre-releases promise nothing, and do not count.
func lastVersion(ctx context.Context, clone folder, m module) (last string, err error) {
	tags, err := clone.run(ctx, "git", "tag", "--list", m.dir+"/v*")
	for tag := range strings.FieldsSeq(tags) {
		v := strings.TrimPrefix(tag, m.dir+"/")
		if v == semver.Canonical(v) && semver.Prerelease(v) == "" && semver.Compare(v, last) > 0 {
			last = v
		}
	}
	return last, err
}

func next(version string, adds bool) string {
	var major, minor, patch int
	_, _ = fmt.Sscanf(version, "v%d.%d.%d", &major, &minor, &patch) // lastVersion checked its form
	if adds {
		return fmt.Sprintf("v%d.%d.0", major, minor+1)
	}
	return fmt.Sprintf("v%d.%d.%d", major, minor, patch+1)
}
