package commit

import (
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core/sim"
)

// TestScripts runs testdata/*.txt. After a change, "go test -rewrite" writes the output anew.
//
// "cluster" starts servers and clients, and connects them. Each line under "run" is an event, and the output
// has every message as it is sent. A message takes 1 ms, and so does a sync. The key a lies on s0, b on s1,
// and x on all servers. An attempt is named by its client and its Seq, such as c0/1.
//
//	c0 set a=1 b=2   a call, which may also add, step, delete or pull   crash NAME   the process ends
//	c0 snapshot      it reads the whole store                           start s1     it replays its log
//	wait TIME        time passes                                        cut c0 s1    their connection breaks
//	stall c0 s1      their messages are held back for 3 s
func TestScripts(t *testing.T) {
	t.Parallel()
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		var (
			c     *cluster
			trace strings.Builder
		)
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			if d.Cmd == "cluster" {
				var servers, clients int
				d.ScanArgs(t, "servers", &servers)
				d.ScanArgs(t, "clients", &clients)
				c = newCluster(sim.NewWorld(1, &trace), servers, map[string]int{})
				c.latency = time.Millisecond
				for range clients {
					c.startClient()
				}
				c.Advance(10 * time.Millisecond)
			}
			trace.Reset()
			for line := range strings.Lines(d.Input) {
				c.do(t, strings.Fields(line))
			}
			require.NoError(t, c.Err())
			return trace.String()
		})
	})
}

func (c *cluster) do(t *testing.T, words []string) {
	number := func(word int) int { return int(words[word][1] - '0') }
	switch event := words[0]; {
	case event == "wait":
		d, err := time.ParseDuration(words[1])
		require.NoError(t, err)
		c.Advance(d)
	case event == "crash" && words[1][0] == 'c':
		c.clients[number(1)].crash()
	case event == "crash":
		c.servers[number(1)].crash()
	case event == "start":
		c.startServer(number(1), c.servers[number(1)].disk)
	case event == "cut":
		c.clients[number(1)].links[number(2)].conn.cut()
	case event == "stall":
		c.clients[number(1)].links[number(2)].conn.stalled = c.Now() + 3*time.Second
	default:
		k := &call{}
		for _, word := range words[2:] {
			name, text, _ := strings.Cut(word, "=")
			value, err := strconv.ParseInt("0"+text, 10, 64)
			require.NoError(t, err)
			k.changes = append(k.changes, change{words[1], strings.Index(keyNames, name), value})
			k.plan = Plan{Writes: k.changes[0].writes(), Solo: len(c.ranks(k.changes)) == 1, Eager: true}
		}
		c.clients[number(0)].start(k)
	}
}
