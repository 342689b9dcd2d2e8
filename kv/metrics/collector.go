package metrics

import (
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// A collector describes nothing beforehand, because its roles come and go.
type collector struct{ site *site }

func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	for _, sample := range c.site.samples() {
		w := writer{out, prometheus.Labels{"role": string(sample.Role), "rank": ""}}
		if sample.Rank >= 0 {
			w.labels["rank"] = strconv.Itoa(sample.Rank)
		}
		if w.process(sample); sample.Server != nil {
			w.server(sample.Server)
		}
	}
}

type writer struct {
	out    chan<- prometheus.Metric
	labels prometheus.Labels
}

// put takes labels as names and values in turn. A name that ends in _total is a counter's.
func put[N int | int64 | uint64 | float64](w writer, name, help string, value N, labels ...string) {
	var names, values []string
	for i := 0; i < len(labels); i += 2 {
		names, values = append(names, labels[i]), append(values, labels[i+1])
	}
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	if metric, err := prometheus.NewConstMetric(prometheus.NewDesc("pinion_"+name, help, names, w.labels), kind, float64(value), values...); err == nil {
		w.out <- metric
	}
}

func (w writer) process(s process.Sample) {
	ready, p, t := 1, s.Pool, s.Transport
	if s.NotReady != nil {
		ready = 0
	}
	put(w, "ready", "Whether /readyz passes.", ready)
	device := mempool.TierStats{Held: p.GPU.Held, InUse: p.GPU.InUse, Pinned: p.GPU.Pinned}
	for name, tier := range map[string]mempool.TierStats{"reserve": p.Reserve, "slabs": p.Slabs, "extents": p.Extents, "registered": p.Registered, "device": device} {
		for state, bytes := range map[string]int64{"held": tier.Held, "in_use": tier.InUse, "quarantined": tier.Quarantined, "pinned": tier.Pinned} {
			put(w, "pool_bytes", "Pool memory, by tier and state.", bytes, "tier", name, "state", state)
		}
	}
	put(w, "pool_heap_bytes", "Memory of Go's heap that counts towards the pool's limit.", p.Heap)
	put(w, "pool_limit_bytes", "The most that the pool may hold.", p.Limit)
	put(w, "pinned_bytes", "Memory that is pinned, with the cards' queues.", p.Pinned)
	put(w, "pin_budget_bytes", "The most that may be pinned.", p.PinBudget)
	put(w, "registrations_total", "Registrations of memory with a device.", p.Registrations)
	put(w, "evictions_total", "Registrations ended to make room.", p.Evictions)
	put(w, "refusals_total", "Registrations that the kernel or a device refused.", p.Refusals)
	put(w, "waits_total", "Waits for room in the pool or the pin budget.", p.Waits)
	put(w, "fallbacks_total", "Connections that passed a better provider over.", t.Fallbacks)
	put(w, "link_moves_total", "Failed links that were replaced.", t.Moves)
	for path, bytes := range map[string]int64{"borrowed": t.Borrowed, "mapped": t.Mapped, "direct": t.Direct, "streamed": t.Streamed, "gpu_shared": t.Shared} {
		put(w, "transport_bytes_total", "Bytes of large tensors, by the way that they went.", bytes, "path", path)
	}
}

