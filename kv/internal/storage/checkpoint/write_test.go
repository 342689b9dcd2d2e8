package checkpoint

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A server that stops tries again if the cause is a lack of descriptors.
func TestAManifestThatCannotBeReadIsNamedAndItsShardIsKept(t *testing.T) {
	d := &Dir{path: t.TempDir(), servers: 1}
	shard := filepath.Join(d.folder(1), shardName(0, 1)+".json")
	require.NoError(t, os.MkdirAll(filepath.Join(d.folder(1), manifestName), 0o777))
	require.NoError(t, os.WriteFile(shard, nil, 0o666))
	_, _, err := d.Write(wire.CheckpointID{Version: 1}, nil, nil)
	require.ErrorContains(t, err, syscall.EISDIR.Error())
	d.Drop(1)
	require.FileExists(t, shard)
}
