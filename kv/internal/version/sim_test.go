package version

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/sim"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/version/registry"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// The simulator runs the real publishers, readers, sweeps and registry. Its store is a map whose commits are atomic, as package commit's own simulator shows them to be.

const (
	simName  = "m"
	maxDelay = 3 * time.Millisecond
)

type cluster struct {
	*sim.World
	keys     map[string]tensor.Tensor
	registry *registry.Registry
	life     int           // of the servers
	synced   time.Duration // when the last commit will be durable
	holds    map[uint64]*simHold
	clients  []*simClient
	serial   uint64

	published map[string]uint64 // the number of each step that has ever been in the index
}

type simHold struct {
	prefix string
	kept   map[string]tensor.Tensor
}

func (c *cluster) index() (x wire.Index) {
	if t, ok := c.keys[wire.VersionKey(simName, wire.IndexOwner, "")]; ok {
		c.Require(json.Unmarshal(t.Data, &x) == nil, "the index is damaged")
	}
	return x
}

// announce gives the registry what a commit has changed, once that is synced.
func (c *cluster) announce(keys []string) {
	var index *wire.Index
	shares := map[string]bool{}
	for _, key := range keys {
		if _, owner, _, _ := wire.ParseVersionKey(key); owner == wire.HeadOwner {
			index = new(c.index())
		} else if strings.Contains(owner, ".") {
			_, shares[owner] = c.keys[key]
		}
	}
	r := c.registry
	c.After(c.synced-c.Now(), func() {
		if r == c.registry {
			r.Stored(simName, index, shares)
		}
	})
}

func (c *cluster) restart() {
	c.Logf("the servers start")
	c.life++
	c.holds, c.synced = map[uint64]*simHold{}, c.Now()
	life := c.life
	c.registry = registry.New(func(name string) {
		sweeper := c.spawn(func(s *simClient) {
			for Sweep(context.Background(), s, name) != nil && !s.dead {
			}
			if !s.dead {
				c.registry.Swept(name)
			}
		})
		sweeper.within = life
	})
	c.announce(slices.Sorted(maps.Keys(c.keys)))
	for _, s := range slices.Clone(c.clients) {
		if s.within != 0 {
			s.kill()
		}
	}
}

// A simClient is a coroutine, which sleeps in each call on the store.
type simClient struct {
	*cluster
	id     uint64
	within int // the life of the servers, for one of theirs
	dead   bool
	yield  func(struct{}) bool
	next   func() (struct{}, bool)
	stop   func()
}

var (
	errDead    = errors.New("this process is dead")
	errRestart = wire.Again(core.Errorf(core.ErrPeerLost, "a server was lost"))
)

func (c *cluster) spawn(run func(*simClient)) *simClient {
	c.serial++
	s := &simClient{cluster: c, id: c.serial}
	s.next, s.stop = iter.Pull(func(yield func(struct{}) bool) {
		s.yield = yield
		run(s)
		c.clients = slices.DeleteFunc(c.clients, func(other *simClient) bool { return other == s })
	})
	c.clients = append(c.clients, s)
	c.After(0, func() { s.next() })
	return s
}

func (s *simClient) kill() {
	s.Logf("client %d is killed", s.id)
	s.dead = true
	s.stop()
	s.clients = slices.DeleteFunc(s.clients, func(other *simClient) bool { return other == s })
	r := s.registry
	s.After(s.Between(0, maxDelay), func() {
		if r == s.registry {
			r.Disconnected(s.id, errDead)
		}
	})
}

func (s *simClient) sleep(d time.Duration) error {
	if !s.dead {
		s.After(d, func() { s.next() })
		s.yield(struct{}{})
	}
	if s.dead {
		return errDead
	}
	return nil
}

// trip is now and then as long as a stopped process would make it.
func (s *simClient) trip() error {
	if s.IntN(40) == 0 {
		return s.sleep(s.Between(0, 30*maxDelay))
	}
	return s.sleep(s.Between(0, maxDelay))
}

func (s *simClient) Consult(_ context.Context, q wire.Query) (a wire.Answer, err error) {
	if err = s.trip(); err != nil {
		return a, err
	}
	s.serial++
	request, deadline, life, answered := registry.Request{Client: s.id, ID: uint32(s.serial)}, s.Now()+100*maxDelay, 0, false
	for !answered {
		switch {
		case life != s.life && s.Now() > s.synced: // The session sends it again.
			life = s.life
			s.registry.Ask(request, q, func(answer wire.Answer, failure error) {
				if a, answered = answer, true; failure != nil {
					err = wire.Fail(failure).Err()
				}
			})
		case s.Now() > deadline:
			s.registry.Cancel(request, context.DeadlineExceeded)
			return wire.Answer{}, context.DeadlineExceeded
		}
		if s.trip() != nil {
			return wire.Answer{}, errDead
		}
	}
	s.Logf("client %d: %s: revision %d, %v", s.id, q.Kind, a.Revision, err)
	return a, err
}

