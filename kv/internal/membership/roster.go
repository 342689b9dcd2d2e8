package membership

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// maxListed is how many workers a roster names.
const maxListed = 64

// Roster says who is in the job, and who is missing.
func (s *Scheduler) Roster() *wire.Roster {
	r := &wire.Roster{Groups: s.size.Groups, Workers: max(len(s.workers), 1), Waiting: len(s.waiting[wire.Worker]), Generations: s.generations, Barrier: s.oldestBarrier()}
	servers := s.arrange(wire.Server)
	if len(servers) == 0 {
		servers = []*member{nil}
	}
	r.Servers = make([]wire.ServerAddr, len(servers))
	for rank, m := range servers {
		if m != nil {
			r.Servers[rank].Addr = wire.ShareOfOffer(m.Server.Addr, len(servers))
		}
		if m != nil && m.rank >= 0 && m.Server.Assigned != 0 {
			r.Servers[rank].ID = m.ID
		}
	}
	r.MissingServers, r.MissingWorkers = missing(wire.Server, servers), missing(wire.Worker, s.arrange(wire.Worker))
	if r.MissingServers == "" && (s.phase != serving || !s.settled()) {
		r.MissingServers = "the servers are still loading their store, or one is stopping"
	}
	var busy []string
	for rank, m := range s.workers {
		if m == nil {
			continue
		}
		r.Present++
		if len(r.Members) < maxListed {
			r.Members = append(r.Members, wire.RosterWorker{Rank: rank, Host: m.Host})
		}
		if !s.wantsNext(m) {
			busy = append(busy, rankName(wire.Worker, rank))
		}
	}
	if len(busy) == len(s.workers) && len(busy) > 0 {
		r.MissingWorkers = fmt.Sprintf("the job's %d workers had already joined, and %d of them have not left", len(s.workers), r.Present)
	} else if len(busy) > 0 {
		r.MissingWorkers = strings.TrimPrefix(r.MissingWorkers+"; these have neither regrouped nor left: "+wire.Some(busy), "; ")
	}
	return r
}

// missing names the ranks that are free, or returns "".
func missing(role wire.Role, ranks []*member) string {
	var absent []string
	for rank, m := range ranks {
		if m == nil {
			absent = append(absent, rankName(role, rank))
		}
	}
	if absent == nil {
		return ""
	}
	return fmt.Sprintf("%d of %d %ss never joined: %s", len(absent), len(ranks), role, wire.Some(absent))
}

// JoinTimeout is the error of a job that still lacks what a roster says.
func JoinTimeout(timeout time.Duration, lacks ...string) error {
	lacks = slices.DeleteFunc(lacks, func(s string) bool { return s == "" })
	return core.Errorf(wire.ErrJoinTimeout, "gave up after %v: %s", timeout, strings.Join(lacks, "; ")).
		Fix("start what is missing with the same --scheduler, --job and token, or raise --join-timeout")
}
