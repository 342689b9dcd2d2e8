package wire

import (
	"encoding/json"
	"math/bits"
	"time"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/mempool"
)

// These are the payloads, in JSON, of the requests that are not about one key.

// Opened answers Open.
type Opened struct {
	// Session differs from the client's last one unless the server still knows which of its writes it has applied.
	Session uint64 `json:"session"`

	Origin  Origin `json:"origin"`
	Durable bool   `json:"durable,omitempty"`
	Loops   int    `json:"loops"`
}

// A Membership puts a worker in a generation of Size workers, among which it is at Index in rank order.
// With Left, the worker has left that generation.
type Membership struct {
	Generation Epoch    `json:"generation"`
	Index      int      `json:"index"`
	Size       int      `json:"size"`
	Left       *Failure `json:"left,omitempty"`
}

// ParseMembership decodes and checks the payload of an Enter.
func ParseMembership(payload []byte) (m Membership, err error) {
	if json.Unmarshal(payload, &m) != nil || m.Generation == 0 || m.Size > MaxWorkers || m.Index < 0 || m.Index >= m.Size {
		return m, Malformed("membership")
	}
	return m, nil
}

// An Order is a step of a snapshot or a checkpoint, or a question from one server to another.
type Order struct {
	Step Step `json:"step"`

	// Hold names a snapshot among those of one connection. Patience is how long a pause may last.
	Hold     uint64        `json:"hold,omitempty"`
	Patience time.Duration `json:"patience,omitempty"`
	Stamp    Stamp         `json:"stamp,omitempty"`
	Prefixes [][]byte      `json:"prefixes,omitempty"`

	Checkpoint CheckpointID `json:"checkpoint,omitzero"`
	Time       time.Time    `json:"time,omitzero"`
	Final      bool         `json:"final,omitempty"`
	Digests    [][]byte     `json:"digests,omitempty"`

	Tx TxID `json:"tx,omitzero"`
}

// A Step is what an Order asks for.
type Step string

// The steps. Package checkpoint gives the sequence of the first two groups, and package commit explains the third.
const (
	StepPause Step = "pause"
	StepCut   Step = "cut"
	StepKeep  Step = "keep" // in place of those two: hold only the versions whose keys have the Prefixes

	StepTake   Step = "take" // from a client: lead a checkpoint
	StepLock   Step = "lock"
	StepWrite  Step = "write"
	StepDrop   Step = "drop"
	StepCommit Step = "commit"
	StepEnd    Step = "end"

	StepInquire Step = "inquire" // did this server commit Tx? If not, it never will by the client's word.
	StepDoubts  Step = "doubts"  // which clients have a transaction here that may yet need an inquiry?
)

// An Outcome answers an Order.
type Outcome struct {
	Origin     Origin       `json:"origin,omitzero"`
	Stamp      Stamp        `json:"stamp,omitempty"`
	Checkpoint CheckpointID `json:"checkpoint,omitzero"`
	Changed    bool         `json:"changed,omitempty"`
	Sealed     bool         `json:"sealed,omitempty"`
	Late       bool         `json:"late,omitempty"` // the pause had ended before the cut came
	Digest     []byte       `json:"digest,omitempty"`
	Bytes      int64        `json:"bytes,omitempty"`
	Clients    []uint64     `json:"clients,omitempty"`
}

// MaxListed is how many of the largest keys, the slowest ranks and the oldest waits a report names.
const MaxListed = 10

// A ServerReport answers a Report request.
type ServerReport struct {
	Keys       int                `json:"keys"`
	Bytes      int64              `json:"bytes"`
	Rows       int64              `json:"rows"`
	Largest    []KeySize          `json:"largest,omitempty"`
	Clients    map[string]int     `json:"clients"` // workers, by provider
	Traffic    map[string]Traffic `json:"traffic,omitempty"`
	Slowest    []Lag              `json:"slowest,omitempty"`
	Waits      []Wait             `json:"waits,omitempty"`   // the oldest
	Waiting    int                `json:"waiting,omitempty"` // how many there are in all
	Paused     string             `json:"paused,omitempty"`  // why it takes no write
	Durable    bool               `json:"durable,omitempty"`
	Checkpoint uint64             `json:"checkpoint,omitempty"`
	LogBytes   int64              `json:"log_bytes,omitempty"` // since the last checkpoint
	Lost       int                `json:"lost,omitempty"`      // keys of which it lacks what its predecessor held
	Names      []NameReport       `json:"names,omitempty"`
	HasTables  bool               `json:"has_tables,omitempty"`
	Tables     []TableEntry       `json:"-"` // which may not fit a message, and so are asked for apart
	Saves      Saves              `json:"saves,omitzero"`
	Pool       mempool.Stats      `json:"pool"`
	Transport  fabric.Stats       `json:"transport"`
}

// A KeySize is what one server holds of a key. A long key is cut short.
type KeySize struct {
	Key   []byte `json:"key"`
	Bytes int64  `json:"bytes"`
	Table bool   `json:"table,omitempty"`
}

// LatencyBuckets is how many bounds a latency histogram has. The nth is 4ⁿ microseconds.
const LatencyBuckets = 13

// Traffic is what a server has done for its clients on one provider.
type Traffic struct {
	Received  int64                     `json:"received"`
	Sent      int64                     `json:"sent"`
	Failures  int64                     `json:"failures"`
	Exchanges int64                     `json:"exchanges,omitempty"`
	Time      time.Duration             `json:"time"`
	Counts    [LatencyBuckets + 1]int64 `json:"counts"`
}

// Add counts a request that has succeeded.
func (t *Traffic) Add(received, sent int64, took time.Duration) {
	t.Received, t.Sent, t.Time = t.Received+received, t.Sent+sent, t.Time+took
	t.Counts[min((bits.Len64(uint64(max(took-1, 0)/time.Microsecond))+1)/2, LatencyBuckets)]++
}

// Plus returns the sum of two.
func (t *Traffic) Plus(u Traffic) Traffic {
	u.Received, u.Sent, u.Failures, u.Exchanges, u.Time = u.Received+t.Received, u.Sent+t.Sent, u.Failures+t.Failures, u.Exchanges+t.Exchanges, u.Time+t.Time
	for i, n := range t.Counts {
		u.Counts[i] += n
	}
	return u
}

// A Lag is how long a rank has kept rounds waiting, as the last to announce them.
type Lag struct {
	Rank   int           `json:"rank"`
	Rounds int64         `json:"rounds"`
	Time   time.Duration `json:"time"`
}

// Saves counts a server's checkpoints since it started.
type Saves struct {
	Written int64     `json:"written"`
	Failed  int64     `json:"failed"`
	Last    time.Time `json:"last,omitzero"`
}
