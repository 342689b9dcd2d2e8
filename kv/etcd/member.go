package etcd

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/control"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// goodbye is a member's last value.
const goodbye = "goodbye"

// A conn is a [control.Transport]. It keeps one process's state in etcd, over one lease after another.
type conn struct {
	*store
	size    *wire.Size // of the job, if this process stands for election
	id      string
	pushed  chan struct{}
	end     context.CancelFunc
	running sync.WaitGroup
	lease   clientv3.LeaseID // the last; read once running has ended
}

// Dial is the value for kv.Config.Etcd. It returns when etcd has answered, and writes nothing there before the first Push.
func Dial(ctx context.Context, member *control.Member, size *wire.Size) (control.Transport, error) {
	s, err := open(ctx, member)
	if err != nil {
		return nil, err
	}
	life, end := context.WithCancel(context.Background())
	l := &conn{store: s, size: size, id: member.Node.Identity(), pushed: make(chan struct{}, 1), end: end}
	l.running.Go(func() {
		select {
		case <-l.pushed:
		case <-life.Done():
		}
		for pauses := retries(); life.Err() == nil; _ = pauses.Sleep(life) {
			if err := l.session(life); life.Err() == nil {
				member.Disconnected(core.Errorf(core.ErrPeerLost, "the lease in %s was lost: %w", member.Scheduler, err))
			}
		}
	})
	return l, nil
}

func (l *conn) Push() {
	select {
	case l.pushed <- struct{}{}:
	default:
	}
}

func (l *conn) Route() (local, remote netip.AddrPort, everywhere bool) {
	return l.local, l.remote, false
}

func (l *conn) key() string { return l.prefix + "members/" + l.id }

func (l *conn) Close() {
	l.end()
	l.running.Wait()
	if l.lease != 0 {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		defer cancel()
		// If these fail, the lease runs out and the process counts as lost.
		_, _ = l.Put(ctx, l.key(), l.sign(l.key(), []byte(goodbye)), clientv3.WithLease(l.lease))
		_, _ = l.Revoke(ctx, l.lease)
		l.lease = 0
	}
	_ = l.Client.Close()
}

// put tries until ctx ends, which it does with the lease.
func (l *conn) put(ctx context.Context, key string, text func() []byte) {
	for pauses := retries(); ctx.Err() == nil; _ = pauses.Sleep(ctx) {
		within, cancel := l.request(ctx)
		_, err := l.Put(within, key, l.sign(key, text()), clientv3.WithLease(l.lease))
		if cancel(); err == nil {
			return
		}
	}
}

// session lasts as long as one lease.
func (l *conn) session(ctx context.Context) error {
	within, cancel := l.request(ctx)
	granted, err := l.Grant(within, int64(l.ttl()/time.Second))
	if cancel(); err != nil {
		return err
	}
	l.lease = granted.ID
	ctx, lose := context.WithCancelCause(clientv3.WithRequireLeader(ctx))
	var parts sync.WaitGroup
	defer parts.Wait()
	defer lose(nil)
	alive, err := l.KeepAlive(ctx, granted.ID)
	if err != nil {
		return err
	}
	parts.Go(func() {
		for range alive { // It ends with the lease.
		}
		lose(errors.New("etcd did not renew it"))
	})
	parts.Go(func() { lose(l.receive(ctx, granted.Revision+1)) })
	parts.Go(func() { lose(l.followElection(ctx)) })
	for first := true; ctx.Err() == nil; first = false {
		l.put(ctx, l.key(), func() []byte { return l.member.View().State.Encode() })
		if first && ctx.Err() == nil {
			l.member.Connected()
		}
		select {
		case <-l.pushed:
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

// receive passes on each value that the scheduler gives this member's key.
func (l *conn) receive(ctx context.Context, from int64) error {
	for response := range l.Watch(ctx, l.prefix+"updates/"+l.id, clientv3.WithRev(from), clientv3.WithFilterDelete()) {
		if err := response.Err(); err != nil {
			return err
		}
		for _, event := range response.Events {
			if text, ok := l.verify(event.Kv.Key, event.Kv.Value); ok {
				update, err := wire.ParseUpdate(text)
				if err != nil {
					update = wire.Update{Refusal: wire.Fail(err)}
				}
				l.member.Receive(update)
			}
		}
	}
	return errors.New("the watch has ended")
}

// followElection makes this process the scheduler whenever there is none, if it can be one.
// Any other only checks that the scheduler knows the same token.
func (l *conn) followElection(ctx context.Context) error {
	key := l.prefix + "scheduler"
	for pauses := retries(); ctx.Err() == nil; {
		var claim []clientv3.Op
		if l.size != nil {
			claim = append(claim, clientv3.OpPut(key, l.sign(key, []byte(l.id)), clientv3.WithLease(l.lease)))
		}
		within, cancel := l.request(ctx)
		result, err := l.Txn(within).If(clientv3.Compare(clientv3.CreateRevision(key), "=", 0)).Then(claim...).Else(clientv3.OpGet(key)).Commit()
		if cancel(); err != nil {
			_ = pauses.Sleep(ctx) // The loop looks at ctx.
			continue
		}
		if result.Succeeded && claim != nil {
			return l.schedule(ctx, key, result.Header.Revision)
		}
		if !result.Succeeded {
			holder := result.Responses[0].GetResponseRange().Kvs[0]
			if clientv3.LeaseID(holder.Lease) == l.lease {
				return l.schedule(ctx, key, holder.CreateRevision)
			}
			if _, ok := l.verify(holder.Key, holder.Value); !ok {
				l.member.Receive(wire.Update{Refusal: wire.Fail(core.Errorf(core.ErrAuth, "the job at %s in etcd has a scheduler, and its token differs from ours", l.prefix).
					Fix("give every process of the job the same token, and each job its own --job"))})
			} else if l.size == nil {
				<-ctx.Done()
			}
		}
		watching, stop := context.WithCancel(ctx)
		<-l.Watch(watching, key, clientv3.WithRev(result.Header.Revision+1))
		stop()
	}
	return fmt.Errorf("follow the election: %w", context.Cause(ctx))
}
