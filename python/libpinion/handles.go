//go:build cgo

package main

import (
	"sync"

	"github.com/pinion-ps/pinion/core"
)

// maxEntries limits the nodes, the calls, the requests and the buffers that a caller has at once.
const maxEntries = 1 << 24

// A table gives values numbers that C can hold. A number is a slot and its generation, and is never 0.
type table[T any] struct {
	what  string
	mu    sync.Mutex
	slots []entry[T]
	free  []uint32
}

type entry[T any] struct {
	value      T
	generation uint32 // odd while it is in use
	borrowed   bool
}

func (t *table[T]) add(value T) (uint64, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.free) == 0 {
		if len(t.slots) == maxEntries {
			return 0, core.Errorf(core.ErrLimit, "%d of the kind %q are open, which is the limit", maxEntries, t.what)
		}
		t.free, t.slots = append(t.free, uint32(len(t.slots))), append(t.slots, entry[T]{})
	}
	slot := t.free[len(t.free)-1]
	t.free = t.free[:len(t.free)-1]
	e := &t.slots[slot]
	e.value = value
	e.generation++
	return uint64(e.generation)<<32 | uint64(slot), nil
}

// with calls f under the mutex.
func (t *table[T]) with(number uint64, f func(*entry[T])) (value T, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	slot, generation := uint32(number), uint32(number>>32)
	if int(slot) >= len(t.slots) || generation%2 == 0 || t.slots[slot].generation != generation {
		return value, invalid("this %s has already ended, or never began", t.what)
	}
	e := &t.slots[slot]
	if e.borrowed {
		return value, invalid("another thread is using this %s", t.what)
	}
	value = e.value
	f(e)
	return value, nil
}

func (t *table[T]) get(number uint64) (T, error) { return t.with(number, func(*entry[T]) {}) }

// borrow keeps other threads from the entry until giveBack.
func (t *table[T]) borrow(number uint64) (T, error) {
	return t.with(number, func(e *entry[T]) { e.borrowed = true })
}

// giveBack also removes the entry if it has ended.
func (t *table[T]) giveBack(number uint64, ended bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.slots[uint32(number)].borrowed = false; ended {
		t.clear(uint32(number))
	}
}

func (t *table[T]) remove(number uint64) (T, error) {
	return t.with(number, func(*entry[T]) { t.clear(uint32(number)) })
}

func (t *table[T]) clear(slot uint32) {
	t.slots[slot] = entry[T]{generation: t.slots[slot].generation + 1}
	t.free = append(t.free, slot)
}
