// Package ibverbs moves bytes over InfiniBand and RoCE, through libibverbs.
//
// A link is one reliable queue pair. Everything else belongs to the device, and
// is shared by its links, so that pinned buffers do not grow with their number:
//
//   - a row of receive slots, in one shared receive queue;
//   - a row of send slots, for writes too long to go inline;
//   - one completion queue, with room for all work that can be outstanding.
//
// Write cuts the stream into messages, and package sendq decides which go inline,
// which take a slot, and which ask for a completion. Poll moves each message that
// has arrived to its link, and Read copies it out and posts its slot again. While
// no slot is posted, the sending device retries. WriteRemote is an RDMA write.
//
// Peers exchange all their ports, and try pairs in the order that package ports
// gives. The first to pass a trial is the link. Pairs on further devices, and more
// queue pairs on a bond, are its rails, as far as the pin budget allows.
//
// The library is opened at run time. Where it is missing, or the program was built
// without cgo, the provider is unavailable.
package ibverbs

import "github.com/pinion-ps/pinion/core"

// New returns the provider. It touches no device until it is opened.
func New() core.Provider { return provider{} }

type provider struct{}

var _ core.Planner = provider{}

func (provider) Name() string { return "ibverbs" }
