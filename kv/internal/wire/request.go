// Package wire defines what the processes of a job say to each other, and how they agree on where
// a tensor's parts go. Any change to it needs a new [fabric.ProtocolVersion].
package wire

import (
	"encoding/binary"
	"math"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
)

// Limits that both ends enforce. Package kv documents them.
const (
	MaxKeyLength = 4096
	MaxKeys      = 1 << 22
	MaxRequests  = 1 << 17
	MaxWorkers   = 8192
	MaxServers   = 512

	// MaxIDs limits the unanswered requests of a connection. Each tensor in flight may have a Lock or a Commit beside it.
	MaxIDs = 2 * MaxRequests

	MaxTensorSize      = 1 << 44
	MaxExchangeTensors = 1024

	// MaxRows limits the ids of one request, and MaxWidth the elements of a row.
	MaxRows  = 4096
	MaxWidth = MaxPart / 4

	// RoundKeys is how many keys of rounds a process keeps at hand between steps. Beyond it, the least recent are forgotten.
	RoundKeys = 16 << 10

	// MaxInline limits a tensor that travels inside a message. It has one part.
	MaxInline = 32 << 10
)

// A Spec is a tensor's type and shape.
type Spec struct {
	DType dtype.Type
	Shape []int64
}

// Equal reports whether both type and shape are the same.
func (s Spec) Equal(other Spec) bool {
	return s.DType == other.DType && slices.Equal(s.Shape, other.Shape)
}

// Clone returns a copy that shares nothing.
func (s Spec) Clone() Spec { return Spec{s.DType, slices.Clone(s.Shape)} }

func (s Spec) String() string { return s.DType.Describe(s.Shape) }

// An Op is what a request asks of a server.
type Op uint8

// A server answers each request once, except Enter, Resumed, Share, Cancel, Forget, Unlock, Abort and Release. A request's
// source is its payload or its first grant. Its destination is the reply's payload or its last grant.
const (
	Push     Op = iota + 1 // has a source
	Pull                   // has a destination
	PushRows               // as Push, with the ids as the payload
	PullRows               // as Pull; see [Request.Lists] for the payload
	Extract                // has a destination; the payload is a Selection of a version that the hold Stamp keeps, and the reply Extracted
	Round                  // has both
	Send                   // a tensor that an exchange sends, as for Push
	Receive                // a tensor that an exchange waits for, as for Pull; these follow those sent
	Delete                 // forgets tensors and tables; the payload has their keys, see [AppendKey]
	Lock                   // locks a transaction's keys and checks it; the reply is a Stamp
	Unlock                 // lets them go, and keeps the transaction
	Commit                 // applies a transaction under the Stamp, or asks what became of it
	Abort                  // drops a transaction
	Release                // ends the snapshot Stamp
	Stat                   // the reply is the key's Entry, or empty
	List                   // the reply is the next cursor, and the entries from the cursor Seq on; with a key, those of versions that start so
	Tables                 // as List, with a TableEntry in JSON on each line
	Scan                   // the payload is a ScanQuery, and the reply a ScanPage
	Consult                // the payload is a Query, and the reply an Answer
	Missing                // the reply has a byte for each worker, which is 1 if round Seq of the key waits for it
	Forget                 // leaves the worker's count of the key's rounds, Seq, with the key's home server
	Recall                 // the reply is that count, or 0
	Resumed                // the worker has announced its rounds again, and given its counts
	Share                  // lends the worker's Ledger
	Open                   // starts or resumes the session of the client Seq; the reply is Opened
	Enter                  // the payload is a Membership
	Cancel                 // gives up the request with this ID; the payload is a code and a text
	Report                 // the reply is a ServerReport
	Command                // the payload is an Order, and the reply an Outcome

	// Ops is above every Op.
	Ops
)

// Moves is true if the request is about a tensor's bytes.
func (op Op) Moves() bool { return op <= Receive }

