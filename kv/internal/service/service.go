// Package service has what a server's services share: connections, requests, and transactions on the store.
//
// The services themselves are in the packages below this one, and none of them imports another.
// Unless it says otherwise, everything here and there runs on the server's first loop.
package service

import (
	"time"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// A Handler takes one request, and owns its windows. r and d are valid until it returns.
// An error is a breach of the protocol, and ends the connection.
type Handler func(c *Conn, r *wire.Request, d *fabric.Delivery) error

// A Service answers some of a server's operations. It may also be a [Watcher], a [Waiter] or a [Canceller].
type Service interface {
	Handlers() map[wire.Op]Handler
}

// A Watcher follows the generations of workers.
type Watcher interface {
	// Entered says that a worker is in the generation of c.Membership. An error is a breach of the protocol.
	Entered(c *Conn) error

	// Left says that a worker has left a generation. c is nil for one that never entered it on this server.
	Left(c *Conn, generation wire.Epoch, rank int, why error)
}

// A Waiter has requests that wait for workers. It calls [Host.Watch] when one begins to.
type Waiter interface {
	// Waits adds them to a list. now is on [wire.Clock].
	Waits(list []wire.Wait, now time.Duration) []wire.Wait
}

// A Canceller keeps requests of its own, which do not go through [Conn.Accept].
type Canceller interface {
	// Cancel gives up the request with this ID, if the service has one.
	Cancel(c *Conn, id uint32, why error)

	// Disconnected gives up all of a connection's requests.
	Disconnected(c *Conn, why error)
}

// A Host is what a server lends to its services.
type Host struct {
	Rank, Servers int
	PeerTimeout   time.Duration
	Run           func(func()) // has the first loop call a function soon
	Watch         func()
	Pool          *mempool.Pool
	Loops         *loop.Group
	Pipeline      *pipeline.Pipeline
	Storage       *storage.Storage

	// Traffic is by provider.
	Traffic map[string]*wire.Traffic

	requests     container.FreeList[Request]
	transactions container.FreeList[Transaction]
	stagings     container.FreeList[staging]
	room
	header, payload []byte
}
