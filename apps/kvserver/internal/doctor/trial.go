package doctor

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

const (
	trialBytes    = 1 << 20
	trialPatience = time.Minute
)

// trial runs a job of one worker in this process, on one provider, and returns the worker's figures.
func trial(ctx context.Context, cfg kv.Config, p core.Provider) (stats kv.Stats, err error) {
	ctx, cancel := context.WithTimeout(ctx, trialPatience)
	defer cancel()
	cfg.Providers, cfg.Token, cfg.NoAuth, cfg.Listen, cfg.Advertise = []core.Provider{p}, rand.Text(), false, "", ""
	if !cfg.Logger.Enabled(ctx, slog.LevelDebug) {
		cfg.Logger = nil
	}
	service, err := kv.Serve(ctx, cfg, 1)
	if err != nil {
		return stats, err
	}
	defer func() { err = errors.Join(err, service.Close()) }()
	cfg.Scheduler = service.Addr()
	w, err := kv.Join(ctx, cfg)
	if err != nil {
		return stats, err
	}
	defer func() { err = errors.Join(err, w.Close()) }()
	t, err := w.Alloc("trial", dtype.Uint8, trialBytes)
	if err != nil {
		return stats, err
	}
	defer func() { err = errors.Join(err, t.Free()) }()
	_, _ = rand.Read(t.Data) // It is documented never to fail.
	sent := slices.Clone(t.Data)
	if err = w.Push(ctx, kv.Set, t); err != nil {
		return stats, err
	}
	clear(t.Data)
	if err = w.Pull(ctx, t); err == nil && !slices.Equal(sent, t.Data) {
		err = errors.New("the bytes that arrived are not those that were sent")
	}
	return w.Stats(), err
}
