package kv

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Limits of a table.
const (
	// MaxWidth limits the elements of a row.
	MaxWidth = wire.MaxWidth

	// MaxIDs limits the ids of one call.
	MaxIDs = 1 << 22
)

// An Init is the distribution of a table's new rows.
type Init uint8

// The distributions.
const (
	Zeros   = Init(rows.Zeros)
	Uniform = Init(rows.Uniform) // between -Scale and Scale
	Normal  = Init(rows.Normal)  // with the standard deviation Scale
)

// A Table describes rows of float32, each under a 64-bit id, which are spread over the servers.
// The table, and each row, is made by its first write. Until then a row reads as its first value, which depends on nothing but the description
// and its id. Every call must give the same description.
type Table struct {
	Key   string
	Width int
	Init  Init
	Scale float32
	Seed  uint64
}

func (t Table) init() rows.Init {
	if t.Init == Zeros {
		return rows.Init{}
	}
	return rows.Init{Kind: rows.InitKind(t.Init), Scale: t.Scale, Seed: t.Seed}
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
	return t.init().Check()
}

// startRows is given what is wrong with the header, or nil.
func (c *Client) startRows(ctx context.Context, header wire.Request, err error, t Table, ids []uint64, values []float32) (h Handle, _ error) {
	scope := c.scope()
	header.Init = t.init()
	if err = cmp.Or(err, t.check(len(ids), len(values))); err == nil {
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

// PushRows is [Client.StartPushRows] and then Wait.
func (c *Client) PushRows(ctx context.Context, t Table, mode PushMode, ids []uint64, rows []float32) error {
	h, err := c.StartPushRows(ctx, t, mode, ids, rows)
	return async.Finish(ctx, h, err)
}

// StartPushRows starts adding to rows, or setting them. Of an id that is repeated, the rows are
// summed, or the last is set. Both slices are read at once, and are host memory.
func (c *Client) StartPushRows(ctx context.Context, t Table, mode PushMode, ids []uint64, rows []float32) (Handle, error) {
	flags, err := mode.flags()
	return c.startRows(ctx, wire.Request{Op: wire.PushRows, Flags: flags}, err, t, ids, rows)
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
	Rows int64
}

// Tables returns every table, sorted by key.
func (c *Client) Tables(ctx context.Context) ([]TableInfo, error) {
	found, err := c.client.Tables(ctx)
	if err != nil {
		return nil, err
	}
	var tables []TableInfo
	for _, key := range slices.Sorted(maps.Keys(found)) {
		e := found[key]
		tables = append(tables, TableInfo{Table{key, e.Width, Init(e.Init.Kind), e.Init.Scale, e.Init.Seed}, e.Rows})
	}
	return tables, nil
}
