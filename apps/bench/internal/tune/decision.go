package tune

import (
	"fmt"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
)

// The outcomes for a setting.
const (
	Kept    = "kept"    // another value is faster
	Default = "default" // none is
	Skipped = "skipped" // it cannot matter
	Given   = "given"   // by the user
	Untried = "untried" // for lack of time
)

// A Decision is one line of output. Scripts rely on the names.
type Decision struct {
	Setting string `json:"setting"`
	Outcome string `json:"outcome"`
	Reason  string `json:"reason"`

	// Value is the one that was given, or the best candidate. Gain is its speed over the default's
	// in so many turns, and Noise what that had to exceed, if it came to fresh turns.
	Value string  `json:"value,omitempty"`
	Gain  float64 `json:"gain_percent,omitempty"`
	Noise float64 `json:"noise_percent,omitempty"`
	Turns int     `json:"turns,omitempty"`

	// Failures are those of candidates with which the job could not run.
	Failures []string `json:"failures,omitempty"`
}

func (d Decision) detail() string {
	switch {
	case d.Noise > 0:
		return fmt.Sprintf("%s (%s: %+.1f%% in %d fresh turns, noise %.1f%%)", d.Reason, d.Value, d.Gain, d.Turns, d.Noise)
	case d.Turns > 0:
		return fmt.Sprintf("%s (%s: %+.1f%%)", d.Reason, d.Value, d.Gain)
	}
	return d.Reason
}

func (d Decision) String() string {
	text := fmt.Sprintf("%-11s  %-7s  %s", d.Setting, d.Outcome, d.detail())
	for _, failure := range d.Failures {
		text += fmt.Sprintf("\n%22s%q", "", failure)
	}
	return text
}

// File gives the decisions as a file for --config. What stays at its default is a comment.
func File(job string, decisions []Decision) []byte {
	text := fmt.Sprintf("# From \"bench tune\", for %s.\n", measure.Printable(job))
	for _, d := range decisions {
		if d.Outcome == Kept || d.Outcome == Given {
			text += fmt.Sprintf("%s = %q # %s\n", d.Setting, d.Value, d.detail())
		} else {
			text += fmt.Sprintf("# %s: %s\n", d.Setting, d.detail())
		}
	}
	return []byte(text)
}
