package store

import (
	"context"
	"encoding/binary"
	"math"
	"time"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

const (
	rowWidth = 64
	rowSize  = 4 * rowWidth

	// period is the length of the pattern of values. It is prime, so that a part or a row in the wrong place is noticed.
	period = 1021
)

func onRows(test string) bool { return test == PullRows || test == StepRows }

// A load is one client's key, buffer and call. The key starts as twice the pattern, and writes give the pattern.
type load struct {
	ctx    context.Context
	client *kv.Client
	test   string
	key    string
	buffer measure.Buffer

	tensors []kv.Tensor // the buffer, as one tensor
	ids     []uint64
	calls   int
	longest time.Duration
}

// pattern gives the bytes of f(1) to f(period).
func pattern(f func(x float32) float32) (block []byte) {
	for x := range period {
		block = binary.LittleEndian.AppendUint32(block, math.Float32bits(f(float32(x+1))))
	}
	return block
}

func (l *load) table() kv.Table { return kv.Table{Key: l.key, Width: rowWidth} }
func (l *load) rows() []float32 { return kv.Values[float32](l.tensors[0]) }

// prepare stores the key, and fills the buffer for the first call.
func (l *load) prepare() (err error) {
	memory := l.buffer.Bytes
	l.tensors = []kv.Tensor{{Info: kv.Info{Key: l.key, DType: dtype.Float32, Shape: []int64{int64(len(memory) / 4)}}, Data: memory}}
	measure.Fill(memory, pattern(func(x float32) float32 { return 2 * x }))
	if onRows(l.test) {
		l.ids = make([]uint64, len(memory)/rowSize)
		for i := range l.ids {
			l.ids[i] = uint64(i) * 0x9e3779b97f4a7c15 // An odd factor scatters the ids, and keeps them distinct.
		}
		err = l.client.PushRows(l.ctx, l.table(), kv.Set, l.ids, l.rows())
	} else {
		err = l.client.Push(l.ctx, kv.Set, l.tensors...)
	}
	measure.Fill(memory, pattern(func(x float32) float32 { return x }))
	return err
}

func (l *load) call() error {
	l.calls++
	switch l.test {
	case PushSet:
		return l.client.Push(l.ctx, kv.Set, l.tensors...)
	case PushAdd:
		return l.client.Push(l.ctx, kv.Add, l.tensors...)
	case StepRows:
		return l.client.StepRows(l.ctx, l.table(), kv.SGD(1), l.ids, l.rows())
	}
	return l.pull()
}

func (l *load) pull() error {
	if onRows(l.test) {
		return l.client.PullRows(l.ctx, l.table(), l.ids, l.rows())
	}
	return l.client.Pull(l.ctx, l.tensors...)
}

// right checks every byte that the last pull gave, or that all the writes together have left.
func (l *load) right() (bool, error) {
	if l.test != Pull && l.test != PullRows {
		clear(l.buffer.Bytes)
		if err := l.pull(); err != nil {
			return false, err
		}
	}
	return measure.Repeats(l.buffer.Bytes, pattern(func(x float32) float32 {
		switch l.test {
		case PushSet:
			return x
		case PushAdd:
			return addTimes(2*x, x, l.calls)
		case StepRows:
			return addTimes(2*x, -x, l.calls)
		}
		return 2 * x
	})), nil
}

// addTimes rounds after each addition, as a server does.
func addTimes(sum, x float32, times int) float32 {
	for range times {
		sum += x
	}
	return sum
}
