package kv

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/client"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Limits of a table.
const (
	// MaxWidth limits the elements of a row.
	MaxWidth = wire.MaxWidth

	// MaxIDs limits the ids of one call.
	MaxIDs = 1 << 22

	// MaxAdmitAfter limits [Table.AdmitAfter].
	MaxAdmitAfter = rows.MaxAdmitAfter
)

// An Init is the distribution of a table's new rows.
type Init uint8

// The distributions.
const (
	Zeros   = Init(rows.Zeros)
	Uniform = Init(rows.Uniform) // between -Scale and Scale
	Normal  = Init(rows.Normal)  // with the standard deviation Scale
)

// A Table describes rows, each under a 64-bit id, which are spread over the servers.
// The table, and each row, is made by its first write. Until then a row reads as its first value, which depends on nothing but the description
// and its id. Every call must give the same description, up to DType.
type Table struct {
	Key   string
	Width int
	Init  Init
	Scale float32
	Seed  uint64

	// DType is that of the stored values: float32, which is the default, bfloat16 or float16. Calls take and give float32.
	DType dtype.Type

	// The rest is off at 0. It is taken from each write, and reads ignore it.

	// MaxRows is shared out evenly among the servers. Each evicts the rows that were written longest ago.
	MaxRows int64

	// ExpireAfter is how long a row lasts after its last write.
	ExpireAfter time.Duration

	// AdmitAfter is the add or the step at which an id gets a row. Those before it are only counted. A set makes a row at once.
	AdmitAfter int
}

func (t Table) policy() rows.Policy {
	return rows.Policy{MaxRows: t.MaxRows, ExpireAfter: t.ExpireAfter, AdmitAfter: int64(t.AdmitAfter)}
}

func (t Table) init() (init rows.Init) {
	if t.Init != Zeros {
		init = rows.Init{Kind: rows.InitKind(t.Init), Scale: t.Scale, Seed: t.Seed}
	}
	if t.DType != dtype.Float32 {
		init.Type = t.DType
	}
	return init
}

func (t Table) check(ids, elements int) error {
	switch {
	case len(t.Key) > MaxKeyLength:
		_, err := Info{Key: t.Key}.Size()
		return err
	case t.Width < 1 || t.Width > MaxWidth:
		return core.Errorf(core.ErrInvalid, "table %s has rows of %d, and a row has 1 to %d elements", wire.Quote(t.Key), t.Width, MaxWidth)
	case ids > MaxIDs:
		return core.Errorf(core.ErrLimit, "a call has %d ids, and the limit is %d", ids, MaxIDs).Fix("split it")
	case elements != ids*t.Width:
		return core.Errorf(core.ErrInvalid, "%d rows of table %s have %d elements, and the call gives %d", ids, wire.Quote(t.Key), ids*t.Width, elements)
	}
	return cmp.Or(t.init().Check(), t.policy().Check())
}

// startRows is given what is wrong with the header, or nil.
func (c *Client) startRows(ctx context.Context, header wire.Request, err error, t Table, ids []uint64, values []float32) (h Handle, _ error) {
	scope := c.scope()
	header.Init, header.Policy = t.init(), t.policy()
	elements := len(values)
	if header.Flags.Has(wire.FlagDrop) {
		elements = len(ids) * t.Width
	}
	if err = cmp.Or(err, t.check(len(ids), elements)); err == nil {
		h, err = c.client.StartRows(ctx, scope, header, t.Key, t.Width, ids, values)
	}
	if header.Op.Writes() {
		err = wrote(scope, err)
	}
	return h, err
}

// PullRows is [Client.StartPullRows] and then Wait.
func (c *Client) PullRows(ctx context.Context, t Table, ids []uint64, rows []float32) error {
	h, err := c.StartPullRows(ctx, t, ids, rows)
	return async.Finish(ctx, h, err)
}

// StartPullRows starts reading a row for each id into rows, which is host memory.
// That must be left alone until Wait has returned; ids are read at once.
// It sees every write that was acknowledged before, and may see some rows of one that is under way.
func (c *Client) StartPullRows(ctx context.Context, t Table, ids []uint64, rows []float32) (Handle, error) {
	return c.startRows(ctx, wire.Request{Op: wire.PullRows}, nil, t, ids, rows)
}

// Bags are runs of ids, as torch.nn.EmbeddingBag takes them.
type Bags struct {
	IDs     []uint64
	Offsets []int64   // where each bag starts in IDs; the first is 0
	Weights []float32 // none, or one for each id
}

func (b Bags) check() error {
	switch {
	case len(b.Weights) > 0 && len(b.Weights) != len(b.IDs):
		return core.Errorf(core.ErrInvalid, "there are %d ids, and %d weights", len(b.IDs), len(b.Weights))
	case len(b.Offsets) == 0 && len(b.IDs) > 0 || len(b.Offsets) > 0 && b.Offsets[0] != 0:
		return core.Errorf(core.ErrInvalid, "the offsets must start with 0")
	}
	for i := 1; i < len(b.Offsets); i++ {
		if b.Offsets[i] < b.Offsets[i-1] || b.Offsets[i] > int64(len(b.IDs)) {
			return core.Errorf(core.ErrInvalid, "the offsets must rise from 0 to at most the %d ids, and offset %d is %d after %d", len(b.IDs), i, b.Offsets[i], b.Offsets[i-1])
		}
	}
	return nil
}

