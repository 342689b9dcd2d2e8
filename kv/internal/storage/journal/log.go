package journal

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
)

const (
	// batchSize trades the number of syncs against how long the first record of a batch waits.
	batchSize = 16 << 20
	// queueSize is the most memory that an empty queue keeps for heads after a burst.
	queueSize = 4 << 20
)

// A Position counts the records that a [Log] was given. Zero is before all of them.
type Position uint64

// A Log takes records from one goroutine, the appender, and writes them on a goroutine of its own.
// Only the appender may call its methods, and none but Close waits for a sync.
type Log struct {
	dir  string
	wake chan struct{}
	done chan struct{}
	err  atomic.Pointer[error] // why the log takes no more records

	// These belong to the appender.
	current  *segment
	used     bool // the current segment has a record
	appended Position
	closed   bool

	mu    sync.Mutex
	queue queue
}

// A queue holds what the log's goroutine has yet to take.
type queue struct {
	entries []entry
	heads   []byte
}

// An entry is a record or, if next is set, the turn to another segment.
type entry struct {
	head int // its length in the queue's heads
	body []byte
	next *segment
}

// Open makes the folder and the first segment if there is none. Otherwise it cuts off a torn tail,
// and goes on after the last whole record, which needs no room on the disk.
//
// The log's goroutine calls synced after each batch, with the last durable position. After a write or sync
// fails, it calls synced once with the error, and writes no more. Close waits for that goroutine, so synced
// must not wait for the appender.
func Open(dir string, synced func(Position, error)) (*Log, error) {
	numbers, err := list(dir)
	if err == nil && len(numbers) == 0 {
		numbers, err = []uint64{1}, diskError(create(dir))
	}
	if err != nil {
		return nil, err
	}
	tail, err := lastBegun(dir, numbers)
	if err != nil {
		return nil, err
	}
	last := numbers[len(numbers)-1]
	state, err := scan(context.Background(), dir, tail, false, func([]byte) error { return nil })
	if err != nil {
		return nil, err
	}
	if state.ended && tail == last {
		return nil, missingSegment(dir, last+1)
	}

	// A crash can leave empty segments after the tail, and a checkpoint may name one. The log turns to them again.
	l := &Log{dir: dir, wake: make(chan struct{}, 1), done: make(chan struct{}), used: tail == last && state.records > 0}
	f := &flusher{synced: synced, state: state}
	for number, size := tail, state.end; number <= last; number, size = number+1, 0 {
		l.current, err = openSegment(dir, number, size)
		if err != nil {
			break
		}
		_ = l.current.allocate(size + fixedCost + slack) // On a full disk, Reserve reports it.
		if number == tail {
			f.segment = l.current
			f.w.start(f.segment.file, size)
		} else {
			l.queue.entries = append(l.queue.entries, entry{next: l.current})
		}
	}
	if err == nil {
		f.folder, err = os.Open(dir)
	}
	if err == nil {
		err = errors.Join(f.w.sync(), f.folder.Sync())
	}
	if err != nil {
		f.folder.Close()
		l.queue.discard()
		_ = f.w.close()
		return nil, diskError(err)
	}
	go l.run(f)
	return l, nil
}

// create makes the folder and an empty first segment, and syncs the folders that gain an entry.
func create(dir string) error {
	if err := makeFolder(dir); err != nil {
		return err
	}
	return os.WriteFile(segmentPath(dir, 1), nil, 0o600)
}

