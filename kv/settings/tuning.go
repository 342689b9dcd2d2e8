package settings

import (
	"fmt"
	"math/bits"

	"github.com/dustin/go-humanize"
	"github.com/spf13/pflag"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
)

// addTuning adds the flags that "bench tune" tries, but for the pin budget.
func addTuning(flags *pflag.FlagSet, c *kv.Config) {
	flags.Var(parsed[int]{&c.EagerLimit, "SIZE", parseEagerLimit}, "eager-limit", "the largest tensor to send inside its request (default: 2KiB on shm, 8KiB on ibverbs, 32KiB on tcp)")
	flags.Var(parsed[int]{&c.PartSize, "SIZE", parsePartSize}, "part-size", "the most that a server takes from each worker in one step of a round (default: 512KiB)")
	flags.Var(between(1, kv.MaxDepth, &c.Depth), "depth", "how many such parts a server has on their way (default: 8)")
	flags.Var(between(1, kv.MaxThreads, &c.Threads), "threads", "how many event loops a server runs (default: as many as its cores and its load call for, up to 8)")
	flags.Var((*Duration)(&c.SpinTime), "spin-time", "how long to poll in vain before sleeping (default: 100us)")
	flags.Var(between(1, core.MaxRails, &c.Streams), "streams", "the most links to one peer (default: 1 on tcp, and every rail up to 4 on ibverbs; shm has one)")
}

func parseEagerLimit(text string) (int, error) {
	n, err := ParseSize(text)
	if err == nil && (n < 1 || n > fabric.MaxEagerLimit) {
		err = fmt.Errorf("write a size from 1 B to %s", humanize.IBytes(fabric.MaxEagerLimit))
	}
	return int(n), err
}

func parsePartSize(text string) (int, error) {
	n, err := ParseSize(text)
	if err == nil && (n < kv.MinPartSize || n > kv.MaxPartSize || bits.OnesCount64(uint64(n)) != 1) {
		err = fmt.Errorf("write a power of two from %s to %s", humanize.IBytes(kv.MinPartSize), humanize.IBytes(kv.MaxPartSize))
	}
	return int(n), err
}
