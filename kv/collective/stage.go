package collective

import (
	"cmp"
	"math"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
)

// A stage is what a rank lends and what it does with the loans of others, all at once. Two ranks list what passes
// between them in the same order, so a loan needs no name.
//
// Where ranks map each other's pools, a stage is cut into rows, which have one chunk of each part. A rank copies a row
// of the caller's own memory into the pool and lends that, works on the row before it in its peers' pools, and copies
// out the results of the row before that. So a tensor passes through the cache once. Elsewhere a stage is one row,
// which the fabric and the pipeline cut into pieces.
type stage struct {
	parts []part
	jobs  []*job // only the first used are in use, and the others keep their storage
	used  int
	rows  [3]row

	pending         atomic.Int32 // the jobs under way, and the functions that the driver has yet to finish
	start, caughtUp func()       // c.startSums and c.oneLess, made once
	exposed         bool         // it has read a peer's own tensor where that lies
}

// A part is memory that is lent to one rank. If out is set, that rank writes a result there.
type part struct {
	to      int
	in, out []byte
}

// A row is the loans of one chunk of each part.
type row struct {
	loans  []*lent
	used   int
	staged core.Buffer
}

type lent struct {
	src, dst fabric.Grant
	grants   [2]*fabric.Grant
	result   []byte // where the contents of dst belong, if that is staged
	staged   bool
}

// A job fills out from the loan of one rank, or from those of several and this rank's own term.
type job struct {
	call     *call
	from     []int // with this rank among them, if it is a sum
	own, out []byte
	one      [1]int

	loans    []*message // of the present row
	err      error
	transfer fabric.Transfer
	sum
}

// next returns the next element of a list that keeps its elements for reuse.
func next[T any](list *[]*T, used *int) *T {
	if *used == len(*list) {
		*list = append(*list, new(T))
	}
	*used++
	return (*list)[*used-1]
}

func (c *call) lend(to int, in, out []byte) {
	if len(in) > 0 {
		c.parts = append(c.parts, part{to, in, out})
	}
}

func (c *call) newJob(from []int, own, out []byte) *job {
	j := next(&c.jobs, &c.used)
	if j.call == nil {
		j.call, j.transfer.Done = c, j.Finish
	}
	j.from, j.own, j.out = from, own, out
	return j
}

// fetch has the stage copy a rank's next loan.
func (c *call) fetch(from int, out []byte) {
	if len(out) > 0 {
		j := c.newJob(nil, nil, out)
		j.one[0], j.from = from, j.one[:]
	}
}

func chunkOf(mem []byte, row, chunk int) []byte {
	mem = mem[min(row*chunk, len(mem)):]
	return mem[:min(chunk, len(mem))]
}

// move runs the stage, and leaves it empty. mapped must be the same on all ranks that take part.
func (c *call) move(mapped bool) error {
	g, longest, chunk := c.group, 0, math.MaxInt/4
	if mapped {
		chunk = g.layout.chunk
	}
	for _, p := range c.parts {
		longest = max(longest, len(p.in))
		c.node.mesh.Connect(g.members[p.to])
	}
	for _, j := range c.jobs[:c.used] {
		longest = max(longest, len(j.out))
	}
	// Lending need not wait for the agreement, since no rank touches a loan before that.
	err := c.vote(nil)
	if err == nil {
		err = c.explain(c.lendRow(0, chunk, mapped))
	}
	if err == nil {
		err = c.agree()
	}
	for r := 0; (r-1)*chunk < longest && err == nil; r++ {
		if (r+1)*chunk < longest {
			err = c.lendRow(r+1, chunk, mapped)
		}
		if err == nil && r*chunk < longest {
			err = c.workRow(r, chunk)
		}
		if err == nil && r > 0 {
			err = c.collect(&c.rows[(r-1)%len(c.rows)])
		}
	}
	if err == nil && c.exposed {
		err = c.catchUp()
	}
	if err == nil {
		c.emptyStage()
	}
	return err
}

