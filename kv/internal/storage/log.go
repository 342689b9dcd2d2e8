package storage

import (
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

const (
	// borrowFrom is the size from which the log reads a piece where it lies, and the commit waits until it has. A smaller one is copied.
	borrowFrom = 64 << 10

	// A checkpoint is due when the log is logFactor times the store, so that it adds at most a quarter
	// to what is written, and a restart reads at most five times the store. For a small store it is due at leastLog.
	logFactor = 4
	leastLog  = 1 << 30

	// recordWeight is what replaying a record costs beside its bytes.
	recordWeight = 512
)

// A commitLog is a store's log. A commit is applied in memory as soon as its record has been appended, so
// that commits on one key can share a sync. Nobody hears of it, or of a value that it has changed, before that.
type commitLog struct {
	*journal.Log
	dir string

	appended, synced journal.Position
	reported         atomic.Uint64 // by the log's goroutine
	waiters, due     []waiter
	borrowed         []borrowed // in order
	head             []byte

	bytes, weight       int64 // since the last checkpoint
	cutBytes, cutWeight int64 // what they were at the last cut
	ceiling             int64 // of bytes, beyond which the disk could not take the next
	nextLook            int64 // the weight at which to see whether another is due
}

type waiter struct {
	position journal.Position
	call     func()
}

type borrowed struct {
	position journal.Position
	block    *Block
}

// openLog goes on with the log in dir, which has been replayed, or starts it.
func (s *Store) openLog(dir string, weight int64) (err error) {
	l := &commitLog{dir: dir, bytes: weight, weight: weight}
	synced := s.synced
	l.Log, err = journal.Open(dir, func(position journal.Position, err error) {
		if err != nil {
			s.host.Fail(err) // It has applied commits that it cannot keep, and has acknowledged none of them.
			return
		}
		l.reported.Store(uint64(position))
		s.host.Run(synced)
	})
	if err == nil {
		s.log = l
	}
	return err
}

// Appended is the position of the log's last record.
func (s *Store) Appended() journal.Position {
	if s.log == nil {
		return 0
	}
	return s.log.appended
}

// Synced reports whether the log is on disk up to a position.
func (s *Store) Synced(position journal.Position) bool {
	return s.log == nil || position <= s.log.synced
}

// WhenSynced calls f at once or later, when that is so.
func (s *Store) WhenSynced(position journal.Position, f func()) {
	if s.Synced(position) {
		f()
		return
	}
	s.log.waiters = append(s.log.waiters, waiter{position, f})
	s.log.Sync()
}

func (s *Store) synced() {
	l := s.log
	if s.freedAll {
		return
	}
	l.synced = journal.Position(l.reported.Load())
	s.releaseLogged(l.synced)
	l.due, l.waiters = l.waiters, l.due[:0]
	for _, w := range l.due {
		if w.position > l.synced {
			l.waiters = append(l.waiters, w)
		} else {
			w.call()
		}
	}
	clear(l.due)
}

func (s *Store) releaseLogged(position journal.Position) {
	l, n := s.log, 0
	for ; n < len(l.borrowed) && l.borrowed[n].position <= position; n++ {
		s.Release(l.borrowed[n].block)
	}
	l.borrowed = slices.Delete(l.borrowed, 0, n)
}

func (l *commitLog) append(body []byte) journal.Position {
	n := int64(len(l.head) + len(body))
	l.appended, l.bytes, l.weight = l.Append(l.head, body), l.bytes+n, l.weight+n+recordWeight
	return l.appended
}

// reserveLog makes sure of room on the disk. Only what is essential may take the room of the next checkpoint, without which the log could never be shortened.
func (s *Store) reserveLog(n int, essential bool) (err error) {
	l := s.log
	crowds := func() bool { return !essential && l.bytes+int64(n) > l.ceiling }
	if !s.checkpointing && (l.weight >= l.nextLook || crowds()) {
		free := s.disk.Free()
		l.nextLook = l.weight + min(leastLog, free)/16
		s.nextCheckpoint(free)
		if l.weight > max(leastLog, logFactor*s.payload) || l.bytes > max(l.ceiling/2, 0) {
			s.host.WantCheckpoint()
		}
	}
	if crowds() {
		err = core.Errorf(journal.ErrFull, "no space left on device: the disk of %q has %s free, which the next checkpoint needs", l.dir, size(s.disk.Free())).
			Fix("make room there, or delete keys")
	} else {
		err = l.Reserve(n, essential)
	}
	if errors.Is(err, journal.ErrFull) {
		err = core.Errorf(core.ErrLimit, "server %d cannot log the write: %w", s.rank, err)
		if s.checkpointing || l.bytes > int64(n) && s.host.WantCheckpoint() {
			return wire.Again(err)
		}
	}
	return err
}

// logChange logs a change's description.
func (s *Store) logChange(b *Batch, c *Change) error {
	l := s.log
	if l == nil {
		return nil
	}
	l.head = appendChange(appendNumbers(appendTx(l.head[:0], recordChange, b), uint64(c.index)), c)
	if err := s.reserveLog(len(l.head), c.Op == wire.Delete || c.drops()); err != nil {
		return err
	}
	if b.segment == 0 {
		b.segment = l.Segment()
	}
	b.Logged = l.append(nil)
	return nil
}

func (s *Store) logPiece(b *Batch, c *Change, i int) error {
	l, block := s.log, c.pieces[i].data
	if l == nil {
		return nil
	}
	l.head = appendNumbers(appendTx(l.head[:0], recordPiece, b), uint64(c.index), uint64(i))
	if err := s.reserveLog(len(l.head)+block.Len(), c.drops()); err != nil {
		return err
	}
	if block.Len() < borrowFrom {
		l.head = append(l.head, block.Bytes()...)
		b.Logged = l.append(nil)
		return nil
	}
	b.Logged = l.append(block.Bytes())
	b.borrowed, l.borrowed = b.Logged, append(l.borrowed, borrowed{b.Logged, block.share()})
	l.Sync()
	return nil
}

// logEnd logs a commit or a drop, for which the log always has room. It reports whether there is a record to sync.
func (s *Store) logEnd(b *Batch, kind byte) bool {
	l := s.log
	if l == nil || b.segment == 0 {
		return false
	}
	if l.head = appendNumbers(appendTx(l.head[:0], kind, b), uint64(b.Stamp)); kind == recordCommit && b.time != 0 {
		l.head = appendNumbers(l.head, b.time)
	}
	b.Logged = l.append(nil)
	return true
}

// logEviction logs that the rows of a sheet have gone, up to one. Replaying the commits gives the same, except for a server that loads only
// some of the rows, and for the time at which expired rows free their memory. So it does without on a full disk, and leaves a new log empty.
func (s *Store) logEviction(key string, sheet int, last rows.Label, at rows.Time) {
	if l := s.log; l != nil && l.appended > 0 {
		l.head = appendNumbers(appendText(append(l.head[:0], recordEvicted), key), uint64(sheet), last.ID, last.Written, at)
		if s.reserveLog(len(l.head), true) == nil {
			l.append(nil)
		}
	}
}

// logNote logs a record that belongs to no transaction, and reports whether the disk had room.
func (s *Store) logNote(kind byte, numbers ...uint64) bool {
	l := s.log
	if l == nil {
		return true
	}
	l.head = appendNumbers(append(l.head[:0], kind), numbers...)
	if s.reserveLog(len(l.head), true) != nil {
		return false
	}
	l.append(nil)
	l.Sync()
	return true
}

// commitHost is the store as its transactions see it.
type commitHost struct{ store *Store }

func (h commitHost) Inquire(server int, id wire.TxID) {
	h.ask(server, wire.Order{Step: wire.StepInquire, Tx: id}, func(o wire.Outcome) { h.store.Commits.Inquired(server, id, o.Stamp) })
}

func (h commitHost) Survey(server int) {
	h.ask(server, wire.Order{Step: wire.StepDoubts}, func(o wire.Outcome) { h.store.Commits.Surveyed(time.Now(), server, o.Clients) })
}

func (h commitHost) ask(server int, order wire.Order, answered func(wire.Outcome)) {
	s := h.store
	s.host.Ask(s.life, server, order, func(o wire.Outcome) {
		if !s.freedAll {
			answered(o)
			s.host.Reschedule()
		}
	})
}

// Note does without the record on a full disk. After a restart, that client is then told that it cannot know what became of its writes.
func (h commitHost) Note(client, session uint64) { h.store.logNote(recordSession, client, session) }
