package collective

import (
	"cmp"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/bulk"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
)

// operands is the memory of a call.
type operands struct {
	in, out [][]byte // one slice, or one for each rank
	fences  []core.Fence
	onGPU   bool // some of it is

	// If the outputs share memory with each other or the inputs, out has copies, and given has the caller's.
	given, sorted [][]byte
	buffers       []core.Buffer // from the pool, until the call ends
	cuts          [2][][]byte   // parts of those, by rank
}

// A side says what a call takes as its In or its Out.
type side uint8

const (
	nothing side = iota
	one
	list
)

func (k Kind) sides(root bool) (in, out side) {
	switch {
	case k == AllReduce, k == Reduce && root:
		return one, one
	case k == ReduceScatter, k == Scatter && root:
		return list, one
	case k == AllGather, k == Gather && root:
		return one, list
	case k == AllToAll:
		return list, list
	case k == Reduce, k == Gather, k == Send:
		return one, nothing
	case k == Barrier:
		return nothing, nothing
	}
	return nothing, one
}

func invalid(format string, args ...any) *core.Error {
	return core.Errorf(core.ErrInvalid, format, args...)
}

// prepare reads what the caller gave. It fills in as much of the signature as it can, even for a call that is invalid.
func (c *call) prepare(given *Call) error {
	g, kind := c.group, given.Kind
	c.signature, c.peer, c.source = signature{kind: kind}, given.Peer, given.Source
	switch {
	case kind < AllReduce || kind > Receive:
		return invalid("%v is not a kind of call", kind)
	case kind.reduces():
		c.op = given.Op
	case !kind.collective():
		c.extra = uint64(given.Tag)
	}
	if kind.rooted() {
		c.root = int32(c.peer)
	}
	in, out := kind.sides(c.peer == g.rank)
	var badIn, badOut error
	c.in, badIn = c.read(c.in[:0], given.In, in, "input")
	c.out, badOut = c.read(c.out[:0], given.Out, out, "output")
	if badIn != nil || badOut != nil {
		return cmp.Or(badIn, badOut)
	}
	if err := c.measure(); err != nil {
		return err
	}
	tensor.Notice(c.node.mesh.Pool, given.In, given.Out)
	switch inGroup := c.peer >= 0 && c.peer < g.Size(); {
	case kind.rooted() && !inGroup:
		return invalid("a group of %d has no rank %d to be the root", g.Size(), c.peer)
	case !kind.collective() && (c.peer == g.rank || !inGroup && (kind == Send || c.peer != AnySource)):
		return invalid("rank %d of a group of %d cannot %v with rank %d as its peer", g.rank, g.Size(), kind, c.peer).Fix("name another rank of the group")
	case kind.reduces():
		return c.op.Check(c.dtype)
	}
	return nil
}

// read appends the memory of one side.
func (c *call) read(parts [][]byte, tensors []kv.Tensor, want side, what string) ([][]byte, error) {
	size := c.group.Size()
	switch {
	case want == nothing:
		return parts, nil
	case want == one && len(tensors) != 1:
		return parts, invalid("it takes one tensor as its %s, and was given %d", what, len(tensors))
	case len(tensors) != 1 && len(tensors) != size:
		return parts, invalid("it takes one tensor as its %s or one for each of the %d ranks, and was given %d", what, size, len(tensors))
	}
	for i := range tensors {
		t := &tensors[i]
		if c.dtype = cmp.Or(c.dtype, t.DType); t.DType != c.dtype {
			return parts, invalid("it has tensors of both %v and %v", c.dtype, t.DType).Fix("convert them to one type")
		}
		if err := tensor.Check(t); err != nil {
			return parts, err
		}
		if inPlace := len(c.in) == 1 && tensor.Same(c.in[0], t.Data) && !c.onGPU; !inPlace {
			if err := c.fence(t); err != nil {
				return parts, err
			}
		}
		parts = append(parts, t.Data)
	}
	if want == one || len(parts) == size {
		return parts, nil
	}
	whole, bits := parts[0], c.dtype.Bits()
	if len(whole)%size != 0 || len(whole)/size*8%bits != 0 {
		return parts, invalid("its %s of %d elements cannot be cut into %d equal parts", what, len(whole)*8/bits, size)
	}
	parts = parts[:0]
	for rank := range size {
		parts = append(parts, whole[rank*(len(whole)/size):][:len(whole)/size])
	}
	return parts, nil
}

func (c *call) fence(t *kv.Tensor) error {
	gpu, _, err := tensor.Find(c.node.mesh.Pool, t.Key, t.Data)
	if gpu == nil {
		return err
	}
	c.onGPU = true
	fence, err := gpu.Fence(t.Ready)
	if fence != nil {
		c.fences = append(c.fences, fence)
	}
	return err
}

