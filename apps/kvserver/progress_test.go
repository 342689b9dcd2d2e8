package main

import (
	"fmt"
	"io"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func openTerminal(t *testing.T) (screen, terminal *os.File) {
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Skip("this machine has no pseudo-terminals: ", err)
	}
	t.Cleanup(func() { assert.NoError(t, screen.Close()) })
	require.NoError(t, unix.IoctlSetPointerInt(int(screen.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(int(screen.Fd()), unix.TIOCGPTN)
	require.NoError(t, err)
	terminal, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	return screen, terminal
}

func TestProgressBarOnlyOnATerminal(t *testing.T) {
	j := local.newJob(t).up(1, 1)
	j.sparse("in.npy", 32<<20)
	for _, command := range []string{"push in.npy", "pull -o out.npy", "pushpull in.npy -o out.npy"} {
		screen, terminal := openTerminal(t)
		p := j.prepare("%s --json", command)
		p.cmd.Stderr = terminal
		p.launch()
		require.NoError(t, terminal.Close())
		shown, _ := io.ReadAll(screen) // It ends in EIO when the process exits.
		assert.Regexp(t, `\d+% \|.*32 MiB`, string(shown))
		assert.NotContains(t, string(shown), "\n", "the bar must leave no line behind")
		assert.Regexp(t, `^\{.*\}\n$`, p.succeeds())

		p = j.start("%s", command)
		p.succeeds()
		assert.NotContains(t, p.stderr.String(), "\r")
	}
}