func (w writer) server(r *wire.ServerReport) {
	put(w, "keys", "Keys whose home is this server.", r.Keys)
	put(w, "stored_bytes", "Bytes of stored parts and rows.", r.Bytes)
	put(w, "lost_keys", "Keys of which this server lacks what its predecessor held.", r.Lost)
	put(w, "rows", "Rows of all tables.", r.Rows)
	for provider, count := range r.Clients {
		put(w, "workers", "Connected workers.", count, "provider", provider)
	}
	for provider, t := range r.Traffic {
		for direction, bytes := range map[string]int64{"received": t.Received, "sent": t.Sent} {
			put(w, "bytes_total", "Tensor bytes of pushes, pulls, rounds and exchanges.", bytes, "provider", provider, "direction", direction)
		}
		put(w, "exchanges_total", "Workers' exchanges that were answered.", t.Exchanges, "provider", provider)
		put(w, "request_failures_total", "Requests that failed or were cancelled.", t.Failures, "provider", provider)
		var count uint64
		buckets := map[float64]uint64{}
		for i, n := range t.Counts {
			if count += uint64(n); i < wire.LatencyBuckets {
				buckets[float64(int64(1)<<(2*i))/1e6] = count
			}
		}
		desc := prometheus.NewDesc("pinion_request_duration_seconds", "From a request's arrival to its answer.", []string{"provider"}, w.labels)
		if metric, err := prometheus.NewConstHistogram(desc, count, t.Time.Seconds(), buckets, provider); err == nil {
			w.out <- metric
		}
	}
	for i, lag := range r.Slowest {
		if i == 0 {
			put(w, "slowest_worker", "The rank that has kept rounds waiting longest.", lag.Rank)
		}
		put(w, "worker_lag_seconds_total", "How long rounds have waited for a worker that came last, for the ten slowest.", lag.Time.Seconds(), "worker", strconv.Itoa(lag.Rank))
	}
	w.waits(r)
	w.versions(r)
	w.tables(r)
	if !r.Durable {
		return
	}
	put(w, "log_bytes", "Bytes logged since the last checkpoint.", r.LogBytes)
	put(w, "checkpoint_version", "The last whole checkpoint, or 0.", r.Checkpoint)
	put(w, "checkpoints_total", "Checkpoints written.", r.Saves.Written)
	put(w, "checkpoint_failures_total", "Checkpoints that this server could not write.", r.Saves.Failed)
	if r.Saves.Written > 0 {
		put(w, "checkpoint_timestamp_seconds", "When the last was written.", r.Saves.Last.Unix())
	}
}

func (w writer) versions(r *wire.ServerReport) {
	for _, n := range r.Names {
		put(w, "version_newest", "The number of a name's newest version, or 0.", n.Newest, "name", n.Name)
		put(w, "versions_kept", "Versions that are kept.", n.Kept, "name", n.Name)
		put(w, "version_bytes", "Bytes of those, on all servers.", n.Bytes, "name", n.Name)
		put(w, "version_readers", "Connected clients that have fetched a version, or wait for one.", n.Readers, "name", n.Name)
		if len(n.Behind) > 0 {
			put(w, "version_lag", "How many versions the last of those is behind.", n.Newest-min(n.Behind[0].Version, n.Newest), "name", n.Name)
		}
	}
}

func (w writer) tables(r *wire.ServerReport) {
	named := map[string]bool{} // Keys that are not UTF-8 may look the same.
	for _, t := range r.Tables {
		if key := strings.ToValidUTF8(string(t.Key), "\uFFFD"); !named[key] {
			named[key] = true
			put(w, "table_rows", "A table's rows on this server.", t.Rows, "table", key)
			put(w, "table_bytes", "The memory that it takes here.", t.Bytes, "table", key)
			put(w, "table_waiting_ids", "Ids whose updates are being counted towards admission.", t.Waiting, "table", key)
			put(w, "table_misses_total", "Ids that reads have found no row for.", t.Misses, "table", key)
			put(w, "table_admissions_total", "Rows that were made.", t.Admissions, "table", key)
			put(w, "table_evictions_total", "Rows that the cap has removed.", t.Evictions, "table", key)
			put(w, "table_expirations_total", "Rows that have expired.", t.Expirations, "table", key)
		}
	}
}

func (w writer) waits(r *wire.ServerReport) {
	put(w, "waiting_keys", "Keys whose rounds or exchanges wait for a worker.", r.Waiting)
	named := map[string]bool{} // Keys that were cut short, or are not UTF-8, may look the same.
	for _, wait := range r.Waits {
		if key := strings.ToValidUTF8(string(wait.Key), "\uFFFD"); !named[key] {
			named[key] = true
			put(w, "key_wait_seconds", "How long a key has waited, for the ten oldest.", wait.Age.Seconds(), "key", key, "missing", wait.Ranks())
		}
	}
}
