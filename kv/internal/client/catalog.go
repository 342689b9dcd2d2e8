package client

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// The methods in this file take the mutex.

const (
	// lookUpBatch is how many questions are in flight at once.
	lookUpBatch = 4096

	// keysSize is where a request's list of keys ends. It leaves room in a message for the key that crosses it.
	keysSize = fabric.MaxMessage - 2*wire.MaxKeyLength
)

// lookUp asks any number of questions, and returns their answers.
func (c *Client) lookUp(ctx context.Context, op wire.Op, questions ...question) (answers [][]byte, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.catchUp(ctx)
	for batch := range slices.Chunk(questions, lookUpBatch) {
		k, err := c.admit(op, len(batch))
		if err != nil {
			return nil, err
		}
		more, err := k.ask(ctx, batch...)
		if err != nil {
			return nil, err
		}
		answers = append(answers, more...)
	}
	return answers, nil
}

// Delete removes tensors and tables from every server.
func (c *Client) Delete(ctx context.Context, scope Scope, keys []string) error {
	keys = slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return len(key) > wire.MaxKeyLength })
	var lists [][]byte
	for _, key := range keys {
		if lists == nil || len(lists[len(lists)-1]) >= keysSize {
			lists = append(lists, nil)
		}
		lists[len(lists)-1] = wire.AppendKey(lists[len(lists)-1], key)
	}
	h, err := c.startListed(ctx, scope, wire.Delete, len(lists), keys, func(k *call) error {
		for _, list := range lists {
			for _, s := range c.servers {
				r := k.newRequest(s, "", 0)
				r.head, r.listed = wire.Request{Op: wire.Delete}, list
			}
		}
		return nil
	})
	return async.Finish(ctx, h, err)
}

// reads returns the header of a question about the store, or about a snapshot of it.
func (s Scope) reads() wire.Request {
	if s.Snapshot == 0 {
		return wire.Request{}
	}
	return wire.Request{Flags: wire.FlagSnapshot, Stamp: wire.Stamp(s.Snapshot)}
}

// stat gives the type and shape of each key from its home server. That is the zero Spec for one that is not a stored tensor.
func (c *Client) stat(ctx context.Context, scope Scope, infos ...tensor.Info) ([]wire.Spec, error) {
	questions, specs := make([]question, len(infos)), make([]wire.Spec, len(infos))
	for i, info := range infos {
		questions[i] = question{server: c.home(info.Key), key: info.Key, header: scope.reads()}
	}
	answers, err := c.lookUp(ctx, wire.Stat, questions...)
	for i := 0; i < len(answers) && err == nil; i++ {
		var entries []wire.Entry
		if entries, err = wire.ParseEntries(answers[i]); len(entries) > 0 {
			specs[i] = entries[0].Spec
		}
	}
	return specs, err
}

// CheckPush returns the error that a push of such tensors would get for differing from the stored keys.
func (c *Client) CheckPush(ctx context.Context, flags wire.Flags, infos []tensor.Info) error {
	for _, info := range infos {
		if _, err := info.Size(); err != nil {
			return err
		}
	}
	specs, err := c.stat(ctx, Scope{}, infos...)
	if errors.Is(err, wire.ErrLost) && flags.Has(wire.FlagSet) {
		return nil
	}
	for i := 0; i < len(infos) && err == nil; i++ {
		switch info, stored := infos[i], specs[i]; {
		case stored.DType == 0:
		case !stored.Equal(tensor.Spec(info)):
			err = wire.StoredMismatch(info.Key, stored, tensor.Spec(info))
		case !flags.Has(wire.FlagSet) && !info.DType.Addable():
			err = wire.NotSummable(info.Key, stored)
		}
	}
	return err
}

// Stat returns the type and shape of a stored tensor.
func (c *Client) Stat(ctx context.Context, scope Scope, key string) (tensor.Info, error) {
	if len(key) > wire.MaxKeyLength {
		return tensor.Info{}, wire.UnknownKey(key)
	}
	specs, err := c.stat(ctx, scope, tensor.Info{Key: key})
	if err == nil && specs[0].DType == 0 {
		err = wire.UnknownKey(key)
	}
	if err != nil {
		return tensor.Info{}, err
	}
	return tensor.Info{Key: key, DType: specs[0].DType, Shape: specs[0].Shape}, nil
}

// readPages gives take each page of every server's listing.
func (c *Client) readPages(ctx context.Context, op wire.Op, header wire.Request, prefix string, take func(page []byte) error) error {
	for _, s := range c.servers {
		for header.Seq = 0; ; {
			answers, err := c.lookUp(ctx, op, question{server: s, key: prefix, header: header})
			if err != nil {
				return err
			}
			page := answers[0]
			if len(page) == 0 {
				break
			}
			if len(page) < 8 || binary.LittleEndian.Uint64(page) <= header.Seq {
				return wire.Malformed("list of keys")
			}
			header.Seq = binary.LittleEndian.Uint64(page)
			if err = take(page[8:]); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *Client) readTensors(ctx context.Context, header wire.Request, prefix string, take func([]wire.Entry)) error {
	return c.readPages(ctx, wire.List, header, prefix, func(page []byte) error {
		entries, err := wire.ParseEntries(page)
		take(entries)
		return err
	})
}

// List returns every stored tensor, sorted by key.
func (c *Client) List(ctx context.Context, scope Scope) ([]tensor.Info, error) {
	return c.list(ctx, scope, false)
}

// list gives either the tensors that hold metadata, or the others.
func (c *Client) list(ctx context.Context, scope Scope, metadata bool) (infos []tensor.Info, _ error) {
	err := c.readTensors(ctx, scope.reads(), "", func(entries []wire.Entry) {
		for _, e := range entries {
			if wire.IsMetadata(e.Key) == metadata {
				infos = append(infos, tensor.Info{Key: e.Key, DType: e.DType, Shape: e.Shape})
			}
		}
	})
	if err != nil {
		return nil, err
	}
	// A key that was deleted and pushed again meanwhile may have been met twice.
	slices.SortStableFunc(infos, func(a, b tensor.Info) int { return strings.Compare(a.Key, b.Key) })
	return slices.CompactFunc(infos, func(a, b tensor.Info) bool { return a.Key == b.Key }), nil
}

// Tables returns every table by its key, with the figures of all servers added up.
func (c *Client) Tables(ctx context.Context) (map[string]wire.TableEntry, error) {
	found := map[string]wire.TableEntry{}
	return found, c.readPages(ctx, wire.Tables, wire.Request{}, "", func(page []byte) error {
		for line := range bytes.Lines(page) {
			var e wire.TableEntry
			if json.Unmarshal(line, &e) != nil || e.Width < 1 || e.Width > wire.MaxWidth {
				return wire.Malformed("list of tables")
			}
			found[string(e.Key)] = e.Plus(found[string(e.Key)])
		}
		return nil
	})
}
