package etcd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/control"
	"github.com/pinion-ps/pinion/kv/internal/membership"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// These keep a transaction within etcd's default limits.
const (
	maxOperations = 100
	maxBytes      = 512 << 10
)

// A leader runs the scheduler for as long as its process holds the election's key.
type leader struct {
	*conn
	scheduler *control.Scheduler
	members   map[string]*remote

	mu     sync.Mutex
	outbox []clientv3.Op
	posted chan struct{}
}

// A remote is the scheduler's connection to one member, under one lease.
type remote struct {
	leader         *leader
	id, name, host string
	lease          int64
}

func (r *remote) SetName(name string) { r.name = name }
func (r *remote) Where() string       { return fmt.Sprintf("on %q", r.host) }
func (r *remote) String() string      { return r.name + " " + r.Where() }

func (r *remote) Send(update wire.Update) {
	l, key := r.leader, r.leader.prefix+"updates/"+r.id
	l.post(clientv3.OpPut(key, l.sign(key, update.Encode()), clientv3.WithLease(l.lease)))
}

func (l *leader) post(op clientv3.Op) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.outbox = append(l.outbox, op)
	select {
	case l.posted <- struct{}{}:
	default:
	}
}

func (l *conn) schedule(ctx context.Context, key string, elected int64) error {
	l.member.Logger.Info("this server has been elected as the job's scheduler")
	scheduler := control.NewScheduler(l.member.Process, membership.SchedulerConfig{Size: *l.size, Patient: true})
	lead := &leader{conn: l, scheduler: scheduler, members: map[string]*remote{}, posted: make(chan struct{}, 1)}
	defer lead.scheduler.Close()
	ctx, end := context.WithCancelCause(ctx)
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() { end(lead.send(ctx, clientv3.Compare(clientv3.CreateRevision(key), "=", elected))) })
	end(lead.follow(ctx))
	return context.Cause(ctx)
}

func (l *leader) follow(ctx context.Context) error {
	prefix := l.prefix + "members/"
	all, err := l.Get(ctx, prefix, clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByCreateRevision, clientv3.SortAscend))
	if err != nil {
		return err
	}
	// Those who hold a rank go first, so that it is not given away.
	for _, ranked := range []bool{true, false} {
		for _, kv := range all.Kvs {
			if text, _ := l.verify(kv.Key, kv.Value); hasRank(text) == ranked {
				l.update(strings.TrimPrefix(string(kv.Key), prefix), kv)
			}
		}
	}
	for response := range l.Watch(ctx, prefix, clientv3.WithPrefix(), clientv3.WithRev(all.Header.Revision+1)) {
		if err = response.Err(); err != nil {
			return err
		}
		for _, event := range response.Events {
			if id := strings.TrimPrefix(string(event.Kv.Key), prefix); event.Type == clientv3.EventTypePut {
				l.update(id, event.Kv)
			} else if r := l.members[id]; r != nil {
				l.drop(r, core.Errorf(core.ErrPeerLost, "%v has not renewed its lease in etcd", r))
			}
		}
	}
	return errors.New("the watch has ended")
}

func hasRank(text []byte) bool {
	state, err := wire.ParseMemberState(text)
	return err == nil && state.Size != nil
}

func (l *leader) update(id string, kv *mvccpb.KeyValue) {
	text, ok := l.verify(kv.Key, kv.Value)
	r := l.members[id]
	if ok && r != nil && string(text) == goodbye {
		l.drop(r, core.Errorf(core.ErrPeerLeft, "%v has left", r))
	}
	state, err := wire.ParseMemberState(text)
	if ok && errors.Is(err, core.ErrVersion) {
		(&remote{leader: l, id: id}).Send(wire.Update{Refusal: wire.Fail(err)})
	}
	if !ok || err != nil || state.ID != id {
		return
	}
	// Under a new lease it may have missed updates, so it joins again.
	if r == nil || r.lease != kv.Lease {
		old := r
		r = &remote{leader: l, id: id, name: "a process", host: state.Host, lease: kv.Lease}
		l.members[id] = r
		defer l.scheduler.Disconnected(old, core.ErrPeerLost) // By then the new connection has replaced it.
	}
	l.scheduler.Receive(r, state)
}

func (l *leader) drop(r *remote, why error) {
	l.scheduler.Disconnected(r, why)
	delete(l.members, r.id)
	l.post(clientv3.OpDelete(l.prefix + "updates/" + r.id))
}

// next takes operations on different keys, which is all that one transaction may have. Those on one key keep their order.
func (l *leader) next() (batch []clientv3.Op) {
	l.mu.Lock()
	defer l.mu.Unlock()
	seen, size := map[string]bool{}, 0
	l.outbox = slices.DeleteFunc(l.outbox, func(op clientv3.Op) bool {
		if len(batch) == maxOperations || size > maxBytes || seen[string(op.KeyBytes())] {
			return false
		}
		seen[string(op.KeyBytes())], size, batch = true, size+len(op.ValueBytes()), append(batch, op)
		return true
	})
	return batch
}

func (l *leader) send(ctx context.Context, elected clientv3.Cmp) error {
	var batch []clientv3.Op
	for pauses := retries(); ctx.Err() == nil; {
		if batch == nil {
			batch = l.next()
		}
		if batch == nil {
			select {
			case <-l.posted:
			case <-ctx.Done():
			}
			continue
		}
		within, cancel := l.request(ctx)
		result, err := l.Txn(within).If(elected).Then(batch...).Commit()
		switch cancel(); {
		case err != nil:
			_ = pauses.Sleep(ctx) // The loop looks at ctx.
		case !result.Succeeded:
			return errors.New("another server has been elected")
		default:
			batch = nil
			pauses.Reset()
		}
	}
	return context.Cause(ctx)
}
