package server

import (
	"context"
	"errors"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/session"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// settle does what a server that has carried out an assignment needs the others for, before clients are told of it.
// With a data folder that is a checkpoint, and without one it is to learn what its predecessor held.
// It tries until it has succeeded, since the others may come and go meanwhile. It is not for the first loop.
func (s *Server) settle(ctx context.Context) error {
	for pauses := session.Redial(); ; {
		var state storage.State
		s.Call(func() { state = s.host.Storage.State })
		var err error
		switch {
		case !state.Unsettled:
			return nil
		case s.disk == nil:
			err = s.learnLosses(ctx)
		default:
			_, err = s.lead(ctx, checkpoint.Leader{Always: true, Unless: state.Latest.Version + 1})
		}
		if err == nil {
			pauses.Reset()
		}
		if errors.Is(err, core.ErrPoolLimit) || errors.Is(err, wire.ErrUnwritten) {
			return err
		}
		if err = pauses.Sleep(ctx); err != nil {
			return err
		}
	}
}

func (s *Server) learnLosses(ctx context.Context) error {
	a, ctx, err := s.openSession(ctx)
	if err != nil {
		return err
	}
	defer a.close()
	// A snapshot waits for the writes that were under way when the predecessor went, and that may yet make keys.
	l := checkpoint.Leader{Servers: len(a.list), Ask: a.ask}
	if _, _, err = l.Snapshot(ctx, 1); err != nil {
		return err
	}
	withStore := func(f func()) {
		s.Call(func() {
			if ctx.Err() == nil {
				f()
			}
		})
	}
	stored := s.host.Storage
	for rank := 0; rank < len(a.list) && err == nil; rank++ {
		if rank == s.host.Rank {
			continue
		}
		var tables map[string]wire.TableEntry
		tables, err = a.admins[rank].Keys(ctx, func(entries []wire.Entry) { withStore(func() { stored.Store.LoseTensors(entries) }) })
		for _, t := range tables {
			withStore(func() { err = errors.Join(err, stored.Store.LoseTable(t)) })
		}
	}
	if err == nil {
		withStore(stored.Settled)
	}
	return err
}
