package compare

import (
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
)

// A Table writes results for a person to read.
type Table struct {
	Out    io.Writer
	headed bool
}

func (t *Table) line(cells ...any) error {
	_, err := fmt.Fprintln(t.Out, strings.TrimSpace(fmt.Sprintf("%-9s  %-8s  %7s  %-10s  %8s  %8s  %-4s  %-20s  %-12s  %s", cells...)))
	return err
}

// Print writes one result.
func (t *Table) Print(r measure.Result) error {
	if !t.headed {
		t.headed = true
		if err := t.line("test", "provider", "size", "peer", "Pinion", "theirs", "", "times as fast", "target", "the peer's best settings"); err != nil {
			return err
		}
	}
	v := r.Versus
	if v == nil {
		v = new(measure.Versus)
	}
	ours, theirs, unit := r.P50, v.PeerP50, "µs"
	if r.Test == Bandwidth {
		ours, theirs, unit = r.GBPerSecond, v.PeerGBPerSecond, "GB/s"
	}
	number := func(x float64) string { return strconv.FormatFloat(x, 'f', -1, 64) }
	size := humanize.IBytes(uint64(r.Bytes))
	if r.Versus == nil {
		return t.line(r.Test, r.Provider, size, "none", number(ours), "", unit, "", "", "")
	}
	target := ""
	if v.Target > 0 {
		target = fmt.Sprintf("%.2f %s", v.Target, v.Verdict())
	}
	return t.line(r.Test, r.Provider, size, v.Peer, number(ours), number(theirs), unit,
		fmt.Sprintf("%.2f (%.2f–%.2f)", v.Speedup, v.SpeedupLow, v.SpeedupHigh), target, v.PeerSettings)
}
