package compare

import (
	"context"
	"errors"
	"net"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/socket"
)

// A bare socket has no framing and no flow control but the kernel's, and both ends spin.
var bareSocket = peer{
	name: "socket", limit: true,
	entries: func(_ context.Context, m *machine, w Work) ([]entry, error) {
		if w.sums() || w.Provider != "tcp" {
			return nil, nil
		}
		return []entry{{"loopback", func(ctx context.Context, count int) (f figure, err error) {
			ends, err := socketPair(ctx)
			if err != nil {
				return f, err
			}
			err = buffers(w.Bytes, func(leaders, followers []byte) error {
				return m.both(ctx, func(over *atomic.Bool) (err error) {
					f, err = timed(count, 1, func() error { return step(w, ends[0], leaders, over, true) })
					return err
				}, func(over *atomic.Bool) (err error) {
					for err == nil {
						err = step(w, ends[1], followers, over, false)
					}
					return err
				})
			})
			if w.Test == Latency {
				f = f.halved()
			}
			return f, errors.Join(err, ends[0].Close(), ends[1].Close())
		}}}, nil
	},
}

// step is one end's part in an operation. The leader takes in a stream.
func step(w Work, l core.Link, mem []byte, over *atomic.Bool, leads bool) error {
	err := move(l, mem, over, leads == (w.Test == Latency))
	if err == nil && w.Test == Latency {
		err = move(l, mem, over, !leads)
	}
	return err
}

func move(l core.Link, mem []byte, over *atomic.Bool, out bool) (err error) {
	for len(mem) > 0 && err == nil {
		var n int
		switch {
		case over.Load():
			return errOver
		case out:
			n, err = l.Write([][]byte{mem})
		default:
			n, err = l.Read(mem)
		}
		mem = mem[n:]
	}
	return err
}

func socketPair(ctx context.Context) (ends [2]core.Link, err error) {
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", loopback+":0")
	if err != nil {
		return ends, err
	}
	defer l.Close()
	take := func(conn net.Conn, err error) (core.Link, error) {
		if err != nil {
			return nil, err
		}
		defer conn.Close()
		tcp, _ := conn.(*net.TCPConn)
		fd, err := socket.Duplicate(tcp)
		return socket.NewLink(fd), err
	}
	if ends[0], err = take(new(net.Dialer).DialContext(ctx, "tcp", l.Addr().String())); err != nil {
		return ends, err
	}
	if ends[1], err = take(l.Accept()); err != nil {
		_ = ends[0].Close()
	}
	return ends, err
}
