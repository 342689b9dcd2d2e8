package main

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// sentBy is how many bytes the router has had from a host.
func sentBy(t testing.TB, host string) (bytes float64) {
	text, err := os.ReadFile("/proc/self/net/dev")
	require.NoError(t, err)
	_, rest, _ := strings.Cut(string(text), host+":")
	_, err = fmt.Sscan(rest, &bytes)
	require.NoError(t, err)
	return bytes
}

// onHosts runs a rank on each host named. The first is "four".
func (j *job) onHosts(work rankWork, hosts ...string) {
	var ranks []*process
	work.Ranks = len(hosts)
	for rank, host := range hosts {
		ranks = append(ranks, j.on(host, "10.2.0.2:7070").rank(rank, work))
	}
	for _, p := range ranks {
		assert.Contains(j.t, p.stats().Providers, "tcp")
	}
}

func TestEachHostSendsItsShareOfAnAllReduce(t *testing.T) {
	amongHosts(t, func(j *job) {
		const size = 4 << 20
		require.NoError(t, exec.CommandContext(t.Context(), "ip", "-n", "apart", "route", "add", "default", "via", "10.4.0.1").Run())
		for _, layout := range []string{"four dual four dual", "four dual dual dual", "four dual apart dual apart apart"} {
			// On a busy machine TCP may send a segment twice, which only adds.
			before, sent := map[string]float64{}, map[string][]float64{}
			for range 3 {
				for host := range strings.FieldsSeq(layout) {
					before[host] = sentBy(t, host)
				}
				j.onHosts(rankWork{Sum: size / 4}, strings.Fields(layout)...)
				for host := range before {
					sent[host] = append(sent[host], sentBy(t, host)-before[host])
				}
			}
			share := 2 * size * float64(len(before)-1) / float64(len(before))
			for host := range before {
				assert.InEpsilon(t, share, slices.Min(sent[host]), 0.04, "%s, with ranks on %s: %.0f", host, layout, sent[host])
			}
		}
	})
}

func TestCollectivesAcrossUnequalHosts(t *testing.T) {
	amongHosts(t, func(j *job) { j.onHosts(rankWork{Lengths: []int{3, 70_001}}, "four", "dual", "four") })
}

func TestCollectivesThroughAPlugin(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"shm", "tcp"} {
		j := local.newJob(t, "PINION_PROVIDER="+name, "PINION_PLUGIN_DIR="+pluginDir(t, testBinary(t), name))
		for _, p := range j.ranks(rankWork{Ranks: 3, Lengths: []int{3, 70_001}}) {
			assert.Equal(t, []string{name}, p.stats().Providers)
		}
	}
}

func TestAnAllReduceOutlivesAPlugin(t *testing.T) {
	t.Parallel()
	j := local.newJob(t, "PINION_PROVIDER=moody,tcp", "PINION_PLUGIN_DIR="+pluginDir(t, testBinary(t), "moody"))
	j.meetAt(vacantAddr(t))
	work := rankWork{Ranks: 3, Sum: pluginRound / 4}
	ranks := []*process{j.rank(0, work), j.rank(1, work, "MOOD=crashes in a transfer"), j.rank(2, work)}
	for rank, providers := range [][]string{{"moody", "tcp"}, {"tcp"}, {"moody", "tcp"}} {
		assert.Equal(t, providers, ranks[rank].stats().Providers)
	}
	assert.Contains(t, ranks[1].stderr.String(), "the cable melted")
}