// own is this rank's part of a side, or nil.
func (c *call) own(parts [][]byte) []byte {
	if len(parts) == 0 {
		return nil
	}
	return parts[min(c.group.rank, len(parts)-1)]
}

// measure sets the size in the signature, and checks that the two sides fit each other.
func (c *call) measure() error {
	in, out, parts := c.own(c.in), c.own(c.out), c.in
	if c.kind == AllGather || c.kind == Gather {
		parts = c.out
	}
	elements := func(mem []byte) int { return len(mem) * 8 / c.dtype.Bits() }
	switch c.kind {
	case AllToAll:
		return nil
	case AllGather, ReduceScatter:
		for _, part := range parts {
			c.size, c.extra = c.size+int64(len(part)), (c.extra^uint64(len(part)))*0x9E3779B97F4A7C15+1
		}
	case Gather, Scatter:
		c.size = int64(len(in))
		if c.kind == Scatter {
			c.size = int64(len(out))
		}
		for rank, part := range parts {
			if int64(len(part)) != c.size {
				return invalid("part %d of its list has %d elements, and each rank's tensor %d", rank, elements(part), c.size*8/int64(c.dtype.Bits()))
			}
		}
	default:
		if c.size = int64(len(out)); len(c.in) > 0 {
			c.size = int64(len(in))
		}
	}
	if len(c.in) > 0 && len(c.out) > 0 && len(in) != len(out) {
		return invalid("its input has %d elements for this rank, and its output %d", elements(in), elements(out))
	}
	return nil
}

// overlaps reports whether an output shares memory with another tensor. This rank's own part may be in place.
func (c *call) overlaps() bool {
	inPlace := tensor.Same(c.own(c.in), c.own(c.out)) && len(c.own(c.in)) == len(c.own(c.out))
	if len(c.out) == 0 || len(c.out) == 1 && (len(c.in) == 0 || len(c.in) == 1 && inPlace) {
		return false
	}
	c.sorted = slices.DeleteFunc(append(c.sorted[:0], c.out...), func(mem []byte) bool { return len(mem) == 0 })
	slices.SortFunc(c.sorted, func(a, b []byte) int { return cmp.Compare(tensor.Address(a), tensor.Address(b)) })
	for i := 1; i < len(c.sorted); i++ {
		if !tensor.Apart(c.sorted[i-1], c.sorted[i]) {
			return true
		}
	}
	for i, in := range c.in {
		if len(in) == 0 || inPlace && i == min(c.group.rank, len(c.in)-1) {
			continue
		}
		next, _ := slices.BinarySearchFunc(c.sorted, tensor.Address(in), func(out []byte, at uintptr) int {
			return cmp.Compare(tensor.Address(out)+uintptr(len(out))-1, at)
		})
		if next < len(c.sorted) && !tensor.Apart(in, c.sorted[next]) {
			return true
		}
	}
	return false
}

// separate has the call write into copies, if it would otherwise overwrite what it still needs.
func (c *call) separate() {
	if c.overlaps() {
		c.given = append(c.given, c.out...)
		for i, out := range c.out {
			c.out[i] = c.alloc(len(out))
		}
	}
}

func (c *call) writeBack() (err error) {
	for i := 0; i < len(c.given) && err == nil; i++ {
		err = c.copy(c.given[i], c.out[i])
	}
	return err
}

// alloc returns host memory that lasts until the call ends. It is Go's if the pool is full.
func (c *call) alloc(size int) []byte {
	buffer, err := c.node.mesh.Pool.Alloc(size)
	if err != nil {
		return make([]byte, size)
	}
	c.buffers = append(c.buffers, buffer)
	return buffer.Bytes()
}

// copy takes slices of one length, wherever they lie.
func (c *call) copy(dst, src []byte) error {
	switch {
	case tensor.Same(dst, src):
	case c.onGPU:
		return c.node.mesh.Pool.Copy(dst, src)
	default:
		bulk.Piece(dst, src, len(dst) >= bulk.Large)
	}
	return nil
}

// onHost returns the memory, or a copy of it that Go code can read.
func (c *call) onHost(mem []byte) ([]byte, error) {
	if !c.onGPU {
		return mem, nil
	}
	host := c.alloc(len(mem))
	return host, c.copy(host, mem)
}

func (o *operands) releaseMemory() {
	for _, fence := range o.fences {
		fence.Release()
	}
	for _, buffer := range o.buffers {
		_ = buffer.Free() // Each is freed once.
	}
	o.in, o.out, o.given, o.sorted = container.Emptied(o.in), container.Emptied(o.out), container.Emptied(o.given), container.Emptied(o.sorted)
	o.cuts[0], o.cuts[1] = container.Emptied(o.cuts[0]), container.Emptied(o.cuts[1])
	o.fences, o.buffers, o.onGPU = container.Emptied(o.fences), container.Emptied(o.buffers), false
}
