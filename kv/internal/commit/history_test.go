package commit

import (
	"errors"
	"fmt"
	"hash/maphash"
	"math"
	"slices"
	"strings"

	"github.com/anishathalye/porcupine"

	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// The keys a to d each lie on one server, in turn. The key x spans all servers, and y the last two.
const keyNames = "abcdxy"

func (c *cluster) stores(rank, key int) bool {
	switch keyNames[key] {
	case 'x':
		return true
	case 'y':
		return rank >= len(c.servers)-2
	}
	return rank == key%len(c.servers)
}

// values is a store, in which 0 stands for a key that is missing.
type values [len(keyNames)]int64

func (v values) String() string {
	var words []string
	for key, value := range v {
		if value != 0 {
			words = append(words, fmt.Sprintf("%c=%d", keyNames[key], value))
		}
	}
	return fmt.Sprint(words)
}

// A change is what a call does to one key. "step" is an "add", and "need" is a "pull", that Check refuses if the key is missing.
type change struct {
	op    string
	key   int
	value int64
}

func (ch change) name() string { return keyNames[ch.key : ch.key+1] }

func (ch change) writes() bool { return ch.op != "pull" && ch.op != "need" }

func (ch change) String() string {
	return strings.TrimSuffix(fmt.Sprintf("%s %s=%d", ch.op, ch.name(), ch.value), "=0")
}

// after returns the store with the changes applied, or as it is if they are refused.
func (v values) after(changes []change) (_ values, ok bool) {
	next := v
	for _, ch := range changes {
		switch {
		case next[ch.key] == 0 && (ch.op == "step" || ch.op == "need"):
			return v, false
		case ch.op == "set" || ch.op == "delete":
			next[ch.key] = ch.value
		default:
			next[ch.key] += ch.value
		}
	}
	return next, true
}

func (k *call) String() string {
	m := message{k.changes, "ok"}
	if k.changes == nil {
		m[0] = "a snapshot"
	}
	if k.err != nil {
		m[1] = k.err
	} else if !k.plan.Writes {
		m[1] = k.seen
	}
	return m.String()[1:]
}

func (k *call) unknown() bool { return k.ended == 0 || errors.Is(k.err, wire.ErrPartial) }

// explains is a step of the store that takes one call at a time.
func explains(state, input, _ any) (bool, any) {
	k := input.(*call)
	next, ok := state.(values).after(k.changes)
	if !k.unknown() && k.err != nil {
		return !ok, state
	}
	for key, heard := range k.heard {
		ok = ok && (k.plan.Writes || !heard || k.seen[key] == next[key])
	}
	return ok, next
}

// checkHistory requires that the calls be strictly serializable, and that each write be in the logs once and wholly, or not at all.
func (c *cluster) checkHistory() {
	commits := map[wire.TxID][]int{}
	for _, s := range c.servers {
		for _, r := range s.log {
			if r.kind == recordCommit {
				commits[r.id] = append(commits[r.id], s.rank)
			}
		}
	}
	var history []porcupine.Operation
	for _, k := range c.calls {
		applied := 0
		for _, id := range k.attempts {
			if ranks := commits[id]; ranks != nil {
				applied++
				c.Require(slices.Equal(ranks, c.ranks(k.changes)), "%v was applied on the servers %v, and not on %v", k.changes, ranks, c.ranks(k.changes))
			}
		}
		succeeded := k.ended != 0 && k.err == nil
		c.Require(applied <= 1 && (k.unknown() || (applied == 1) == (succeeded && k.plan.Writes)), "%v was applied %d times", k, applied)
		if errors.Is(k.err, wire.ErrPartial) {
			c.reached[fmt.Sprintf("unknown outcome, applied %d times", applied)]++
		}
		// A write with an unknown outcome stays open for ever. If no log has it, the history must do without it.
		switch {
		case k.unknown() && applied > 0:
			history = append(history, porcupine.Operation{Input: k, Call: k.began, Return: math.MaxInt64})
		case succeeded || errors.Is(k.err, errMissing):
			history = append(history, porcupine.Operation{Input: k, Call: k.began, Return: k.ended})
		}
	}
	seed := maphash.MakeSeed()
	model := porcupine.Model{Init: func() any { return values{} }, Step: explains, Hash: func(state any) uint64 { return maphash.Comparable(seed, state) }}
	c.Require(c.Err() != nil || porcupine.CheckOperations(model, history), "no order of the calls explains what they returned")
}
