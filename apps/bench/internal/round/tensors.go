package round

import (
	"errors"
	"syscall"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/kv"
)

const hugePage = 2 << 20

// tensors are those of one call, each with the buffer that holds it.
type tensors struct {
	list    []kv.Tensor
	buffers []*measure.Buffer
}

// alloc returns tensors that last until the worker's free.
func (w *worker) alloc(infos ...kv.Info) (t tensors, err error) {
	for _, info := range infos {
		size, err := info.Size()
		if err != nil {
			return t, err
		}
		b, err := w.opts.Memory.Alloc(w.cfg.Pool, w.cfg.GPU, int(size))
		if err != nil {
			return t, err
		}
		if w.opts.HugePages && w.opts.Memory == measure.Heap && size >= hugePage {
			_ = syscall.Madvise(b.Bytes, syscall.MADV_HUGEPAGE) // Without them, the peers have none either.
		}
		w.buffers, t.buffers, t.list = append(w.buffers, &b), append(t.buffers, &b), append(t.list, kv.Tensor{Info: info, Data: b.Bytes})
	}
	return t, nil
}

func (w *worker) free() (err error) {
	for _, b := range w.buffers {
		err = errors.Join(err, b.Free())
	}
	w.buffers = nil
	return err
}

// fill repeats each tensor's block to its end.
func (t tensors) fill(block func(i int) []byte) (err error) {
	for i, b := range t.buffers {
		err = errors.Join(err, b.Write(func(mem []byte) { measure.Fill(mem, block(i)) }))
	}
	return err
}

func (t tensors) clear() (err error) {
	for _, b := range t.buffers {
		err = errors.Join(err, b.Clear())
	}
	return err
}

// hold reports whether the tensors are as fill would leave them.
func (t tensors) hold(block func(i int) []byte) (bool, error) {
	for i, b := range t.buffers {
		if mem, err := b.Read(); err != nil || !measure.Repeats(mem, block(i)) {
			return false, err
		}
	}
	return true, nil
}