// Writes is true if the request may change the store.
func (op Op) Writes() bool { return op.Pushes() || op == Delete }

// Transactional is true if the request belongs to a transaction.
func (op Op) Transactional() bool { return op <= PushRows || op >= Delete && op <= Abort }

// Pushes is true for a push to a tensor or to a table.
func (op Op) Pushes() bool { return op == Push || op == PushRows }

// Rows is true for a push to a table, or a pull from one.
func (op Op) Rows() bool { return op == PushRows || op == PullRows }

// Collective is true for rounds and exchanges, which need every worker of a generation.
func (op Op) Collective() bool { return op >= Round && op <= Receive }

// Gives is true if the request has a source.
func (op Op) Gives() bool { return op.Pushes() || op == Round || op == Send }

// Takes is true if the request has a destination.
func (op Op) Takes() bool {
	return op == Pull || op == PullRows || op == Extract || op == Round || op == Receive
}

// Flags modify a request.
type Flags uint32

// The flags.
const (
	FlagSet        Flags = 1 << iota // a push replaces the stored value
	FlagStep                         // a push is a gradient, and the header has a Rule
	FlagFirst                        // the first of a call's requests for rows on this server
	FlagMean                         // a round divides by the number of workers
	FlagInlineIn                     // the source is the payload
	FlagInlineOut                    // the result goes in the reply's payload
	FlagLast                         // the last tensor of an exchange; or commit the transaction once this request is staged
	FlagTrace                        // the reply to that tensor has Times
	FlagLoose                        // a reply may be shorter, or of another type
	FlagGivenUp                      // it was cancelled before it was sent, lends nothing, and only keeps the count
	FlagSolo                         // the transaction has no other server
	FlagWait                         // the request may wait for room, or the Lock for its keys
	FlagBare                         // the server holds no part of the range, and only follows the key; nothing is lent
	FlagWitnessed                    // the key's witness is in the transaction too; see [Layout.Witness]
	FlagSnapshot                     // a Pull, a Stat or a List reads the client's snapshot Stamp, and is in no transaction
	FlagRepeatable                   // the client will send a push again if the server has guessed wrong that no other write comes before it
	FlagAll                          // a List has every tensor that the server knows, and not only those whose home it is
	FlagWatched                      // a round has its state in the worker's Ledger
	FlagInPlace                      // such a round's source is its destination
	FlagKept                         // a round is one that the worker has finished, and gives the result; a Forget only tells the count
	FlagLanded                       // a round is one that the worker has finished, with the result in every output; nothing is lent
	FlagForgetful                    // in Resumed: the worker has left counts with the server's predecessor
	FlagFailed                       // in Resumed: one of its rounds has failed
	FlagDrop                         // a PushRows deletes its rows, and lends nothing
	FlagReset                        // a PushRows that sets them clears their state
	FlagBags                         // each row of a PullRows is the sum of several
	FlagWeighted                     // those have weights
	FlagStored                       // the reply to a PullRows has a byte for each id, which is 1 if it has a row
)

// Has reports whether a flag is set.
func (f Flags) Has(flag Flags) bool { return f&flag != 0 }

// A Request is the header of a message to a server. In order, it has:
//
//	uint8    the op, the type, and the number of dimensions
//	uint32   the flags, and ID
//	uint64   Seq, Offset, Length, and each dimension
//	Slot     and Stamp, unless the op is collective: a uint32 and a uint64
//	Stamp    for a round
//	Rule     for a push of gradients: its kind, and five float64
//	Init     for rows: its kind, a float32, the seed and its type
//	Policy   for a push of rows: three int64
//	the key
type Request struct {
	Op    Op
	Flags Flags
	ID    uint32 // a slot, which the client reuses once it is answered
	Seq   uint64 // counts a worker's rounds of one key, or a client's transactions

	// Slot and Seq name a transaction; see [TxID]. For a request that is staged, Stamp is the transaction's age: the lower gets room first.
	// For a round, it is the serial of the worker's last Receipt.
	Slot  uint32
	Stamp Stamp

	// Offset and Length are the bytes of the tensor that the grants cover.
	Offset, Length int64

	Spec
	Rule   optimize.Rule
	Init   rows.Init
	Policy rows.Policy
	Key    []byte

	// Size is the whole tensor's length. Parse works it out.
	Size int64
}

