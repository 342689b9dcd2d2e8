package ibverbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/flow"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
)

// Peers exchange offers, and then set up each rail in three exchanges and a trial.
// Each message is a byte that names its step, and then records of a fixed size.
const (
	stepOffer   = iota + 2 // the addresses of the sender's ports
	stepPick               // from the dialer: the pair to try next, or nothing when it is done
	stepHello              // the sender's queue pair, on that port
	stepReady              // nothing: its queue pair can now receive
	stepRefusal            // in place of the last two: 1 for a lack of pin budget or else 0, then why
)

// maxOffer bounds the addresses in an offer, and with it the work of choosing a pair.
const maxOffer = 256

type pick struct {
	Dialer, Listener uint8  // indexes into the offers
	Milliseconds     uint16 // allowed for the trial
}

type hello struct {
	QP, PSN  uint32
	MTU      uint16
	Reads    uint8 // that it can have under way, and serve
	NeedsGRH bool

	flow.Terms
	SlotsAt  uint64 // the address of its large slots
	SlotsKey uint32
}

// encode makes a message of values that have a fixed size.
func encode[T any](step byte, values ...T) []byte {
	message, _ := binary.Append([]byte{step}, binary.LittleEndian, values)
	return message
}

// decode reads a message that must hold from least to most values.
func decode[T any](message []byte, step byte, least, most int) ([]T, error) {
	if len(message) == 0 || message[0] != step {
		return nil, core.Errorf(core.ErrProtocol, "the peer did not send step %d of the ibverbs set-up", step).
			Fix("if either side runs ibverbs as a plugin, build that with this release")
	}
	body, size := message[1:], binary.Size(new(T))
	if len(body)%size != 0 || len(body) < least*size || len(body) > most*size {
		return nil, core.Errorf(core.ErrProtocol, "step %d of the ibverbs set-up cannot be %d bytes long", step, len(message))
	}
	values := make([]T, len(body)/size)
	_, err := binary.Decode(body, binary.LittleEndian, values)
	return values, err
}

func parseOffer(message []byte) ([]ports.Address, error) {
	offer, err := decode[ports.Address](message, stepOffer, 1, maxOffer)
	if err != nil {
		return nil, err
	}
	for i, a := range offer {
		if !a.Valid() {
			return nil, core.Errorf(core.ErrProtocol, "address %d of the peer's offer cannot be that of an RDMA port", i)
		}
	}
	return offer, nil
}

// parsePick is given the lengths of the offers. It returns nil when the dialer is done.
func parsePick(message []byte, dialer, listener int) (*pick, error) {
	values, err := decode[pick](message, stepPick, 0, 1)
	if len(values) == 0 || err != nil {
		return nil, err
	}
	if p := values[0]; int(p.Dialer) >= dialer || int(p.Listener) >= listener {
		return nil, core.Errorf(core.ErrProtocol, "the peer picked addresses %d and %d, which were not offered", p.Dialer, p.Listener)
	}
	return &values[0], nil
}

func encodeRefusal(why error) []byte {
	message := []byte{stepRefusal, 0}
	if errors.Is(why, core.ErrPinLimit) {
		message[1] = 1
	}
	return fmt.Appendf(message, "%.2000s", why)
}

// parseRefusal returns nil for any other message.
func parseRefusal(message []byte) error {
	if len(message) < 2 || message[0] != stepRefusal {
		return nil
	}
	if message[1] == 1 {
		return core.Errorf(core.ErrPinLimit, "%s", message[2:])
	}
	return core.Errorf(core.ErrRefused, "%s", message[2:])
}

func parseHello(message []byte) (hello, error) {
	values, err := decode[hello](message, stepHello, 1, 1)
	if err != nil {
		return hello{}, err
	}
	h := values[0]
	// Queue pairs 0 and 1 are the subnet's own.
	if h.QP < 2 || h.QP >= 1<<24 || h.PSN >= 1<<24 || h.Reads == 0 || !h.Valid() ||
		h.MTU < 256 || h.MTU > 4096 || bits.OnesCount16(h.MTU) != 1 {
		return hello{}, core.Errorf(core.ErrProtocol, "the peer described an impossible queue pair: %+v", h)
	}
	return h, nil
}

func parseReady(message []byte) error {
	_, err := decode[byte](message, stepReady, 0, 0)
	return err
}
