// Package client holds the commands that come to a job, do one thing and leave.
//
// Each checks its files before it joins, and its tensors before it moves any, so
// that bad input changes nothing. Where a key is nil, the command takes every tensor.
package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/stream"
	"github.com/pinion-ps/pinion/apps/kvserver/internal/waiting"
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

// PushPull takes part in one round with the tensors of a file, and writes the results.
func PushPull(ctx context.Context, cfg kv.Config, r kv.Reduction, path string, key *string, outPath string) (*Report, error) {
	format, err := outputFormat(outPath)
	if err != nil {
		return nil, err
	}
	in, err := openInput(path, key)
	if err != nil {
		return nil, err
	}
	defer in.close()
	out, err := createOutput(outPath, format, in.entries, in.file.Metadata())
	if err != nil {
		return nil, err
	}
	defer out.Abort()

	stop := waiting.Mention(cfg, "worker", "the scheduler, all servers and all workers")
	w, err := kv.Join(ctx, cfg)
	stop()
	if err != nil {
		return nil, err
	}
	report, err := round(ctx, w, r, in, out)
	leave(w.Client)
	if err == nil {
		err = commit(ctx, out)
	}
	if err != nil {
		return nil, fmt.Errorf("worker %d failed: %w", w.Rank(), err)
	}
	return report, nil
}

func round(ctx context.Context, w *kv.Worker, r kv.Reduction, in *input, out *tensorfile.Writer) (*Report, error) {
	if err := w.CompareKeys(ctx, in.infos...); err != nil {
		return nil, err
	}
	// This comes second, so that the other workers hear of a type that differs from theirs.
	for _, e := range in.entries {
		if !e.DType.Summable() {
			return nil, core.Errorf(core.ErrInvalid, "key %q is %s, which cannot be summed", e.Key, e.DType.Describe(e.Shape)).
				Fix("convert it to float16, bfloat16, float32, float64, int32 or int64, or store it with push --set")
		}
	}
	verb := "summed"
	if r == kv.Mean {
		verb = "averaged"
	}
	report, err := move(ctx, verb, stream.Stream{
		Client: w.Client, Entries: in.entries, Read: in.readAt, Write: out.WriteAt,
		Start: func(ctx context.Context, tensors ...kv.Tensor) (kv.Handle, error) {
			return w.StartPushPull(ctx, r, tensors, tensors)
		},
	}, nil)
	report.Rank, report.Workers = new(w.Rank()), w.Workers()
	return report, err
}

// Push adds the tensors of a file to the store, or sets them.
func Push(ctx context.Context, cfg kv.Config, mode kv.PushMode, path string, key *string) (*Report, error) {
	in, err := openInput(path, key)
	if err != nil {
		return nil, err
	}
	defer in.close()
	c, err := visit(ctx, cfg)
	if err != nil {
		return nil, err
	}
	defer leave(c)
	return retry(ctx, cfg, func() (*Report, error) { return push(ctx, c, mode, in) })
}

// leastAttempts is how often a push or a pull is tried, if that takes longer than the peer timeout.
const leastAttempts = 3

// retry sees a transaction or a snapshot through a broken connection, or a server's restart.
func retry(ctx context.Context, cfg kv.Config, attempt func() (*Report, error)) (*Report, error) {
	deadline := time.Now().Add(cmp.Or(cfg.PeerTimeout, fabric.DefaultPeerTimeout))
	for pauses, attempts := (backoff.Backoff{Min: 10 * time.Millisecond, Max: time.Second}), 1; ; attempts++ {
		report, err := attempt()
		if !errors.Is(err, kv.ErrAgain) || attempts >= leastAttempts && time.Now().After(deadline) || pauses.Sleep(ctx) != nil {
			return report, err
		}
	}
}

// push makes one attempt, as one commit.
func push(ctx context.Context, c *kv.Client, mode kv.PushMode, in *input) (*Report, error) {
	if err := c.CheckPush(ctx, mode, in.infos...); errors.Is(err, core.ErrPeerLost) { // It may have been lost during the last attempt.
		return nil, fmt.Errorf("%w\nnothing was applied", err)
	} else if err != nil {
		return nil, err
	}
	tx := c.Begin()
	defer tx.Abort()
	return move(ctx, "pushed", stream.Stream{
		Client: c, Entries: in.entries, Read: in.readAt,
		Start: func(ctx context.Context, tensors ...kv.Tensor) (kv.Handle, error) {
			return tx.StartPush(ctx, mode, tensors...)
		},
	}, tx.Commit)
}

// Pull writes stored tensors to a file, as of one commit.
func Pull(ctx context.Context, cfg kv.Config, key *string, outPath string) (*Report, error) {
	format, err := outputFormat(outPath)
	if err == nil {
		err = checkWritable(outPath)
	}
	if err != nil {
		return nil, err
	}
	c, err := visit(ctx, cfg)
	if err != nil {
		return nil, err
	}
	defer leave(c)
	return retry(ctx, cfg, func() (*Report, error) { return pull(ctx, c, key, outPath, format) })
}

func pull(ctx context.Context, c *kv.Client, key *string, outPath string, format tensorfile.Format) (*Report, error) {
	snapshot, err := c.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	defer snapshot.Release()
	entries, err := stored(ctx, snapshot, key)
	if err != nil {
		return nil, err
	}
	out, err := createOutput(outPath, format, entries, nil)
	if err != nil {
		return nil, err
	}
	defer out.Abort()
	report, err := move(ctx, "pulled", stream.Stream{Client: c, Entries: entries, Start: snapshot.StartPull, Write: out.WriteAt}, nil)
	if err != nil {
		return nil, err
	}
	return report, commit(ctx, out)
}

func stored(ctx context.Context, c *kv.Snapshot, key *string) (_ []tensorfile.Entry, err error) {
	infos := make([]kv.Info, 1)
	if key == nil {
		infos, err = c.List(ctx)
	} else {
		infos[0], err = c.Stat(ctx, *key)
	}
	if err != nil {
		return nil, err
	}
	entries := make([]tensorfile.Entry, len(infos))
	for i, info := range infos {
		entries[i] = tensorfile.Entry{Key: info.Key, DType: info.DType, Shape: info.Shape}
		if entries[i].Size, err = info.Size(); err != nil {
			return nil, err
		}
	}
	return entries, nil
}

func visit(ctx context.Context, cfg kv.Config) (*kv.Client, error) {
	defer waiting.Mention(cfg, "client", "the scheduler and all servers")()
	return kv.Visit(ctx, cfg)
}

// leave ignores a goodbye that goes wrong. Every call has had its answer by then,
// and a push that was reported as failed would be made twice.
func leave(c *kv.Client) { _ = c.Close() }
