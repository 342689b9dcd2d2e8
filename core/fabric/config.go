package fabric

import (
	"cmp"
	"log/slog"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/handshake"
)

// Defaults for the zero [Config].
const (
	DefaultJob         = "default"
	DefaultPeerTimeout = 30 * time.Second

	// Sleeping and waking cost both sides 20 to 50 µs, so a longer spin saves little more.
	defaultSpinTime = 100 * time.Microsecond
)

// Config sets up a node. Only Allocator is required.
type Config struct {
	Allocator core.Allocator

	// Providers are tried best first. When neither peer has any, they use the
	// bootstrap connection, on which they shook hands, as their link.
	Providers []core.Provider

	// Job must be the same on both sides of a connection.
	Job string

	// Token is the job's secret. When it is empty, [LoadToken] supplies it.
	Token string

	// NoAuth runs without a token. Peers must do so too.
	NoAuth bool

	// TLS says which bootstrap connections are encrypted, and so which links of the provider tcp. If it is nil, those
	// are the ones at which either side sees a public address. Peers must set it alike.
	TLS *TLS

	// PeerTimeout is the longest that a dead or stopped peer goes unnoticed.
	PeerTimeout time.Duration

	// Network is passed to providers.
	core.Network

	// EagerLimit, if set, is the [Peer.InlineLimit] of every peer.
	EagerLimit int

	// SpinTime is how long the driver polls in vain before it sleeps.
	SpinTime time.Duration

	Logger *slog.Logger
}

func (cfg *Config) check() error {
	switch {
	case cfg.Allocator == nil:
		return core.Errorf(core.ErrInvalid, "the fabric has no allocator").Fix("set Config.Allocator to a mempool.Pool")
	case cfg.PeerTimeout < 0:
		return core.Errorf(core.ErrInvalid, "the peer timeout is negative: %v", cfg.PeerTimeout)
	case cfg.SpinTime < 0:
		return core.Errorf(core.ErrInvalid, "the spin time is negative: %v", cfg.SpinTime)
	case cfg.ServiceLevel > core.MaxServiceLevel:
		return core.Errorf(core.ErrInvalid, "the service level is %d, and the highest is %d", cfg.ServiceLevel, core.MaxServiceLevel)
	case cfg.EagerLimit < 0 || cfg.EagerLimit > MaxEagerLimit:
		return core.Errorf(core.ErrInvalid, "the eager limit is %d, and must be from 1 to %d", cfg.EagerLimit, MaxEagerLimit)
	case cfg.Streams < 0 || cfg.Streams > core.MaxRails:
		return core.Errorf(core.ErrInvalid, "%d streams were asked for, and there may be 1 to %d", cfg.Streams, core.MaxRails)
	case len(cfg.Job) > handshake.MaxJobName:
		return core.Errorf(core.ErrLimit, "the job name has %d bytes, and the limit is %d", len(cfg.Job), handshake.MaxJobName)
	}
	return nil
}

// complete checks the settings, and fills in the defaults.
func (cfg *Config) complete() error {
	err := cfg.check()
	cfg.Job = cmp.Or(cfg.Job, DefaultJob)
	cfg.PeerTimeout = cmp.Or(cfg.PeerTimeout, DefaultPeerTimeout)
	cfg.SpinTime = cmp.Or(cfg.SpinTime, defaultSpinTime)
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	cfg.Providers = slices.DeleteFunc(slices.Clone(cfg.Providers), func(p core.Provider) bool {
		_, makesNoLinks := p.(core.GPUProvider)
		return makesNoLinks
	})
	if cfg.NoAuth {
		cfg.Token = ""
	} else if cfg.Token == "" && err == nil {
		cfg.Token, err = LoadToken("")
	}
	return err
}
