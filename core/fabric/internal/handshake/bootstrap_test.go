package handshake

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

// A silent link takes everything, and gives nothing.
type silent struct{ core.Link }

func (silent) Read([]byte) (int, error)          { return 0, nil }
func (silent) Write(parts [][]byte) (int, error) { return len(parts[0]), nil }

func TestATrialEndsWithItsPeer(t *testing.T) {
	near, far, err := socketPair()
	require.NoError(t, err)
	defer func() { require.NoError(t, near.Close()) }()
	require.NoError(t, far.Close())
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	require.ErrorIs(t, trial(ctx, &bootstrap{conn: near}, silent{}), io.EOF)
}

func FuzzMessage(f *testing.F) {
	text, err := json.Marshal(message{Step: stepIntro, Providers: []string{"shm"}, Nonce: []byte{1}})
	require.NoError(f, err)
	f.Add(append(binary.LittleEndian.AppendUint32(nil, uint32(len(text))), text...))
	f.Fuzz(func(t *testing.T, b []byte) {
		r := bytes.NewReader(b)
		if _, err := readMessage(r); err == nil {
			require.Equal(t, len(b)-4-int(binary.LittleEndian.Uint32(b)), r.Len(), "a link may take the socket over, so nothing is read ahead")
		}
	})
}
