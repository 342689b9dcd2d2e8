// Package core defines what Pinion's layers agree on: the interfaces of a
// provider and of an allocator, buffers, and errors.
//
// A provider moves bytes between two processes and knows nothing else. To write
// one, implement [Provider], [Endpoint] and [Link], and check them with package
// providertest. A link is a reliable, ordered byte stream that never blocks.
// Framing, authentication, flow control, bounce buffers and liveness are done once, in
// package fabric.
//
// A link may also implement [Polled], [Mapper], [RemoteWriter], [RemoteQueue] or [Striped], an endpoint [Checker], and a
// provider [Inspector], [Planner] or [GPUProvider]. Each says what happens without it.
package core

import (
	"context"
	"io"
	"log/slog"
	"net/netip"
	"syscall"
	"time"
)

// A Provider is one way of moving bytes.
type Provider interface {
	// Name is what users give to --provider, and what peers compare.
	Name() string

	// Open is called when the first peer is about to try this provider, and may be called before
	// that to see whether it works. If the machine lacks what it needs, the error matches [ErrUnavailable].
	Open(env Env) (Endpoint, error)
}

// Env is what the process lends to a provider. It outlives the endpoint.
type Env struct {
	Allocator Reserver
	Logger    *slog.Logger

	Network

	// Peers is how many the process expects to have, or 0 if it cannot tell.
	Peers int

	// PeerTimeout is the longest that a failure may go unnoticed, or 0 if there are no peers.
	PeerTimeout time.Duration
}

// Network is what the user asks of the path for tensors. The zero Network leaves
// all to the provider.
type Network struct {
	// Interface lists, between commas, the RDMA devices, network interfaces,
	// aliases, addresses or subnets that may be used.
	Interface string

	// TrafficClass is the IP header's byte of that name: four times the DSCP, plus ECN.
	TrafficClass uint8

	// ServiceLevel is InfiniBand's, from 0 to [MaxServiceLevel].
	ServiceLevel uint8

	// Near lists, between commas, the RDMA devices to try before all others.
	Near string

	// Streams is the most links to one peer, up to [MaxRails].
	Streams int
}

// MaxServiceLevel is the highest that InfiniBand has.
const MaxServiceLevel = 15

// An Endpoint holds what the links of one provider share.
type Endpoint interface {
	// Connect makes a link. Both peers call it at the same time, and calls for
	// different peers may overlap. If this peer is out of the provider's reach,
	// the error matches [ErrUnavailable].
	Connect(ctx context.Context, m Meeting) (Link, error)

	// Close is called once every link is closed.
	Close() error
}

// A Checker is an endpoint that can tell, with no peer, whether it could make a link.
// Without it, a provider is taken to work if it opens.
type Checker interface {
	// Check takes what one link needs, such as pinned memory, and gives it back. The endpoint is closed next.
	Check(ctx context.Context) error
}

// A Relay is an endpoint whose links are in another process, as a plugin's are.
type Relay interface {
	// ConnectRelay is called in place of Connect when the peer's endpoint is a Relay too.
	// The two may then add frames of their own to the links' bytes.
	ConnectRelay(ctx context.Context, m Meeting) (Link, error)
}

// MaxExchange limits one message of [Meeting.Exchange].
const MaxExchange = 16 << 10

// A Meeting is the bootstrap connection: the authenticated TCP connection over which two peers set up a link.
type Meeting interface {
	// Dialed is true on exactly one of the two sides.
	Dialed() bool

	// Addrs gives the two ends of the connection.
	Addrs() (local, remote netip.AddrPort)

	// Secret is known to these two peers alone, and never crosses the network.
	// A provider that opens a side channel uses it to tell the peer from any other process.
	Secret() []byte

	// Exchange sends ours and returns what the peer passed to its matching call.
	// It fails if the peer's Connect has failed.
	Exchange(ctx context.Context, ours []byte) (theirs []byte, err error)

	// Trial sends known bytes each way, and fails on both sides unless they arrive on
	// both before ctx ends. It lets a provider choose among paths. The link that
	// Connect returns is put to the trial in any case.
	Trial(ctx context.Context, link Link) error

	// Hijack ends the handshake, and gives the caller the connection's non-blocking socket.
	// No other provider can be tried afterwards.
	Hijack() (fd int, err error)
}

// An Encrypter is a [Meeting] that may be encrypted. A provider that makes further TCP connections
// to the peer must not carry in the clear what the bootstrap connection would hide.
type Encrypter interface {
	Encrypted() bool

	// Encrypt takes over a connection to the peer, which calls it too, and returns a local socket
	// to use in its place. It fails in a plugin.
	Encrypt(ctx context.Context, conn Socket) (Socket, error)
}

