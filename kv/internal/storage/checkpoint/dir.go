package checkpoint

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/core/socket"
	"github.com/pinion-ps/pinion/kv/internal/commit"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

const manifestName = "manifest.json"

// A Dir is a server's view of the data folder, which the other servers may share.
type Dir struct {
	path string
	keep int

	// These are set by Claim.
	rank, servers int
	lock          *os.File
}

// Open makes the folder if need be. So many whole checkpoints will be kept there.
func Open(path string, keep int) (*Dir, error) {
	path, err := filepath.Abs(path)
	if err == nil {
		err = os.MkdirAll(path, 0o700)
	}
	if err == nil {
		err = unix.Access(path, unix.W_OK|unix.R_OK|unix.X_OK)
	}
	if err != nil {
		return nil, core.Errorf(wire.ErrCheckpoint, "use %q for checkpoints: %w", path, err).Fix("give --data a folder that this user can write")
	}
	return &Dir{path: path, keep: keep}, nil
}

func (d *Dir) folder(version uint64) string {
	return filepath.Join(d.path, fmt.Sprintf("checkpoint-%08d", version))
}

func shardName(rank, servers int) string { return fmt.Sprintf("shard-%d-of-%d", rank, servers) }

// versions lists the folders, newest first.
func (d *Dir) versions() (versions []uint64, err error) {
	entries, err := os.ReadDir(d.path)
	for _, e := range entries {
		var version uint64
		if _, bad := fmt.Sscanf(e.Name(), "checkpoint-%d", &version); bad == nil && version > 0 && filepath.Base(d.folder(version)) == e.Name() {
			versions = append(versions, version)
		}
	}
	slices.Sort(versions)
	slices.Reverse(versions)
	return versions, err
}

