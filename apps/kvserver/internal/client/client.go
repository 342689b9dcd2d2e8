// Package client holds the commands that come to a job, do one thing and leave.
//
// Each checks its files before it joins, and its tensors before it moves any, so
// that bad input changes nothing. Where a key is nil, the command takes every tensor.
package client

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/stream"
	"github.com/pinion-ps/pinion/apps/kvserver/internal/waiting"
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

// PushPull takes part in one round with the tensors of files, and writes the results.
func PushPull(ctx context.Context, cfg kv.Config, r kv.Reduction, paths []string, key *string, output Output) (*Report, error) {
	format, err := output.format()
	if err != nil {
		return nil, err
	}
	in, err := openInput(paths, key)
	if err != nil {
		return nil, err
	}
	defer in.close()
	out, err := createOutput(output.Path, format, in.entries, in.file.Metadata())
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
	if overwritten, ok := errors.AsType[*kv.OverwrittenError](err); ok { // That was a buffer, and not the file.
		err = overwritten.Err
	}
	if err == nil {
		err = out.CommitContext(ctx)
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
				Fix("convert it to a wider type, or store it with push --set")
		}
	}
	verb := "summed"
	if r == kv.Mean {
		verb = "averaged"
	}
	report, err := move(ctx, verb, stream.Stream{
		Client: w.Client, Entries: in.entries, Read: in.readAt, Write: out.WriteAt,
		Round: func(ctx context.Context, in, out []kv.Tensor) (kv.Handle, error) {
			return w.StartPushPull(ctx, r, in, out)
		},
	}, nil)
	report.Rank, report.Workers = new(w.Rank()), w.Workers()
	return report, err
}

// Push adds the tensors of files to the store, or sets them, and sets their metadata.
func Push(ctx context.Context, cfg kv.Config, mode kv.PushMode, paths []string, key *string) (*Report, error) {
	in, err := openAs(paths, key, true)
	if err != nil {
		return nil, err
	}
	defer in.close()
	c, err := visit(ctx, cfg)
	if err != nil {
		return nil, err
	}
	defer leave(c)
	return retry(ctx, c, func() (*Report, error) { return push(ctx, c, mode, in) })
}

func retry(ctx context.Context, c *kv.Client, attempt func() (*Report, error)) (report *Report, err error) {
	err = c.Retry(ctx, func() error {
		report, err = attempt()
		return err
	})
	return report, err
}

// push makes one attempt, as one commit.
func push(ctx context.Context, c *kv.Client, mode kv.PushMode, in *input) (*Report, error) {
	if in.table != nil {
		return in.table.push(ctx, c, mode)
	}
	if err := c.CheckPush(ctx, mode, in.infos...); errors.Is(err, core.ErrPeerLost) { // It may have been lost during the last attempt.
		return nil, fmt.Errorf("%w\nnothing was applied", err)
	} else if err != nil {
		return nil, err
	}
	tx := c.Begin()
	defer tx.Abort()
	if err := tx.SetMetadata(ctx, in.file.Metadata()); err != nil {
		return nil, err
	}
	return move(ctx, "pushed", stream.Stream{
		Client: c, Entries: in.entries, Read: in.readAt,
		Start: func(ctx context.Context, tensors ...kv.Tensor) (kv.Handle, error) {
			return tx.StartPush(ctx, mode, tensors...)
		},
	}, tx.Commit)
}

// Pull writes stored tensors to a file, as of one commit, or one table.
func Pull(ctx context.Context, cfg kv.Config, key *string, output Output) (*Report, error) {
	format, err := output.format()
	if err == nil {
		err = checkWritable(output.Path)
	}
	if err != nil {
		return nil, err
	}
	c, err := visit(ctx, cfg)
	if err != nil {
		return nil, err
	}
	defer leave(c)
	return retry(ctx, c, func() (*Report, error) { return pull(ctx, c, cfg.Logger, key, output.Path, format) })
}

func pull(ctx context.Context, c *kv.Client, logger *slog.Logger, key *string, outPath string, format tensorfile.Format) (*Report, error) {
	if key != nil {
		if t, err := findTable(ctx, c, *key); err != nil {
			return nil, err
		} else if t != nil {
			return pullTable(ctx, c, *t, outPath, format)
		}
	}
	snapshot, err := c.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	defer snapshot.Release()
	entries, tables, err := stored(ctx, c, snapshot, key)
	if err != nil {
		return nil, err
	}
	var metadata map[string]string
	if format == tensorfile.Safetensors {
		if metadata, err = snapshot.Metadata(ctx); errors.Is(err, kv.ErrLost) {
			logger.Warn("the file will lack metadata", "cause", err)
		} else if err != nil {
			return nil, err
		}
	}
	out, err := createOutput(outPath, format, entries, metadata)
	if err != nil && len(entries) == 0 && len(tables) > 0 {
		return nil, fmt.Errorf("%w\n%s", err, leftOut(tables))
	} else if err != nil {
		return nil, err
	}
	defer out.Abort()
	report, err := move(ctx, "pulled", stream.Stream{Client: c, Entries: entries, Start: snapshot.StartPull, Write: out.WriteAt}, nil)
	if err != nil {
		return nil, err
	}
	report.TablesLeftOut = tables
	snapshot.Release() // The servers need not keep it while the file is synced or compressed.
	return report, out.CommitContext(ctx)
}

// stored gives the tensors to pull, and the keys of the tables that are left out.
func stored(ctx context.Context, c *kv.Client, snapshot *kv.Snapshot, key *string) (entries []tensorfile.Entry, tables []string, err error) {
	infos := make([]kv.Info, 1)
	if key == nil {
		if infos, err = snapshot.List(ctx); err == nil {
			tables, err = tableKeys(ctx, c)
		}
	} else {
		infos[0], err = snapshot.Stat(ctx, *key)
	}
	if err != nil {
		return nil, nil, err
	}
	entries = make([]tensorfile.Entry, len(infos))
	for i, info := range infos {
		entries[i] = tensorfile.Entry{Key: info.Key, DType: info.DType, Shape: info.Shape}
		if entries[i].Size, err = info.Size(); err != nil {
			return nil, nil, err
		}
	}
	return entries, tables, nil
}

func visit(ctx context.Context, cfg kv.Config) (*kv.Client, error) {
	defer waiting.Mention(cfg, "client", "the scheduler and all servers")()
	return kv.Visit(ctx, cfg)
}

// leave ignores a goodbye that goes wrong. Every call has had its answer by then,
// and a push that was reported as failed would be made twice.
func leave(c *kv.Client) { _ = c.Close() }
