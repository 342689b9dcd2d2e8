package ports

import (
	"bytes"
	"cmp"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"

	"github.com/pinion-ps/pinion/core/netif"
)

const (
	// fullMember is the bit of a partition key that lets a port talk to limited members.
	fullMember = 0x8000

	defaultPartition = 0xffff

	// maxPartitions is as far as the search for an interface's partition goes.
	maxPartitions = 128
)

// scanInfiniBand gives the first partition of which the port is a full member, its very first, and each that an IPoIB interface is in.
func (m Machine) scanInfiniBand(dir string, port Port) []Port {
	lid, err := strconv.ParseUint(read(dir, "lid"), 0, 16)
	if err != nil {
		return nil
	}
	gid, err := netip.ParseAddr(read(dir, "gids/0"))
	if err != nil {
		return nil
	}
	port.Kind, port.GID, port.LID, port.SubnetBits = InfiniBand, gid.As16(), uint16(lid), 64
	port.Partition = cmp.Or(partition(dir, "pkeys/0"), defaultPartition)
	found := []Port{port}
	for index := 1; found[0].Partition&fullMember == 0 && index < maxPartitions; index++ {
		if key := partition(dir, "pkeys", strconv.Itoa(index)); key > fullMember {
			found = append(found, port)
			found[0].Partition, found[0].PartitionIndex = key, index
		}
	}
	interfaces, _ := os.ReadDir(m.netDir()) // A port needs no interface.
	for _, nic := range interfaces {
		// The hardware address of an IPoIB interface ends in its port's GUID.
		name := nic.Name()
		if hardware, _ := net.ParseMAC(read(m.netDir(), name, "address")); len(hardware) != 20 || !bytes.HasSuffix(hardware, port.GID[8:]) {
			continue
		}
		key := cmp.Or(partition(m.netDir(), name, "pkey"), port.Partition) | fullMember
		i := slices.IndexFunc(found, func(p Port) bool { return p.Partition|fullMember == key })
		for index := 1; i < 0 && index < maxPartitions; index++ {
			if own := partition(dir, "pkeys", strconv.Itoa(index)); own|fullMember == key {
				i, found = len(found), append(found, port)
				found[i].Partition, found[i].PartitionIndex = own, index
			}
		}
		if i >= 0 {
			m.addIPoIB(&found[i], name)
		}
	}
	return found
}

// addIPoIB gives a port the addresses of its interface, and of a bond above that.
func (m Machine) addIPoIB(p *Port, name string) {
	p.Netdev = cmp.Or(p.Netdev, name)
	p.addresses = append(p.addresses, netif.Address{Interface: name})
	for _, a := range m.addresses {
		// A partition's interface also lies above its parent, and is not the parent's.
		bond := read(m.netDir(), a.Interface, "bonding/slaves") != "" && slices.Contains(netif.Below(m.netDir(), a.Interface), name)
		if a.Interface == name || bond {
			p.addresses = append(p.addresses, a)
		}
	}
}

// partition gives 0 for a key that is unreadable.
func partition(path ...string) uint16 {
	key, _ := strconv.ParseUint(read(path...), 0, 16)
	return uint16(key)
}
