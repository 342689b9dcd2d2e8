package storage

import (
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// inlineHost does everything at once, on the test's goroutine.
type inlineHost struct{ drops int }

func (*inlineHost) Run(f func())                         { f() }
func (*inlineHost) Call(f func()) bool                   { f(); return true }
func (*inlineHost) Spawn(f func()) bool                  { f(); return true }
func (*inlineHost) Changed()                             {}
func (h *inlineHost) DropClients(error)                  { h.drops++ }
func (*inlineHost) ForgetLostClients(time.Duration) bool { return true }

func TestOnlyANewOriginLosesWrites(t *testing.T) {
	pool, err := mempool.New(mempool.Config{Debug: true})
	require.NoError(t, err)
	host := new(inlineHost)
	s, err := New(Config{Host: host, Life: t.Context(), Pool: pool, Logger: slog.New(slog.DiscardHandler), Servers: 1})
	require.NoError(t, err)
	assign := func(a wire.Assignment) { s.Assign(a, func(err error) { require.NoError(t, err) }) }
	first, key := wire.Origin{ID: "first"}, []byte("k")
	assign(wire.Assignment{Epoch: 1, Origin: first})
	require.NoError(t, s.Store.Declare(&wire.Request{Op: wire.Declare, Key: key, Spec: wire.Spec{DType: dtype.Int32}, Size: 4}))
	s.Store.Changed(new(Lock))

	// The scheduler took this server to be still sealed.
	assign(wire.Assignment{Epoch: 2, Origin: first, Lossless: true})
	require.NotNil(t, s.Store.Stat(key))
	require.True(t, s.Unsaved())
	require.Equal(t, 1, host.drops)

	assign(wire.Assignment{Epoch: 3, Origin: wire.Origin{ID: "second"}})
	require.Nil(t, s.Store.Stat(key))
	require.Equal(t, 2, host.drops)
	s.Free()
	require.NoError(t, pool.Close())
}
