package membership

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// TestScripts runs testdata/*.txt. After a change, "go test -rewrite" writes the output anew.
//
// "job" starts a scheduler. Each line under "run" is an event, and the output has every message that follows from it.
// A process is named by its role's first letter and its rank, such as s0 or w1, and n0 is a worker that asks for no rank. Servers claim and load at once.
//
//	start NAME      a new process connects        barrier NAME    it arrives at the next barrier
//	lose NAME       its connection breaks         regroup NAME    it asks for the next generation
//	connect NAME    it connects again             wait TIME       time passes
//	restart         a new scheduler, to which nobody is connected yet
func TestScripts(t *testing.T) {
	t.Parallel()
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		var s *script
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			if d.Cmd == "job" {
				s = &script{members: map[string]*Member{}, now: time.Unix(0, 0), durable: d.HasArg("data"), logs: d.HasArg("log")}
				s.cfg = SchedulerConfig{Grace: 30 * time.Second, JoinTimeout: 5 * time.Minute, Size: wire.Size{Groups: 1}}
				d.ScanArgs(t, "workers", &s.cfg.Size.Workers)
				d.ScanArgs(t, "servers", &s.cfg.Size.Servers)
				d.MaybeScanArgs(t, "min-workers", &s.cfg.Size.MinWorkers)
				s.do(t, "restart", "")
			}
			s.Reset()
			for line := range strings.Lines(d.Input) {
				event, name, _ := strings.Cut(strings.TrimSpace(line), " ")
				s.do(t, event, name)
				for ; len(s.queue) > 0; s.queue = s.queue[1:] {
					s.queue[0]()
				}
			}
			return s.String()
		})
	})
}

type script struct {
	strings.Builder
	cfg           SchedulerConfig
	durable, logs bool
	now           time.Time
	scheduler     *Scheduler
	members       map[string]*Member
	conns         []string // the name at each
	queue         []func()
}

func (s *script) do(t *testing.T, event, name string) {
	m := s.members[name]
	switch event {
	case "restart":
		s.cfg.ID += "I"
		s.scheduler, s.conns = NewScheduler(s.cfg, s.now), nil
	case "start":
		m = &Member{State: wire.MemberState{ID: fmt.Sprint(name, s.cfg.ID, len(s.conns)), Role: wire.Worker, Rank: new(int(name[1] - '0'))}}
		switch name[0] {
		case 'n':
			m.State.Rank = nil
		case 's':
			m.State.Role, m.State.Server.Durable, m.State.Server.Logs = wire.Server, s.durable, s.logs
			if last := s.members[name]; last != nil && s.logs {
				m.State.Server.Log = wire.LogID{Origin: last.State.Origin, Servers: s.cfg.Size.Servers}
			}
		}
		s.members[name] = m
		fallthrough
	case "connect":
		s.conns = append(s.conns, name)
		s.memberActs(name, m.Connected())
	case "lose":
		conn := slices.Index(s.conns, name)
		s.conns[conn] = ""
		s.schedulerActs(s.scheduler.Disconnected(s.now, Conn(conn), core.Errorf(core.ErrPeerLost, "%s was lost", name)))
	case "barrier":
		_, out := m.Arrive(0, nil)
		s.memberActs(name, out)
	case "regroup":
		s.memberActs(name, m.Regroup(m.State.Generation.Epoch))
	default:
		require.Equal(t, "wait", event)
		d, err := time.ParseDuration(name)
		require.NoError(t, err)
		s.now = s.now.Add(d)
		s.schedulerActs(s.scheduler.Tick(s.now))
	}
}

func (s *script) memberActs(name string, out MemberActions) {
	if state, conn := s.members[name].State.Encode(), slices.Index(s.conns, name); out.Send && conn >= 0 {
		s.queue = append(s.queue, func() {
			state, err := wire.ParseMemberState(state)
			fmt.Fprintln(s, name, "->", orError((*printedState)(&state), err))
			s.schedulerActs(s.scheduler.Receive(s.now, Conn(conn), "at its address", state))
		})
	}
}

func orError(message fmt.Stringer, err error) any {
	if err != nil {
		return err
	}
	return message
}

func (s *script) schedulerActs(out Actions) {
	for _, send := range out.Sends {
		s.queue = append(s.queue, func() {
			name := s.conns[send.To]
			u, err := wire.ParseUpdate(send.Encode())
			fmt.Fprintln(s, name, "<-", orError((*printedUpdate)(&u), err))
			m := s.members[name]
			out := m.Receive(u)
			if server := m.State.Server; m.State.Role == wire.Server && u.Placement != nil && !server.Claimed {
				server.Claimed = true
				out = m.Serve(server, m.State.Origin)
			} else if a := u.Assignment; a != nil {
				server.Assigned = a.Epoch
				out = m.Serve(server, a.Origin)
			}
			s.memberActs(name, out)
		})
	}
}

// These print the fields that the protocol is about.
type (
	printedState  wire.MemberState
	printedUpdate wire.Update
)

func (s *printedState) String() string {
	text := "state:"
	add := func(present bool, words ...any) {
		if present {
			text += " " + strings.TrimSpace(fmt.Sprintln(words...)) + ";"
		}
	}
	if add(s.Rank == nil, "wants any rank"); s.Rank != nil {
		add(s.Size == nil, "wants rank", *s.Rank)
		add(s.Size != nil, "has rank", *s.Rank)
	}
	add(s.Epoch != 0, "knows epoch", s.Epoch)
	add(s.Server.Claimed, "claimed")
	add(s.Server.Assigned != 0, "holds assignment", s.Server.Assigned)
	add(s.Server.Sealed, "sealed")
	add(s.Origin.ID != "", "origin", s.Origin.ID)
	add(s.Generation.Epoch != 0, "in generation", s.Generation.Epoch)
	add(s.Barriers[0].Count > s.Barriers[0].Ended, "at barrier", s.Barriers[0].Count)
	add(s.Regroups, "regroups")
	return strings.TrimSuffix(text, ";")
}

func (u *printedUpdate) String() string {
	cause := func(f *wire.Failure) string { return strings.Split(f.Text, "\n")[0] }
	var text string
	if u.Placement != nil {
		text = fmt.Sprint("rank ", u.Placement.Rank, "; ")
	}
	switch {
	case u.Refusal != nil:
		text += "refusal: " + cause(u.Refusal)
	case u.Term != 0:
		text += fmt.Sprint("term ", u.Term)
	case u.Assignment != nil:
		text += fmt.Sprintf("assignment %v: origin %s, lossless %v", u.Assignment.Epoch, u.Assignment.Origin.ID, u.Assignment.Lossless)
		if a := u.Assignment; a.Replaces {
			text += fmt.Sprint(", with a replacement; blind ", a.Blind)
		}
	case u.Servers != nil:
		text += "the servers' addresses, with origin " + u.Servers.Origin.ID
	case u.Generation != nil:
		text += fmt.Sprintf("generation %v of the ranks %04b", u.Generation.Epoch, u.Generation.Ranks[0])
	case u.Departure != nil:
		text += fmt.Sprintf("worker %d has left generation %v", u.Departure.Rank, u.Departure.Generation)
	case u.Barrier != nil && u.Barrier.Failure != nil:
		text += fmt.Sprintf("barrier %d fails: %s", u.Barrier.Count, cause(u.Barrier.Failure))
	case u.Barrier != nil:
		text += fmt.Sprintf("barrier %d is passed", u.Barrier.Count)
	}
	return strings.TrimSuffix(text, "; ")
}
