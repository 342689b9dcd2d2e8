package wire

import (
	"fmt"
	"log/slog"
	"time"
)

// NoticeID is that of a reply which answers no request. Its payload is a list of Waits, in JSON.
const NoticeID = MaxIDs

// A Wait is a round, a batch of exchanges or a barrier that some workers hold up.
type Wait struct {
	Key     []byte        `json:"key"`  // cut short if it is long
	Kind    string        `json:"kind"` // "round", "exchange" or "barrier"
	Home    bool          `json:"-"`    // this is the server that tells the workers of it
	Age     time.Duration `json:"age"`
	Missing []int         `json:"missing"` // ranks; at most MaxMissing
	More    int           `json:"more,omitempty"`
}

// Patience is how long one lasts before it is logged.
func Patience(peerTimeout time.Duration) time.Duration { return min(10*time.Second, peerTimeout/3) }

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
	message := map[string]string{"round": "a round waits", "exchange": "an exchange waits", "barrier": "a barrier waits"}[w.Kind]
	logger.Warn(message, "key", string(w.Key), "for", w.Age.Round(time.Second/10), "missing", w.Ranks())
}
