package sim

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// Run plays a scenario once for each seed from 1 to schedules, and fails the test at the first that fails.
func Run(t *testing.T, schedules uint64, scenario func(*World)) {
	t.Helper()
	first, last := uint64(1), number(t, "SIM_SCHEDULES", schedules)
	replay := number(t, "SIM_SEED", 0)
	if replay != 0 {
		first, last = replay, replay
	}
	for seed := first; seed <= last; seed++ {
		w := NewWorld(seed, nil)
		if replay != 0 {
			w.trace = t.Output()
		}
		scenario(w)
		if w.failure != nil {
			t.Fatalf("seed %d failed %v\nreplay it with: SIM_SEED=%d go test -run '^%s$'", seed, w.failure, seed, t.Name())
		}
	}
}

func number(t *testing.T, variable string, unset uint64) uint64 {
	text := os.Getenv(variable)
	if text == "" {
		return unset
	}
	n, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		t.Fatalf("%s: %v", variable, err)
	}
	return n
}

var failedSeed = regexp.MustCompile(`seed (\d+) failed .*`)

// Plant shows that a simulation finds a bug. It builds the current package's tests with right
// replaced by wrong in a file of production code, which stays as it is on disk. The named test
// must then fail on some seed, and that seed alone must give the same failure.
func Plant(t *testing.T, test, file, right, wrong string) {
	t.Helper()
	path, errPath := filepath.Abs(file)
	source, errRead := os.ReadFile(file)
	if n := strings.Count(string(source), right); n != 1 {
		t.Fatalf("%s has %q %d times, not once: %v", file, right, n, errRead)
	}
	dir := t.TempDir()
	mutant, overlay, binary := filepath.Join(dir, "mutant.go"), filepath.Join(dir, "overlay.json"), filepath.Join(dir, "mutant.test")
	mapping, errJSON := json.Marshal(map[string]map[string]string{"Replace": {path: mutant}})
	if err := errors.Join(errPath, errJSON, os.WriteFile(overlay, mapping, 0o600),
		os.WriteFile(mutant, []byte(strings.Replace(string(source), right, wrong, 1)), 0o600)); err != nil {
		t.Fatal(err)
	}
	if out, err := exec.CommandContext(t.Context(), "go", "test", "-c", "-vet=off", "-overlay", overlay, "-o", binary).CombinedOutput(); err != nil {
		t.Fatalf("the planted bug does not build: %v\n%s", err, out)
	}
	failure := func(seed string) []string {
		cmd := exec.CommandContext(t.Context(), binary, "-test.run", "^"+test+"$")
		cmd.Env = append(os.Environ(), "SIM_SCHEDULES=", "SIM_SEED="+seed)
		out, err := cmd.CombinedOutput()
		found := failedSeed.FindStringSubmatch(string(out))
		if found == nil {
			t.Fatalf("%s with SIM_SEED=%q did not find the planted bug: %v\n%s", test, seed, err, out)
		}
		return found
	}
	found := failure("")
	if again := failure(found[1]); again[0] != found[0] {
		t.Fatalf("the replay differs:\n%s\n%s", found[0], again[0])
	}
	t.Log(found[0])
}
