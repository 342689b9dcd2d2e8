// Package container has the collections that keep the data path free of garbage.
package container

import (
	"iter"
	"slices"
)

// A Queue is first in, first out, and any member can leave it early. The zero Queue is empty.
type Queue[T any] struct{ first, last *Node[T] }

// A Node is a value's place in at most one Queue. It is meant to be a field of that value.
type Node[T any] struct {
	value      *T
	queue      *Queue[T]
	prev, next *Node[T]
}

// First returns the oldest member, or nil.
func (q *Queue[T]) First() *T {
	if q.first == nil {
		return nil
	}
	return q.first.value
}

// All gives the members, oldest first. The one that is given may leave meanwhile, and no other.
func (q *Queue[T]) All() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for n := q.first; n != nil; {
			next := n.next
			if !yield(n.value) {
				return
			}
			n = next
		}
	}
}

// Last returns the newest member, or nil.
func (q *Queue[T]) Last() *T {
	if q.last == nil {
		return nil
	}
	return q.last.value
}

// Push adds a value, whose node is in no queue.
func (q *Queue[T]) Push(n *Node[T], value *T) {
	*n = Node[T]{value: value, queue: q, prev: q.last}
	if q.last == nil {
		q.first = n
	} else {
		q.last.next = n
	}
	q.last = n
}

// Remove takes the node out of its queue, and reports whether it was in one.
func (n *Node[T]) Remove() bool {
	q := n.queue
	if q == nil {
		return false
	}
	if n.prev == nil {
		q.first = n.next
	} else {
		n.prev.next = n.next
	}
	if n.next == nil {
		q.last = n.prev
	} else {
		n.next.prev = n.prev
	}
	*n = Node[T]{}
	return true
}

// A FreeList keeps objects for reuse. They keep their contents, so that their slices keep their storage.
type FreeList[T any] struct{ items []*T }

// Get returns an object that was put back, or else a new one.
func (l *FreeList[T]) Get() *T {
	last := len(l.items) - 1
	if last < 0 {
		return new(T)
	}
	item := l.items[last]
	l.items[last], l.items = nil, l.items[:last]
	return item
}

// Kept is the most objects that a FreeList keeps, and the most elements of a slice that is kept for reuse.
// It covers a model's tensors, and lets the memory of a rare, huge call go.
const Kept = 2048

// Put gives an object back.
func (l *FreeList[T]) Put(item *T) {
	if len(l.items) < Kept {
		l.items = append(l.items, item)
	}
}

// Emptied returns an empty slice, which has the storage of s unless that is large.
func Emptied[T any](s []T) []T {
	if cap(s) > Kept {
		return nil
	}
	clear(s)
	return s[:0]
}

// Zeroed returns n zero elements, in the storage of s if that is large enough.
func Zeroed[T any](s []T, n int) []T {
	s = slices.Grow(s[:0], n)[:n]
	clear(s)
	return s
}

// At returns the ith element of a slice, which it first extends with zeros if that is too short.
func At[T any](s *[]T, i int) *T {
	if i >= len(*s) {
		*s = append(*s, make([]T, i+1-len(*s))...)
	}
	return &(*s)[i]
}
