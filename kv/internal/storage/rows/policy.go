package rows

import (
	"math"
	"time"

	"github.com/pinion-ps/pinion/core"
)

const (
	// MaxAdmitAfter is well within what a float32 counts.
	MaxAdmitAfter = 1 << 20

	// A server counts the updates of leastCounts ids, or of one for every rowsPerCount rows. For a small cap it counts fewer.
	leastCounts  = 1 << 20
	rowsPerCount = 8
)

// A Policy says when rows come and go. Package kv documents it.
type Policy struct {
	MaxRows     int64         `json:"max_rows,omitempty"`
	ExpireAfter time.Duration `json:"expire_after,omitempty"`
	AdmitAfter  int64         `json:"admit_after,omitempty"`
}

// Check says what is wrong with p.
func (p Policy) Check() error {
	if p.MaxRows < 0 || p.ExpireAfter < 0 || p.AdmitAfter < 0 || p.AdmitAfter > MaxAdmitAfter {
		return core.Errorf(core.ErrInvalid, "a table cannot have at most %d rows, which expire after %v and are admitted after %d updates", p.MaxRows, p.ExpireAfter, p.AdmitAfter).
			Fix("give nothing negative, and at most %d updates", MaxAdmitAfter)
	}
	return nil
}

// Share is how many rows one server may keep. The servers' shares add up to MaxRows.
func (p Policy) Share(rank, servers int) int64 {
	switch share := p.MaxRows / int64(servers); {
	case p.MaxRows == 0:
		return math.MaxInt64
	case int64(rank) < p.MaxRows%int64(servers):
		return share + 1
	default:
		return share
	}
}

// Counts is how many ids without a row a server with so many rows counts the updates of.
func (p Policy) Counts(rows int64) int64 {
	switch most := max(leastCounts, rows/rowsPerCount); {
	case p.AdmitAfter <= 1:
		return 0
	case p.MaxRows > 0 && p.MaxRows < most/rowsPerCount:
		return max(p.MaxRows*rowsPerCount, leastCounts/rowsPerCount)
	default:
		return most
	}
}

// Floor is the time before which rows must have been written to have expired by now, or 0.
func (p Policy) Floor(now Time) Time {
	if p.ExpireAfter == 0 {
		return 0
	}
	return now - min(now, Time(p.ExpireAfter))
}
