package client

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A key's home server keeps its type and shape. Before a push touches any server,
// the client checks its tensors there, and declares those that span several. So a
// tensor that differs changes nothing. The client remembers each answer, and asks
// again when a tensor differs from it or a server refuses, since keys can be deleted.
//
// The methods in this file take the mutex.

// lookUpBatch is how many questions are in flight at once.
const lookUpBatch = 4096

// lookUp asks any number of questions, and returns their answers.
func (c *Client) lookUp(ctx context.Context, op wire.Op, questions ...question) (answers [][]byte, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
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

func (c *Client) known(key string) (wire.Spec, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	spec, ok := c.stored[key]
	return spec, ok
}

func (c *Client) remember(entries ...wire.Entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range entries {
		c.stored[e.Key] = e.Spec
	}
}

func (c *Client) forget(key string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.stored, key)
}

// A comparison says why a tensor does not suit the stored one, or returns nil.
type comparison func(t tensor.Tensor, stored wire.Spec) error

// learn compares each tensor with the stored one, asking for those that it does not know. It returns the tensors that are not stored.
func (c *Client) learn(ctx context.Context, tensors []tensor.Tensor, compare comparison) (absent []tensor.Info, err error) {
	var questions []question
	var asked []int
	for i := range tensors {
		t := &tensors[i]
		if spec, ok := c.known(t.Key); !ok || spec.DType == 0 || !spec.Equal(tensor.Spec(t.Info)) || compare(*t, spec) != nil {
			c.forget(t.Key)
			questions, asked = append(questions, question{server: c.home(t.Key), key: t.Key}), append(asked, i)
		}
	}
	if len(questions) == 0 {
		return nil, nil
	}
	answers, err := c.lookUp(ctx, wire.Stat, questions...)
	for i := 0; i < len(answers) && err == nil; i++ {
		var entries []wire.Entry
		if entries, err = wire.ParseEntries(answers[i]); len(entries) == 0 {
			absent = append(absent, tensors[asked[i]].Info)
		} else {
			c.remember(entries...)
			err = compare(tensors[asked[i]], entries[0].Spec)
		}
	}
	if err != nil {
		return nil, err
	}
	return absent, nil
}

func sameAsStored(t tensor.Tensor, stored wire.Spec) error {
	if given := tensor.Spec(t.Info); !stored.Equal(given) {
		return wire.StoredMismatch(t.Key, stored, given)
	}
	return nil
}

func addsToStored(t tensor.Tensor, stored wire.Spec) error {
	err := sameAsStored(t, stored)
	// A range may be the first to reach its parts, which only the servers can tell.
	if _, ranged := tensor.Offset(&t); err == nil && !t.DType.Summable() && !ranged {
		return wire.NotSummable(t.Key, stored)
	}
	return err
}

func pushComparison(flags wire.Flags) comparison {
	if flags.Has(wire.FlagSet) {
		return sameAsStored
	}
	return addsToStored
}

// atHome reports whether all of a tensor lies on its home server.
func (c *Client) atHome(info tensor.Info) bool {
	size, _ := info.Size()
	return len(c.servers) == 1 || size <= wire.NewLayout(info.Key, size, len(c.servers)).Part
}

// declare readies the keys of a push.
func (c *Client) declare(ctx context.Context, flags wire.Flags, tensors []tensor.Tensor) error {
	absent, err := c.learn(ctx, tensors, pushComparison(flags))
	var questions []question
	for _, info := range slices.DeleteFunc(absent, c.atHome) {
		questions = append(questions, question{server: c.home(info.Key), key: info.Key, header: wire.Request{Spec: tensor.Spec(info)}})
	}
	if len(questions) > 0 {
		_, err = c.lookUp(ctx, wire.Declare, questions...)
	}
	return err
}

// checkStored fails if a key is not stored. A key that lies wholly on its home server may be on its way in an earlier
// call, so that one is left to the server, which takes calls in order. With all, that holds only if it is the only key.
func (c *Client) checkStored(ctx context.Context, tensors []tensor.Tensor, all bool) error {
	absent, err := c.learn(ctx, tensors, sameAsStored)
	for _, info := range absent {
		if !c.atHome(info) || all && len(tensors) > 1 {
			return wire.UnknownKey(info.Key)
		}
	}
	return err
}