// PullBags is [Client.StartPullBags] and then Wait.
func (c *Client) PullBags(ctx context.Context, t Table, bags Bags, sums []float32) error {
	h, err := c.StartPullBags(ctx, t, bags, sums)
	return async.Finish(ctx, h, err)
}

// StartPullBags is [Client.StartPullRows] that gives the weighted sum of each bag's rows. The servers sum where that moves fewer bytes.
func (c *Client) StartPullBags(ctx context.Context, t Table, bags Bags, sums []float32) (Handle, error) {
	if err := cmp.Or(t.check(len(bags.IDs), len(bags.IDs)*t.Width), t.check(len(bags.Offsets), len(sums))); err != nil {
		return Handle{}, err
	}
	if err := bags.check(); err != nil {
		return Handle{}, fmt.Errorf("table %s: %w", wire.Quote(t.Key), err)
	}
	return c.client.StartBags(ctx, c.scope(), wire.Request{Op: wire.PullRows, Init: t.init()}, t.Key, t.Width, client.Bags(bags), sums)
}

// PushRows is [Client.StartPushRows] and then Wait.
func (c *Client) PushRows(ctx context.Context, t Table, mode PushMode, ids []uint64, rows []float32) error {
	h, err := c.StartPushRows(ctx, t, mode, ids, rows)
	return async.Finish(ctx, h, err)
}

// StartPushRows starts adding to rows, or setting them. Of an id that is repeated, the rows are
// summed, or the last is set. Both slices are read at once, and are host memory.
func (c *Client) StartPushRows(ctx context.Context, t Table, mode PushMode, ids []uint64, rows []float32) (Handle, error) {
	flags, err := mode.flags()
	if mode == Reset {
		flags, err = wire.FlagSet|wire.FlagReset, nil
	}
	return c.startRows(ctx, wire.Request{Op: wire.PushRows, Flags: flags}, err, t, ids, rows)
}

// DeleteRows removes rows, with their optimiser's state and their counts towards admission. An id that has no row is no error.
func (c *Client) DeleteRows(ctx context.Context, t Table, ids []uint64) error {
	h, err := c.StartDeleteRows(ctx, t, ids)
	return async.Finish(ctx, h, err)
}

// StartDeleteRows starts [Client.DeleteRows]. ids are read at once.
func (c *Client) StartDeleteRows(ctx context.Context, t Table, ids []uint64) (Handle, error) {
	return c.startRows(ctx, wire.Request{Op: wire.PushRows, Flags: wire.FlagDrop}, nil, t, ids, nil)
}

// StepRows is [Client.StartStepRows] and then Wait.
func (c *Client) StepRows(ctx context.Context, t Table, o Optimizer, ids []uint64, gradients []float32) error {
	h, err := c.StartStepRows(ctx, t, o, ids, gradients)
	return async.Finish(ctx, h, err)
}

// StartStepRows is [Client.StartPushRows] for gradients. Those of a repeated id are summed, and applied once.
// Only the rows that are named change, momentum and weight decay included. Adam counts the table's calls.
// A call with a gradient that is not finite is refused.
func (c *Client) StartStepRows(ctx context.Context, t Table, o Optimizer, ids []uint64, gradients []float32) (Handle, error) {
	rule, err := o.rule()
	return c.startRows(ctx, wire.Request{Op: wire.PushRows, Flags: wire.FlagStep, Rule: rule}, err, t, ids, gradients)
}

// TableInfo is a stored table.
type TableInfo struct {
	Table
	Rows    int64
	Bytes   int64 // of the servers' memory, with the index and the optimiser's state
	Waiting int64 // ids whose updates are being counted towards admission

	// These count since each server started: the ids that reads have found no row for,
	// the rows that were made, those that the cap has removed, and those that have expired.
	Misses, Admissions, Evictions, Expirations int64
}

func tableInfos(found map[string]wire.TableEntry) (tables []TableInfo) {
	for _, key := range slices.Sorted(maps.Keys(found)) {
		e := found[key]
		t := Table{key, e.Width, Init(e.Init.Kind), e.Init.Scale, e.Init.Seed, e.Init.Type, e.Policy.MaxRows, e.Policy.ExpireAfter, int(e.Policy.AdmitAfter)}
		tables = append(tables, TableInfo{t, e.Rows, e.Bytes, e.Waiting, e.Misses, e.Admissions, e.Evictions, e.Expirations})
	}
	return tables
}

// Tables returns every table, sorted by key.
func (c *Client) Tables(ctx context.Context) ([]TableInfo, error) {
	found, err := c.client.Tables(ctx)
	if err != nil {
		return nil, err
	}
	return tableInfos(found), nil
}
