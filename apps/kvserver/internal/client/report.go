package client

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/stream"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

// A Report says what a command moved, and how.
type Report struct {
	Keys       int      `json:"keys"`
	Bytes      int64    `json:"bytes"`
	Providers  []string `json:"providers"`
	PinnedPeak int64    `json:"pinned_peak_bytes"`

	// Seconds covers reading, moving and writing, but neither joining nor compressing or syncing the output.
	Seconds float64 `json:"seconds"`
	GBPerS  float64 `json:"gb_per_s"`

	// Only publish and fetch have these.
	Name       string            `json:"name,omitempty"`
	Version    uint64            `json:"version,omitempty"`
	MovedBytes *int64            `json:"moved_bytes,omitempty"`
	Metadata   map[string]string `json:"metadata,omitempty"`

	// Only a table has these, and only a pull the second.
	Rows   *int64 `json:"rows,omitempty"`
	Cursor string `json:"cursor,omitempty"`

	// Only a worker has these.
	Rank    *int `json:"rank,omitempty"`
	Workers int  `json:"workers,omitempty"`

	// Only a pull of all keys has these.
	TablesLeftOut []string `json:"tables_left_out,omitempty"`

	verb string
}

func leftOut(tables []string) string {
	return fmt.Sprintf("tables are left out: %s\npull each by its --key", firstFew(tables))
}

func (r *Report) String() string {
	line := fmt.Sprintf("%s %s, %s, over %s in %.3f s: %s/s, %s pinned",
		r.verb, countKeys(r.Keys), size(r.Bytes), strings.Join(r.Providers, " and "), r.Seconds,
		humanize.Bytes(uint64(r.GBPerS*1e9)), size(r.PinnedPeak))
	if r.Rank != nil {
		return fmt.Sprintf("worker %d of %d %s", *r.Rank, r.Workers, line)
	}
	if r.Rows != nil {
		line += fmt.Sprintf("; a table of %d rows", *r.Rows)
	}
	if r.MovedBytes != nil {
		return fmt.Sprintf("version %d of %q: %s; %s moved", r.Version, r.Name, line, size(*r.MovedBytes))
	}
	if len(r.TablesLeftOut) > 0 {
		line += "\n" + leftOut(r.TablesLeftOut)
	}
	return line
}

func size(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }

// move runs a stream under a progress bar, and then commit if that is not nil, and measures both.
func move(ctx context.Context, verb string, s stream.Stream, commit func(context.Context) error) (*Report, error) {
	return measure(s.Client, verb, s.Entries, func(bar progress) (err error) {
		s.Moved = bar.add
		if err = s.Run(ctx); err == nil && commit != nil {
			err = commit(ctx)
		}
		return err
	})
}

func measure(c *kv.Client, verb string, entries []tensorfile.Entry, work func(progress) error) (*Report, error) {
	r := &Report{Keys: len(entries), verb: verb}
	for _, e := range entries {
		r.Bytes += e.Size
	}
	bar := newProgress(verb, r.Bytes)
	defer bar.clear()
	start := time.Now()
	err := work(bar)
	r.Seconds = max(time.Since(start), time.Nanosecond).Seconds()
	r.GBPerS = float64(r.Bytes) / 1e9 / r.Seconds
	stats := c.Stats()
	r.Providers, r.PinnedPeak = stats.Providers, stats.Pool.PinnedPeak
	return r, err
}
