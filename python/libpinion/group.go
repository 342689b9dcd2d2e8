package main

// #include "guard.h"
import "C"

import (
	"context"
	"errors"
	"math"
	"unsafe"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective"
)

func asGroup(n C.pinion_node) (*collective.Group, error) {
	return as(n, "group", func(n *node) *collective.Group { return n.group })
}

// openGroup is goOpen for ranks that meet by an invitation, and so need no address.
func openGroup(from *C.pinion_context, given **C.char, out *C.pinion_node, open func(context.Context, kv.Config) (*collective.Group, error)) error {
	s, err := parse(goStrings(given))
	if err = errors.Join(err, nullIf(out == nil)); err != nil {
		return err
	}
	if s.Pool, err = sharedPool(s.Config); err != nil {
		return err
	}
	n := new(node)
	if err = block(from, func(ctx context.Context) (err error) {
		n.group, err = open(ctx, s.Config)
		return err
	}); err != nil {
		return err
	}
	return n.give(out)
}

//export goInvite
func goInvite(from *C.pinion_context, given, invitation **C.char, out *C.pinion_node) *C.pinion_error {
	if invitation == nil {
		return fail(errNull)
	}
	var text string
	err := openGroup(from, given, out, func(ctx context.Context, cfg kv.Config) (g *collective.Group, err error) {
		g, text, err = collective.Invite(ctx, cfg)
		return g, err
	})
	if err == nil {
		*invitation = C.CString(text)
	}
	return fail(err)
}

//export goAccept
func goAccept(from *C.pinion_context, given **C.char, invitation *C.char, out *C.pinion_node) *C.pinion_error {
	if invitation == nil {
		return fail(errNull)
	}
	return fail(openGroup(from, given, out, func(ctx context.Context, cfg kv.Config) (*collective.Group, error) {
		return collective.Accept(ctx, cfg, C.GoString(invitation))
	}))
}

//export goSubgroup
func goSubgroup(number C.pinion_node, first *C.int32_t, count C.size_t, out *C.pinion_node) *C.pinion_error {
	g, err := asGroup(number)
	if err = errors.Join(err, nullIf(first == nil || out == nil)); err != nil {
		return fail(err)
	}
	if count > C.size_t(g.Size()) {
		return fail(invalid("a group of %d ranks has no subgroup of %d", g.Size(), count))
	}
	ranks := make([]int, count)
	for i, rank := range unsafe.Slice(first, count) {
		ranks[i] = int(rank)
	}
	if g, err = g.Sub(ranks); err != nil {
		return fail(err)
	}
	return fail((&node{group: g}).give(out))
}

//export goCollective
func goCollective(from *C.pinion_context, n C.pinion_node, given *C.pinion_collective, later *C.pinion_call) *C.pinion_error {
	g, err := asGroup(n)
	if err != nil || given == nil {
		return fail(errors.Join(err, nullIf(given == nil)))
	}
	c := newCall(nil)
	err = c.both(given.in, given.in_count, given.out, given.out_count)
	// A number that is too large must not wrap around to one that is valid.
	kind, op := collective.Kind(min(given.kind, math.MaxInt8)), collective.Op(min(given.op, math.MaxInt8))
	what := collective.Call{Kind: kind, Op: op, Peer: int(given.peer), Tag: int64(given.tag), In: c.in, Out: c.out}
	if kind == collective.Receive && given.source != nil {
		c.source, c.sourceTo, what.Source = collective.AnySource, given.source, &c.source
	}
	if err != nil || later != nil {
		return c.run(err, later, func(context.Context) (kv.Handle, error) { return g.Start(what) })
	}
	c.poller.begin(from)
	err = g.Do(&c.poller, what)
	c.poller.end()
	c.report()
	c.recycle()
	return fail(err)
}
