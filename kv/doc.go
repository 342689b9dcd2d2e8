// Package kv is a parameter server: workers give tensors to servers, which store
// them or sum them, and a scheduler brings the two together.
//
// A worker calls [Join]. It can then use the servers in five ways:
//
//   - As a store: [Client.Push] adds to a key or sets it, and [Client.Pull] reads it.
//   - For rounds: in [Worker.PushPull] every worker gives a tensor, and all get
//     the sum or the mean. Nothing is stored.
//   - For tables: [Client.PullRows] reads rows by id, and [Client.StepRows] has the servers apply gradients.
//   - For versions: [Client.Publish] stores a whole model under a name, and [Client.Fetch] reads one version of it.
//   - For exchanges: in [Worker.Exchange] each worker sends tensors, and the caller's
//     own code on each server, a [Responder], takes them as a batch and responds.
//
// A call that writes happens wholly or not at all, and a pull sees the store as of one commit.
// [Client.Begin] and [Client.Snapshot] do the same for several calls.
//
// Each call takes many keys, and has a Start form that returns a [Handle] so that
// calls can overlap. Any memory will do, and memory from [Client.Alloc] is fastest:
// servers on the same host use it where it lies, and RDMA needs no copy of it.
// Any tensor may lie on a GPU.
//
// [Visit] gives the store alone, without taking a worker's rank. [StartScheduler],
// [StartServer] and [Serve] run the other roles.
//
// This package is a face. To follow a call, start at package internal/client, and then internal/server.
package kv

import "github.com/pinion-ps/pinion/kv/internal/wire"

// Kinds of failure, for [errors.Is]. Package core has those of the layers below,
// such as core.ErrPeerLost and core.ErrQuarantined.
var (
	// ErrMismatch is a type or shape that differs from the stored key's, or from another worker's.
	ErrMismatch = wire.ErrMismatch

	// ErrUnknownKey is a pull of a key that nobody has pushed, or a fetch of a version that is not there.
	ErrUnknownKey = wire.ErrUnknownKey

	// ErrIncomplete is a pull of a key of which only some ranges have been pushed.
	ErrIncomplete = wire.ErrIncomplete

	// ErrAbandoned is a round that another worker cancelled, or an exchange that its own did.
	ErrAbandoned = wire.ErrAbandoned

	// ErrJoinTimeout is a job that still lacked a process after [Config.JoinTimeout].
	ErrJoinTimeout = wire.ErrJoinTimeout

	// ErrRegrouping is a round, an exchange or a barrier that needs a worker who has called [Worker.Regroup].
	ErrRegrouping = wire.ErrRegrouping

	// ErrCheckpoint is a checkpoint that could not be written, or a checkpoint or a log that is damaged.
	ErrCheckpoint = wire.ErrCheckpoint

	// ErrLost is a key or a table of which a server held some or all, and has been replaced with no data folder.
	// It lasts until the key is set again or deleted.
	ErrLost = wire.ErrLost

	// ErrAgain accompanies the error of a [Transaction] or a [Snapshot] that may succeed if it is begun again: a connection
	// broke, or other calls needed a server's memory. A single call tries again by itself, for the peer timeout.
	ErrAgain = wire.ErrAgain

	// ErrTouched accompanies the error of a fetch that had begun to fill its destination. Any other leaves that unchanged.
	ErrTouched = wire.ErrTouched

	// ErrPartial accompanies the error of a write whose outcome is unknown: it was applied wholly, or not at all.
	// Any other error of a write means that nothing was applied.
	ErrPartial = wire.ErrPartial
)

// Limits.
const (
	// MaxKeyLength limits a key, in bytes.
	MaxKeyLength = wire.MaxKeyLength

	// MaxKeys limits the keys that one server stores, and those whose rounds wait for a worker.
	MaxKeys = wire.MaxKeys

	// MaxTensorSize limits a tensor, in bytes.
	MaxTensorSize = wire.MaxTensorSize

	// MaxInFlight limits the tensors in a client's unfinished calls.
	MaxInFlight = wire.MaxRequests

	// MaxExchangeTensors limits the tensors that one exchange sends to and receives from one server.
	MaxExchangeTensors = wire.MaxExchangeTensors

	// MaxWorkers and MaxServers limit a job.
	MaxWorkers = wire.MaxWorkers
	MaxServers = wire.MaxServers
)
