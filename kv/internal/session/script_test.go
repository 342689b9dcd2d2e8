package session

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// TestScripts runs testdata/*.txt. After a change, "go test -rewrite" writes the output anew.
//
// "server" starts a server process, and with "first" also a client. The peer timeout is 30 s. Each line under "run" is an event:
//
//	open                the client connects           apply NAME     the server gets the request, and applies it unless it has
//	push|pull|round N   it begins the request N       answer NAME    the reply reaches the client
//	lose|goodbye|silence  the connection ends         wait TIME      time passes
//	refused             a dial fails
func TestScripts(t *testing.T) {
	t.Parallel()
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		s := new(script)
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			s.Reset()
			if d.HasArg("first") {
				s = &script{client: Client[named]{Grace: 30 * time.Second}, requests: map[string]*named{}, now: time.Unix(0, 0)}
			}
			if d.Cmd == "server" {
				s.table, s.durable = NewTable[int](d.CmdArgs[0].Key, time.Minute), d.HasArg("data")
			}
			for line := range strings.Lines(d.Input) {
				before := s.client.State
				event, arg, _ := strings.Cut(strings.TrimSpace(line), " ")
				s.do(t, event, arg)
				if s.client.State != before {
					fmt.Fprintln(s, "the link is", s.client.State)
				}
			}
			return s.String()
		})
	})
}

type named struct {
	name string
	id   uint32
	seq  uint64
}

type script struct {
	strings.Builder
	now      time.Time
	client   Client[named]
	requests map[string]*named
	table    *Table[int]
	durable  bool
	session  *Session[int]
	conn     *int
}

func (s *script) do(t *testing.T, event, arg string) {
	ops := map[string]wire.Op{"push": wire.Push, "pull": wire.Pull, "round": wire.Round}
	ends := map[string]error{"lose": core.ErrPeerLost, "goodbye": core.ErrPeerLeft, "silence": fmt.Errorf("%w: %w", core.ErrPeerLost, fabric.ErrSilent)}
	switch r := s.requests[arg]; {
	case ops[event] != 0:
		r = &named{name: arg}
		s.requests[arg] = r
		var err error
		if r.id, r.seq, err = s.client.Begin(r, ops[event], 0); err != nil {
			fmt.Fprintln(s, arg, "is refused:", err)
		} else if s.client.State == Up {
			s.send(r)
		}
	case ends[event] != nil:
		s.table.Disconnected(s.now, s.session, s.conn, ends[event])
		s.fail(s.client.Disconnected(s.now, ends[event]))
	case event == "open":
		s.conn = new(int)
		s.session, _ = s.table.Open("client", s.conn)
		fmt.Fprintln(s, "<- session", s.session.Name)
		s.fail(s.client.Opened(wire.Opened{Session: s.session.Name, Durable: s.durable}))
		for _, r := range s.client.Pending() {
			s.send(r)
		}
	case event == "refused":
		s.fail(s.client.DialFailed())
	case event == "apply" && s.session.Receipt(r.id, r.seq).Has(0):
		fmt.Fprintln(s, "the server skips", arg)
	case event == "apply":
		s.session.Receipt(r.id, r.seq).Add(0)
		fmt.Fprintln(s, "the server applies", arg)
	case event == "answer":
		answered, _ := s.client.Answered(r.id)
		fmt.Fprintln(s, "<- answer to", answered.name)
	default:
		require.Equal(t, "wait", event)
		d, err := time.ParseDuration(arg)
		require.NoError(t, err)
		s.now = s.now.Add(d)
		s.table.Tick(s.now)
		s.fail(s.client.Tick(s.now))
	}
}

func (s *script) send(r *named) {
	s.client.Sent(r.id)
	fmt.Fprintf(s, "-> %s, with ID %d and number %d\n", r.name, r.id, r.seq)
}

func (s *script) fail(requests []*named) {
	for _, r := range requests {
		s.client.Cancel(r.id)
		fmt.Fprintln(s, r.name, "fails")
	}
}
