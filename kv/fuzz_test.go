package kv

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/box"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

type deaf struct{}

func (deaf) Message(*fabric.Peer, *fabric.Delivery) {}
func (deaf) Down(*fabric.Peer, error)               {}

// FuzzService sends a responder or its scheduler any two messages, with any grants,
// and then checks that the job still serves and has kept what it stored.
func FuzzService(f *testing.F) {
	spec := wire.Spec{DType: dtype.Float32, Shape: []int64{2}}
	header := func(op wire.Op, flags wire.Flags, id uint32) []byte {
		return (&wire.Request{Op: op, Flags: flags, ID: id, Length: 8, Seq: 1, Spec: spec}).Append(nil, "k")
	}
	f.Add(header(wire.Push, wire.FlagInlineIn, 0), header(wire.Pull, wire.FlagInlineOut, 1), make([]byte, 8), uint8(0), uint16(0))
	f.Add(header(wire.Push, 0, 0), header(wire.Cancel, 0, 0), []byte{2}, uint8(1), uint16(8))
	f.Add(header(wire.Round, 0, 0), header(wire.Round, 0, 1), []byte{}, uint8(15), uint16(8))
	f.Add(header(wire.Pull, wire.FlagSolo, 0), header(wire.Commit, 0, 1), []byte{}, uint8(2), uint16(8))
	f.Add(header(wire.Push, wire.FlagInlineIn, 0), header(wire.Lock, wire.FlagWait, 1), make([]byte, 8), uint8(0), uint16(0))
	f.Add(header(wire.Push, wire.FlagInlineIn|wire.FlagSolo|wire.FlagLast, 0), header(wire.Abort, 0, 1), make([]byte, 8), uint8(0), uint16(0))
	f.Add(header(wire.Delete, wire.FlagSolo, 0), header(wire.Forget, 0, 1), wire.AppendKey(nil, "k"), uint8(0), uint16(0))
	f.Add([]byte{}, []byte{}, wire.MemberState{ID: "a", Role: wire.Worker}.Encode(), uint8(16), uint16(0))
	rows := wire.Request{Op: wire.PushRows, Flags: wire.FlagStep | wire.FlagFirst, Length: 8, Spec: wire.Spec{DType: dtype.Float32, Shape: []int64{1, 2}}}
	f.Add(rows.Append(nil, "t"), header(wire.Delete, 0, 1), make([]byte, 8), uint8(1), uint16(8))
	f.Add(header(wire.Command, 0, 0), header(wire.List, wire.FlagSnapshot, 1), wire.JSON(wire.Order{Step: wire.StepPause, Hold: 1}), uint8(0), uint16(0))
	f.Add(header(wire.Send, 0, 0), header(wire.Receive, wire.FlagLast|wire.FlagTrace, 1), []byte{}, uint8(9), uint16(8))
	f.Add(header(wire.Send, 0, 0), header(wire.Cancel, 0, 0), make([]byte, 8), uint8(0), uint16(0))
	f.Add(header(wire.Send, wire.FlagLast|wire.FlagGivenUp, 0), header(wire.Round, wire.FlagGivenUp, 1), []byte{}, uint8(0), uint16(0))
	f.Add(header(wire.Round, wire.FlagKept, 0), header(wire.Round, wire.FlagLanded, 1), make([]byte, 16), uint8(3), uint16(8))
	f.Add(header(wire.Share, 0, 0), header(wire.Round, wire.FlagWatched|wire.FlagInPlace, 1), []byte{}, uint8(14), uint16(8))
	drop, bags := rows, rows
	drop.Flags, drop.Policy.MaxRows, bags.Op, bags.Flags = wire.FlagDrop|wire.FlagSolo|wire.FlagLast, 1, wire.PullRows, wire.FlagBags
	f.Add(drop.Append(nil, "t"), header(wire.Tables, 0, 1), make([]byte, 8), uint8(0), uint16(0))
	f.Add(bags.Append(nil, "t"), header(wire.Cancel, 0, 0), append([]byte{1}, make([]byte, 9)...), uint8(2), uint16(8))
	f.Add(header(wire.Scan, 0, 0), header(wire.Scan, 0, 1), wire.JSON(wire.ScanQuery{Width: 2, Most: 16}), uint8(0), uint16(0))
	const id = "0123456789abcdef"
	second, _ := box.New(32, []int64{2}, []int64{1}, []int64{1})
	piece := func(op wire.Op, flags wire.Flags, id uint32, owner string) []byte {
		return (&wire.Request{Op: op, Flags: flags, ID: id, Length: 4, Seq: 1, Spec: spec}).Append(nil, wire.VersionKey("m", owner, "k"))
	}
	f.Add(piece(wire.Extract, 0, 0, id), piece(wire.Extract, wire.FlagSnapshot, 1, id), (&wire.Selection{Base: id, Box: second}).Append(nil), uint8(10), uint16(4))
	f.Add(piece(wire.Push, wire.FlagInlineIn|wire.FlagSolo|wire.FlagLast, 0, wire.IndexOwner), header(wire.Consult, 0, 1), []byte("{}  "), uint8(8), uint16(4096))
	for _, kind := range []wire.QueryKind{wire.QueryWait, wire.QuerySource, wire.QueryMeet, wire.QueryEnd} {
		f.Add(header(wire.Consult, 0, 0), header(wire.Cancel, 0, 0), wire.JSON(wire.Query{Kind: kind, Name: "m", Member: id, Draft: id, Tag: "t", Ranks: 2}), uint8(2), uint16(4096))
	}

	f.Fuzz(func(t *testing.T, first, second, payload []byte, how uint8, lent uint16) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		cfg := Config{NoAuth: true, PoolLimit: 16 << 20}
		service, err := StartScheduler(ctx, cfg, 1, 1)
		require.NoError(t, err)
		defer func() { require.NoError(t, service.Close()) }()
		cfg.Scheduler, cfg.DebugPool = service.Addr(), true
		server, err := StartResponder(ctx, cfg)
		require.NoError(t, err)
		defer func() { require.NoError(t, server.Close()) }()
		c, err := Visit(ctx, cfg)
		require.NoError(t, err)
		defer func() { require.NoError(t, c.Close()) }()
		const kept = "a key that a fuzzer does not guess"
		require.NoError(t, c.Push(ctx, Set, Wrap(kept, []int32{7})))

		hello := wire.Hello{To: wire.Server, From: wire.Worker, Server: server.process.Node.Identity()}
		addr := server.Addr()
		if how&16 != 0 {
			hello.To, addr = wire.Scheduler, service.Addr()
		}
		peer, err := c.client.Node.Dial(ctx, addr, fabric.DialOptions{Handler: deaf{}, Info: wire.JSON(hello)})
		require.NoError(t, err)
		for _, op := range []wire.Op{wire.Open, wire.Enter, wire.Resumed} {
			if hello.To == wire.Server {
				require.NoError(t, peer.Send(ctx, fabric.Message{Header: header(op, 0, 0), Payload: wire.JSON(wire.Membership{Generation: 1, Size: 1})}))
			}
		}
		for _, h := range [][]byte{first, second} {
			grants := []*fabric.Grant{{Memory: make([]byte, lent)}, {Memory: make([]byte, lent), Writable: true}}
			grants = slices.DeleteFunc(grants, func(g *fabric.Grant) bool { return g.Writable && how&2 == 0 || !g.Writable && how&1 == 0 })
			_ = peer.Send(ctx, fabric.Message{Header: h, Payload: payload, Grants: grants}) // The first may have ended the connection.
			how >>= 2
		}
		got := []int32{0}
		require.NoError(t, c.Pull(ctx, Wrap(kept, got)))
		peer.Close(ctx)
		require.NoError(t, c.Pull(ctx, Wrap(kept, got)))
		require.Equal(t, []int32{7}, got)
	})
}
