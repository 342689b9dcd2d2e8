// Command releaser gives the modules of go.work versions that Go can fetch: tags, or with --pin, commits.
//
// It works in a scratch clone, and changes the repository only after every check has passed there. It never pushes.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
)

func main() {
	dryRun := flag.Bool("dry-run", false, "make every check and show the versions, but change nothing")
	pinOnly := flag.Bool("pin", false, "make no tag, but have each module require its siblings' current code, so that \"go install\" works at the new HEAD")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: tools/release [--pin] [--dry-run]")
		flag.PrintDefaults()
	}
	flag.Parse()
	if flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	chosen := release
	if *pinOnly {
		chosen = pin
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := apply(ctx, folder{path: "."}, chosen, *dryRun, os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "release:", err)
		os.Exit(1)
	}
}

// A rehearsal commits its changes in the scratch clone, and returns the tags that the last commit is to get.
type rehearsal func(ctx context.Context, clone scratch, out io.Writer) (tags []string, err error)

// apply runs a rehearsal, and gives repo its result.
func apply(ctx context.Context, repo folder, rehearse rehearsal, dryRun bool, out io.Writer) (err error) {
	dir, err := os.MkdirTemp("", "release")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	clone, err := newScratch(ctx, repo, dir)
	if err != nil {
		return err
	}
	tags, err := rehearse(ctx, clone, out)
	if err != nil {
		return err
	}
	if dryRun {
		fmt.Fprintln(out, "\nEvery check passed. This was a dry run, so nothing was changed.")
		return nil
	}
	// An interrupt must not leave half of the tags.
	if err := record(context.WithoutCancel(ctx), repo, clone.folder, tags); err != nil {
		return err
	}
	if len(tags) > 0 {
		fmt.Fprintf(out, "\nTagged. To publish:\n  git push --atomic origin HEAD %s\n", strings.Join(tags, " "))
	}
	return nil
}

// record moves repo forward to the clone's last commit and tags that, or else leaves repo as it was.
func record(ctx context.Context, repo, clone folder, tags []string) (err error) {
	if err := repo.do(ctx, "git", "fetch", "--quiet", "--no-tags", clone.path, "HEAD"); err != nil {
		return err
	}
	var made []string
	defer func() {
		if err != nil && len(made) > 0 {
			err = errors.Join(err, repo.do(ctx, "git", append([]string{"tag", "--delete"}, made...)...))
		}
	}()
	for _, tag := range tags {
		if err := repo.do(ctx, "git", "tag", "--annotate", "--message", tag, tag, "FETCH_HEAD"); err != nil {
			return err
		}
		made = append(made, tag)
	}
	return repo.do(ctx, "git", "merge", "--quiet", "--ff-only", "FETCH_HEAD")
}
