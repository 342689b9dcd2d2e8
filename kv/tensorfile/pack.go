package tensorfile

import (
	"archive/zip"
	"bufio"
	"cmp"
	"compress/flate"
	"context"
	"hash/crc32"
	"io"
	"math"
	"os"
)

// A packer makes an .npz file. Members that are not compressed have known places, so their
// tensors are written as they come, and the archive's records are put around them at the end.
// A compressed archive is made from such a file.
type packer struct {
	entries []Entry
	headers [][]byte // the .npy header of each
	offsets []int64  // of each tensor
	sums    []runningSum
}

// A runningSum is the CRC of a member's header and of the first bytes of its tensor.
type runningSum struct {
	crc   uint32
	bytes int64
}

// newPacker also gives the size of the file.
func newPacker(entries []Entry) (p *packer, size int64, err error) {
	p = &packer{entries: entries, offsets: make([]int64, len(entries)), sums: make([]runningSum, len(entries))}
	if p.headers, err = memberHeaders(entries); err != nil {
		return nil, 0, err
	}
	for i := range entries {
		p.restart(i)
	}
	size, err = p.frame(nil)
	return p, size, err
}

func (p *packer) restart(entry int) {
	p.sums[entry] = runningSum{crc: crc32.ChecksumIEEE(p.headers[entry])}
}

// wrote takes note of a piece. What does not come in order is read back by finish.
func (p *packer) wrote(entry int, piece []byte, off int64) {
	if off < p.sums[entry].bytes {
		p.restart(entry)
	}
	if sum := &p.sums[entry]; off == sum.bytes {
		*sum = runningSum{crc32.Update(sum.crc, crc32.IEEETable, piece), off + int64(len(piece))}
	}
}

// finish makes an archive of a file that has all the tensors.
func (p *packer) finish(file *os.File) error {
	buffer := make([]byte, 1<<20)
	for i, e := range p.entries {
		for sum := &p.sums[i]; sum.bytes < e.Size; {
			piece := buffer[:min(int64(len(buffer)), e.Size-sum.bytes)]
			if err := readFull(file, piece, p.offsets[i]+sum.bytes); err != nil {
				return err
			}
			p.wrote(i, piece, sum.bytes)
		}
	}
	_, err := p.frame(file)
	return err
}

// frame writes all but the tensors, sets their offsets, and gives the archive's size. With no file it only measures.
func (p *packer) frame(file io.WriterAt) (int64, error) {
	out := &gapWriter{file: file}
	archive, gap := zip.NewWriter(out), make([]byte, 16<<20) // Its pages are never touched.
	for i, e := range p.entries {
		h, size := zipHeader(e, zip.Store), uint64(len(p.headers[i]))+uint64(e.Size)
		h.CRC32, h.CompressedSize64, h.UncompressedSize64 = p.sums[i].crc, size, size
		if size >= math.MaxUint32 { // Package zip has room for such a size only after the data.
			h.Flags, h.ReaderVersion = h.Flags|zipDescriptor, 45
		}
		w, err := archive.CreateRaw(h)
		if err == nil {
			_, err = w.Write(p.headers[i])
		}
		if err == nil {
			err = archive.Flush()
		}
		p.offsets[i], out.resume = out.at, out.at+e.Size
		for left := e.Size; left > 0 && err == nil; left -= int64(len(gap)) {
			_, err = w.Write(gap[:min(left, int64(len(gap)))])
		}
		if err != nil {
			return 0, err
		}
	}
	err := archive.Close()
	return out.at, err
}

// A gapWriter writes to a file in order, but leaves it alone before the offset resume.
type gapWriter struct {
	file       io.WriterAt // or nil
	at, resume int64
}

func (w *gapWriter) Write(p []byte) (_ int, err error) {
	if skip := max(w.resume-w.at, 0); w.file != nil && skip < int64(len(p)) {
		_, err = w.file.WriteAt(p[skip:], w.at+skip)
	}
	w.at += int64(len(p))
	return len(p), err
}

// compress writes an archive of the tensors that a file has.
func (p *packer) compress(ctx context.Context, to io.Writer, file io.ReaderAt) error {
	archive, buffer := zip.NewWriter(bufio.NewWriterSize(to, 1<<20)), make([]byte, 1<<20)
	// The bits of tensors are too near to noise for a longer search to gain much.
	deflater, _ := flate.NewWriter(nil, flate.BestSpeed) // The level is valid.
	archive.RegisterCompressor(zip.Deflate, func(w io.Writer) (io.WriteCloser, error) {
		deflater.Reset(w)
		return deflater, nil
	})
	for i, e := range p.entries {
		w, err := archive.CreateHeader(zipHeader(e, zip.Deflate))
		if err == nil {
			_, err = w.Write(p.headers[i])
		}
		for at := int64(0); at < e.Size && err == nil; at += int64(len(buffer)) {
			piece := buffer[:min(int64(len(buffer)), e.Size-at)]
			if err = cmp.Or(context.Cause(ctx), readFull(file, piece, p.offsets[i]+at)); err == nil {
				_, err = w.Write(piece)
			}
		}
		if err != nil {
			return err
		}
	}
	return archive.Close()
}
