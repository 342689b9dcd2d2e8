package ibverbs

import (
	"encoding/hex"
	"errors"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/flow"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
)

var (
	goodHello = hello{QP: 17, PSN: 99, MTU: 1024, Reads: 16, Terms: flow.Terms{Window: 4, Small: 32, Slots: 5, Standing: 2, Large: 4096}, SlotsAt: 7, SlotsKey: 8}
	goodOffer = []ports.Address{
		{Kind: ports.RoCEv2, GID: netip.MustParseAddr("10.0.0.1").As16(), SubnetBits: 120, Bootstrap: true},
		{Kind: ports.InfiniBand, GID: netip.MustParseAddr("fe80::1").As16(), LID: 5, SubnetBits: 64},
	}
)

func TestSetUpMessagesSurviveTheWire(t *testing.T) {
	offer, err := parseOffer(encode(stepOffer, goodOffer...))
	require.NoError(t, err)
	assert.Equal(t, goodOffer, offer)
	h, err := parseHello(encode(stepHello, goodHello))
	require.NoError(t, err)
	assert.Equal(t, goodHello, h)
	assert.NoError(t, parseReady(encode[byte](stepReady)))

	longest := encode(stepOffer, slices.Repeat(goodOffer[:1], maxOffer)...)
	assert.LessOrEqual(t, len(longest), core.MaxExchange)
}

func TestBadSetUpMessagesAreRefused(t *testing.T) {
	for name, message := range map[string][]byte{
		"nothing":            nil,
		"another step":       encode(stepHello, goodOffer...),
		"no address":         encode[ports.Address](stepOffer),
		"too many addresses": encode(stepOffer, slices.Repeat(goodOffer[:1], maxOffer+1)...),
		"a cut-off address":  encode(stepOffer, goodOffer...)[:40],
		"an unknown kind":    encode(stepOffer, ports.Address{Kind: 9}),
		"no kind":            encode(stepOffer, ports.Address{LID: 1}),
		"a zero GID":         encode(stepOffer, ports.Address{Kind: ports.RoCEv2}),
	} {
		_, err := parseOffer(message)
		assert.ErrorIs(t, err, core.ErrProtocol, name)
	}
	for _, spoil := range []func(*hello){
		func(h *hello) { h.Reads = 0 },
		func(h *hello) { h.QP = 1 },
		func(h *hello) { h.QP = 1 << 24 },
		func(h *hello) { h.PSN = 1 << 24 },
		func(h *hello) { h.MTU = 1500 },
		func(h *hello) { h.MTU = 8192 },
		func(h *hello) { h.Window = flow.MaxWindow + 1 },
		func(h *hello) { h.Large = 0 },
	} {
		h := goodHello
		spoil(&h)
		_, err := parseHello(encode(stepHello, h))
		assert.ErrorIs(t, err, core.ErrProtocol, "%+v", h)
	}
	assert.ErrorIs(t, parseReady(encode[byte](stepReady, 0)), core.ErrProtocol)
}

func TestRecordsKeepTheirLayout(t *testing.T) {
	assert.Equal(t, "04"+"11000000"+"63000000"+"0004"+"1000"+"040020000502"+"00100000"+"0700000000000000"+"08000000", hex.EncodeToString(encode(stepHello, goodHello)))
	a := ports.Address{GID: [16]byte{1}, LID: 2, Partition: 3, Rate: 4, Kind: 5, SubnetBits: 6, Device: 7, Distance: 8, Bootstrap: true, QueuePairs: 9}
	assert.Equal(t, "02"+"01000000000000000000000000000000"+"020003000400"+"05060708"+"010009", hex.EncodeToString(encode(stepOffer, a)))
}

func refused(t *testing.T, err error) bool {
	require.True(t, err == nil || errors.Is(err, core.ErrProtocol), "%v", err)
	return err != nil
}

func FuzzParseOffer(f *testing.F) {
	f.Add(encode(stepOffer, goodOffer...))
	f.Fuzz(func(t *testing.T, message []byte) {
		offer, err := parseOffer(message)
		if refused(t, err) {
			return
		}
		again, err := parseOffer(encode(stepOffer, offer...))
		require.NoError(t, err)
		require.Equal(t, offer, again)
		for _, pair := range ports.Order(goodOffer, offer, func(int, ports.Address) bool { return true }) {
			require.Equal(t, goodOffer[pair.Ours].Kind, offer[pair.Theirs].Kind)
		}
	})
}

func FuzzParseHello(f *testing.F) {
	f.Add(encode(stepHello, goodHello))
	f.Fuzz(func(t *testing.T, message []byte) {
		if h, err := parseHello(message); !refused(t, err) {
			require.Len(t, message, len(encode(stepHello, h)))
			require.Positive(t, min(h.Large, uint32(h.Small), uint32(h.Reads)))
			require.Contains(t, []uint16{256, 512, 1024, 2048, 4096}, h.MTU)
		}
	})
}

func FuzzParseReady(f *testing.F) {
	f.Add(encode[byte](stepReady))
	f.Fuzz(func(t *testing.T, message []byte) {
		if !refused(t, parseReady(message)) {
			require.Equal(t, []byte{stepReady}, message)
		}
	})
}

func FuzzParsePick(f *testing.F) {
	f.Add(encode(stepPick, pick{1, 2, 1000}))
	f.Add(encode(stepPick, pick{2, 0, 0}))
	f.Add(encode[pick](stepPick))
	f.Fuzz(func(t *testing.T, message []byte) {
		if p, err := parsePick(message, 2, 3); !refused(t, err) && p != nil {
			require.True(t, p.Dialer < 2 && p.Listener < 3)
			require.Contains(t, string(message), string(encode(stepPick, *p)))
		}
	})
}

func FuzzParseRefusal(f *testing.F) {
	f.Add(encodeRefusal(core.ErrPinLimit))
	f.Add(encodeRefusal(errors.New("100%d")))
	f.Add(encode(stepHello, goodHello))
	f.Fuzz(func(t *testing.T, message []byte) {
		if why := parseRefusal(message); why != nil {
			require.Equal(t, string(message[2:]), why.Error())
			require.Equal(t, message[1] == 1, errors.Is(why, core.ErrPinLimit))
			_, err := parseHello(message)
			require.Error(t, err)
		}
	})
}
