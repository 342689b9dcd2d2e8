package settings

import (
	"fmt"
	"math/bits"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/pflag"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
)

// tuning holds the flags that "bench tune" tries, but for the pin budget.
type tuning struct {
	eagerLimit, partSize    boundedSize
	depth, streams, threads Number
	spinTime                Duration
}

func (t *tuning) addFlags(flags *pflag.FlagSet) {
	*t = tuning{
		eagerLimit: boundedSize{least: 1, most: fabric.MaxEagerLimit},
		partSize:   boundedSize{least: kv.MinPartSize, most: kv.MaxPartSize, powerOfTwo: true},
		depth:      Number{Least: 1, Most: kv.MaxDepth},
		threads:    Number{Least: 1, Most: kv.MaxThreads},
		streams:    Number{Least: 1, Most: core.MaxRails},
	}
	flags.Var(&t.eagerLimit, "eager-limit", "the largest tensor to send inside its request (default: 2KiB on shm, 8KiB on ibverbs, 32KiB on tcp)")
	flags.Var(&t.partSize, "part-size", "the most that a server takes from each worker in one step of a round (default: 512KiB)")
	flags.Var(&t.depth, "depth", "how many such parts a server has on their way (default: 8)")
	flags.Var(&t.threads, "threads", "how many event loops a server runs (default: as many as its cores and its load call for, up to 8)")
	flags.Var(&t.spinTime, "spin-time", "how long to poll in vain before sleeping (default: 100us)")
	flags.Var(&t.streams, "streams", "the most links to one peer (default: 1 on tcp, and every rail up to 4 on ibverbs; shm has one)")
}

func (t *tuning) apply(c *kv.Config) {
	c.Tuning = kv.Tuning{EagerLimit: t.eagerLimit.value, PartSize: t.partSize.value, Depth: t.depth.orZero(), Threads: t.threads.orZero(), SpinTime: time.Duration(t.spinTime)}
	c.Streams = t.streams.orZero()
}

type boundedSize struct {
	value, least, most int
	powerOfTwo         bool
}

func (s *boundedSize) Set(text string) error {
	n, err := ParseSize(text)
	if err != nil {
		return err
	}
	if n < int64(s.least) || n > int64(s.most) || s.powerOfTwo && bits.OnesCount64(uint64(n)) != 1 {
		what := "a size"
		if s.powerOfTwo {
			what = "a power of two"
		}
		return fmt.Errorf("write %s from %s to %s", what, humanize.IBytes(uint64(s.least)), humanize.IBytes(uint64(s.most)))
	}
	s.value = int(n)
	return nil
}

func (s *boundedSize) String() string { return strconv.Itoa(s.value) }
func (*boundedSize) Type() string     { return "SIZE" }
