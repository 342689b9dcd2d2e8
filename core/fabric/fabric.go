// Package fabric connects processes over whichever provider suits each pair.
//
// A [Node] is one process's side of a job. It listens and dials, and each
// connection is a [Peer]. A peer carries messages, in order. A [Message] is a
// header, a small payload that is copied, and a list of grants.
//
// A [Grant] lends memory to the peer, where it appears as a [Window]. The
// receiver reads the header, and then borrows the bytes where they lie, fetches
// them into a buffer that it names, or writes a reply into them. So no large
// payload arrives unasked, and lending pins nothing. Releasing the window ends
// the grant. How the bytes move depends on the link and the memory:
//
//	a link that maps, pool memory       borrowed, or copied once
//	a link with remote writes, pinned   written by the device, with no copy
//	a link that maps, both on GPUs      copied once, from GPU to GPU
//	anything else                       streamed through the link
//
// GPU memory that neither a device nor the peer can reach goes through a bounce buffer.
//
// A provider may give a peer several links, its rails, over which large transfers
// are spread. When one fails, a failover replaces them, with any provider that both
// allow, and every message still arrives once and in order.
//
// # The driver
//
// One goroutine at a time, the driver, reads the links and makes every call to
// a [Handler], a [Transfer]'s Done, or a function given to [Node.Run]. Those
// calls never overlap, and must not block. A goroutine in [Node.Wait] becomes the
// driver, so that a reply reaches it with no hand-over. When nobody waits, the
// node's own goroutine drives, and sleeps when there is nothing to do.
package fabric

import (
	"context"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/channel"
	"github.com/pinion-ps/pinion/core/fabric/internal/failover"
	"github.com/pinion-ps/pinion/core/fabric/internal/handshake"
	"github.com/pinion-ps/pinion/core/fabric/internal/progress"
	"github.com/pinion-ps/pinion/core/fabric/internal/transfer"
)

// ProtocolVersion covers everything that the processes of a job say to each other, the messages
// of package kv included. Peers with different versions refuse each other, and name both.
const ProtocolVersion = handshake.Version

// Limits.
const (
	MaxMessage       = channel.MaxMessage // of a message's header and payload together
	MaxMessageGrants = channel.MaxGrants  // of the grants in one message
	MaxInfo          = handshake.MaxInfo  // of what a process says of itself in the handshake
	MaxEagerLimit    = 32 << 10           // of [Config.EagerLimit]

	maxPeers = 1 << 14 // of the connections of one node
)

type (
	// A Grant lends memory to a peer, until the peer releases its window or the grant is revoked.
	Grant = transfer.Grant

	// A Window is memory that a peer has lent. It can be borrowed, fetched from or written to.
	Window = transfer.Window

	// Spans are the bytes of a grant that have been written.
	Spans = transfer.Spans

	// A Transfer follows one fetch from a window, or one write into it.
	Transfer = transfer.Transfer

	// Stats counts the bytes that a node has moved, by the way they went.
	Stats = transfer.Stats

	// A Signal wakes the goroutine that waits for it in [Node.Wait].
	Signal = progress.Signal

	// A Caller is a peer that has proved the token and asks to connect.
	Caller = handshake.Caller

	// TLS asks for TLS 1.3 at every address, or with Off at none. The zero value needs no files.
	TLS = handshake.TLS
)

// ErrSilent comes with [core.ErrPeerLost] when a peer has been silent for the whole timeout.
var ErrSilent = failover.ErrSilent

// LoadToken returns the job's token: the contents of file if one is named, else
// PINION_TOKEN, else a private file in the user's configuration folder, which is
// made on first use. Space around a token is not part of it.
func LoadToken(file string) (string, error) { return handshake.LoadToken(file) }

// Trial does the work of [core.Meeting.Trial], for an implementation of that interface outside this package.
func Trial(ctx context.Context, m core.Meeting, link core.Link) error {
	return handshake.Trial(ctx, m, link)
}
