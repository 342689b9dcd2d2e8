package tensorfile

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// An .npy file is a magic string, a version, the length of its header, the header
// as a Python dictionary, and the array's bytes.
const (
	npyMagic     = "\x93NUMPY"
	npyKey       = "tensor"
	npyAlign     = 64
	maxNPYHeader = 1 << 20
)

var npyTypes = []string{
	dtype.Float16: "f2", dtype.Float32: "f4", dtype.Float64: "f8", dtype.Complex64: "c8", dtype.Complex128: "c16", dtype.Bool: "b1",
	dtype.Int8: "i1", dtype.Int16: "i2", dtype.Int32: "i4", dtype.Int64: "i8",
	dtype.Uint8: "u1", dtype.Uint16: "u2", dtype.Uint32: "u4", dtype.Uint64: "u8",
}

// readNPY reads the header of a file that starts with head.
func readNPY(file io.ReaderAt, head []byte, size int64) (*layout, error) {
	start, length, err := npyPreamble(head)
	switch {
	case err != nil:
		return nil, err
	case length > size-start:
		return nil, cutOff("the .npy header", length, size-start)
	case length > maxNPYHeader:
		return nil, core.Errorf(core.ErrLimit, "the header takes %s, and the limit for .npy is %s", amount(length), humanize.IBytes(maxNPYHeader)).
			Fix("save a plain array of numbers")
	}
	s := npyScanner{scanner{text: make([]byte, length)}}
	if err := readFull(file, s.text, start); err != nil {
		return nil, err
	}
	l, err := s.header()
	if err != nil {
		return nil, err
	}

	e, room := &l.entries[0], size-start-length
	switch e.Size, err = e.DType.Size(e.Shape); {
	case err != nil:
		return nil, invalid("%w", err).Fix(copyAgain)
	case e.Size > room:
		return nil, cutOff(e.DType.Describe(e.Shape), e.Size, room)
	case e.Size < room:
		return nil, invalid("%s takes %s, and the file has %s more: its header is wrong, or it holds several arrays",
			e.DType.Describe(e.Shape), amount(e.Size), amount(room-e.Size)).Fix("save each array to a file of its own")
	}
	l.offsets = []int64{start + length}
	return l, nil
}

// npyPreamble finds the header.
func npyPreamble(head []byte) (start, length int64, err error) {
	const versionAt, lengthAt = 6, 8
	if len(head) < lengthAt+4 {
		return 0, 0, cutOff("the start of an .npy header", lengthAt+4, int64(len(head)))
	}
	switch major, minor := head[versionAt], head[versionAt+1]; {
	case major < 1 || major > 3 || minor != 0:
		return 0, 0, invalid("it is an .npy file of version %d.%d, and the known versions are 1.0, 2.0 and 3.0", major, minor).Fix(copyAgain)
	case major == 1:
		return lengthAt + 2, int64(binary.LittleEndian.Uint16(head[lengthAt:])), nil
	}
	return lengthAt + 4, int64(binary.LittleEndian.Uint32(head[lengthAt:])), nil
}

// An npyScanner reads the Python literals of an .npy header. Those of a numeric
// array are ASCII, so the encodings of the three versions need no telling apart.
type npyScanner struct{ scanner }

// header gives a layout that lacks only the entry's size and offset.
func (s *npyScanner) header() (*layout, error) {
	l := &layout{entries: []Entry{{Key: npyKey}}}
	missing := []string{"descr", "fortran_order", "shape"}
	s.expect("{")
	for s.err == nil && !s.take("}") {
		field := s.str()
		s.expect(":")
		switch {
		case !slices.Contains(missing, field):
			s.fail(invalid("the header has an unknown or repeated field, %s", quote(field)).Fix(copyAgain))
		case field == "descr":
			l.entries[0].DType, l.bigEndian = s.descr()
		case field == "shape":
			l.entries[0].Shape = s.shape()
		default:
			if l.fortran = s.take("True"); !l.fortran && !s.take("False") {
				s.want("True or False")
			}
		}
		missing = slices.DeleteFunc(missing, func(name string) bool { return name == field })
		if !s.take(",") {
			s.expect("}")
			break
		}
	}
	if len(missing) > 0 {
		s.fail(invalid("the header lacks the field %q", missing[0]).Fix(copyAgain))
	}
	return l, s.finish()
}

