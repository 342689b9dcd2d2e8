package membership

import (
	"fmt"
	"math/bits"
	"slices"
	"testing"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/sim"
	"github.com/pinion-ps/pinion/kv/internal/session"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// The simulated job has servers with checkpoints, and workers that meet at one barrier after another and
// regroup when one fails. For a while, any process may crash, pause or lose its connection.
const (
	faultTime = 4 * time.Second
	calmTime  = 20 * time.Second
	grace     = time.Second
	maxDelay  = 40 * time.Millisecond
)

type job struct {
	*sim.World
	size      wire.Size
	scheduler *schedulerProcess
	nodes     []*node // the latest process of each rank: servers, then workers
	started   int

	// What the checks remember. A generation is known by its Ranks, which nothing copies.
	issued    wire.Epoch
	witnesses []string // the servers when that was
	holders   map[holding]*node
	arrivals  map[holding]uint64
	lost      map[wire.Origin]bool // some server has dropped writes that were made under it
}

type holding struct {
	generation *byte
	rank       int
}

func (j *job) now() time.Time { return time.Unix(0, 0).Add(j.Now()) }

func (j *job) newProcess(role string) *sim.Process {
	j.started++
	return j.NewProcess(fmt.Sprint(role, "#", j.started))
}

type schedulerProcess struct {
	*sim.Process
	*Scheduler
	conns []*simConn // by Conn
}

type simConn struct {
	id        Conn
	node      *node
	scheduler *schedulerProcess
	up, down  *sim.Pipe
}

func (j *job) startScheduler() {
	p := j.newProcess("scheduler")
	j.scheduler = &schedulerProcess{Process: p, Scheduler: NewScheduler(SchedulerConfig{ID: p.Name, Size: j.size, Grace: grace}, j.now())}
}

func (j *job) schedulerActs(s *schedulerProcess, out Actions) {
	for _, send := range out.Sends {
		c := s.conns[send.To]
		j.Logf("%s -> %s: %v", s.Name, c.node.Name, (*printedUpdate)(&send.Update))
		j.checkIssued(s, send.Update)
		c.down.Send(func() { c.node.receive(send.Update) })
	}
	if due := s.Deadline(); !due.IsZero() {
		s.After(due.Sub(j.now()), func() {
			if s.Deadline().Equal(due) {
				j.schedulerActs(s, s.Tick(j.now()))
			}
		})
	}
}

// checkIssued requires a new epoch to be above the last one, of whichever scheduler, as long as one server has seen both.
func (j *job) checkIssued(s *schedulerProcess, u wire.Update) {
	if (u.Generation == nil || u.Generation.Epoch != s.epoch) && u.Assignment == nil || s.phase == gathering {
		return
	}
	servers := []string{s.Name}
	for _, m := range s.servers {
		servers = append(servers, m.ID)
	}
	if slices.ContainsFunc(servers, func(id string) bool { return slices.Contains(j.witnesses, id) }) {
		j.Require(s.epoch > j.issued || s.epoch == j.issued && j.witnesses[0] == s.Name, "%s issued epoch %v after %v", s.Name, s.epoch, j.issued)
	}
	j.issued, j.witnesses = s.epoch, servers
}

// cut breaks a connection. Each end notices that in its own time.
func (j *job) cut(c *simConn, why error) {
	if c == nil || c.node.conn != c {
		return
	}
	j.Logf("the connection of %s breaks", c.node.Name)
	c.up.Cut()
	c.down.Cut()
	c.node.conn = nil
	c.scheduler.After(j.Between(0, 10*maxDelay), func() { j.schedulerActs(c.scheduler, c.scheduler.Disconnected(j.now(), c.id, why)) })
	c.node.After(j.Between(0, 10*maxDelay), func() {
		c.node.acts(c.node.Disconnected(j.now(), core.ErrPeerLost))
		c.node.dial()
	})
}

// A node is one run of a server or a worker.
type node struct {
	*sim.Process
	Member
	job   *job
	index int
	conn  *simConn

	busyUntil time.Duration // a server loads one checkpoint at a time
	passed    int           // barriers of a worker's present generation
}

func (j *job) startNode(index int, sealed *node) {
	role, rank := wire.Server, index
	if index >= j.size.Servers {
		role, rank = wire.Worker, index-j.size.Servers
	}
	p := j.newProcess(rankName(role, rank))
	n := &node{Process: p, job: j, index: index, Member: Member{Grace: grace, State: wire.MemberState{ID: p.Name, Role: role, Rank: &rank}}}
	n.State.Server.Durable = role == wire.Server
	if sealed != nil && sealed.State.Server.Sealed {
		n.State.Origin, n.State.Server.Sealed = sealed.State.Origin, true
	}
	j.nodes[index] = n
	n.dial()
}

// restart ends a process, and starts another for its rank.
func (n *node) restart(why error) {
	if !n.Alive() {
		return
	}
	n.Crash()
	n.dropStore()
	n.job.cut(n.conn, why)
	n.job.After(n.job.Between(0, grace), func() { n.job.startNode(n.index, n) })
}

func (n *node) dial() {
	pauses := session.Redial()
	var try func()
	try = func() {
		s := n.job.scheduler
		if !s.Alive() {
			n.After(pauses.Next(), try)
			return
		}
		n.conn = &simConn{Conn(len(s.conns)), n, s, sim.NewPipe(s.Process, maxDelay), sim.NewPipe(n.Process, maxDelay)}
		s.conns = append(s.conns, n.conn)
		n.acts(n.Connected())
	}
	n.After(pauses.Next(), try)
}

func (n *node) acts(out MemberActions) {
	j := n.job
	if c, state := n.conn, n.State; out.Send && c != nil {
		j.Logf("%s -> %s: %v", n.Name, c.scheduler.Name, (*printedState)(&state))
		c.up.Send(func() { j.schedulerActs(c.scheduler, c.scheduler.Receive(j.now(), c.id, "here", state)) })
	}
}

func (n *node) receive(u wire.Update) {
	j, before := n.job, n.State.Generation.Epoch
	out := n.Receive(u)
	n.acts(out)
	switch {
	case u.Refusal != nil:
		n.restart(core.ErrPeerLeft)
	case n.State.Role == wire.Server:
		n.serve(u)
	case n.State.Generation.Epoch != before:
		at := holding{&n.State.Generation.Ranks[0], *n.State.Rank}
		j.Require(n.State.Generation.Has(at.rank) && j.holders[at] == nil, "%s is not the one worker with its rank in generation %v", n.Name, n.State.Generation.Epoch)
		j.holders[at], n.passed = n, 0
		n.work()
	case u.Servers != nil && before == 0:
		n.acts(n.Regroup(0))
	case len(out.Barriers) > 0 && out.Barriers[0].Through > out.Barriers[0].After:
		n.barrierEnded(out.Barriers[0])
	}
}

// serve claims the rank's files, and carries out assignments.
func (n *node) serve(u wire.Update) {
	j := n.job
	report := func(change func(*wire.ServerState) wire.Origin) {
		n.busyUntil = max(n.busyUntil, j.Now()) + j.Between(0, 5*maxDelay)
		n.After(n.busyUntil-j.Now(), func() {
			state := n.State.Server
			origin := change(&state)
			n.acts(n.Serve(state, origin))
		})
	}
	if u.Placement != nil {
		report(func(s *wire.ServerState) wire.Origin { s.Claimed = true; return n.State.Origin })
	}
	if a := u.Assignment; a != nil {
		report(func(s *wire.ServerState) wire.Origin {
			if !a.Keeps(n.State.Origin) {
				n.dropStore()
			}
			s.Assigned, s.Sealed, s.Used = a.Epoch, false, true
			return a.Origin
		})
	}
}

// dropStore takes any store that is not sealed to have been written to.
func (n *node) dropStore() {
	if s := n.State.Server; s.Assigned != 0 && !s.Sealed {
		n.job.lost[n.State.Origin] = true
	}
}

// work goes to the next barrier after a while. A generation that lacks a worker regroups now and then, to take it in.
func (n *node) work() {
	j, generation := n.job, n.State.Generation
	n.After(j.Between(0, grace), func() {
		switch {
		case n.State.Generation.Epoch != generation.Epoch:
		case n.passed >= 2 && bits.OnesCount8(generation.Ranks[0]) < j.size.Workers:
			n.acts(n.Regroup(generation.Epoch))
		default:
			number, out := n.Arrive(0, nil)
			j.arrivals[holding{&generation.Ranks[0], *n.State.Rank}] = number
			n.acts(out)
		}
	})
}

func (n *node) barrierEnded(o BarrierOutcome) {
	j, generation := n.job, n.State.Generation
	if o.Err != nil {
		n.acts(n.Regroup(generation.Epoch))
		return
	}
	for rank := range j.size.Workers {
		j.Require(!generation.Has(rank) || j.arrivals[holding{&generation.Ranks[0], rank}] >= o.Through,
			"%s passed barrier %d before worker %d had come", n.Name, o.Through, rank)
	}
	n.passed++
	n.work()
}

func (j *job) fault() {
	n := j.nodes[j.IntN(len(j.nodes))]
	switch s := j.scheduler; j.IntN(6) {
	case 0:
		n.restart(core.ErrPeerLost)
	case 1:
		j.cut(n.conn, core.ErrPeerLost)
	case 2:
		n.Pause(j.Between(0, 2*grace))
	case 3:
		s.Pause(j.Between(0, grace))
	case 4:
		j.stopServer()
	default:
		if s.Alive() {
			s.Crash()
			for _, c := range s.conns {
				j.cut(c, core.ErrPeerLost)
			}
			j.After(j.Between(0, grace), j.startScheduler)
		}
	}
}

// stopServer seals all servers, if they hold one store, and restarts one of them with nothing lost.
func (j *job) stopServer() {
	servers := j.nodes[:j.size.Servers]
	if slices.ContainsFunc(servers, func(n *node) bool {
		return !n.Alive() || n.State.Server.Assigned == 0 || n.State.Origin != servers[0].State.Origin || n.busyUntil >= j.Now()
	}) {
		return
	}
	for _, n := range servers {
		state := n.State.Server
		state.Sealed = true
		n.acts(n.Serve(state, n.State.Origin))
	}
	servers[j.IntN(len(servers))].restart(core.ErrPeerLeft)
}

func TestSimulatedJobs(t *testing.T) {
	t.Parallel()
	sim.Run(t, 3000, func(w *sim.World) {
		j := &job{World: w, holders: map[holding]*node{}, arrivals: map[holding]uint64{}, lost: map[wire.Origin]bool{}}
		j.size = wire.Size{Workers: 1 + w.IntN(3), Servers: 1 + w.IntN(3), Groups: 1, MinWorkers: w.IntN(2)}
		j.nodes = make([]*node, j.size.Servers+j.size.Workers)
		j.startScheduler()
		for i := range j.nodes {
			j.startNode(i, nil)
		}
		for range w.IntN(12) {
			w.After(w.Between(0, faultTime), j.fault)
		}
		w.Advance(faultTime + 2*grace)
		for end := w.Now() + calmTime; w.Now() < end && j.unsettled() != ""; {
			w.Advance(grace / 4)
		}
		w.Require(j.unsettled() == "", "%s is not at work with the others at the end", j.unsettled())
		w.Require(!j.lost[j.nodes[0].State.Origin], "writes were lost, and clients cannot tell, because the origin has stayed")
	})
}

// unsettled names a process that is not in the job, holds another store than server 0, or has not passed barriers with all workers.
func (j *job) unsettled() string {
	origin, generation := j.nodes[0].State.Origin, j.nodes[j.size.Servers].State.Generation
	for _, n := range j.nodes {
		if !n.Alive() || n.Link.State != session.Up || n.Servers == nil || n.Servers.Origin != origin || n.State.Origin != origin ||
			n.State.Role == wire.Worker && (n.State.Generation.Epoch != generation.Epoch || n.passed < 2) {
			return n.Name
		}
	}
	return ""
}

func TestTheSimulatorFindsPlantedBugs(t *testing.T) {
	t.Parallel()
	t.Run("a new scheduler ignores its predecessor's epochs", func(t *testing.T) {
		sim.Plant(t, "TestSimulatedJobs", "scheduler.go", "if e > s.epoch {", "if false {")
	})
	t.Run("a worker that was left out of a generation waits at its barrier for ever", func(t *testing.T) {
		sim.Plant(t, "TestSimulatedJobs", "barrier.go", "case m.Role == wire.Worker && !s.inGeneration(m):", "case false:")
	})
}
