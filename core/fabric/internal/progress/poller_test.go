package progress

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestSleepSeesASignalFromJustBeforeIt(t *testing.T) {
	p, err := newPoller()
	require.NoError(t, err)
	defer p.close()
	event, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	require.NoError(t, err)
	defer unix.Close(event)
	require.NoError(t, p.Add(event, unix.EPOLLIN))

	for i := range 10 {
		_, err := unix.Write(event, []byte{1, 0, 0, 0, 0, 0, 0, 0})
		require.NoError(t, err)
		p.prepare()
		rescue := time.AfterFunc(10*time.Second, p.interrupt)
		p.sleep()
		require.True(t, rescue.Stop(), "sleep %d missed the signal", i)
		require.Len(t, p.Ready(), 1)
	}
}
