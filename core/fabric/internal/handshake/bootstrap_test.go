package handshake

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"
)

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
