package wire

import (
	"math/bits"
	"strings"
)

const (
	// MaxPart and MinPart bound a part, which is a power of two. Smaller parts spread a tensor more
	// evenly and overlap more; larger ones cost fewer messages. At the upper end,
	// the parts of a few workers fit a core's second-level cache.
	MaxPart = 512 << 10
	// MinPart is the lower of those bounds.
	MinPart = 64 << 10

	// partsPerServer is how many parts each server gets, where the bounds allow.
	partsPerServer = 4

	// RangeAlign is a multiple of every part size.
	RangeAlign = 1 << 20
)

// ValidRange reports whether a range of a tensor is the whole of it, or a
// non-empty run of whole parts under any layout.
func ValidRange(size, offset, length int64) bool {
	if offset == 0 && length == size {
		return true
	}
	return offset >= 0 && length > 0 && offset < size && length <= size-offset &&
		offset%RangeAlign == 0 && (length%RangeAlign == 0 || offset+length == size)
}

// A Layout deals a tensor's parts to the servers in turn, starting at its home.
// The home also keeps the key's type and shape.
type Layout struct {
	Size, Part    int64
	Home, Servers int
}

// Home is the server that holds a key's first part. Stored checkpoints rely on it, as on all of this file.
func Home[K string | []byte](key K, servers int) int {
	if len(key) > len(VersionPrefix) && key[0] == VersionPrefix[0] && IsVersion(string(key)) {
		key = key[strings.LastIndexByte(string(key), '/')+1:]
	}
	// FNV-1a, then a multiplication that carries the last bytes into the high bits.
	hash := uint64(14695981039346656037)
	for i := range len(key) {
		hash = (hash ^ uint64(key[i])) * 1099511628211
	}
	home, _ := bits.Mul64((hash^hash>>32)*0x9E3779B97F4A7C15, uint64(servers))
	return int(home)
}

// RowHome is the server that holds a table's row.
func RowHome(id uint64, servers int) int {
	id = (id ^ id>>31) * 0xD6E8FEB86659FD93
	home, _ := bits.Mul64((id^id>>32)*0xD6E8FEB86659FD93, uint64(servers))
	return int(home)
}

// NewLayout depends on nothing but its arguments, so that all processes agree.
func NewLayout[K string | []byte](key K, size int64, servers int) Layout {
	share := min(max(size/int64(servers*partsPerServer), MinPart), MaxPart)
	return Layout{Size: size, Part: 1 << (bits.Len64(uint64(share)) - 1), Home: Home(key, servers), Servers: servers}
}

// Stride is the distance between the starts of one server's parts.
func (l Layout) Stride() int64 { return l.Part * int64(l.Servers) }

// First is where a server's first part starts, at or after offset. It may lie past the end.
func (l Layout) First(server int, offset int64) int64 {
	servers := int64(l.Servers)
	owner := (int64(l.Home) + offset/l.Part) % servers
	return offset + (int64(server)-owner+servers)%servers*l.Part
}

// Owner is the server that holds the byte at offset.
func (l Layout) Owner(offset int64) int {
	return int((int64(l.Home) + offset/l.Part) % int64(l.Servers))
}

// Witness is the server that knows of a key beside its home. In a job without data
// folders, it can thus tell a server that replaces the home what has been lost.
func (l Layout) Witness() int { return (l.Home + 1) % l.Servers }

// Share is how many bytes a server holds.
func (l Layout) Share(server int) int64 {
	rest := max(l.Size-l.First(server, 0), 0)
	return rest/l.Stride()*l.Part + min(rest%l.Stride(), l.Part)
}

// ShareOf is how many of those lie from one offset up to another.
func (l Layout) ShareOf(server int, from, to int64) int64 {
	if l.Servers <= 1 {
		return to - from
	}
	before, through := l, l
	before.Size, through.Size = from, to
	return through.Share(server) - before.Share(server)
}

// InShare is where the byte at offset lies, if its server's parts are put end to end.
func (l Layout) InShare(offset int64) int64 { return l.Index(offset)*l.Part + offset%l.Part }

// Index is the place of the part at offset among its server's parts.
func (l Layout) Index(offset int64) int64 { return offset / l.Stride() }
