package round

import (
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

// A Work is what each worker does again and again, for one result.
type Work struct {
	test, workload string
	tensors        []kv.Info
	size, bytes    int64 // that the result gives, and that one operation moves

	inFlight int   // exchanges, if the work is those
	replies  []int // see startExchanges
	table    bool
}

// Exchanges reports whether the servers must run [Echo].
func (w Work) Exchanges() bool { return w.inFlight > 0 }

// Table reports whether the work is on a table, whose rows must lie in host memory.
func (w Work) Table() bool { return w.table }

// Sizes are those of the tensors in one call.
func (w Work) Sizes() (sizes []int64) {
	for _, t := range w.tensors {
		sizes = append(sizes, sizeOf(t))
	}
	return sizes
}

// sizeOf is for a tensor that has been checked.
func sizeOf(t kv.Info) int64 {
	size, _ := t.DType.Size(t.Shape)
	return size
}

func (w Work) start(on *worker) (load, error) {
	switch {
	case on.group != nil:
		return on.startAllReduces(w.tensors[0])
	case w.table:
		return on.startLookups()
	case w.Exchanges():
		return on.startExchanges(w.tensors, w.replies, w.inFlight)
	}
	return on.startSums(w.tensors)
}

func key(i int) string { return fmt.Sprint("bench ", i) }

// Checked reports whether a benchmark can check sums of a type. Those are the types that have vector kernels.
func Checked(t dtype.Type) bool { return t >= dtype.Float32 && t <= dtype.Int64 }

// PushPull sums some float32 tensors of one size in each call.
func PushPull(size int64, keys int) Work {
	w := Work{test: "pushpull", size: size, bytes: size * int64(keys)}
	for i := range keys {
		w.tensors = append(w.tensors, kv.Info{Key: key(i), DType: dtype.Float32, Shape: []int64{size / 4}})
	}
	return w
}

// AllReduce sums one such tensor in place. It is for [RunGroup].
func AllReduce(size int64) Work {
	w := PushPull(size, 1)
	w.test = "allreduce"
	return w
}

// Exchange sends such tensors to every server, and takes one back from each.
func Exchange(size int64, keys int) Work {
	w := PushPull(size, keys)
	w.test, w.inFlight = "exchange", 1
	return w
}

func workload(name string, tensors ...kv.Info) Work {
	w := Work{test: "workload", workload: name, tensors: tensors}
	for i, t := range tensors {
		tensors[i].Key = key(i)
		w.bytes += sizeOf(t)
	}
	w.size = w.bytes
	return w
}

// gradients are in the order in which a backward pass gives them.
func gradients(name string, shapes [][]int64) Work {
	var tensors []kv.Info
	for _, shape := range slices.Backward(shapes) {
		tensors = append(tensors, kv.Info{DType: dtype.Float32, Shape: shape})
	}
	return workload(name, tensors...)
}

// attentionToFFN has three micro-batches in flight. Each sends 8-bit tokens with a scale for every 128 values.
// The tokens come back twice over, as much as their answer in bfloat16, and so do the scales, once, to be checked.
func attentionToFFN() Work {
	const tokens, hidden = 128, 7168
	w := workload("afd", kv.Info{DType: dtype.Float8E4M3, Shape: []int64{tokens, hidden}}, kv.Info{DType: dtype.Float32, Shape: []int64{tokens, hidden / 128}})
	w.inFlight, w.replies = 3, []int{0, 0, 1}
	return w
}

// Workloads names those that are built in.
const Workloads = "resnet50, transformer, afd or embedding"

// Workload returns a built-in workload, or else push-pull of tensors like those in the file of that name.
func Workload(name string, logger *slog.Logger) (Work, error) {
	switch name {
	case "resnet50":
		return gradients(name, resNet50()), nil
	case "transformer":
		return gradients(name, gpt2Small()), nil
	case "afd":
		return attentionToFFN(), nil
	case "embedding":
		w := workload(name, lookupRows)
		w.table = true
		return w, nil
	}
	return fromFile(name, logger)
}

// fromFile reads only the header.
func fromFile(path string, logger *slog.Logger) (Work, error) {
	file, err := tensorfile.Open(path)
	if err != nil {
		return Work{}, err
	}
	defer func() { _ = file.Close() }()
	var tensors []kv.Info
	for _, e := range file.Entries() {
		if Checked(e.DType) {
			tensors = append(tensors, kv.Info{DType: e.DType, Shape: e.Shape})
		}
	}
	switch left := len(file.Entries()) - len(tensors); {
	case len(tensors) == 0:
		return Work{}, core.Errorf(core.ErrInvalid, "%q has no tensor of a type that is measured", path).Fix("give a file with tensors of float32, float64, float16, bfloat16, int32 or int64")
	case len(tensors) > kv.MaxInFlight:
		return Work{}, core.Errorf(core.ErrLimit, "%q has %d tensors, and one call takes %d", path, len(tensors), kv.MaxInFlight).Fix("give a file with fewer")
	case left > 0:
		logger.Warn("tensors of types that are not measured are left out", "file", path, "count", left)
	}
	return workload(filepath.Base(path), tensors...), nil
}