// manifest returns nil for a checkpoint that has none.
func (d *Dir) manifest(version uint64) (*manifest, error) {
	path := filepath.Join(d.folder(version), manifestName)
	text, err := os.ReadFile(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	var m *manifest
	if err == nil {
		m, err = parseManifest(text)
	}
	if err == nil && m.Version != version {
		err = fmt.Errorf("it is that of version %d", m.Version)
	}
	if err != nil {
		return nil, unreadable(path, err)
	}
	return m, nil
}

// Latest finds the newest whole checkpoint, and the one shard of it that is here, if the others are not.
func (d *Dir) Latest(logger *slog.Logger) (latest wire.CheckpointID, own *wire.RankOf, err error) {
	versions, err := d.versions()
	for _, version := range versions {
		m, err := d.manifest(version)
		if err != nil {
			return latest, nil, err
		}
		if m == nil {
			logger.Warn("a checkpoint has no manifest, and is taken to be unfinished", "folder", d.folder(version))
			continue
		}
		var here []int
		for rank := range m.Shards {
			if _, err := os.Stat(filepath.Join(d.folder(version), shardName(rank, len(m.Shards))+".json")); err == nil {
				here = append(here, rank)
			}
		}
		if len(here) == 1 {
			own = &wire.RankOf{Rank: here[0], Count: len(m.Shards)}
		}
		return m.CheckpointID, own, nil
	}
	return latest, nil, err
}

func (d *Dir) own(extension string) string {
	return filepath.Join(d.path, fmt.Sprint("server-", d.rank, extension))
}

// Claim takes a rank's files for this process, until Close or its end.
func (d *Dir) Claim(ctx context.Context, rank, servers int) error {
	d.rank, d.servers = rank, servers
	f, err := os.OpenFile(d.own(".lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return core.Errorf(wire.ErrCheckpoint, "lock the files of server %d: %w", rank, err)
	}
	socket.CloseOnFork(f)
	// A server that was killed a moment ago may not have gone yet.
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	for pauses := (backoff.Backoff{Min: time.Millisecond, Max: 50 * time.Millisecond}); ; {
		if err = unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) || pauses.Sleep(ctx) != nil {
			break
		}
	}
	if errors.Is(err, unix.EWOULDBLOCK) {
		holder := make([]byte, 300)
		n, _ := f.Read(holder)
		err = core.Errorf(wire.ErrCheckpoint, "the files of server %d in %q are in use by another server, %q", rank, d.path, holder[:n]).
			Fix("stop that one, or give this job another --data")
	} else if err != nil {
		err = core.Errorf(wire.ErrCheckpoint, "lock %q: %w", f.Name(), err).Fix("give --data a file system with locks; for Lustre, mount it with flock")
	}
	if err != nil {
		return errors.Join(err, f.Close())
	}
	host, _ := os.Hostname()
	_ = f.Truncate(0) // These only inform, and a full disk must not stop a restart.
	_, _ = fmt.Fprint(f, "process ", os.Getpid(), " on ", host)
	d.lock = f
	return nil
}

// Close ends the claim.
func (d *Dir) Close() error {
	if d.lock == nil {
		return nil
	}
	return d.lock.Close()
}

// A Seal records that the servers changed nothing after a checkpoint.
type Seal struct {
	Origin     wire.Origin       `json:"origin"`
	Checkpoint wire.CheckpointID `json:"checkpoint"`
	Sessions   []commit.Session  `json:"sessions,omitempty"` // of the clients, which may live on
}

// Seal records that this server stops at a checkpoint.
func (d *Dir) Seal(s Seal) error { return writeWhole(d.own(".stopped"), seal(s)) }

// Sealed reports whether this server stopped at a checkpoint, and has not run since.
func (d *Dir) Sealed(at wire.CheckpointID) (s Seal, ok bool) {
	text, _ := os.ReadFile(d.own(".stopped")) // Without it, clients are told that they went back.
	ok = unseal(text, &s) == nil && s.Checkpoint == at && !slices.ContainsFunc(s.Sessions, func(s commit.Session) bool { return !validSession(s) })
	return s, ok
}

// Unseal comes before the first change.
func (d *Dir) Unseal() error {
	if err := os.Remove(d.own(".stopped")); errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return syncFolder(d.path)
}

// Commit makes a checkpoint whole. Servers who share the folder all write the same.
func (d *Dir) Commit(c wire.CheckpointID, at time.Time, digests [][]byte, log wire.Origin) error {
	m := manifest{CheckpointID: c, Time: at.UTC(), Log: log}
	for rank, sum := range digests {
		m.Shards = append(m.Shards, file{Name: shardName(rank, len(digests)) + ".json", SHA256: hex.EncodeToString(sum)})
	}
	return writeWhole(filepath.Join(d.folder(c.Version), manifestName), seal(m))
}

// Drop removes this server's files of a checkpoint that will not be whole. It leaves alone one that is.
func (d *Dir) Drop(version uint64) {
	if _, err := os.Stat(filepath.Join(d.folder(version), manifestName)); err == nil {
		return
	}
	entries, _ := os.ReadDir(d.folder(version))
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), shardName(d.rank, d.servers)+".") {
			_ = os.Remove(filepath.Join(d.folder(version), e.Name())) // What stays is pruned later.
		}
	}
}

// Prune removes what is older than a checkpoint that every server has committed, but for the whole ones to keep.
func (d *Dir) Prune(latest uint64) error {
	return errors.Join(d.prune(latest, d.keep), d.pruneLogs(latest))
}

// Free is the room on the disk.
func (d *Dir) Free() int64 { return journal.Free(d.path) }

// MakeRoom keeps only the latest checkpoint, if the disk is short of room for a log and another checkpoint of this size.
func (d *Dir) MakeRoom(latest uint64, size int64) error {
	if d.Free() > 2*size {
		return nil
	}
	return d.prune(latest, 1)
}

func (d *Dir) prune(latest uint64, keep int) error {
	versions, err := d.versions()
	kept := 0
	for _, version := range versions {
		path := filepath.Join(d.folder(version), manifestName)
		if _, missing := os.Stat(path); version > latest {
			continue
		} else if missing == nil && kept < keep {
			kept++
			continue
		}
		if failed := os.Remove(path); failed != nil && !errors.Is(failed, os.ErrNotExist) {
			err = errors.Join(err, failed)
		} else {
			err = errors.Join(err, os.RemoveAll(d.folder(version)))
		}
	}
	return err
}

// writeWhole leaves the old file or the new one, even if the power fails.
func writeWhole(path string, text []byte) error {
	temporary := path + "." + rand.Text() + ".tmp"
	f, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	_, err = f.Write(text)
	if err = errors.Join(err, f.Sync(), f.Close()); err == nil {
		err = os.Rename(temporary, path)
	}
	if err != nil {
		_ = os.Remove(temporary)
		return err
	}
	return syncFolder(filepath.Dir(path))
}

func syncFolder(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}
