package membership

import (
	"cmp"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// ranks gives the members of a role by rank, with nil for a rank that is free.
func (s *Scheduler) ranks(role wire.Role) []*member {
	if role == wire.Server {
		return s.servers
	}
	return s.workers
}

func count(ranks []*member) (n int) {
	for _, m := range ranks {
		if m != nil {
			n++
		}
	}
	return n
}

// resize is called only while all ranks of the role that changes are free.
func (s *Scheduler) resize(size wire.Size) {
	if size.Workers != s.size.Workers {
		s.workers = make([]*member, size.Workers*size.Groups)
	}
	if size.Servers != s.size.Servers {
		s.servers = make([]*member, size.Servers*size.Groups)
	}
	s.size = size
}

// checkSize refuses a member that belongs to a job of another size. It also settles a count that was left to the launchers.
func (s *Scheduler) checkSize(m *member) error {
	size, launched := s.size, 0
	if m.Launch != nil && m.Rank == nil {
		launched = m.Launch.Count
	}
	switch held := m.Size; {
	case held != nil:
		size.Workers, size.Servers = cmp.Or(size.Workers, held.Workers), cmp.Or(size.Servers, held.Servers)
		if held.Groups != size.Groups || held.Servers != size.Servers || m.Role == wire.Worker && held.Workers != size.Workers {
			return core.Errorf(core.ErrRefused, "this process joined a job of %d workers and %d servers, and the scheduler now has one of %d and %d",
				held.Workers*held.Groups, held.Servers*held.Groups, size.Workers*size.Groups, size.Servers*size.Groups).
				Fix("start the scheduler as before, or restart the whole job")
		}
	case m.Role == wire.Server:
		size.Servers = cmp.Or(size.Servers, max(launched/size.Groups, 1))
		// A responder must know the number of workers before it serves, and its own program may be what starts the worker.
		if m.Server.Responds && m.Launch == nil {
			size.Workers = cmp.Or(size.Workers, 1)
		}
	case s.cfg.Size.Workers == 0 && (size.Workers == 0 || s.idle()):
		size.Workers = max(launched/size.Groups, 1)
	}
	if !size.Valid() {
		return core.Errorf(core.ErrLimit, "the launcher started %d %ss, and a job has at most %d workers and %d servers", launched, m.Role, wire.MaxWorkers, wire.MaxServers)
	}
	s.resize(size)
	ranks := len(s.ranks(m.Role))
	if launched > ranks || launched > 0 && launched != ranks && m.Role == wire.Worker && s.cfg.Size.Workers == 0 {
		return core.Errorf(core.ErrRefused, "the launcher started %d %ss, and the job has %d", launched, m.Role, ranks).
			Fix("start the scheduler with the right --%ss, or give each process its --rank", m.Role)
	}
	return nil
}

// idle reports whether nothing depends on the number of workers.
func (s *Scheduler) idle() bool {
	responds := func(m *member) bool { return m != nil && m.Server.Responds }
	return count(s.workers) == 0 && len(s.waiting[wire.Worker]) == 0 && !slices.ContainsFunc(s.servers, responds)
}

// wanted is the rank that a member has or asks for. That of a launcher or of a stored shard counts only in a job of its size.
func (s *Scheduler) wanted(m *member) (rank int, ok bool) {
	ranks := len(s.ranks(m.Role))
	switch {
	case m.rank >= 0:
		return m.rank, true
	case m.Rank != nil:
		return *m.Rank, true
	case m.Stored != nil && m.Stored.Count == ranks:
		return m.Stored.Rank, true
	case m.Launch != nil && (m.Launch.Count == 0 || m.Launch.Count == ranks):
		return m.Launch.Rank, true
	}
	return 0, false
}

// checkRank refuses a rank that is taken, and a server too many. A worker too many waits for a rank.
func (s *Scheduler) checkRank(m *member) error {
	ranks := s.ranks(m.Role)
	if rank, ok := s.wanted(m); ok {
		if rank < 0 || rank >= len(ranks) {
			return core.Errorf(core.ErrInvalid, "there is no %s rank %d: the job has ranks 0 to %d", m.Role, rank, len(ranks)-1).
				Fix("give another --rank, or start the scheduler with more --%ss", m.Role)
		}
		other := ranks[rank]
		for _, w := range s.waiting[m.Role] {
			if theirs, ok := s.wanted(w); ok && theirs == rank {
				other = w
			}
		}
		if other != nil && m.Size != nil && other.Size == nil && other.rank < 0 {
			return nil // This member held the rank before the other asked for it.
		}
		if other != nil && (!s.cfg.Patient || m.Size != nil) {
			return core.Errorf(core.ErrRefused, "%s rank %d is already taken, by %v", m.Role, rank, other).
				Fix("give each %s its own --rank, or leave the flag out", m.Role)
		}
	}
	if m.Role == wire.Server && m.Size == nil && !s.cfg.Patient && count(ranks)+len(s.waiting[m.Role]) >= len(ranks) {
		return core.Errorf(core.ErrRefused, "the job already has all of its %d servers", len(ranks)).
			Fix("start the scheduler with more --servers")
	}
	return nil
}

// arrange gives the ranks as they would be with waiting members in the free ones:
// first those that asked for a rank, and then the rest in order of arrival. Those get no rank whose worker may yet come back.
func (s *Scheduler) arrange(role wire.Role) []*member {
	ranks := slices.Clone(s.ranks(role))
	var rest []*member
	for _, m := range s.waiting[role] {
		if rank, ok := s.wanted(m); !ok {
			rest = append(rest, m)
		} else if rank >= 0 && rank < len(ranks) && ranks[rank] == nil {
			ranks[rank] = m
		}
	}
	for rank := 0; rank < len(ranks) && len(rest) > 0; rank++ {
		if ranks[rank] == nil && (role != wire.Worker || !s.generation.absent(rank)) {
			ranks[rank], rest = rest[0], rest[1:]
		}
	}
	return ranks
}

// placeAll carries out an arrangement.
func (s *Scheduler) placeAll(role wire.Role, ranks []*member) {
	for rank, m := range ranks {
		if m != nil && m.rank < 0 {
			s.place(m, rank)
		}
	}
	s.waiting[role] = slices.DeleteFunc(s.waiting[role], func(m *member) bool { return m.rank >= 0 })
}

func (s *Scheduler) place(m *member, rank int) {
	m.rank, s.ranks(m.Role)[rank] = rank, m
	s.rename(m, rankName(m.Role, rank))
}

// placement returns nil if the member has been sent it. It is sent again if the job's size has changed, which a server may learn late.
func (s *Scheduler) placement(m *member) *wire.Placement {
	if m.toldSize == s.size {
		return nil
	}
	m.toldSize = s.size
	return &wire.Placement{Rank: max(m.rank, 0), Size: s.size}
}
