package tree

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func hostsOf(counts ...int) (hosts []string) {
	for host, count := range counts {
		for range count {
			hosts = append(hosts, fmt.Sprint(host))
		}
	}
	return hosts
}

// traffic follows an all-reduce, and gives what each host sends to others and the most peers that a rank has.
func traffic(hosts []string, size int) (sent map[string]int, mostPeers int) {
	t, parts := New(hosts, false), make([][]byte, len(hosts))
	t.Cut(parts, make([]byte, size))
	sent = map[string]int{}
	for rank := range hosts {
		peers := map[int]bool{}
		for _, l := range t.Levels(rank) {
			for _, r := range l.Routes {
				to := []int{r.Owner}
				if r.Owner == rank {
					to = r.Ranks
				}
				for _, peer := range to {
					if peers[peer] = true; hosts[peer] != hosts[rank] {
						sent[hosts[rank]] += len(parts[r.Part])
					}
				}
			}
		}
		mostPeers = max(mostPeers, len(peers)-1)
	}
	return sent, mostPeers
}

func TestEachHostSendsTheLeastThatItCan(t *testing.T) {
	const size = 6 * 16 << 16
	for _, counts := range [][]int{{1, 1}, {4, 1, 1}, {8, 8, 8, 8}, {3, 20}, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}} {
		sent, _ := traffic(hostsOf(counts...), size)
		require.Len(t, sent, len(counts))
		for _, bytes := range sent {
			require.Equal(t, size/len(counts)*2*(len(counts)-1), bytes, "%v", counts)
		}
	}
}

func TestARankOfALargeGroupHasFewPeers(t *testing.T) {
	eights := make([]int, 32)
	for i := range eights {
		eights[i] = 8
	}
	for _, counts := range [][]int{{160}, {256}, eights} {
		_, peers := traffic(hostsOf(counts...), 1<<20)
		require.LessOrEqual(t, peers, 32, "%v", counts)
	}
}

func TestTheLargestGroupsFit(t *testing.T) {
	spread := []int{4097}
	for range 4095 {
		spread = append(spread, 1)
	}
	for _, counts := range [][]int{{8192}, spread} {
		tree := New(hostsOf(counts...), false)
		parent, _ := tree.Family(8191)
		require.Less(t, parent, 8191)
		require.Equal(t, 8192, tree.root.size)
	}
}
