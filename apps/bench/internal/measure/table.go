package measure

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"
)

func number(x float64) string { return strconv.FormatFloat(x, 'f', -1, 64) }

// Shape says what, apart from the test, the provider and the size, makes this result's work differ from others.
func (r Result) Shape() string {
	var parts []string
	if r.Workload != "" {
		parts = append(parts, r.Workload)
	}
	if r.Test == "allreduce" {
		parts = append(parts, fmt.Sprintf("ranks %d", r.Workers))
	} else if r.Workers > 0 {
		parts = append(parts, fmt.Sprintf("workers %d, servers %d, keys %d", r.Workers, r.Servers, r.Keys))
	}
	if r.Inputs > 0 {
		parts = append(parts, fmt.Sprintf("%d × %s, %s", r.Inputs, r.Type, r.Kernel))
	}
	if r.GarbageMBPerSecond > 0 {
		parts = append(parts, "with garbage")
	}
	if r.Data {
		parts = append(parts, "with data")
	}
	if r.BehindBytes > 0 {
		parts = append(parts, "a whole round trip behind "+size(r.BehindBytes))
	}
	return strings.Join(parts, ", ")
}

// Notes adds to the shape what only some results have.
func (r Result) Notes() string {
	text := r.Shape()
	if r.GarbageMBPerSecond > 0 {
		text += fmt.Sprintf(" (%.0f MB/s, %d collections)", r.GarbageMBPerSecond, r.Collections)
	}
	if r.Workers > 1 && r.JobGBPerSecond > 0 {
		text += fmt.Sprintf("; the job moves %s GB/s", number(r.JobGBPerSecond))
	}
	if r.Max > 0 {
		text += fmt.Sprintf("; the longest write took %s µs while %s were saved", number(r.Max), size(r.CheckpointBytes))
	}
	if r.Publish > 0 {
		text += fmt.Sprintf("; the publish took %s µs, or %.2f × memcpy; a reader began %s µs later, and received %s", number(r.Publish), r.Publish/max(r.Copy, 0.001), number(r.Wake), size(r.MovedBytes))
	}
	if r.SyncPoolP50 > 0 {
		text += fmt.Sprintf("%.2f × sync.Pool", r.P50/r.SyncPoolP50)
	}
	if r.Versus != nil {
		text = strings.TrimPrefix(fmt.Sprintf("%s; %.2f × %s %s", text, r.Speedup, r.Peer, r.PeerSettings), "; ")
	}
	return text
}

func writeRow(out io.Writer, r Result, head bool) error {
	const columns = "%-10s  %-8s  %8s  %10s  %10s  %8s  %9s  %7s  %8s  %-8s  %s"
	var text string
	if head {
		text = strings.TrimSpace(fmt.Sprintf(columns, "test", "provider", "size", "p50 µs", "p99 µs", "GB/s", "allocs/op", "regs/op", "pinned", "verified", "")) + "\n"
	}
	row := fmt.Sprintf(columns, r.Test, r.Provider, size(r.Bytes), number(r.P50), number(r.P99), number(r.GBPerSecond),
		number(r.AllocsPerOp), number(r.RegistrationsPerOp), size(r.PinnedPeakBytes), strconv.FormatBool(r.Verified), r.Notes())
	_, err := fmt.Fprintln(out, text+strings.TrimSpace(Printable(row)))
	return err
}

// Printable replaces control characters and invalid UTF-8, so that a name from a file can neither drive the terminal nor start a new line.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}