func (s *simClient) Keys(_ context.Context, prefix string, _ bool) ([]string, error) {
	err := s.trip()
	keys := slices.DeleteFunc(slices.Sorted(maps.Keys(s.keys)), func(key string) bool { return !strings.HasPrefix(key, prefix) })
	return keys, errors.Join(err, s.trip())
}

func (s *simClient) Get(_ context.Context, key string, _ int64) ([]byte, error) {
	err := s.trip()
	t, ok := s.keys[key]
	if err == nil && !ok {
		err = wire.UnknownKey(key)
	}
	return t.Data, err
}

func (s *simClient) Hold(_ context.Context, prefixes []string) (uint64, error) {
	err := s.trip()
	s.serial++
	s.holds[s.serial] = &simHold{prefixes[0], map[string]tensor.Tensor{}}
	return s.serial, err
}

func (s *simClient) Release(hold uint64) { delete(s.holds, hold) }

func (s *simClient) Retry(_ context.Context, attempt func() error) (err error) {
	for range 10 {
		if err = attempt(); !errors.Is(err, wire.ErrAgain) || errors.Is(err, wire.ErrPartial) {
			break
		}
	}
	return err
}

func (s *simClient) NewID() string {
	s.serial++
	return fmt.Sprintf("%016d", s.serial)
}

func (s *simClient) Begin() Tx { return &simTx{simClient: s, life: s.life} }

type simTx struct {
	*simClient
	life    int
	changes []tensor.Tensor // one with no type is a delete
}

func (t *simTx) Wait(context.Context, uint64) error {
	if err := t.trip(); err != nil || t.life == t.cluster.life {
		return err
	}
	return errRestart
}

func (t *simTx) Await(context.Context, uint64) error { return nil }
func (t *simTx) Abort()                              {}

func (t *simTx) StartSet(_ context.Context, tensors ...tensor.Tensor) (async.Handle, error) {
	t.changes = append(t.changes, tensors...)
	return async.New(t, 0), nil
}

func (t *simTx) Delete(ctx context.Context, keys []string) error {
	for _, key := range keys {
		t.changes = append(t.changes, tensor.Tensor{Info: tensor.Info{Key: key}})
	}
	return t.Wait(ctx, 0)
}

func (t *simTx) Commit(ctx context.Context) error {
	if err := t.Wait(ctx, 0); err != nil {
		return err
	}
	keys, touched := maps.Clone(t.keys), []string{}
	for _, c := range t.changes {
		switch old, stored := keys[c.Key]; {
		case c.DType == 0:
			delete(keys, c.Key)
		case stored && !slices.Equal(old.Shape, c.Shape):
			return wire.ErrMismatch
		default:
			keys[c.Key] = c
		}
		touched = append(touched, c.Key)
	}
	for _, h := range t.holds {
		for key, old := range t.keys {
			if strings.HasPrefix(key, h.prefix) {
				h.kept[key] = old
			}
		}
	}
	t.keys, t.synced = keys, max(t.synced, t.Now()+t.Between(0, maxDelay))
	t.announce(touched)
	x := t.index()
	t.Logf("client %d commits: revision %d, version %d", t.id, x.Revision, x.Last)
	for _, v := range x.Versions {
		m, err := parseManifest(keys[wire.VersionKey(simName, v.ID, "")].Data)
		if t.Require(err == nil, "version %d has no manifest", v.Number); err == nil {
			step := t.requireWhole(m, v, keys)
			t.Require(t.published[step] == 0 || t.published[step] == v.Number, "step %s was published twice", step)
			t.published[step] = v.Number
		}
	}
	if t.sleep(t.synced-t.Now()+1) != nil || t.life != t.cluster.life && t.IntN(2) == 0 {
		return wire.ErrPartial
	}
	return nil
}

// requireWhole checks that each piece is of the version's step, and returns that.
func (c *cluster) requireWhole(m *Manifest, v wire.Kept, keys map[string]tensor.Tensor) string {
	step := m.Metadata["step"]
	c.Require(m.checkCover() == nil, "version %d has a gap", v.Number)
	for _, p := range m.Tensors[0].Pieces {
		got := keys[wire.VersionKey(simName, v.ID, p.Leaf)].Data
		c.Require(string(got) == step, "version %d is of step %s, and has a piece of step %q", v.Number, step, got)
	}
	return step
}

