package handshake

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"net/netip"
	"strings"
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

func TestWhichAddressesArePublic(t *testing.T) {
	for public, list := range map[bool]string{
		false: "127.0.0.2 ::1 10.0.0.1 172.16.0.1 172.31.255.1 192.168.0.1 100.64.0.1 100.127.255.1 169.254.0.1 fe80::1%eth0 fc00::1 fd00::1",
		true:  "203.0.113.1 172.32.0.1 100.63.255.1 100.128.0.1 2001:db8::1 64:ff9b::a00:1",
	} {
		for text := range strings.FieldsSeq(list) {
			require.Equal(t, public, isPublic(netip.MustParseAddr(text)), text)
		}
	}
}
