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
// "server" starts a server with a session of that name, and with "first" also a client. The peer timeout is 30 s. Each line under "run" is an event:
//
//	open                  the client connects       answer NAME  the reply reaches the client
//	push|list|round NAME  it begins a request       wait TIME    time passes
//	lose|goodbye|silence  the connection ends       refused      a dial fails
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
				s.opened = wire.Opened{Session: uint64(d.CmdArgs[0].Key[0]), Durable: d.HasArg("data")}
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
}

type script struct {
	strings.Builder
	now      time.Time
	client   Client[named]
	requests map[string]*named
	opened   wire.Opened
}

func (s *script) do(t *testing.T, event, arg string) {
	ops := map[string]wire.Op{"push": wire.Push, "list": wire.List, "round": wire.Round}
	ends := map[string]error{"lose": core.ErrPeerLost, "goodbye": core.ErrPeerLeft, "silence": fmt.Errorf("%w: %w", core.ErrPeerLost, fabric.ErrSilent)}
	switch r := s.requests[arg]; {
	case ops[event] != 0:
		r = &named{name: arg}
		s.requests[arg] = r
		var err error
		if r.id, err = s.client.Begin(r, ops[event], 0); err != nil {
			fmt.Fprintln(s, arg, "is refused:", err)
		} else if s.client.State == Up {
			s.send(r)
		}
	case ends[event] != nil:
		s.fail(s.client.Disconnected(s.now, ends[event]))
	case event == "open":
		fmt.Fprintln(s, "<- opened; resumed:", s.client.Opened(s.opened))
		for _, r := range s.client.Pending() {
			s.send(r)
		}
	case event == "refused":
		s.fail(s.client.DialFailed())
	case event == "answer":
		answered, _ := s.client.Answered(r.id)
		fmt.Fprintln(s, "<- answer to", answered.name)
	default:
		require.Equal(t, "wait", event)
		d, err := time.ParseDuration(arg)
		require.NoError(t, err)
		s.now = s.now.Add(d)
		s.fail(s.client.Tick(s.now))
	}
}

func (s *script) send(r *named) {
	s.client.Sent(r.id)
	fmt.Fprintf(s, "-> %s, with ID %d\n", r.name, r.id)
}

func (s *script) fail(requests []*named) {
	for _, r := range requests {
		s.client.Cancel(r.id)
		fmt.Fprintln(s, r.name, "fails")
	}
}
