package process

import (
	"context"
	"log/slog"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// A Sample is a process's present state.
type Sample struct {
	Role      wire.Role
	Rank      int   // -1 until it is known
	NotReady  error // nil once it serves, or has reached its servers
	Pool      mempool.Stats
	Transport fabric.Stats
	Server    *wire.ServerReport
}

// A Monitor serves samples at an address, until stop is called. Package metrics has one.
type Monitor interface {
	Watch(addr string, pprof bool, logger *slog.Logger, sample func(context.Context) Sample) (stop func(), err error)
}

// Watch has a monitor serve this process's samples until closing begins. complete adds what only the role knows.
func (p *Process) Watch(m Monitor, addr string, pprof bool, complete func(context.Context, *Sample)) error {
	stop, err := m.Watch(addr, pprof, p.Logger, func(ctx context.Context) Sample {
		sample := Sample{Role: p.Role, Rank: int(p.Rank.Load()), Pool: p.Pool.Stats(), Transport: p.Node.Stats()}
		complete(ctx, &sample)
		return sample
	})
	if err == nil && !p.Spawn(func() { <-p.Life.Done(); stop() }) {
		stop()
	}
	return err
}
