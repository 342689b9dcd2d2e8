// Package version is the service for published versions: it runs the registry, and sends readers the bytes that they select.
package version

import (
	"encoding/json"
	"strings"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/version/registry"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Service serves the versions of one server. It implements [service.Canceller] and [storage.Follower].
type Service struct {
	*registry.Registry
	host  *service.Host
	sweep func(name string, done func())
}

// New returns one that calls sweep as [registry.New] says. That calls done on the first loop.
func New(host *service.Host, sweep func(name string, done func())) *Service {
	return &Service{Registry: registry.New(nil), host: host, sweep: sweep} // That stays empty. The registrar's store brings another.
}

// Handlers implements [service.Service].
func (s *Service) Handlers() map[wire.Op]service.Handler {
	return map[wire.Op]service.Handler{wire.Consult: s.consult, wire.Extract: extract}
}

func (s *Service) consult(c *service.Conn, r *wire.Request, d *fabric.Delivery) error {
	q, err := wire.ParseQuery(d.Payload)
	if id := r.ID; err == nil {
		s.Ask(registry.Request{Client: c.Client, ID: id}, q, func(a wire.Answer, err error) { c.Reply(id, wire.JSON(a), err) })
	}
	return err
}

// Cancel implements [service.Canceller].
func (s *Service) Cancel(c *service.Conn, id uint32, why error) {
	s.Registry.Cancel(registry.Request{Client: c.Client, ID: id}, why)
}

// Disconnected implements [service.Canceller].
func (s *Service) Disconnected(c *service.Conn, why error) { s.Registry.Disconnected(c.Client, why) }

// Replaced implements [storage.Follower]. No client is connected.
func (s *Service) Replaced(keys []string) {
	var r *registry.Registry
	r = registry.New(func(name string) { s.sweep(name, func() { r.Swept(name) }) })
	s.Registry = r
	s.Changed(keys, 0)
}

// Changed implements [storage.Follower].
func (s *Service) Changed(keys []string, logged journal.Position) {
	store, r := s.host.Storage.Store, s.Registry
	indexes, shares := map[string]*wire.Index{}, map[string]map[string]bool{}
	for _, key := range keys {
		name, owner, _, _ := wire.ParseVersionKey(key)
		if shares[name] == nil {
			shares[name] = map[string]bool{}
		}
		switch shape, _, stored := store.Peek(key); {
		case strings.Contains(owner, "."):
			shares[name][owner] = stored
		case owner == wire.HeadOwner && len(shape) == 3:
			indexes[name] = new(wire.Index)
			if _, text, _ := store.Peek(wire.VersionKey(name, wire.IndexOwner, "")); json.Unmarshal(text, indexes[name]) != nil {
				// The head's witness knows its shape, so the count goes on after a loss.
				indexes[name] = &wire.Index{Revision: uint64(shape[1]), Last: uint64(shape[2]), Lost: true}
			}
		}
	}
	store.WhenSynced(logged, func() {
		for name, touched := range shares {
			r.Stored(name, indexes[name], touched)
		}
	})
}
