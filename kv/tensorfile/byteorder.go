package tensorfile

import "encoding/binary"

// readSwapped fills p from off, reversing the bytes of each word that read gives.
// The range may start and end inside a word.
func readSwapped(read func(p []byte, off int64) error, width int, p []byte, off int64) error {
	for len(p) > 0 {
		skip, n := int(off%int64(width)), len(p)-len(p)%width
		if skip == 0 && n > 0 {
			if err := read(p[:n], off); err != nil {
				return err
			}
			swap(p[:n], width)
		} else {
			word := make([]byte, width)
			if err := read(word, off-int64(skip)); err != nil {
				return err
			}
			swap(word, width)
			n = copy(p, word[skip:])
		}
		p, off = p[n:], off+int64(n)
	}
	return nil
}

func swap(p []byte, width int) {
	switch width {
	case 2:
		for ; len(p) >= 2; p = p[2:] {
			binary.LittleEndian.PutUint16(p, binary.BigEndian.Uint16(p))
		}
	case 4:
		for ; len(p) >= 4; p = p[4:] {
			binary.LittleEndian.PutUint32(p, binary.BigEndian.Uint32(p))
		}
	case 8:
		for ; len(p) >= 8; p = p[8:] {
			binary.LittleEndian.PutUint64(p, binary.BigEndian.Uint64(p))
		}
	}
}