const (
	requestHead = 35
	slotSize    = 4 + 8
	ruleSize    = 1 + 5*8
	initSize    = 1 + 4 + 8 + 1
	policySize  = 3 * 8
)

var le = binary.LittleEndian

// Steps is true for a push of gradients.
func (r *Request) Steps() bool { return r.Op.Pushes() && r.Flags.Has(FlagStep) }

func (r *Request) ruleFields() [5]*float64 {
	return [...]*float64{&r.Rule.LearningRate, &r.Rule.Beta1, &r.Rule.Beta2, &r.Rule.Epsilon, &r.Rule.WeightDecay}
}

// Append encodes r, with the given key in place of r.Key.
func (r *Request) Append(b []byte, key string) []byte {
	b = append(b, byte(r.Op), byte(r.DType), byte(len(r.Shape)))
	b = le.AppendUint32(b, uint32(r.Flags))
	b = le.AppendUint32(b, r.ID)
	b = le.AppendUint64(b, r.Seq)
	b = le.AppendUint64(b, uint64(r.Offset))
	b = le.AppendUint64(b, uint64(r.Length))
	b = appendShape(b, r.Shape)
	if !r.Op.Collective() {
		b = le.AppendUint64(le.AppendUint32(b, r.Slot), uint64(r.Stamp))
	} else if r.Op == Round {
		b = le.AppendUint64(b, uint64(r.Stamp))
	}
	if r.Steps() {
		b = append(b, byte(r.Rule.Kind))
		for _, field := range r.ruleFields() {
			b = le.AppendUint64(b, math.Float64bits(*field))
		}
	}
	if r.Op.Rows() {
		b = le.AppendUint32(append(b, byte(r.Init.Kind)), math.Float32bits(r.Init.Scale))
		b = append(le.AppendUint64(b, r.Init.Seed), byte(r.Init.Type))
	}
	if p := &r.Policy; r.Op == PushRows {
		b = le.AppendUint64(le.AppendUint64(le.AppendUint64(b, uint64(p.MaxRows)), uint64(p.ExpireAfter)), uint64(p.AdmitAfter))
	}
	return append(b, key...)
}

func appendShape(b []byte, shape []int64) []byte {
	for _, dim := range shape {
		b = le.AppendUint64(b, uint64(dim))
	}
	return b
}

func parseShape(shape []int64, b []byte) []int64 {
	for ; len(b) > 0; b = b[8:] {
		shape = append(shape, int64(le.Uint64(b)))
	}
	return shape
}

// Malformed is the error for a message that no Pinion process sends.
func Malformed(what string) error {
	return core.Errorf(core.ErrProtocol, "it sent a malformed %s", what)
}

// Parse decodes and checks b. It reuses r.Shape, and r.Key points into b.
func (r *Request) Parse(b []byte) error {
	if len(b) < requestHead || len(b) < requestHead+8*int(b[2]) {
		return Malformed("request")
	}
	shapeEnd := requestHead + 8*int(b[2])
	*r = Request{
		Op: Op(b[0]), Flags: Flags(le.Uint32(b[3:])), ID: le.Uint32(b[7:]), Seq: le.Uint64(b[11:]),
		Offset: int64(le.Uint64(b[19:])), Length: int64(le.Uint64(b[27:])),
		Spec: Spec{dtype.Type(b[1]), parseShape(r.Shape[:0], b[requestHead:shapeEnd])},
	}
	if r.Op == 0 || r.Op >= Ops || r.ID >= MaxIDs || !r.parseTail(b[shapeEnd:]) {
		return Malformed("request")
	}
	if r.Op.Moves() && !r.Measure() {
		return Malformed("tensor")
	}
	return nil
}

