// Package delta encodes the difference between two byte strings of one length, in which few and scattered values differ.
//
// It takes them as 16-bit units. For each unit that differs, a delta has the number of equal units before it as one
// byte, and then its new value. The byte 255 skips so many units, and has no value.
package delta

import (
	"encoding/binary"
	"math/bits"

	"github.com/zeebo/xxh3"
)

const (
	skip = 255

	// group is how many bytes are compared before any is encoded, and span how many between two looks at the delta's length.
	group = 128
	span  = 32 * group

	// A delta may have a quarter of the length. Beyond that, making and applying it takes longer than 10 Gb/s need for the rest.
	worth = 4
)

var le = binary.LittleEndian

// Sum is the checksum by which a reader knows that a delta has given it the right bytes.
func Sum(p []byte) uint64 { return xxh3.Hash(p) }

// Encode writes to dst, which is as long as the others, what turns old into now. It reports false as soon as it sees that this would save too little.
func Encode(dst, old, now []byte) (n int, ok bool) {
	if len(now)%2 != 0 {
		return 0, false
	}
	var masks [span / group]uint64
	next := 0 // the unit after the last that has been encoded
	for at := 0; at < len(now); at += span {
		end, count := min(at+span, len(now)), 0
		found := masks[:(end-at+group-1)/group]
		compare(found, old[at:end], now[at:end])
		for _, mask := range found {
			count += bits.OnesCount64(mask)
		}
		// The allowance lets a run of changed rows pass in a tensor that is otherwise the same.
		if most := n + 3*count + (end/2-next)/skip; count > 0 && most > min(len(now)/worth, end/worth+len(now)/16) {
			return 0, false
		}
		for i, mask := range found {
			for ; mask != 0; mask &= mask - 1 {
				unit := (at+i*group)/2 + bits.TrailingZeros64(mask)
				for ; unit-next >= skip; next += skip {
					dst[n] = skip
					n++
				}
				le.PutUint32(dst[n:], uint32(unit-next)|uint32(le.Uint16(now[2*unit:]))<<8)
				n, next = n+3, unit+1
			}
		}
	}
	return n, true
}

// compareUnits sets a bit for each unit that differs.
func compareUnits(masks []uint64, old, now []byte) {
	const low, high, gather = 0x7fff7fff7fff7fff, 0x8000800080008000, 1 | 1<<15 | 1<<30 | 1<<45
	clear(masks)
	at := 0
	for ; at+8 <= len(now); at += 8 {
		x := le.Uint64(old[at:]) ^ le.Uint64(now[at:])
		masks[at/group] |= ((x&low + low | x) & high) * gather >> 60 << (at % group / 2)
	}
	for ; at < len(now); at += 2 {
		if le.Uint16(old[at:]) != le.Uint16(now[at:]) {
			masks[at/group] |= 1 << (at % group / 2)
		}
	}
}

// Apply changes p by a delta, and reports whether p then has the checksum.
func Apply(p, delta []byte, sum uint64) bool {
	for at := 0; len(delta) > 0; {
		at += 2 * int(delta[0])
		switch {
		case delta[0] == skip:
			delta = delta[1:]
		case len(delta) < 3 || at+2 > len(p):
			return false
		default:
			le.PutUint16(p[at:], le.Uint16(delta[1:]))
			at, delta = at+2, delta[3:]
		}
	}
	return Sum(p) == sum
}
