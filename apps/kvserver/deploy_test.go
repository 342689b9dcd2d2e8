//go:build deploy

package main

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func deployed(t *testing.T, name string) string {
	text, err := os.ReadFile("../../deploy/" + name)
	require.NoError(t, err)
	return string(text)
}

// The unit is verified by systemd, and its command is run with what systemd would put in it.
func TestDeployTheUnit(t *testing.T) {
	j, unit := local.newJob(t), deployed(t, "kvserver.service")
	unit = strings.ReplaceAll(unit, "/usr/local/bin", binDir)
	for name, text := range map[string]string{"kvserver.service": unit, "token": "secret", "kvserver.toml": deployed(t, "kvserver.toml")} {
		require.NoError(t, os.WriteFile(j.path(name), []byte(text), 0o644))
	}
	verify := j.program("systemd-analyze", "verify", "--man=no", "--recursive-errors=no", j.path("kvserver.service")).launch()
	assert.Empty(t, verify.succeeds()+verify.stderr.String())
	for _, line := range []string{"Type=notify", "LimitMEMLOCK=infinity", "LoadCredential=token:"} {
		assert.Contains(t, unit, "\n"+line)
	}
	// The systemd here may be newer than Ubuntu 22.04's, 249, which lacks these specifiers.
	assert.NotRegexp(t, `%[dDqyY]`, unit)

	_, command, _ := strings.Cut(unit, "\nExecStart="+filepath.Join(binDir, "kvserver"))
	command, _, _ = strings.Cut(command, "\n")
	server := j.start("%s --listen %s:0 --metrics %[2]s:0", strings.NewReplacer("%S", j.dir, "${CREDENTIALS_DIRECTORY}", j.dir, "/etc/pinion", j.dir).Replace(command), j.host)
	j.meetAt(server.addr())
	j.start("status").fails("token")
	assert.Contains(t, j.start("checkpoint --token-file token").succeeds(), "checkpoint 1")
	server.signal(syscall.SIGTERM)
	server.succeeds()
	assert.DirExists(t, j.path("pinion/checkpoint-00000001"))
}

// tools/validate reads the files with Kubernetes's and BuildKit's own code, and prints each container's arguments.
func TestDeployTheManifests(t *testing.T) {
	j := local.newJob(t)
	folder, err := filepath.Abs("../../deploy")
	require.NoError(t, err)
	commands := j.program("validate", folder+"/Containerfile", folder+"/kubernetes.yaml").launch().succeeds()
	require.Equal(t, 2, strings.Count(commands, "\n"), commands)
	for command := range strings.Lines(commands) {
		j.start("%s --help", command).succeeds()
	}

	for name, breaks := range map[string][2]string{"Containerfile": {"EXPOSE", "EXPOSED"}, "kubernetes.yaml": {"readinessProbe", "readyProbe"}} {
		require.NoError(t, os.WriteFile(j.path(name), bytes.Replace([]byte(deployed(t, name)), []byte(breaks[0]), []byte(breaks[1]), 1), 0o600))
		files := []string{folder + "/Containerfile", folder + "/kubernetes.yaml"}
		files[slices.Index(files, folder+"/"+name)] = j.path(name)
		broken := j.program("validate", files...).launch()
		assert.NotZero(t, broken.wait())
		assert.Contains(t, broken.stderr.String(), breaks[1])
	}
}

// A name with no host is looked for in a public registry, where anyone may have taken it.
func TestDeployNoImageIsPulledByMistake(t *testing.T) {
	manifests, recipe := deployed(t, "kubernetes.yaml"), deployed(t, "Containerfile")
	const image = "localhost/pinion:local"
	assert.Len(t, regexp.MustCompile(`(?m)^ +image:`).FindAllString(manifests, -1), 3)
	assert.Len(t, regexp.MustCompile(`image: `+image+`\n +imagePullPolicy: Never\n`).FindAllString(manifests, -1), 3)
	assert.Regexp(t, `build .*-t `+image+` (?s:.*)run --pull never (?s:.*) `+image+` serve`, recipe)
	assert.NotRegexp(t, `(?m)^FROM [^/]*(\s|$)`, recipe)
}
