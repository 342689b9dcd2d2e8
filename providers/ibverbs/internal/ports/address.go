// Package ports finds the RDMA ports of this machine, and orders the pairs by
// which two peers might reach each other. It reads sysfs, and opens no device.
package ports

import (
	"fmt"
	"net/netip"
)

// A Kind is a wire protocol. Only ports of one kind can talk to each other.
type Kind uint8

// The kinds, worst first.
const (
	RoCEv1 Kind = iota + 1
	RoCEv2
	InfiniBand
)

// An Address is what a peer is told of a [Port].
type Address struct {
	GID        [16]byte
	LID        uint16 // InfiniBand only
	Partition  uint16 // likewise
	Rate       uint16 // in Gb/s
	Kind       Kind
	SubnetBits uint8 // how much of the GID is its subnet; 0 if that is unknown
	Device     uint8 // counts the host's devices, in order of name
	Distance   uint8 // from the process's memory; 0 if it is on that NUMA node, or if that is unknown

	// The rest is set for each peer.
	Bootstrap  bool  // the bootstrap connection uses this address
	Spare      bool  // it is for when the others fail, and not to stripe over
	QueuePairs uint8 // how many would keep it busy, or 0 if the budget has room for only one
}

func (a Address) ip() netip.Addr { return netip.AddrFrom16(a.GID) }

// String gives the address and its kind.
func (a Address) String() string {
	switch a.Kind {
	case InfiniBand:
		if a.Partition|fullMember != defaultPartition {
			return fmt.Sprintf("InfiniBand LID %d, partition %#04x", a.LID, a.Partition)
		}
		return fmt.Sprintf("InfiniBand LID %d", a.LID)
	case RoCEv1:
		return fmt.Sprintf("RoCE v1 %s", a.ip().Unmap())
	default:
		return fmt.Sprintf("RoCE v2 %s", a.ip().Unmap())
	}
}

// Valid tells whether a port could have this address.
func (a Address) Valid() bool {
	if a.SubnetBits > 128 {
		return false
	}
	switch a.Kind {
	case InfiniBand:
		const firstMulticastLID = 0xc000
		return a.LID != 0 && a.LID < firstMulticastLID
	case RoCEv1, RoCEv2:
		ip := a.ip().Unmap()
		return a.LID == 0 && !ip.IsUnspecified() && !ip.IsMulticast()
	}
	return false
}

// Routable is false for the addresses that work on one Ethernet segment only.
func (a Address) Routable() bool {
	return a.Kind == InfiniBand || a.Kind == RoCEv2 && !a.ip().Unmap().IsLinkLocalUnicast()
}

func (a Address) covers(b Address) bool {
	return a.SubnetBits > 0 && netip.PrefixFrom(a.ip(), int(a.SubnetBits)).Contains(b.ip())
}

// grade orders addresses by how likely they are to work. Greater is better.
func (a Address) grade() int {
	return rank(a.Routable(), a.Kind == InfiniBand, a.Kind == RoCEv2, a.ip().Is4In6())
}

// rank makes a number of criteria, of which the first weighs most.
func rank(criteria ...bool) int {
	n := 0
	for _, met := range criteria {
		n <<= 1
		if met {
			n |= 1
		}
	}
	return n
}
