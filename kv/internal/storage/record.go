package storage

import (
	"encoding/binary"
	"errors"
	"math"
	"time"

	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// This file is the stored format of the log's records and of a checkpoint's. docs/internals/storage.md describes it.
// It shares no number with the protocol, which may change from one release to the next.

// A record's first byte is its kind.
const (
	recordChange  = 'c'
	recordPiece   = 'p'
	recordCommit  = '+'
	recordDrop    = '-'
	recordSession = 's'
	recordCut     = '|'
	recordEvicted = 'e'

	recordDeleted = 'D'
	recordTensor  = 'T'
	recordValues  = 'V'
	recordState   = 'S'
	recordHead    = 'H'
	recordRows    = 'R'
)

// What a change does.
const (
	modeAdd    = 'a'
	modeSet    = 's'
	modeStep   = 'g'
	modeDelete = 'd'
	modeReset  = 'r'
	modeDrop   = 'x'
)

var errRecord = errors.New("a record describes what cannot be")

func appendNumbers(b []byte, numbers ...uint64) []byte {
	for _, n := range numbers {
		b = binary.AppendUvarint(b, n)
	}
	return b
}

func appendText(b []byte, text string) []byte {
	return append(binary.AppendUvarint(b, uint64(len(text))), text...)
}

func number(flag bool) uint64 {
	if flag {
		return 1
	}
	return 0
}

// A decoder reads a record. After it has met something wrong, it gives zeros.
type decoder struct {
	rest []byte
	bad  bool
}

func (d *decoder) require(ok bool) { d.bad = d.bad || !ok }

func (d *decoder) number() uint64 {
	n, length := binary.Uvarint(d.rest)
	if d.require(length > 0); d.bad {
		return 0
	}
	d.rest = d.rest[length:]
	return n
}

// below is a number that must be below a bound.
func (d *decoder) below(bound int64) int64 {
	n := d.number()
	if d.require(n < uint64(bound)); d.bad {
		return 0
	}
	return int64(n)
}

func (d *decoder) text() []byte {
	n := d.below(wire.MaxKeyLength + 1)
	if d.require(n <= int64(len(d.rest))); d.bad {
		return nil
	}
	text := d.rest[:n]
	d.rest = d.rest[n:]
	return text
}

func appendTx(b []byte, kind byte, t *Batch) []byte {
	return appendNumbers(append(b, kind), t.ID.Client, uint64(t.ID.Slot), t.ID.Seq, number(t.Solo))
}

func (d *decoder) tx() (id wire.TxID, solo bool) {
	return wire.TxID{Client: d.number(), Slot: uint32(d.below(wire.MaxRequests)), Seq: d.number()}, d.number() != 0
}

func appendSpec(b []byte, spec wire.Spec) []byte {
	b = appendNumbers(appendText(b, spec.DType.String()), uint64(len(spec.Shape)))
	for _, dim := range spec.Shape {
		b = appendNumbers(b, uint64(dim))
	}
	return b
}

func (d *decoder) spec() (spec wire.Spec, size int64) {
	spec.DType, _ = dtype.Parse(string(d.text()))
	for range d.below(math.MaxUint8 + 1) {
		spec.Shape = append(spec.Shape, d.below(math.MaxInt64))
	}
	size, err := spec.DType.Size(spec.Shape)
	d.require(err == nil && size <= wire.MaxTensorSize)
	return spec, size
}

func (d *decoder) optimizer() (kind optimize.Kind) {
	if d.require(kind.UnmarshalText(d.text()) == nil); d.bad {
		return optimize.SGD
	}
	return kind
}

func appendInit(b []byte, init rows.Init) []byte {
	return appendText(appendNumbers(b, uint64(init.Kind), uint64(math.Float32bits(init.Scale)), init.Seed), init.DType().String())
}

func (d *decoder) init() rows.Init {
	init := rows.Init{Kind: rows.InitKind(d.below(math.MaxUint8)), Scale: math.Float32frombits(uint32(d.number())), Seed: d.number()}
	t, err := dtype.Parse(string(d.text()))
	if t != dtype.Float32 {
		init.Type = t
	}
	d.require(err == nil && init.Check() == nil)
	return init
}

func appendPolicy(b []byte, p rows.Policy) []byte {
	return appendNumbers(b, uint64(p.MaxRows), uint64(p.ExpireAfter), uint64(p.AdmitAfter))
}

func (d *decoder) policy() rows.Policy {
	p := rows.Policy{MaxRows: int64(d.number()), ExpireAfter: time.Duration(d.number()), AdmitAfter: int64(d.number())}
	d.require(p.Check() == nil)
	return p
}

// appendChange appends what follows the transaction and the index in a change's record.
func appendChange(b []byte, c *Change) []byte {
	mode := uint64(modeAdd)
	switch {
	case c.Op == wire.Delete:
		b = appendNumbers(b, modeDelete)
		for _, key := range c.keys {
			b = appendText(b, key)
		}
		return b
	case c.Steps():
		mode = modeStep
	case c.drops():
		mode = modeDrop
	case c.Flags.Has(wire.FlagSet) && c.Flags.Has(wire.FlagReset):
		mode = modeReset
	case c.Flags.Has(wire.FlagSet):
		mode = modeSet
	}
	b = appendSpec(appendText(appendNumbers(b, mode), c.Name), c.Spec)
	b = appendNumbers(b, uint64(c.Offset), uint64(c.Length), number(c.Op.Rows()))
	if c.Op.Rows() {
		b = appendNumbers(appendPolicy(appendInit(b, c.Init), c.Policy), number(c.Flags.Has(wire.FlagFirst)))
	}
	if r := &c.Rule; c.Steps() {
		b = appendText(b, r.Kind.String())
		for _, setting := range [...]float64{r.LearningRate, r.Beta1, r.Beta2, r.Epsilon, r.WeightDecay} {
			b = appendNumbers(b, math.Float64bits(setting))
		}
	}
	return b
}

// change returns the request that made one, and its payload if it is a Delete.
func (d *decoder) change() (r wire.Request, payload []byte) {
	mode := d.number()
	if mode == modeDelete {
		for len(d.rest) > 0 && !d.bad {
			payload = wire.AppendKey(payload, string(d.text()))
		}
		return wire.Request{Op: wire.Delete}, payload
	}
	r = wire.Request{Op: wire.Push, Key: d.text()}
	r.Spec, _ = d.spec()
	r.Offset, r.Length = d.below(math.MaxInt64), d.below(math.MaxInt64)
	if d.number() != 0 {
		r.Op, r.Init, r.Policy, r.Flags = wire.PushRows, d.init(), d.policy(), wire.Flags(d.below(2))*wire.FlagFirst
	}
	switch mode {
	case modeSet:
		r.Flags |= wire.FlagSet
	case modeReset:
		r.Flags |= wire.FlagSet | wire.FlagReset
	case modeDrop:
		r.Flags |= wire.FlagDrop
	case modeStep:
		setting := func() float64 { return math.Float64frombits(d.number()) }
		r.Flags |= wire.FlagStep
		r.Rule = optimize.Rule{Kind: d.optimizer(), LearningRate: setting(), Beta1: setting(), Beta2: setting(), Epsilon: setting(), WeightDecay: setting()}
	default:
		d.require(mode == modeAdd)
	}
	d.require(r.Measure())
	return r, nil
}

func (h *tableHead) append(b []byte) []byte {
	b = appendInit(appendNumbers(appendText(append(b, recordHead), h.key), uint64(h.width)), h.init)
	return appendNumbers(appendPolicy(b, h.policy), h.seed, h.clock)
}

func (d *decoder) tableHead() tableHead {
	h := tableHead{key: string(d.text()), width: int(d.below(wire.MaxWidth + 1)), init: d.init(), policy: d.policy(), seed: d.number(), clock: d.number()}
	d.require(h.width > 0)
	return h
}

// appendRowsHead begins a record of so many rows of a sheet, as it was when it was frozen.
func (sh *sheet) appendRowsHead(b []byte, key string, count int) []byte {
	b = appendNumbers(appendText(append(b, recordRows), key), uint64(sh.number))
	return appendNumbers(appendText(b, sh.frozenKind.String()), sh.frozenSteps, uint64(count))
}

func appendLabel(b []byte, l rows.Label) []byte {
	return le.AppendUint64(le.AppendUint64(b, l.ID), l.Written)
}

func parseLabel(b []byte) rows.Label { return rows.Label{ID: le.Uint64(b), Written: le.Uint64(b[8:])} }
