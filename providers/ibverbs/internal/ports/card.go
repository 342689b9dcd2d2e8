package ports

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/pinion-ps/pinion/core"
)

// A Card is what is known of a device from its driver's name.
type Card struct {
	Family string // as the manual names it
	Tested string // what Pinion has run on, in the manual's words

	// LeastPair is what its smallest queue pair pins, where that is more than a page.
	LeastPair int64

	// Unsupported says why Pinion cannot use it, or is nil.
	Unsupported *core.Error
}

// The words for [Card.Tested].
const (
	ranOnIt      = "ran on it"
	ranOnAModel  = "ran on a model of it"
	notSupported = "not supported"
	notTried     = "not tried"
)

// families has the cards by their PCI device's driver.
var families = map[string]Card{
	"mlx5_core": {Family: "mlx5", Tested: ranOnAModel},
	"bnxt_en":   {Family: "bnxt_re", Tested: ranOnAModel, LeastPair: 40 << 10},
	"ice":       {Family: "irdma", Tested: ranOnAModel, LeastPair: 24 << 10},
	"erdma":     {Family: "erdma", Tested: ranOnAModel, LeastPair: 8 << 10},
	"efa":       {Family: "efa"},
}

// Card describes a device.
func (m Machine) Card(device string) Card {
	dir := m.deviceDir(device)
	link, _ := os.Readlink(filepath.Join(dir, "device/driver")) // An emulated device has none.
	driver, _, _ := strings.Cut(filepath.Base(link), ".")
	c, known := families[driver]
	if !known {
		c = Card{Family: "another card", Tested: notTried}
	}
	switch kind := read(dir, "node_type"); {
	case strings.HasSuffix(kind, ": CA"):
		if m.Emulated(device) {
			c = Card{Family: "Soft-RoCE", Tested: ranOnIt}
		}
		return c
	case strings.HasSuffix(kind, ": RNIC"):
		c.Family, c.Unsupported = "iWARP", core.Errorf(core.ErrUnavailable, "%s speaks iWARP, which is not supported", device).
			Fix("if the card can speak RoCE v2, switch it to that (on Intel's: devlink's parameter enable_roce); otherwise use tcp")
	default:
		c.Unsupported = core.Errorf(core.ErrUnavailable, "%s is not supported, because it has no reliable connections", device).
			Fix("use tcp, with --streams 4 where the network limits each connection")
	}
	c.Tested = notSupported
	return c
}
