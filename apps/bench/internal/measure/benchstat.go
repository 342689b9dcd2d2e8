package measure

import (
	"fmt"
	"io"
	"net/url"
	"reflect"
	"strings"
)

// writeBenchstat writes a line of Go's benchmark format. The pin budget is a line of
// configuration, so that benchstat keeps budgets apart unless it is told to compare them.
func writeBenchstat(out io.Writer, r Result, newBudget bool) error {
	var line strings.Builder
	if newBudget {
		fmt.Fprintf(&line, "pin-budget: %d\n", r.PinBudgetBytes)
	}
	test := url.PathEscape(r.Test)
	first := min(len(test), 1)
	line.WriteString("Benchmark" + strings.ToUpper(test[:first]) + test[first:])
	part := func(key string, value any) {
		if !reflect.ValueOf(value).IsZero() {
			fmt.Fprintf(&line, "/%s=%s", key, url.PathEscape(fmt.Sprint(value)))
		}
	}
	part("workload", r.Workload)
	part("provider", r.Provider)
	part("workers", r.Workers)
	part("servers", r.Servers)
	part("keys", r.Keys)
	part("type", r.Type)
	part("inputs", r.Inputs)
	part("behind", r.BehindBytes)
	part("garbage", r.GarbageMBPerSecond > 0)
	part("data", r.Data)
	if r.Versus != nil {
		part("peer", r.Peer)
	}
	// The size comes last, because a name that ends in -2 would be taken to give GOMAXPROCS.
	fmt.Fprintf(&line, "/bytes=%d %d", r.Bytes, max(r.Ops, 1))

	figure := func(x float64, unit string) {
		if x > 0 {
			fmt.Fprintf(&line, " %s %s", number(Significant(x)), unit)
		}
	}
	figure(1000*r.P50, "p50-ns/op")
	figure(1000*r.P99, "p99-ns/op")
	figure(1000*r.Max, "max-ns/op")
	figure(1000*r.GBPerSecond, "MB/s")
	figure(1000*r.JobGBPerSecond, "job-MB/s")
	figure(1000*r.SyncPoolP50, "sync-pool-p50-ns/op")
	if r.Versus != nil {
		figure(1000*r.PeerP50, "peer-p50-ns/op")
		figure(1000*r.PeerGBPerSecond, "peer-MB/s")
		figure(r.Speedup, "speedup")
	}
	fmt.Fprintf(&line, " %s allocs/op %s regs/op %d pinned-B\n", number(r.AllocsPerOp), number(r.RegistrationsPerOp), r.PinnedPeakBytes)
	_, err := io.WriteString(out, line.String())
	return err
}