func (s *npyScanner) str() string {
	s.take("u") // Python 2
	if rest := s.rest(); len(rest) > 0 && (rest[0] == '\'' || rest[0] == '"') {
		if text, _, closed := bytes.Cut(rest[1:], rest[:1]); closed {
			s.at += len(text) + 2
			return string(text)
		}
	}
	s.want("a string")
	return ""
}

func (s *npyScanner) shape() []int64 {
	shape := []int64{}
	s.expect("(")
	for s.err == nil && !s.take(")") {
		shape = append(shape, s.natural())
		s.take("L") // Python 2
		if len(shape) == 1 {
			s.expect(",")
		} else if !s.take(",") {
			s.expect(")")
			break
		}
	}
	return shape
}

func (s *npyScanner) descr() (t dtype.Type, bigEndian bool) {
	if s.take("[") || s.take("(") {
		s.fail(invalid("it holds a structured array").Fix("save each field as an array of its own"))
		return 0, false
	}
	descr := s.str()
	order, code := "=", descr
	if strings.IndexAny(descr, "<>=|") == 0 {
		order, code = descr[:1], descr[1:]
	}
	if code == "?" {
		code = npyTypes[dtype.Bool]
	}
	i := slices.Index(npyTypes, code)
	if i <= 0 {
		s.fail(unsupportedNPY(descr, code))
		return 0, false
	}
	hostIsBig := binary.NativeEndian.Uint16([]byte{0, 1}) == 1
	return dtype.Type(i), order == ">" || order != "<" && hostIsBig
}

// unsupportedNPY explains a type. code is descr without its byte order.
func unsupportedNPY(descr, code string) error {
	starts := func(letters string) bool { return code != "" && strings.Contains(letters, code[:1]) }
	holds, remedy := "an unknown element type", "convert it with astype to a type such as float32"
	switch {
	case starts("O"):
		holds, remedy = "an object array, which is pickled Python", "make it one rectangular array of numbers, as with astype('float32')"
	case starts("SUa"):
		holds, remedy = "strings", "convert them to numbers, or save their bytes with view('uint8')"
	case starts("Mm"):
		holds, remedy = "datetime or timedelta values", "convert them with astype('int64')"
	case starts("V"), code == "f1":
		holds, remedy = "void elements, which is how NumPy saves bfloat16 and float8", "use a .safetensors file, which keeps the type"
	case code == "c24", code == "c32":
		holds, remedy = "complex long doubles", "convert them with astype('complex128')"
	case code == "f12", code == "f16":
		holds, remedy = "long doubles", "convert them with astype('float64')"
	}
	return invalid("it holds %s (NumPy type %s)", holds, quote(descr)).Fix("%s", remedy)
}

// npyHeader gives all that precedes the array. Version 1 has room for any shape.
func npyHeader(entries []Entry) ([]byte, error) {
	if len(entries) != 1 {
		return nil, invalid("an .npy file holds one tensor, and there are %d", len(entries)).Fix("use a .safetensors or .npz file")
	}
	e, order := entries[0], "<"
	if int(e.DType) >= len(npyTypes) || npyTypes[e.DType] == "" {
		return nil, invalid("tensor %s is %v, which NumPy has no type for", quote(e.Key), e.DType).Fix("use a .safetensors file")
	}
	if e.DType.Bits() == 8 {
		order = "|"
	}
	dims := make([]string, len(e.Shape))
	for i, dim := range e.Shape {
		dims[i] = fmt.Sprint(dim)
	}
	shape := strings.Join(dims, ", ")
	if len(dims) == 1 {
		shape += ","
	}

	const preamble = npyMagic + "\x01\x00"
	text := fmt.Sprintf("{'descr': '%s%s', 'fortran_order': False, 'shape': (%s), }", order, npyTypes[e.DType], shape)
	padding := -(len(preamble) + 2 + len(text) + 1) & (npyAlign - 1)
	text += strings.Repeat(" ", padding) + "\n"
	return append(binary.LittleEndian.AppendUint16([]byte(preamble), uint16(len(text))), text...), nil
}
