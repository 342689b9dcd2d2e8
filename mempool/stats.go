package mempool

// Stats is a pool's state, in bytes unless said otherwise.
type Stats struct {
	Reserve, Slabs, Extents TierStats

	// Registered is the callers' own memory, which does not count towards Limit.
	Registered TierStats

	GPU GPUStats

	Limit int64

	// Heap is what [Pool.Account] has counted towards Limit.
	Heap int64

	// Pinned is the sum over the tiers, and Queues: what a card has pinned for itself.
	Pinned, Queues, PinnedPeak, PinBudget int64

	// Pinnable is as for [Pool.Pinnable].
	Pinnable int64

	// Counts since the pool was made. Waits are for room in the pool or the budget.
	// RefusedHints asked for huge pages or a NUMA node.
	Registrations, Evictions, Refusals, Waits, RefusedHints int64
}

// TierStats is the state of one tier.
type TierStats struct {
	Held        int64
	InUse       int64 // in blocks that are allocated
	Quarantined int64 // in blocks that were freed, and that a transfer still holds
	Pinned      int64 // counted once for each device

	Regions, Pins int // counts
}

// Stats returns the present state. It looks at every block, so it is not for a hot path.
func (p *Pool) Stats() Stats {
	pinnable, gpu := p.Pinnable(), p.gpus.stats()
	p.mu.Lock()
	defer p.mu.Unlock()
	var tiers [tierCount]TierStats
	for r := range p.regions {
		r.addTo(&tiers[r.tier])
	}
	b := &p.budget
	return Stats{
		Reserve: tiers[reserveTier], Slabs: tiers[slabTier], Extents: tiers[extentTier], Registered: tiers[ownTier], GPU: gpu,
		Limit: p.limit, Heap: p.heap,
		Pinned: b.pinned, Queues: b.queues, PinnedPeak: b.peak, PinBudget: b.current(), Pinnable: pinnable,
		Registrations: b.registrations, Evictions: b.evictions, Refusals: b.refusals, Waits: p.waits, RefusedHints: p.refusedHints,
	}
}

func (r *region) addTo(t *TierStats) {
	if r.watch != nil && len(r.pins) == 0 {
		return
	}
	t.Regions++
	t.Held += int64(r.size)
	if r.tier == reserveTier {
		t.InUse += int64(len(r.mem))
	}
	for i := range r.blocks {
		if s := r.blocks[i].state.Load(); s&owned != 0 {
			t.InUse += int64(r.blockSize)
		} else if s&holds != 0 {
			t.Quarantined += int64(r.blockSize)
		}
	}
	for _, pin := range r.pins {
		t.Pins++
		t.Pinned += pin.size
	}
}