// A Socket is a connection of package net. This package does not import that, since it would link every program against the C library.
type Socket interface {
	io.Closer
	syscall.Conn
}

// A Link is a reliable, ordered byte stream to one peer. No method blocks, and
// none keeps a slice that it was given.
//
// One goroutine may be in Read, or in a method of [Polled], while another is in
// Write. Close runs alone. After any error the link is only closed. Unless it is a
// [Mapper] or took over the bootstrap connection, a failover replaces it and nothing is lost.
type Link interface {
	// Read copies bytes that have arrived into p. It returns 0 and no error when
	// there are none. A link that can tell that its peer has gone returns an
	// error, once the bytes before that have been read.
	Read(p []byte) (int, error)

	// Write takes as many bytes as it has room for, in order, and returns how
	// many. A full queue gives a short count, never an error. Slices may be empty.
	Write(parts [][]byte) (int, error)

	// Fd is watched with edge-triggered epoll. It must signal when Read has new
	// bytes or an error, and when there is room again after a short Write.
	Fd() int

	// Close frees the link. Bytes not yet delivered may be lost.
	Close() error
}

// Polled is a link whose Read makes no system call, so that a waiter can spin on
// it, and whose descriptor signals only on request. Without it, a link is read
// when its descriptor signals.
//
// Links that share a queue return the same Fd, and these methods are then called
// on any one of them, possibly from several goroutines. A failure that they find
// is returned by the next Read of each link that it concerns.
type Polled interface {
	// Poll collects finished work from the queue. It precedes each round of
	// calls to Read, Write and Written.
	Poll()

	// Arm asks for the descriptor to signal at the next event. The caller polls
	// once more before it sleeps, so earlier events need no signal.
	Arm()

	// Ack clears the descriptor after it has signalled.
	Ack()
}

// A Counter is a link that can tell how much has arrived. Without it, the results of a round in place are copied once more.
type Counter interface {
	// Unread is a number of bytes that the next Read can return in full.
	Unread() int
}

// A Mapper is a link to a peer whose pool memory can be mapped here, so that
// payloads are borrowed where they lie. Without it, they are copied.
type Mapper interface {
	// Map returns n bytes of the peer's pool. The place is the peer's word, and
	// must be checked. The slice is valid until the link is closed.
	Map(at Place, n int) ([]byte, error)

	// Detach is Close for a link whose peer may still be touching this process's
	// pool. It calls released, from any goroutine, once the peer has closed its
	// side or exited. If the endpoint is closed first, it never does.
	Detach(released func()) error
}

// A RemoteWriter is a link that can write pinned memory straight into the peer's
// pinned memory. Without it, or when memory cannot be pinned, payloads go through
// Write. Closing the link ends all access in both directions.
//
// WriteRemote and Written are never called at the same time as Write.
type RemoteWriter interface {
	// Registrar pins memory for this link. Links on one device return equal values.
	Registrar() Registrar

	// WriteRemote starts copying src, which is not empty and is pinned under the
	// key local, to the peer's address addr, pinned under remote. It returns false
	// if the queue is full; the descriptor then signals as after a short Write.
	// The bytes land before any that are given to Write later.
	WriteRemote(src []byte, local, addr, remote uint64) (started bool, err error)

	// Written counts the remote writes that have finished with their source.
	// They finish in order, and each is an event for [Polled.Arm].
	Written() uint64

	// Halt ends all access in both directions before it returns, and makes the link
	// fail. It may be called at the same time as Read, but not as Write.
	Halt()
}

// A RemoteQueue is a [RemoteWriter] that also reads, and that starts many operations at once. Without it, a
// fetch asks the peer to write, and a write that the peer must hear of is followed by bytes of the stream.
// Its device has [Device.Acks].
type RemoteQueue interface {
	RemoteWriter

	// Queue is WriteRemote for an operation that need not start before the next call of Write or Post. It is
	// counted by Written, in order with the others. A read has finished when its bytes are here.
	Queue(op Remote) (queued bool, err error)

	// Post starts what was queued on all links with this Fd. A failure is returned by the next Read of the link that it concerns.
	Post()
}

// A Remote is an operation on a peer's pinned memory.
type Remote struct {
	Mem          []byte // here, and not empty
	Local        uint64 // its key
	Addr, Remote uint64 // there
	Read         bool   // it fills Mem

	// Notice, unless it is 0, follows a write in the peer's stream, as a little-endian number of 8 bytes.
	Notice uint8
}

// A Striped link was set up together with others to the same peer, and large
// transfers are spread over all of these rails. Without it, there is one rail.
type Striped interface {
	// Rails returns the other links, in the same order on both sides. They are of
	// the same kind as this one, have passed [Meeting.Trial], and are the caller's to close.
	Rails() []Link
}

// MaxRails limits the links to one peer.
const MaxRails = 4