// catchUp reads the links once more. A rank that gives up says so before its caller can write into the tensor
// again, so if that has spoilt what this rank has read, this rank now learns that the call has failed.
func (c *call) catchUp() error {
	c.pending.Add(1)
	c.node.mesh.Node.Run(c.caughtUp)
	return c.await(func() (bool, error) { return c.pending.Load() == 0, nil })
}

func (c *call) oneLess() {
	c.node.mu.Lock()
	defer c.node.mu.Unlock()
	c.pending.Add(-1)
	c.signal.Fire()
}

func (c *call) emptyStage() {
	for _, j := range c.jobs[:c.used] {
		j.own, j.out, j.result = nil, nil, nil
	}
	c.parts, c.used = container.Emptied(c.parts), 0
}

// stages reports whether a part is the caller's own host memory, which a peer cannot map.
func (c *call) stages(mem []byte) bool {
	gpu, pooled, _ := tensor.Find(c.node.mesh.Pool, "", mem) // Lending it reports the error.
	return len(mem) > 0 && gpu == nil && !pooled
}

// repeats reports whether the ith part is the same source as the one before, and so can share its copy.
func (c *call) repeats(i int) bool {
	return i > 0 && c.parts[i].out == nil && tensor.Same(c.parts[i].in, c.parts[i-1].in) && len(c.parts[i].in) == len(c.parts[i-1].in)
}

// ownMemory is the payload of a loan that is no copy.
var ownMemory = []byte{1}

func (c *call) lendRow(number, chunk int, mapped bool) error {
	r, room := &c.rows[number%len(c.rows)], 0
	for i, p := range c.parts {
		if in := chunkOf(p.in, number, chunk); mapped && !c.repeats(i) && c.stages(in) {
			room += (len(in) + 63) &^ 63
		}
	}
	if room > 0 {
		r.staged, _ = c.node.mesh.Pool.Alloc(room) // If the pool is full, the link carries the bytes.
	}
	free := r.staged.Bytes()
	var last *lent
	for i, p := range c.parts {
		in, out := chunkOf(p.in, number, chunk), chunkOf(p.out, number, chunk)
		if len(in) == 0 {
			continue
		}
		l := next(&r.loans, &r.used)
		l.result, l.staged = nil, false
		switch {
		case c.repeats(i):
			in, l.staged = last.src.Memory, last.staged
		case len(free) > 0 && c.stages(in):
			in, free, l.staged = free[:copy(free, in)], free[(len(in)+63)&^63:], true
			if len(out) > 0 {
				l.result, out = out, in
			}
		}
		l.src.Memory, l.src.Ended = in, &c.signal
		l.dst.Memory, l.dst.Ended, l.dst.Writable = out, &c.signal, true
		l.grants, last = [2]*fabric.Grant{&l.src, &l.dst}, l
		var note []byte
		if !l.staged {
			note = ownMemory
		}
		if err := c.post(p.to, loan, note, l.grants[:1+min(len(out), 1)]); err != nil {
			return err
		}
	}
	return nil
}

// collect waits until the peers have finished with a row.
func (c *call) collect(r *row) error {
	for _, l := range r.loans[:r.used] {
		err := c.await(func() (bool, error) { return !l.src.Active() && !l.dst.Active(), nil })
		if err == nil {
			err = l.src.Wait(c.ctx)
		}
		if err == nil && len(l.dst.Memory) > 0 {
			err = l.dst.Wait(c.ctx)
		}
		if err == nil && l.result != nil {
			err = c.copy(l.result, l.dst.Memory)
		}
		if err != nil {
			return err
		}
	}
	r.empty()
	return nil
}

