// Package ibverbs moves bytes over InfiniBand and RoCE, through libibverbs.
//
// A link is one reliable queue pair, and a mailbox of small slots for its receives. Everything
// else belongs to the device, and is shared by its links:
//
//   - large slots that peers write to, which are lent to them;
//   - large slots for what is too long to go inline;
//   - completion queues, with room for all work that can be outstanding;
//   - the chain of requests that have not been posted yet.
//
// Write cuts the stream into messages, as far as the credits and loans of package flow allow, and package sendq
// decides which ask for a completion. Poll moves each message that has arrived to its link, and Read copies it
// out. Its receive is posted again with the next thing that the link sends. Queue adds an RDMA write or read to the chain.
//
// Peers exchange all their ports, and try pairs in the order that package ports
// gives. The first to pass a trial is the link. Pairs on further devices, and more
// queue pairs on a bond or on fast Ethernet, are its rails, as far as the pin budget allows.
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
