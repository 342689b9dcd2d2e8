package client

import (
	"context"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Trace is when an exchange passed each point, on the clock CLOCK_MONOTONIC of the
// host where it did. So only the times of one host can be compared.
type Trace struct {
	Started time.Duration // on the worker: the call was made
	Sent    time.Duration // its GPU tensors were ready, and it was announced

	Arrived   time.Duration // on the server: the announcement came
	Landed    time.Duration // all its tensors were there
	Responded time.Duration // the server's code gave the replies
	Replied   time.Duration // they had been written

	Received time.Duration // on the worker: word of that came
	Finished time.Duration // Wait returned
}

// note takes a server's part of a trace from the header of its last reply.
func (t *Trace) note(header []byte) {
	if times, ok := wire.ParseTimes(header); ok {
		t.Arrived, t.Landed, t.Responded, t.Replied, t.Received = times[0], times[1], times[2], times[3], wire.Clock()
	}
}

// StartExchange starts sending tensors to every server, and receiving an equal run of receive from each.
func (c *Client) StartExchange(ctx context.Context, send, receive []tensor.Tensor, loose bool, traces []Trace) (async.Handle, error) {
	servers := len(c.servers)
	switch each := len(send) + len(receive)/servers; {
	case len(receive)%servers != 0:
		return async.Handle{}, core.Errorf(core.ErrInvalid, "%d tensors to receive cannot be shared among %d servers", len(receive), servers).
			Fix("give as many for each server, those of server 0 first")
	case each == 0:
		return async.Handle{}, core.Errorf(core.ErrInvalid, "an exchange needs a tensor to send or to receive")
	case each > wire.MaxExchangeTensors:
		return async.Handle{}, core.Errorf(core.ErrLimit, "an exchange has %d tensors for each server, and the limit is %d", each, wire.MaxExchangeTensors)
	case len(traces) != 0 && len(traces) != servers:
		return async.Handle{}, core.Errorf(core.ErrInvalid, "an exchange has room for %d traces, and the job has %d servers", len(traces), servers)
	}
	w := work{op: wire.Send, in: send, out: receive, traces: traces}
	if loose {
		w.flags |= wire.FlagLoose
	}
	if len(traces) > 0 {
		w.flags |= wire.FlagTrace
		now := wire.Clock()
		for i := range traces {
			traces[i] = Trace{Started: now}
		}
	}
	h, err := c.start(ctx, &w)
	c.Node.Prompt()
	return h, err
}

// postExchange keeps the mutex throughout, so that each server gets the exchange's tensors in a row.
func (k *call) postExchange(w *work) {
	c := k.client
	each := len(w.out) / len(c.servers)
	for rank, s := range c.servers {
		count := len(w.in) + each
		for i := range count {
			header := wire.Request{Op: wire.Send, Flags: w.flags}
			var t *tensor.Tensor
			var src, dst []byte
			if i < len(w.in) {
				t = &w.in[i]
				src = t.Data
			} else {
				t = &w.out[rank*each+i-len(w.in)]
				header.Op, dst = wire.Receive, t.Data
			}
			if i == count-1 {
				header.Flags |= wire.FlagLast
			}
			header.Length, header.Size, header.Spec = int64(len(t.Data)), int64(len(t.Data)), tensor.Spec(t.Info)
			r := k.newRequest(s, t.Key, 0)
			r.from, r.to, r.onGPU = src, dst, tensor.Device(t) != nil
			r.describe(header)
			r.post()
		}
		if len(k.traces) > 0 {
			k.traces[rank].Sent = wire.Clock()
		}
	}
}