func (s *simClient) read(after *uint64) {
	for !s.dead {
		h, err := open(context.Background(), s, simName, Want{After: new(*after)}, false)
		if err != nil || s.trip() != nil || s.holds[h.hold] == nil {
			continue
		}
		visible := maps.Clone(s.keys)
		maps.Copy(visible, s.holds[h.hold].kept)
		s.Require(s.published[s.requireWhole(h.Manifest, h.Kept, visible)] == h.Number, "version %d has changed", h.Number)
		s.Require(h.Number > *after, "a reader has gone from version %d to %d", *after, h.Number)
		*after = h.Number
		s.Release(h.hold)
	}
}

func TestSimulatedKills(t *testing.T) {
	var kills, versions int
	sim.Run(t, 300, func(w *sim.World) {
		c := &cluster{World: w, keys: map[string]tensor.Tensor{}, published: map[string]uint64{}}
		c.restart()
		var refused []string
		var held [2]uint64
		var readers [2]*simClient
		for round := range 10 {
			step, ranks, keep := fmt.Sprintf("%04d", round), 1+w.IntN(3), 1+w.IntN(2)
			for rank := range ranks {
				c.spawn(func(s *simClient) {
					own := text("w", []byte(step)).Slice([]int64{int64(4 * ranks)}, []int64{int64(4 * rank)})
					how := Publication{Metadata: map[string]string{"step": step}, Keep: keep, Rank: rank, Ranks: ranks, Tag: step, JoinTimeout: time.Hour}
					v, err := Publish(context.Background(), s, simName, how, time.Hour, []tensor.Tensor{own})
					switch {
					case s.dead:
					case err == nil:
						w.Require(c.published[step] == v.Number, "step %s is version %d, and rank %d was told %d", step, c.published[step], rank, v.Number)
					case !errors.Is(err, wire.ErrPartial):
						refused = append(refused, step)
					}
				})
			}
			for i, s := range readers {
				if s == nil || s.dead {
					readers[i] = c.spawn(func(s *simClient) { s.read(&held[i]) })
				}
			}
			w.Advance(w.Between(0, 30*maxDelay))
			if kills++; w.IntN(4) == 0 {
				c.restart()
			} else if victim := c.clients[w.IntN(len(c.clients))]; victim.within == 0 {
				victim.kill()
			}
		}
		for _, s := range readers {
			s.kill()
		}
		w.Advance(time.Minute)
		w.Require(len(c.clients) == 0, "%d clients hang", len(c.clients))
		for _, step := range refused {
			w.Require(c.published[step] == 0, "a rank was told that step %s was not published", step)
		}
		x := c.index()
		for _, key := range slices.Sorted(maps.Keys(c.keys)) {
			_, owner, _, _ := wire.ParseVersionKey(key)
			w.Require(owner == wire.HeadOwner || owner == wire.IndexOwner || slices.ContainsFunc(x.Versions, func(v wire.Kept) bool { return v.ID == owner }), "a key of %s has stayed behind", owner)
		}
		versions += len(c.published)
	})
	t.Logf("%d kills, %d versions", kills, versions)
	require.Greater(t, versions, kills/4)
}

func TestTheSimulatorFindsACommitOfADeadDraft(t *testing.T) {
	sim.Plant(t, "TestSimulatedKills", "publish.go", "p.Ranks > 1 && !slices.Contains(a.Drafts, p.id)", "false")
}

func FuzzManifest(f *testing.F) {
	m, _, err := describe([]tensor.Tensor{text("a", []byte("ab")).Slice([]int64{4}, []int64{0}), text("a", []byte("cd")).Slice([]int64{4}, []int64{2})}, nil, false)
	require.NoError(f, err)
	f.Add(wire.JSON(m))
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := parseManifest(data)
		if err != nil || m.checkCover() != nil {
			return
		}
		for _, info := range m.Infos() {
			s, err := newSlice(tensor.Tensor{Info: info}, true)
			require.NoError(t, err)
			size, _ := info.Size()
			if reads, err := m.reads([]slice{s}, []int{0}); err == nil && size < 1<<30 {
				for _, it := range items(reads, simName, "", 3) {
					size -= int64(it.length * len(it.targets))
				}
				require.Zero(t, size)
			}
		}
	})
}
