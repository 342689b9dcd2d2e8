package main

import (
	"log"
	"os"
	"path/filepath"
	"strconv"
	"testing"
)

const faultWorkerArgument = "be the fault test's worker"

// binDir holds the kvserver that the tests start.
var binDir = os.Getenv("PINION_TEST_BIN")

// TestMain lets the test binary be kvserver when it is called by that name, so that
// the tests need no compiler, and the race detector covers every process.
func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == "kvserver" {
		main()
	}
	if len(os.Args) == 2 && os.Args[1] == faultWorkerArgument {
		seed, _ := strconv.ParseUint(os.Getenv("SEED"), 10, 64)
		if err := runFaultWorker(seed); err != nil {
			log.Fatal(err)
		}
		return
	}
	if len(os.Args) == 5 && os.Args[1] == clientArgument {
		if err := runClient(os.Args[2], os.Args[3], os.Args[4]); err != nil {
			log.Fatal(err)
		}
		return
	}
	if len(os.Args) == 3 && os.Args[1] == rankArgument {
		if err := runRank(os.Args[2]); err != nil {
			log.Fatal(err)
		}
		return
	}
	if len(os.Args) == 3 && os.Args[1] == versionsArgument {
		log.Fatal(runVersions(os.Args[2]))
	}
	if binDir != "" {
		m.Run()
		return
	}
	self, err := os.Executable()
	if err == nil {
		binDir, err = os.MkdirTemp("", "kvserver-test")
	}
	if err == nil {
		err = os.Symlink(self, filepath.Join(binDir, "kvserver"))
	}
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(binDir) }()
	m.Run()
}
