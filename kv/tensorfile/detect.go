package tensorfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"strings"

	"github.com/pinion-ps/pinion/core/textfile"
)

// readLayout tells a file's format by its content, and reads its header.
func readLayout(file io.ReaderAt, size int64) (Format, *layout, error) {
	head := make([]byte, min(size, 512))
	if err := readFull(file, head, 0); err != nil {
		return 0, nil, err
	}
	format, err := detect(head)
	if err != nil {
		return 0, nil, err
	}
	read := readSafetensors
	switch format {
	case NPY:
		read = readNPY
	case NPZ:
		read = readNPZ
	case shardIndex:
		read = readIndex
	}
	l, err := read(file, head, size)
	return format, l, err
}

func detect(head []byte) (Format, error) {
	text := string(head)
	// safetensors has no magic number: it starts with its header's length, whose low
	// bytes can spell another format's. So a likely length is looked for first.
	object := len(text) > 8 && strings.HasPrefix(strings.TrimLeft(text[8:], spaces), "{")
	short := len(text) >= 8 && text[4:8] == "\x00\x00\x00\x00"
	switch {
	case text == "":
		return 0, invalid("the file is empty").Fix(copyAgain)
	case strings.HasPrefix(text, npyMagic), strings.HasPrefix(npyMagic, text):
		return NPY, nil
	case object && short:
		return Safetensors, nil
	}
	if err := foreign(head); err != nil {
		return 0, err
	}
	decoded, _ := io.ReadAll(textfile.NewReader(bytes.NewReader(head))) // Its start is all that counts.
	switch {
	case strings.HasPrefix(text, "PK\x03\x04"), strings.HasPrefix(text, "PK\x05\x06"):
		return NPZ, nil
	case bytes.HasPrefix(bytes.TrimLeft(decoded, spaces), []byte("{")) && bytes.IndexByte(decoded, 0) < 0:
		return shardIndex, nil
	case object:
		return Safetensors, nil
	}
	return 0, invalid("it is not an .npy, .npz or .safetensors file, or its start is damaged: it begins with %q", text[:min(len(text), 16)]).
		Fix("save tensors with numpy.save, numpy.savez or safetensors' save_file")
}

// foreign names the kinds of file that are often taken for a tensor file.
func foreign(head []byte) error {
	const fromTorch = "load it in Python, and save its tensors with safetensors.torch.save_file or numpy.save"
	starts := func(magic string) bool { return bytes.HasPrefix(head, []byte(magic)) }
	switch member := firstZipMember(head); {
	case starts("version https://git-lfs."):
		return invalid("it is a Git LFS pointer, not the file that it stands for").Fix(`fetch the file with "git lfs pull"`)
	case strings.HasSuffix(member, ".pkl"):
		return invalid("it is a PyTorch checkpoint: a zip archive of pickles").Fix(fromTorch)
	case starts("\x80\x02"), starts("\x80\x03"), starts("\x80\x04"), starts("\x80\x05"):
		return invalid("it is a Python pickle, such as an old PyTorch checkpoint").Fix(fromTorch)
	case starts("\x1f\x8b\x08"):
		return invalid("it is compressed with gzip").Fix("unpack it with gunzip")
	}
	return nil
}

// firstZipMember gives the first name in a zip archive, or "" for any other file.
func firstZipMember(head []byte) string {
	const lengthAt, nameAt = 26, 30
	if len(head) < nameAt || string(head[:4]) != "PK\x03\x04" {
		return ""
	}
	end := nameAt + int(binary.LittleEndian.Uint16(head[lengthAt:]))
	return string(head[nameAt:min(end, len(head))])
}

// readFull fills p from a range that the file was seen to have.
func readFull(file io.ReaderAt, p []byte, off int64) error {
	n, err := file.ReadAt(p, off)
	switch {
	case n == len(p):
		return nil
	case errors.Is(err, io.EOF):
		return invalid("the file has shrunk since it was opened: byte %d is gone", off+int64(n)).Fix(awaitWriter)
	}
	return bare(err)
}
