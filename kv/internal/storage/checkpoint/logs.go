package checkpoint

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A log is a folder beside the checkpoints. It begins from one of them, and later ones name it. It is out of date
// once a later checkpoint does not: that was written after the number of servers, or the durability, had changed.

const (
	logName  = "server-%d-of-%d.log"
	logLabel = "log.json"
)

// A Log is one server's, as it was found on disk.
type Log struct {
	Origin wire.Origin       `json:"origin"`
	Base   wire.CheckpointID `json:"base"`

	Path string      `json:"-"`
	Of   wire.RankOf `json:"-"`
}

// LogPath is the folder of this server's log.
func (d *Dir) LogPath() string { return d.logPath(d.rank, d.servers) }

func (d *Dir) logPath(rank, servers int) string {
	return filepath.Join(d.path, fmt.Sprintf(logName, rank, servers))
}

// logs sorts the logs that have records into those that the latest checkpoint has outdated, and the others.
// One with no record counts as outdated only once a later checkpoint has been written.
func (d *Dir) logs(latest uint64) (current, outdated []Log, err error) {
	m, err := d.manifest(latest)
	if err != nil {
		return nil, nil, err
	}
	entries, err := os.ReadDir(d.path)
	for _, e := range entries {
		l := Log{Path: filepath.Join(d.path, e.Name())}
		if _, bad := fmt.Sscanf(e.Name(), logName, &l.Of.Rank, &l.Of.Count); bad != nil || d.logPath(l.Of.Rank, l.Of.Count) != l.Path {
			continue
		}
		used, errUsed := journal.Used(l.Path)
		switch errLabel := l.read(); {
		case errLabel == nil && m != nil && l.Base.Version < latest && (m.Log != l.Origin || len(m.Shards) != l.Of.Count):
			outdated = append(outdated, l)
		case errUsed != nil && !errors.Is(errUsed, os.ErrNotExist):
			err = errUsed
		case used && errLabel != nil && exists(l.Path): // Another server may have just removed it.
			err = errLabel
		case used && errLabel == nil:
			current = append(current, l)
		}
	}
	return current, outdated, err
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (l *Log) read() error {
	path := filepath.Join(l.Path, logLabel)
	text, err := os.ReadFile(path)
	if err == nil {
		err = unseal(text, l)
	}
	if err != nil {
		return core.Errorf(wire.ErrCheckpoint, "the log's file %q cannot be read: %w", path, err).Fix(restoreLog)
	}
	return nil
}

const restoreLog = "give each server the --data and --rank that it had, and for another number of servers the files of all; " +
	"or, to give up every write after the last checkpoint, move the folders server-*.log away on every server"

// FindLogs names the logs here that have records, and go on from the latest checkpoint. own is set if there is just one.
func (d *Dir) FindLogs(latest wire.CheckpointID) (id wire.LogID, own *wire.RankOf, err error) {
	current, _, err := d.logs(latest.Version)
	for _, l := range current {
		id = wire.LogID{Origin: l.Origin, Servers: l.Of.Count}
		if l.Origin != current[0].Origin {
			return id, nil, core.Errorf(wire.ErrCheckpoint, "the logs %q and %q belong to different jobs", current[0].Path, l.Path).Fix("move one of them away")
		}
	}
	if len(current) == 1 {
		own = &current[0].Of
	}
	return id, own, err
}

// OpenLog returns one server's log, and the segment from which it goes on from that server's shard.
func (d *Dir) OpenLog(id wire.LogID, rank int, x *Shard) (l Log, from uint64, err error) {
	l = Log{Path: d.logPath(rank, id.Servers)}
	switch err = l.read(); {
	case err != nil:
	case l.Origin != id.Origin:
		err = core.Errorf(wire.ErrCheckpoint, "the log %q belongs to another job than the other servers' logs", l.Path).Fix(restoreLog)
	case l.Base == x.CheckpointID:
		from = 1
	case x.Log.Origin == l.Origin:
		from = x.Log.Segment
	default:
		err = core.Errorf(wire.ErrCheckpoint, "the log %q goes on from checkpoint %d, which is missing", l.Path, l.Base.Version).Fix(restoreLog)
	}
	if err == nil && !exists(filepath.Join(l.Path, fmt.Sprintf("%08d.log", from))) {
		err = core.Errorf(wire.ErrCheckpoint, "the log %q does not reach back to checkpoint %d: a later checkpoint, or segment %d, is missing", l.Path, x.Version, from).Fix(restoreLog)
	}
	return l, from, err
}

// StartLog removes this server's log, if it has one, and has open make the first segment of another.
func (d *Dir) StartLog(origin wire.Origin, base wire.CheckpointID, open func(path string) error) error {
	path := d.LogPath()
	err := removeLog(path)
	if err == nil {
		err = open(path)
	}
	if err == nil {
		err = writeWhole(filepath.Join(path, logLabel), seal(Log{Origin: origin, Base: base}))
	}
	return err
}

// removeLog renames it first, so that no part of it is left to be taken for a log.
func removeLog(path string) error {
	old := path + ".old"
	_ = os.RemoveAll(old) // If it is still there, the renaming fails.
	if err := os.Rename(path, old); err != nil && exists(path) {
		return err
	}
	return os.RemoveAll(old)
}

func (d *Dir) pruneLogs(latest uint64) error {
	_, outdated, err := d.logs(latest)
	for _, l := range outdated {
		if l.Of.Rank%d.servers == d.rank {
			err = errors.Join(err, removeLog(l.Path))
		}
	}
	return err
}
