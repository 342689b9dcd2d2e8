// Package metrics serves a process's figures to Prometheus, and its health. Set kv.Config.Monitor to a
// [Monitor], and kv.Config.Metrics to an address. Package settings does both.
//
// The routes are /metrics, /healthz and /readyz, and with kv.Config.Pprof those under /debug/pprof/.
// They need no token, and give no key and no tensor.
package metrics

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/http/pprof"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/socket"
	"github.com/pinion-ps/pinion/kv/internal/process"
)

const (
	maxConnections = 64

	// sampleTime is how long a server may take to report before it counts as stuck.
	sampleTime = 10 * time.Second
)

type source func(context.Context) process.Sample

// A site is one address.
type site struct {
	monitor *Monitor
	server  http.Server
	served  chan struct{}
	sources map[*source]struct{}
}

// A Monitor serves the roles that are given it, which may share an address. The zero Monitor is ready to use.
type Monitor struct {
	mu    sync.Mutex
	sites map[string]*site
}

// Watch is for package kv. It serves a role's samples until the function that it returns is called.
func (m *Monitor) Watch(addr string, profiles bool, logger *slog.Logger, sample func(context.Context) process.Sample) (func(), error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.sites == nil {
		m.sites = map[string]*site{}
	}
	s := m.sites[addr]
	if s == nil {
		listener, err := net.Listen("tcp", addr)
		if err != nil {
			return nil, core.Errorf(err, "serve metrics: %w", err).Fix("give each process on a host its own port in --metrics, or port 0")
		}
		socket.CloseOnFork(listener)
		s = &site{monitor: m, served: make(chan struct{}), sources: map[*source]struct{}{}}
		s.server = http.Server{
			Handler: s.routes(profiles), ReadTimeout: 5 * time.Second, WriteTimeout: time.Minute, IdleTimeout: time.Minute, MaxHeaderBytes: 16 << 10,
			ErrorLog: slog.NewLogLogger(logger.Handler(), slog.LevelDebug),
		}
		go func() {
			defer close(s.served)
			_ = s.server.Serve(netutil.LimitListener(listener, maxConnections)) // It ends with Close.
		}()
		logger.Info("serving metrics", "addr", listener.Addr().String())
		m.sites[addr] = s
	}
	own := (*source)(&sample)
	s.sources[own] = struct{}{}
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(s.sources, own)
		if len(s.sources) == 0 {
			delete(m.sites, addr)
			_ = s.server.Close()
			<-s.served
		}
	}, nil
}

func (s *site) samples() (samples []process.Sample) {
	s.monitor.mu.Lock()
	sources := slices.Collect(maps.Keys(s.sources))
	s.monitor.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), sampleTime)
	defer cancel()
	for _, sample := range sources {
		samples = append(samples, (*sample)(ctx))
	}
	return samples
}

func (s *site) routes(profiles bool) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{s}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	check := func(fails func(notReady error) bool) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			for _, sample := range s.samples() {
				if fails(sample.NotReady) {
					http.Error(w, fmt.Sprintf("%s: %v", sample.Role, sample.NotReady), http.StatusServiceUnavailable)
					return
				}
			}
			_, _ = fmt.Fprintln(w, "ok")
		}
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError}))
	mux.Handle("GET /healthz", check(func(err error) bool { return errors.Is(err, context.DeadlineExceeded) }))
	mux.Handle("GET /readyz", check(func(err error) bool { return err != nil }))
	if profiles {
		mux.HandleFunc("/debug/pprof/", pprof.Index)
		mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
		mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	return mux
}
