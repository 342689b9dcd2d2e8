package tensorfile

import (
	"archive/zip"
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"slices"
	"strings"
	"unicode/utf8"
)

// An .npz file is a zip archive of .npy files, its members. Each is named as its key, with ".npy" added.
const (
	memberSuffix = ".npy"

	// maxMemberHeader is the longest header that numpy.load takes by default, and what precedes it. More
	// would let a small archive of compressed headers take long to open.
	maxMemberHeader = 10_000 + 12

	// maxDeflation is how many bytes one byte of deflate's output can stand for.
	maxDeflation = 1032

	// maxZipHeader is the longest that can precede a member's data: a record, a name and extra fields.
	maxZipHeader = 30 + 2*0xffff

	zipEncrypted, zipDescriptor, zipUTF8 = 1 << 0, 1 << 3, 1 << 11

	saveAgain = "save the arrays with numpy.savez or numpy.savez_compressed"
)

// A member is one file of an archive.
type member struct {
	name           string
	offset, packed int64 // of its data in the archive
	size           int64 // when unpacked
	crc            uint32
	deflated       bool
	array          *layout // of the .npy file that it is
}

// named puts the member's name before an error, which may be nil.
func (m *member) named(err error) error { return named("member", quote(m.name), err) }

// readNPZ reads an archive's directory, and the header of each member.
func readNPZ(file io.ReaderAt, _ []byte, size int64) (*layout, error) {
	members, err := listMembers(file, size)
	if err != nil {
		return nil, err
	}
	var u unpacker
	l, seen := &layout{members: members}, map[string]bool{}
	for i := range members {
		m := &members[i]
		key := strings.TrimSuffix(m.name, memberSuffix)
		if seen[key] {
			return nil, invalid("the archive has the name %s twice", quote(key)).Fix("give each array its own name")
		}
		seen[key] = true
		if err = m.readHeader(file, &u); err != nil {
			return nil, err
		}
		m.array.entries[0].Key = key
		l.entries = append(l.entries, m.array.entries[0])
	}
	return l, nil
}

// listMembers gives an archive's files in the order of their bytes. They lie within it, and apart.
func listMembers(file io.ReaderAt, size int64) (members []member, _ error) {
	archive, err := zip.NewReader(file, size)
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) { // The names are only keys.
		return nil, damaged("it starts as a zip archive, but is cut off or its directory is damaged", err)
	}
	for _, f := range archive.File {
		if strings.HasSuffix(f.Name, "/") && f.UncompressedSize64 == 0 {
			continue // a folder
		}
		m := member{name: f.Name, packed: int64(f.CompressedSize64), size: int64(f.UncompressedSize64), crc: f.CRC32, deflated: f.Method == zip.Deflate}
		if m.offset, err = f.DataOffset(); err != nil {
			return nil, m.named(damaged("it is not where the archive's directory says", err))
		}
		if err = checkClaims(f, size-m.offset); err != nil {
			return nil, m.named(err)
		}
		members = append(members, m)
	}
	slices.SortStableFunc(members, func(a, b member) int { return cmp.Compare(a.offset, b.offset) })
	var end int64
	for i, m := range members {
		if i > 0 && (m.offset < end || m.offset == members[i-1].offset) {
			return nil, invalid("the members %s and %s overlap, so the archive claims more than it holds", quote(members[i-1].name), quote(m.name)).Fix(copyAgain)
		}
		// No CRC covers a name, but it is written twice.
		before := make([]byte, min(m.offset-end, maxZipHeader))
		if err = readFull(file, before, m.offset-int64(len(before))); err != nil {
			return nil, err
		}
		if !bytes.Contains(before, []byte(m.name)) {
			return nil, m.named(invalid("its header gives it another name than the archive's directory does").Fix(copyAgain))
		}
		end = m.offset + m.packed
	}
	return members, nil
}

// checkClaims holds what the directory says of a member against the room that the archive has for it.
func checkClaims(f *zip.File, room int64) error {
	switch packed, size := f.CompressedSize64, f.UncompressedSize64; {
	case !utf8.ValidString(f.Name):
		return invalid("its name is not UTF-8").Fix(saveAgain)
	case f.Flags&zipEncrypted != 0:
		return invalid("it is encrypted").Fix(saveAgain)
	case f.Method != zip.Store && f.Method != zip.Deflate:
		return invalid("it is compressed by zip's method %d, and not by deflate", f.Method).Fix(saveAgain)
	case room < 0 || packed > uint64(room):
		return invalid("it claims %d bytes, and the archive is cut off after %d of them", packed, max(room, 0)).Fix(copyAgain)
	case f.Method == zip.Store && size != packed, size/maxDeflation > packed:
		return invalid("it claims to unpack to %d bytes, which the %d that it holds cannot", size, packed).Fix(copyAgain)
	}
	return nil
}

// readHeader sets m.array.
func (m *member) readHeader(file io.ReaderAt, u *unpacker) error {
	head := make([]byte, min(m.size, maxMemberHeader))
	if err := u.open(file, m, 0); err != nil {
		return err
	}
	if _, err := u.ReadAt(head, 0); err != nil {
		return err
	}
	if !bytes.HasPrefix(head, []byte(npyMagic)) {
		return invalid("it is a zip archive, but no .npz file: its member %s is not an array", quote(m.name)).Fix(saveAgain)
	}
	start, length, err := npyPreamble(head)
	if err == nil && start+length > maxMemberHeader {
		err = invalid("its header claims %s, which is more than NumPy reads", amount(length)).Fix(saveAgain)
	}
	if err == nil {
		m.array, err = readNPY(bytes.NewReader(head), head, m.size)
	}
	return m.named(err)
}

// damaged explains an error of a decoder, unless that only passes on a failure to read the file.
func damaged(what string, err error) error {
	if e, ok := errors.AsType[*fs.PathError](err); ok && e.Op == "read" {
		return bare(err)
	}
	return invalid("%s: %w", what, bare(err)).Fix(copyAgain)
}

// memberHeaders gives the .npy header of each entry, and refuses keys that numpy.load would not give back.
func memberHeaders(entries []Entry) (headers [][]byte, _ error) {
	const otherKey = "give the tensor another key, or write a .safetensors file"
	keys, err := keySet(entries)
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		switch {
		case strings.Contains(e.Key, "\x00"), len(e.Key+memberSuffix) > 0xffff:
			return nil, invalid("the key %s is too long for a name in an .npz file, or has a zero byte", quote(e.Key)).Fix(otherKey)
		case keys[e.Key+memberSuffix]:
			return nil, invalid("numpy.load would take the key %s for %s", quote(e.Key+memberSuffix), quote(e.Key)).Fix(otherKey)
		}
		header, err := npyHeader([]Entry{e})
		if err != nil {
			return nil, err
		}
		headers = append(headers, header)
	}
	return headers, nil
}

func zipHeader(e Entry, method uint16) *zip.FileHeader {
	const version, year1980 = 20, 1<<5 | 1 // NumPy gives no time either, so that equal arrays make equal files.
	return &zip.FileHeader{Name: e.Key + memberSuffix, Method: method, Flags: zipUTF8, CreatorVersion: version, ReaderVersion: version, ModifiedDate: year1980}
}
