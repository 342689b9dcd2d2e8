package main

// #include "guard.h"
import "C"

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/pinion-ps/pinion/kv"
)

// A transaction also remembers a write that could not start, of which package kv may never have heard.
type transaction struct {
	*kv.Transaction
	failure atomic.Pointer[error]
}

// note makes the commit fail if err is not nil. It does nothing to a nil transaction.
func (t *transaction) note(err error) {
	if t != nil && err != nil {
		t.failure.CompareAndSwap(nil, new(err))
	}
}

// asWriter is asClient for a call that writes. It also gives the transaction, if the node is one.
func asWriter(number C.pinion_node) (client *kv.Client, t *transaction, err error) {
	client, err = as(number, clientRole, func(n *node) *kv.Client {
		t = n.transaction
		return n.client
	})
	return client, t, err
}

//export goBegin
func goBegin(number C.pinion_node, out *C.pinion_node) *C.pinion_error {
	client, outer, err := asWriter(number)
	if err = errors.Join(err, nullIf(out == nil)); err != nil {
		return fail(err)
	}
	if outer != nil {
		return fail(invalid("a transaction cannot begin inside another"))
	}
	t := &transaction{Transaction: client.Begin()}
	return fail((&node{client: t.Client, transaction: t}).give(out))
}

//export goCommit
func goCommit(from *C.pinion_context, number C.pinion_node) *C.pinion_error {
	t, err := as(number, "transaction", func(n *node) *transaction { return n.transaction })
	if err == nil {
		_, err = nodes.remove(uint64(number))
	}
	if err != nil {
		return fail(err)
	}
	defer t.Abort()
	if failure := t.failure.Load(); failure != nil {
		return fail(fmt.Errorf("nothing was committed, because a write had failed: %w", *failure))
	}
	return fail(block(from, t.Commit))
}
