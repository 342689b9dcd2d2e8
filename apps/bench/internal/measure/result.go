package measure

import (
	"cmp"
	"iter"
	"reflect"
	"strconv"
	"strings"
)

// A Result is one line of output. Scripts rely on the names.
type Result struct {
	Test               string  `json:"test"`
	Provider           string  `json:"provider"`
	Bytes              int64   `json:"bytes"`
	P50                float64 `json:"p50_us"`
	P99                float64 `json:"p99_us"`
	GBPerSecond        float64 `json:"gb_per_s"`
	AllocsPerOp        float64 `json:"allocs_per_op"`
	RegistrationsPerOp float64 `json:"registrations_per_op"`
	PinnedPeakBytes    int64   `json:"pinned_peak_bytes"`
	PinBudgetBytes     int64   `json:"pin_budget_bytes"`
	Verified           bool    `json:"verified"`
	Ops                int64   `json:"ops"`

	Workload    string  `json:"workload,omitempty"`
	Workers     int     `json:"workers,omitempty"`
	Servers     int     `json:"servers,omitempty"`
	Keys        int     `json:"keys,omitempty"`
	Type        string  `json:"type,omitempty"`
	Inputs      int     `json:"inputs,omitempty"`
	Kernel      string  `json:"kernel,omitempty"`
	SyncPoolP50 float64 `json:"sync_pool_p50_us,omitempty"`

	// BehindBytes is the size of the transfer that was under way meanwhile.
	BehindBytes int64 `json:"behind_bytes,omitempty"`

	// JobGBPerSecond is that of all workers together.
	JobGBPerSecond float64 `json:"job_gb_per_s,omitempty"`

	// The garbage that one worker made while it was timed, and the collections that this took.
	GarbageMBPerSecond float64 `json:"garbage_mb_per_s,omitempty"`
	Collections        int64   `json:"collections,omitempty"`

	// Data says that the servers had a data folder.
	Data bool `json:"data,omitempty"`

	// The longest write during a checkpoint, and what that checkpoint wrote.
	Max             float64 `json:"max_us,omitempty"`
	CheckpointBytes int64   `json:"checkpoint_bytes,omitempty"`

	// For a version: how long the publisher was held up, how long one copy of its tensors takes, how long
	// after its call had returned the last reader had the version open, and the bytes that a reader received.
	Publish    float64 `json:"publish_us,omitempty"`
	Copy       float64 `json:"memcpy_us,omitempty"`
	Wake       float64 `json:"wake_us,omitempty"`
	MovedBytes int64   `json:"moved_bytes,omitempty"`

	*Versus
}

// Versus sets a result beside another program's, or a limit of the machine, from turns that alternate.
type Versus struct {
	Peer            string  `json:"peer"`
	PeerSettings    string  `json:"peer_settings"`
	PeerP50         float64 `json:"peer_p50_us"`
	PeerGBPerSecond float64 `json:"peer_gb_per_s"`

	// Speedup is how many times as fast Pinion is: the median of the turns, with their least and most.
	Speedup      float64 `json:"speedup"`
	SpeedupLeast float64 `json:"speedup_least"`
	SpeedupMost  float64 `json:"speedup_most"`
	Turns        int     `json:"turns"`

	// The ends of the 95% confidence interval of that median.
	SpeedupLow  float64 `json:"speedup_low"`
	SpeedupHigh float64 `json:"speedup_high"`

	// Target is the speedup that Pinion is held to, if there is one.
	Target float64 `json:"target,omitempty"`
}

// NoProvider is the provider of a test within one process.
const NoProvider = "none"

// Significant rounds to four digits.
func Significant(x float64) float64 {
	x, _ = strconv.ParseFloat(strconv.FormatFloat(x, 'g', 4, 64), 64)
	return x
}

// SetJob gives the size of a job in which each worker did what the result says.
func (r *Result) SetJob(workers, servers int) {
	r.Workers, r.Servers, r.JobGBPerSecond = workers, servers, Significant(float64(workers)*r.GBPerSecond)
}

// Fields gives every field under its name in JSON. One that JSON leaves out is nil.
func (r Result) Fields() iter.Seq2[string, any] {
	return func(yield func(string, any) bool) {
		all := reflect.ValueOf(r)
		for _, field := range resultFields {
			name, optional := strings.CutSuffix(field.Tag.Get("json"), ",omitempty")
			var value any
			if v, err := all.FieldByIndexErr(field.Index); err == nil && (!optional || !v.IsZero()) {
				value = v.Interface()
			}
			if !field.Anonymous && !yield(name, value) {
				return
			}
		}
	}
}

var resultFields = reflect.VisibleFields(reflect.TypeFor[Result]())

// Interval is the confidence interval, or the spread of a result that has none.
func (v *Versus) Interval() (low, high float64) {
	return min(cmp.Or(v.SpeedupLow, v.SpeedupLeast, v.Speedup), v.Speedup), max(cmp.Or(v.SpeedupHigh, v.SpeedupMost), v.Speedup)
}

// Verdict says how the speedup stands to its target, if it has one. A target within the interval is a tie.
func (v *Versus) Verdict() string {
	switch low, high := v.Interval(); {
	case v.Target == 0:
		return ""
	case low >= v.Target:
		return "met"
	case high >= v.Target:
		return "tie"
	}
	return "MISSED"
}