func makeFolder(dir string) error {
	parent := filepath.Dir(filepath.Clean(dir))
	if _, err := os.Stat(parent); errors.Is(err, os.ErrNotExist) && parent != dir {
		if err := makeFolder(parent); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return syncFolder(parent)
}

// Append queues head and body as one record, and does not wake the writer.
// It copies head. It borrows body, which may be nil, until the position is synced or the log has failed.
func (l *Log) Append(head, body []byte) Position {
	l.appended++
	l.used = true
	l.current.bound.Add(cost(len(head) + len(body)))
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.failure() == nil {
		l.queue.heads = append(l.queue.heads, head...)
		l.queue.entries = append(l.queue.entries, entry{head: len(head), body: body})
	}
	return l.appended
}

// Sync wakes the writer, which writes and syncs all that was appended.
func (l *Log) Sync() {
	if l.closed {
		return
	}
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// Rotate sends later records to a new segment, unless the current one has none, and wakes the writer.
// After an error the log goes on in the old segment.
//
// The new file exists at once. Its name is durable when a later record is, or when the folder has been synced.
func (l *Log) Rotate() error {
	if err := l.failure(); err != nil || !l.used {
		return err
	}
	free := l.current.free()
	if free < fixedCost+slack {
		return l.full(fixedCost+slack, free)
	}
	next, err := openSegment(l.dir, l.current.number+1, 0)
	if err == nil {
		err = next.allocate(fixedCost + slack)
	}
	if err != nil && next != nil {
		next.file.Close()
		os.Remove(next.file.Name())
	}
	if noRoom(err) {
		return l.full(fixedCost+slack, free)
	} else if err != nil {
		return diskError(err)
	}
	l.current, l.used = next, false
	l.mu.Lock()
	l.queue.entries = append(l.queue.entries, entry{next: next})
	l.mu.Unlock()
	l.Sync()
	return nil
}

// Segment gives the number of the segment that the next record goes to.
func (l *Log) Segment() uint64 { return l.current.number }

// Close writes and syncs all that was appended. It releases the room that was reserved, but for
// the slack, with which a server that restarts on a full disk can settle its open commits.
func (l *Log) Close() error {
	if l.closed {
		return nil
	}
	l.closed = true
	close(l.wake)
	<-l.done
	l.queue.discard()
	err := l.failure()
	var closed error = core.Errorf(core.ErrClosed, "the log %s is closed", l.dir)
	l.err.Store(&closed)
	return err
}

func (l *Log) failure() error {
	if err := l.err.Load(); err != nil {
		return *err
	}
	return nil
}

// discard closes the segments that the log never turned to.
func (q *queue) discard() {
	for _, e := range q.entries {
		if e.next != nil {
			e.next.file.Close()
		}
	}
	*q = queue{}
}

// run is the log's goroutine. It trades an empty queue for the appender's, and writes that.
func (l *Log) run(f *flusher) {
	defer close(l.done)
	var q queue
	var err error
	for open := true; open && err == nil; {
		_, open = <-l.wake
		l.mu.Lock()
		q, l.queue = l.queue, q
		l.mu.Unlock()
		err = f.write(&q)
	}
	if err == nil {
		err = f.finish()
	}
	_ = f.w.close()
	f.folder.Close()
	q.discard()
	if err != nil {
		failure := diskError(err)
		l.err.Store(&failure)
		f.synced(f.durable, failure)
	}
}

// A flusher is the state of the log's goroutine.
type flusher struct {
	folder  *os.File // stays open, so that the log does not fail when the process is out of descriptors
	synced  func(Position, error)
	w       writer
	segment *segment
	state   segmentState
	durable Position
	small   int // how many batches in a row were
	mark    [markSize]byte
}

// write makes the queue durable, batch by batch, and empties it.
func (f *flusher) write(q *queue) error {
	for entries, heads := q.entries, q.heads; len(entries) > 0; {
		if next := entries[0].next; next != nil {
			if err := f.turn(next); err != nil {
				return err
			}
			entries[0], entries = entry{}, entries[1:]
			continue
		}
		if err := f.begin(); err != nil {
			return err
		}
		start, charged, n := f.w.offset(), int64(0), 0
		f.writeMark(markSynced)
		for ; n < len(entries) && entries[n].next == nil && charged < batchSize; n++ {
			e := entries[n]
			f.w.append(heads[:e.head], e.body)
			heads = heads[e.head:]
			charged += cost(e.head + len(e.body))
		}
		if f.small++; charged >= directMin/2 {
			f.small = 0
		} else if f.small > 4 {
			f.segment.zeroAhead(f.w.offset())
		}
		if err := f.w.sync(); err != nil {
			return err
		}
		f.segment.bound.Add(f.w.offset() - start - charged)
		f.state.records += n
		f.durable += Position(n)
		clear(entries[:n])
		entries = entries[n:]
		f.synced(f.durable, nil)
	}
	q.entries, q.heads = q.entries[:0], q.heads[:0]
	if cap(q.heads) > queueSize {
		*q = queue{}
	}
	return nil
}

// begin writes the segment's header if it has none. It is synced alone, because marks cannot be found without it.
func (f *flusher) begin() error {
	if f.state.salt != nil {
		return nil
	}
	f.state.salt = make([]byte, saltSize)
	rand.Read(f.state.salt)
	header := binary.LittleEndian.AppendUint32([]byte(magic), format)
	f.w.append(binary.LittleEndian.AppendUint64(header, f.segment.number), f.state.salt)
	return f.w.sync()
}

// writeMark vouches for all before it, which must be synced.
func (f *flusher) writeMark(kind byte) {
	offset := f.w.offset()
	copy(f.mark[:], f.state.salt)
	binary.LittleEndian.PutUint64(f.mark[saltSize:], uint64(offset))
	// A mark that the end of a block splits cannot be found in raw bytes, so a whole one follows it.
	if after(offset, markSize) != offset+chunkHeader+markSize {
		f.mark[markSize-1] = markSynced
		f.w.append(f.mark[:], nil)
	}
	f.mark[markSize-1] = kind
	f.w.append(f.mark[:], nil)
	f.state.marked = f.state.records
}

// turn ends the segment, releases the room that it did not use, and goes on in the next.
func (f *flusher) turn(next *segment) error {
	if !f.state.ended {
		if err := errors.Join(f.folder.Sync(), f.begin()); err != nil {
			return err
		}
		f.writeMark(markEnd)
	}
	if err := errors.Join(f.w.sync(), f.segment.file.Truncate(f.w.offset())); err != nil {
		return err
	}
	f.segment.file.Close()
	f.segment, f.state = next, segmentState{}
	f.w.start(next.file, 0)
	return nil
}

// finish vouches for the last batch, and releases all unused room but the slack.
func (f *flusher) finish() error {
	if f.state.marked < f.state.records {
		f.writeMark(markSynced)
		if err := f.w.sync(); err != nil {
			return err
		}
	}
	size := f.w.offset()
	if err := f.segment.file.Truncate(size); err != nil {
		return err
	}
	f.segment.allocated.Store(size)
	_ = f.segment.allocate(size + fixedCost + slack) // The log is whole without it.
	return nil
}
