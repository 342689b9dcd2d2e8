package commit

import (
	"errors"
	"maps"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/pinion-ps/pinion/core/sim"
)

// Faults follow messages, so that they strike at every step of the protocol. None begins after faultTime.
const (
	faultTime = 8 * time.Second
	calmTime  = 30 * time.Second
)

// A simulation is a cluster whose clients make random calls.
type simulation struct {
	*cluster
	keys  []int // those that the calls use, which are few in a schedule with much contention
	lanes map[*client]int
}

func TestSimulatedCommits(t *testing.T) {
	t.Parallel()
	reached := map[string]int{}
	sim.Run(t, 800, func(w *sim.World) { simulate(w, reached) })
	for _, path := range slices.Sorted(maps.Keys(reached)) {
		t.Logf("%9d  %s", reached[path], path)
	}
	if os.Getenv("SIM_SEED") != "" {
		return
	}
	for _, path := range []string{
		"wait for the lock", "unlock", "inquiry that commits", "inquiry that aborts", "recovery that commits", "recovery that aborts",
		"unknown outcome, applied 0 times", "unknown outcome, applied 1 times", "lapsed pause", "survey", "survey that names a client",
		"second answer", "commit answered from the receipts", "session that was not resumed", "session from a checkpoint", "check without room",
	} {
		assert.Positive(t, reached[path], "no schedule reached this: %s", path)
	}
}

func simulate(w *sim.World, reached map[string]int) {
	s := &simulation{cluster: newCluster(w, 1+w.IntN(4), reached), keys: w.Perm(len(keyNames))[:2+w.IntN(len(keyNames)-1)], lanes: map[*client]int{}}
	s.jitter, s.faulty = w.Between(time.Millisecond, 10*time.Millisecond), w.IntN(8) > 0
	faultless, faults, rarity := !s.faulty, w.IntN(12), 30<<w.IntN(4)
	s.expose = func(n *conn, weight int) {
		if faults > 0 && s.mishap(rarity/weight) {
			faults--
			w.After(s.moment(), func() { s.fault(n) })
		}
	}
	w.After(faultTime, func() { s.faulty = false })
	for range 1 + w.IntN(4) {
		s.startCalls()
	}
	s.await("calls have not returned", func() bool { return len(s.lanes) == 0 })
	s.faulty = false
	s.await("a server is down, or still has a transaction, a lock or a cut", s.quiet)

	last := &call{}
	s.startClient().start(last)
	s.await("the last snapshot has not returned", func() bool { return last.ended != 0 })
	for _, c := range s.clients {
		if c.Alive() {
			[]func(){c.leave, c.crash}[w.IntN(2)]()
		}
	}
	s.await("a server still has a session", func() bool {
		return s.quiet() && !slices.ContainsFunc(s.servers, func(s *server) bool { return len(s.p.sessions) > 0 || !s.p.Deadline().IsZero() })
	})
	for _, k := range s.calls {
		w.Require(!faultless || len(k.attempts) == 1 && (k.err == nil || errors.Is(k.err, errMissing)), "with no fault, %v took %d attempts", k, len(k.attempts))
	}
	reached["call"] += len(s.calls)
	s.checkHistory()
}

func (s *simulation) await(complaint string, done func() bool) {
	for end := max(s.Now(), faultTime) + calmTime; s.Now() < end && !done(); {
		s.Advance(retry)
	}
	s.Require(done(), "%s", complaint)
}

func (s *simulation) quiet() bool {
	return !slices.ContainsFunc(s.servers, func(s *server) bool {
		p := s.p
		return !s.Alive() || s.works > 0 || p.locks.sole != nil || len(p.locks.keys)+len(p.cuts)+p.recovering > 0 || p.delayed.First() != nil || p.undecided.First() != nil
	})
}

// startCalls starts a client with a few lanes, each of which makes one call after another.
func (s *simulation) startCalls() {
	c := s.startClient()
	var lane func(left int)
	lane = func(left int) {
		if left > 0 {
			k := s.randomCall()
			k.then = func() { c.After(4*s.moment(), func() { lane(left - 1) }) }
			c.start(k)
		} else if s.lanes[c]--; s.lanes[c] == 0 {
			delete(s.lanes, c)
		}
	}
	s.lanes[c] = 1 + s.IntN(3)
	for range s.lanes[c] {
		lane(1 + s.IntN(6))
	}
}

func (s *simulation) randomCall() *call {
	k, ops := &call{}, []string{"pull", "pull", "pull", "need"}
	switch kind := s.IntN(8); {
	case kind == 0:
		return k
	case kind > 2:
		k.plan.Writes, k.gradual, ops = true, kind == 3, []string{"set", "set", "add", "add", "add", "step", "delete"}
	}
	for range 1 + s.IntN(3) {
		ch := change{op: ops[s.IntN(len(ops))], key: s.keys[s.IntN(len(s.keys))]}
		if ch.writes() && ch.op != "delete" {
			ch.value = 1 + s.Int64N(1e6)
		}
		k.changes = append(k.changes, ch)
	}
	k.plan.Solo, k.plan.Eager = len(s.ranks(k.changes)) == 1 && s.IntN(4) > 0, !k.plan.Writes || s.IntN(2) == 0
	return k
}

// fault strikes a connection that is in use, or one of its ends.
func (s *simulation) fault(n *conn) {
	switch c := n.client; s.IntN(10) {
	case 0, 1:
		s.restart(n.server)
	case 2:
		for _, server := range s.servers {
			s.restart(server)
		}
	case 3:
		if s.lanes[c] > 0 {
			c.crash()
			delete(s.lanes, c)
			s.startCalls()
		}
	case 4, 5:
		n.cut()
	case 6:
		c.Pause(s.Between(0, 2*cutPatience))
	case 7:
		n.server.Pause(s.lag())
	default:
		c.After(0, func() {
			if len(c.running) > 0 {
				k := c.running[s.IntN(len(c.running))]
				k.canceled = k.Active()
				[]func(error){k.Cancel, k.GiveUp}[s.IntN(2)](errCanceled)
			}
		})
	}
	if server := s.servers[s.IntN(len(s.servers))]; s.IntN(2) == 0 {
		server.after(s.lag(), server.checkpoint)
	}
}

func (s *simulation) restart(server *server) {
	if server.Alive() {
		server.crash()
		s.After(s.lag(), func() { s.startServer(server.rank, server.disk) })
	}
}

func TestTheSimulatorFindsPlantedBugs(t *testing.T) {
	t.Parallel()
	for _, bug := range []struct{ name, file, right, wrong string }{
		{"a server that has answered an inquiry still takes the client's word", "participant.go", "p.doubt(s.tx)", ""},
		{"a client waits with locks on higher servers", "coordinator.go", "c.Driver.Send(c.shares[i].server, wire.Unlock, false, 0)", "continue"},
		{"a session is forgotten without a survey", "session.go", "s.Shared || s.tx != nil", "s.tx != nil"},
		{"a commit does not carry the highest stamp", "coordinator.go", "max(c.stamp, s.stamp)", "s.stamp"},
	} {
		t.Run(bug.name, func(t *testing.T) { sim.Plant(t, "TestSimulatedCommits", bug.file, bug.right, bug.wrong) })
	}
}
