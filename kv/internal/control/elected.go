package control

import (
	"context"
	"net/netip"
	"sync"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/membership"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Directory says which of a job's servers is its scheduler. Package etcd has one.
type Directory interface {
	// Follow calls elected with each scheduler that it finds, perhaps more than once, until ctx ends.
	// With self, it makes this process the scheduler whenever there is none.
	Follow(ctx context.Context, self *wire.ServerAddr, elected func(wire.ServerAddr))

	// Route is as that of a [Transport], for the way to the directory.
	Route() (local, remote netip.AddrPort, everywhere bool)

	// Close is called once Follow has returned, and lets another server be elected at once.
	Close()
}

// A Dialer returns when the directory has answered. For a candidate, it checks that the process could be elected.
type Dialer func(ctx context.Context, m *Member, candidate bool) (Directory, error)

// elected is the [Transport] to whichever server a directory names, and runs the scheduler while that is this process.
//
// A scheduler goes on until it learns of its successor, so a job outlasts its directory. The two cannot
// both issue epochs: each needs all servers for that, and a server listens to one scheduler at a time.
type elected struct {
	Directory
	member *Member
	size   *wire.Size // of the job, if this process is a candidate
	begin  sync.Once

	mu        sync.Mutex
	current   *direct
	scheduler *Scheduler
}

// Push first starts to follow the directory, since only then does a server know its addresses.
func (t *elected) Push() {
	t.begin.Do(func() {
		m := t.member
		var self *wire.ServerAddr
		if state := m.View().State; t.size != nil {
			self = &wire.ServerAddr{ID: state.ID, Addr: state.Server.Addr}
		}
		m.Spawn(func() {
			t.Follow(m.Life, self, t.switchTo)
			t.lead(false)
		})
	})
	t.mu.Lock()
	current := t.current
	t.mu.Unlock()
	if current != nil {
		current.Push()
	}
}

// switchTo is called by one goroutine, which alone writes the fields.
func (t *elected) switchTo(holder wire.ServerAddr) {
	m, old := t.member, t.current
	if old != nil && old.to.ID == holder.ID {
		return
	}
	if old != nil {
		old.supersede(core.Errorf(core.ErrPeerLost, "another server has been elected as the scheduler"))
	}
	t.lead(t.size != nil && holder.ID == m.Node.Identity())
	next := newDirect(m, &holder)
	t.mu.Lock()
	t.current = next
	t.mu.Unlock()
	m.Spawn(next.redial)
}

// lead starts or ends this process's time as the scheduler.
func (t *elected) lead(leads bool) {
	old, next := t.scheduler, (*Scheduler)(nil)
	if leads {
		t.member.Logger.Info("this server has been elected as the job's scheduler")
		next = NewScheduler(t.member.Process, membership.SchedulerConfig{Size: *t.size, Patient: true})
	}
	t.mu.Lock()
	t.scheduler = next
	t.mu.Unlock()
	if old != nil {
		old.Resign()
	}
}

// Leading returns the scheduler that this process runs because it has been elected, or nil.
func (m *Member) Leading() *Scheduler {
	t, ok := m.Transport.(*elected)
	if !ok {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.scheduler
}
