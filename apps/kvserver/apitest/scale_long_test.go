//go:build long

package apitest

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv"
)

func countResources(t testing.TB) map[string]int {
	fds, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	return map[string]int{"descriptors": len(fds), "goroutines": runtime.NumGoroutine(), "mappings": strings.Count(string(maps), "memfd:")}
}

func TestLargeJobsGrowWithTheirConnections(t *testing.T) {
	for _, provider := range []string{"shm", "tcp"} {
		var small map[string]int
		for _, shape := range shapes {
			t.Run(fmt.Sprintf("%s, %d by %d", provider, shape[0], shape[1]), func(t *testing.T) {
				before := countResources(t)
				j := start(t, kv.Config{}, shape[1], slices.Repeat([]string{provider}, shape[0])...)
				tensors := j.wideTensors(shape[1])
				j.wideRound(tensors)
				for _, got := range tensors {
					j.requireRamp(got, 2)
				}
				used := countResources(t)
				for name := range used {
					if used[name] -= before[name]; small != nil {
						assert.LessOrEqual(t, used[name], 17*small[name], name)
					}
				}
				if t.Log(used); small == nil {
					small = used
				}
			})
		}
	}
}