// revoke ends a row's loans, and reports whether a peer may still touch the caller's memory.
func (r *row) revoke() (quarantined bool) {
	for _, l := range r.loans[:r.used] {
		src, dst := l.src.Revoke(), len(l.dst.Memory) > 0 && l.dst.Revoke()
		quarantined = quarantined || (src || dst) && !l.staged
	}
	r.empty()
	return quarantined
}

func (r *row) empty() {
	for _, l := range r.loans[:r.used] {
		l.src.Memory, l.dst.Memory, l.result = nil, nil, nil
	}
	_ = r.staged.Free() // It is freed once. If a peer can still reach it, the pool keeps it aside.
	r.used, r.staged = 0, core.Buffer{}
}

// workRow does one chunk of each job.
func (c *call) workRow(number, chunk int) error {
	jobs, sums := c.jobs[:c.used], false
	for _, j := range jobs {
		j.loans, j.err = j.loans[:0], nil
		j.term, j.result = chunkOf(j.own, number, chunk), chunkOf(j.out, number, chunk)
		if len(j.result) == 0 {
			continue
		}
		if err := c.takeLoans(j); err != nil {
			return err
		}
		if j.own != nil {
			sums = true
			c.pending.Add(1)
		} else if err := j.startFetch(); err != nil {
			return err
		}
	}
	if sums {
		c.pending.Add(1)
		c.node.mesh.Node.Run(c.start)
	}
	return c.awaitJobs()
}

// takeLoans waits for the next loan of each of a job's ranks.
func (c *call) takeLoans(j *job) error {
	g := c.group
	for _, rank := range j.from {
		if rank == g.rank {
			continue
		}
		member := g.members[rank]
		var m *message
		err := c.await(func() (bool, error) {
			if m = g.peer(member).loans.First(); m == nil {
				return false, c.node.mesh.Gone(member)
			}
			j.loans = append(j.loans, c.hold(m))
			return true, nil
		})
		if err != nil {
			return err
		}
		if dst := m.windows[1].Len(); m.number != c.number || m.windows[0].Len() != len(j.result) || dst != 0 && dst != len(j.result) {
			return errMalformed
		}
		c.exposed = c.exposed || len(m.payload) > 0 && c.node.mesh.Peer(member).Maps()
	}
	return nil
}

func (j *job) startFetch() error {
	j.call.pending.Add(1)
	return j.loans[0].windows[0].Fetch(&j.transfer, j.result, 0)
}

// Finish is called by the driver when a job's chunk has ended. The loans of one that has failed are kept until their lenders know.
func (j *job) Finish(err error) {
	c := j.call
	for i := 0; i < len(j.loans) && err == nil; i++ {
		j.loans[i].release()
	}
	if err != nil {
		c.node.mu.Lock()
		j.err = err
		c.node.mu.Unlock()
	}
	c.oneLess()
}

func (c *call) awaitJobs() error {
	n, jobs := c.node, c.jobs[:c.used]
	return c.await(func() (_ bool, err error) {
		for _, j := range jobs {
			err = cmp.Or(err, j.err)
		}
		if err != nil || c.pending.Load() > 0 {
			return false, err
		}
		// The lenders wait for their releases, and nobody may drive the node for a while.
		for _, j := range jobs {
			for _, m := range j.loans {
				n.mesh.Peer(m.from).Push()
				n.recycle(m)
			}
			j.loans = j.loans[:0]
		}
		return true, nil
	})
}

// stopStage takes back the memory of a stage that has failed, and reports whether a peer may still touch some of the caller's.
func (c *call) stopStage() (quarantined bool) {
	if c.used > 0 {
		c.node.mesh.Call(func() {
			for _, j := range c.jobs[:c.used] {
				quarantined = j.transfer.Cancel() || quarantined
				if j.task.Lane != nil {
					c.node.pipeline.Stop(&j.task)
				}
			}
		})
	}
	for i := range c.rows {
		quarantined = c.rows[i].revoke() || quarantined
	}
	c.pending.Store(0)
	c.emptyStage()
	return quarantined
}