func named(key string) []tensor.Tensor { return []tensor.Tensor{{Info: tensor.Info{Key: key}}} }

// checkTable refuses the key of a tensor. Only its home server would notice that, and the others would make the table.
func (c *Client) checkTable(ctx context.Context, key string) error {
	if spec, ok := c.known(key); ok && spec.DType == 0 {
		return context.Cause(ctx)
	}
	absent, err := c.learn(ctx, named(key), func(_ tensor.Tensor, stored wire.Spec) error { return wire.NotTable(key, stored) })
	if len(absent) > 0 {
		c.remember(wire.Entry{Key: key})
	}
	return err
}

// Delete removes tensors and tables from every server.
func (c *Client) Delete(ctx context.Context, keys []string) (err error) {
	defer c.Together()()
	for batch := range slices.Chunk(keys, lookUpBatch) {
		var questions []question
		for _, key := range batch {
			for i := 0; i < len(c.servers) && len(key) <= wire.MaxKeyLength; i++ {
				questions = append(questions, question{server: c.servers[i], key: key})
			}
		}
		_, err = c.lookUp(ctx, wire.Delete, questions...)
		for _, key := range batch {
			c.forget(key)
		}
		if err != nil {
			break
		}
	}
	return err
}

// CheckPush returns the error that a push of such tensors would get for differing from the stored keys.
func (c *Client) CheckPush(ctx context.Context, flags wire.Flags, infos []tensor.Info) error {
	tensors := make([]tensor.Tensor, len(infos))
	for i, info := range infos {
		if _, err := info.Size(); err != nil {
			return err
		}
		tensors[i].Info = info
	}
	_, err := c.learn(ctx, tensors, pushComparison(flags))
	return err
}

// Stat returns the type and shape of a stored tensor.
func (c *Client) Stat(ctx context.Context, key string) (info tensor.Info, err error) {
	if len(key) <= wire.MaxKeyLength {
		_, err = c.learn(ctx, named(key), func(_ tensor.Tensor, stored wire.Spec) error {
			info = tensor.Info{Key: key, DType: stored.DType, Shape: slices.Clone(stored.Shape)}
			return nil
		})
	}
	if err == nil && info.DType == 0 {
		err = wire.UnknownKey(key)
	}
	return info, err
}

// readPages gives take each page of every server's listing.
func (c *Client) readPages(ctx context.Context, op wire.Op, take func(page []byte) error) error {
	for _, s := range c.servers {
		for cursor := uint64(0); ; {
			answers, err := c.lookUp(ctx, op, question{server: s, header: wire.Request{Seq: cursor}})
			if err != nil {
				return err
			}
			page := answers[0]
			if len(page) == 0 {
				break
			}
			if len(page) < 8 || binary.LittleEndian.Uint64(page) <= cursor {
				return wire.Malformed("list of keys")
			}
			cursor = binary.LittleEndian.Uint64(page)
			if err = take(page[8:]); err != nil {
				return err
			}
		}
	}
	return nil
}

// List returns every stored tensor, sorted by key.
func (c *Client) List(ctx context.Context) (infos []tensor.Info, _ error) {
	err := c.readPages(ctx, wire.List, func(page []byte) error {
		entries, err := wire.ParseEntries(page)
		c.remember(entries...)
		for _, e := range entries {
			infos = append(infos, tensor.Info{Key: e.Key, DType: e.DType, Shape: slices.Clone(e.Shape)})
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	// A key that was deleted and pushed again meanwhile may have been met twice.
	slices.SortStableFunc(infos, func(a, b tensor.Info) int { return strings.Compare(a.Key, b.Key) })
	return slices.CompactFunc(infos, func(a, b tensor.Info) bool { return a.Key == b.Key }), nil
}

// Tables returns every table by its key, with the rows of all servers added up.
func (c *Client) Tables(ctx context.Context) (map[string]wire.TableEntry, error) {
	found := map[string]wire.TableEntry{}
	return found, c.readPages(ctx, wire.Tables, func(page []byte) error {
		for line := range bytes.Lines(page) {
			var e wire.TableEntry
			if json.Unmarshal(line, &e) != nil {
				return wire.Malformed("list of tables")
			}
			e.Rows += found[string(e.Key)].Rows
			found[string(e.Key)] = e
		}
		return nil
	})
}
