package failover

import (
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core/sim"
)

// TestScripts runs testdata/*.txt. After a change, "go test -rewrite" writes the output anew.
//
// "connect" starts two sides, a and b, whose network has no delay, and whose ticks come every 4 s.
// Each line under "run" is an event, and the output has all that follows from it:
//
//	send SIDE    queue a message of 100 bytes        cut RAIL     the rail goes silent
//	fail SIDE    its link returns an error           port STATE   the card's port is up or down
//	halt SIDE    it halts its link                   kill SIDE    its process dies
//	wait TIME    time passes                         stop SIDE    its process is stopped for an hour
//	bootstrap HOW    that connection "ends", or goes "silent"
func TestScripts(t *testing.T) {
	t.Parallel()
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		var p *pair
		var trace strings.Builder
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			trace.Reset()
			if d.Cmd == "connect" {
				var providers []string
				rails := 1
				d.ScanArgs(t, "providers", &providers)
				d.MaybeScanArgs(t, "rails", &rails)
				p = newPair(sim.NewWorld(1, &trace), providers, rails, 0)
			}
			for line := range strings.Lines(d.Input) {
				event, arg, _ := strings.Cut(strings.TrimSpace(line), " ")
				p.do(t, event, arg)
			}
			require.NoError(t, p.Err())
			return trace.String()
		})
	})
}

func (p *pair) do(t *testing.T, event, arg string) {
	s, wait := p.sides[0], time.Duration(0)
	if arg == "b" {
		s = s.peer
	}
	switch event {
	case "send":
		s.send(100)
	case "fail":
		s.breakLink(errCard)
	case "halt":
		s.breakLink(ErrHalted)
	case "cut":
		s.link.cut(int(arg[0] - '0'))
	case "port":
		p.portDown = arg == "down"
	case "bootstrap":
		p.breakBootstrap(arg == "silent")
	case "kill":
		s.crash(false)
	case "stop":
		s.Pause(time.Hour)
	default:
		require.Equal(t, "wait", event)
		var err error
		wait, err = time.ParseDuration(arg)
		require.NoError(t, err)
	}
	p.Advance(wait)
}
