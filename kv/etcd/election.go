package etcd

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/control"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Follow implements [control.Directory].
func (s *store) Follow(ctx context.Context, self *wire.ServerAddr, elected func(wire.ServerAddr)) {
	var reported string
	for pauses := retries(); ctx.Err() == nil; {
		err := s.look(clientv3.WithRequireLeader(ctx), self, elected)
		if err == nil {
			reported = ""
			pauses.Reset()
			continue
		}
		if refusal := s.refusal(err); refusal != nil {
			if refusal.Error() != reported {
				s.member.Logger.Warn("the job cannot elect a scheduler", "cause", refusal)
			}
			reported = refusal.Error()
			s.member.Hindered(refusal, true)
		}
		_ = pauses.Sleep(ctx) // The loop looks at ctx.
	}
}

// look reads the key and acts on it. It returns nil when the key may have changed.
func (s *store) look(ctx context.Context, self *wire.ServerAddr, elected func(wire.ServerAddr)) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	within, cancel := s.request(ctx)
	defer cancel()
	found, err := s.Get(within, s.key)
	var renewals <-chan *clientv3.LeaseKeepAliveResponse
	switch {
	case err != nil:
		return err
	case len(found.Kvs) == 0 && self != nil:
		return s.claim(within, *self)
	case len(found.Kvs) == 0:
		if s.full(within) {
			return rpctypes.ErrNoSpace
		}
		// The servers may be about to find it full, which changes no key.
		defer time.AfterFunc(s.ttl(), stop).Stop()
	default:
		holder, err := s.holder(found.Kvs[0])
		if err != nil {
			return err
		}
		elected(holder)
		if self != nil && holder.ID == self.ID {
			s.lease = clientv3.LeaseID(found.Kvs[0].Lease)
			if renewals, err = s.KeepAlive(ctx, s.lease); err != nil {
				return err
			}
		}
	}
	for changes := s.Watch(ctx, s.key, clientv3.WithRev(found.Header.Revision+1)); ; {
		select {
		case change := <-changes:
			return change.Err()
		case renewed := <-renewals:
			if renewed == nil {
				return errors.New("etcd did not renew the lease")
			}
		}
	}
}

// claim takes the key, unless another server is first. A lease that holds no key just runs out.
func (s *store) claim(ctx context.Context, self wire.ServerAddr) error {
	granted, err := s.Grant(ctx, int64(s.ttl()/time.Second))
	if err != nil {
		return err
	}
	s.lease = granted.ID
	put := clientv3.OpPut(s.key, s.sign(wire.JSON(self)), clientv3.WithLease(granted.ID))
	_, err = s.Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(s.key), "=", 0)).Then(put).Commit()
	return err
}

// full is false if this user may not ask.
func (s *store) full(ctx context.Context) bool {
	raised, err := s.AlarmList(ctx)
	return err == nil && slices.ContainsFunc(raised.Alarms, func(a *etcdserverpb.AlarmMember) bool { return a.Alarm == etcdserverpb.AlarmType_NOSPACE })
}

func (s *store) holder(kv *mvccpb.KeyValue) (holder wire.ServerAddr, err error) {
	text, ok := s.verify(kv.Value)
	switch {
	case !ok:
		err = core.Errorf(core.ErrAuth, "the job at %s in etcd has a scheduler, and its token differs from ours", s.prefix).
			Fix("give every process of the job the same token, and each job its own --job")
	case json.Unmarshal(text, &holder) != nil || holder.ID == "":
		err = core.Errorf(core.ErrVersion, "the job at %s in etcd has a scheduler that speaks another version of the protocol", s.prefix).
			Fix("run the same release of Pinion in every process of the job")
	}
	return holder, err
}

var _ control.Directory = (*store)(nil)