// parseTail takes what follows the shape, and reports whether it is valid.
func (r *Request) parseTail(b []byte) bool {
	if !r.Op.Collective() {
		if len(b) < slotSize || le.Uint32(b) >= MaxRequests {
			return false
		}
		r.Slot, r.Stamp, b = le.Uint32(b), Stamp(le.Uint64(b[4:])), b[slotSize:]
	} else if r.Op == Round {
		if len(b) < 8 {
			return false
		}
		r.Stamp, b = Stamp(le.Uint64(b)), b[8:]
	}
	if r.Steps() {
		if len(b) < ruleSize {
			return false
		}
		r.Rule.Kind = optimize.Kind(b[0])
		for i, field := range r.ruleFields() {
			*field = math.Float64frombits(le.Uint64(b[1+8*i:]))
		}
		b = b[ruleSize:]
	}
	if r.Op.Rows() {
		if len(b) < initSize {
			return false
		}
		r.Init = rows.Init{Kind: rows.InitKind(b[0]), Scale: math.Float32frombits(le.Uint32(b[1:])), Seed: le.Uint64(b[5:]), Type: dtype.Type(b[13])}
		b = b[initSize:]
	}
	if r.Op == PushRows {
		if len(b) < policySize {
			return false
		}
		r.Policy = rows.Policy{MaxRows: int64(le.Uint64(b)), ExpireAfter: time.Duration(le.Uint64(b[8:])), AdmitAfter: int64(le.Uint64(b[16:]))}
		b = b[policySize:]
	}
	r.Key = b
	return len(b) <= MaxKeyLength && (!r.Steps() || r.Rule.Check() == nil) && (!r.Op.Rows() || r.Init.Check() == nil && r.Policy.Check() == nil)
}

// Measure sets Size, and reports whether the tensor is one that the op can take.
func (r *Request) Measure() bool {
	var err error
	r.Size, err = r.DType.Size(r.Shape)
	switch {
	case err != nil || r.Size > MaxTensorSize:
		return false
	case r.Op.Rows():
		return r.DType == dtype.Float32 && len(r.Shape) == 2 && r.Shape[0] <= MaxRows && r.Shape[1] >= 1 && r.Shape[1] <= MaxWidth &&
			r.Size <= MaxPart && r.Offset == 0 && r.Length == r.Size && (!r.Flags.Has(FlagDrop) || r.Op == PushRows && !r.Flags.Has(FlagStep|FlagSet))
	case r.Op == Extract && (r.Size == 0 || r.Size > MaxPart), r.Steps() && (r.DType != dtype.Float32 || r.Rule.Kind == optimize.RowWiseAdagrad):
		return false
	}
	return ValidRange(r.Size, r.Offset, r.Length)
}

// A Stamp orders commits against snapshots: the snapshot n holds the commits whose stamps are below n.
type Stamp uint64

// A TxID names one attempt at a transaction, on all of its servers. A client uses
// a slot again only when no server can be in doubt about what it last committed there.
type TxID struct {
	Client uint64 `json:"client"`
	Slot   uint32 `json:"slot"`
	Seq    uint64 `json:"seq"`
}

// AppendKey adds a key to the payload of a Delete.
func AppendKey(b []byte, key string) []byte {
	return append(le.AppendUint16(b, uint16(len(key))), key...)
}

// CutKey takes the first key from such a payload.
func CutKey(b []byte) (key, rest []byte, ok bool) {
	if len(b) < 2 || int(le.Uint16(b)) > min(len(b)-2, MaxKeyLength) {
		return nil, nil, false
	}
	end := 2 + int(le.Uint16(b))
	return b[2:end], b[end:], true
}
