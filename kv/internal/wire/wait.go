package wire

import (
	"fmt"
	"log/slog"
	"time"
)

// NoticeID is that of a reply which answers no request. Its payload is a list of Waits, in JSON.
const NoticeID = MaxIDs

// A Wait is a round, or a batch of exchanges, that some workers have yet to join.
type Wait struct {
	Key      []byte        `json:"key"` // cut short if it is long
	Exchange bool          `json:"exchange,omitempty"`
	Home     bool          `json:"-"` // this is the server that tells the workers of it
	Age      time.Duration `json:"age"`
	Missing  []int         `json:"missing"` // ranks; at most MaxMissing
	More     int           `json:"more,omitempty"`
}

// MaxMissing is how many ranks a Wait names.
const MaxMissing = 64

// Lacks adds a rank.
func (w *Wait) Lacks(rank int) {
	if len(w.Missing) < MaxMissing {
		w.Missing = append(w.Missing, rank)
	} else {
		w.More++
	}
}

// Ranks names those that are missing. A batch that lacks none has not been taken.
func (w *Wait) Ranks() string {
	if len(w.Missing) == 0 {
		return "the server's own code"
	}
	names := make([]string, len(w.Missing)+min(max(w.More, 0), MaxWorkers))
	for i, rank := range w.Missing {
		names[i] = fmt.Sprint("worker ", rank)
	}
	return Some(names)
}

// Log writes a warning.
func (w *Wait) Log(logger *slog.Logger) {
	message := "a round waits"
	if w.Exchange {
		message = "an exchange waits"
	}
	logger.Warn(message, "key", string(w.Key), "for", w.Age.Round(time.Second/10), "missing", w.Ranks())
}
