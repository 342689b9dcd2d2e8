package verbs

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	constantLine = regexp.MustCompile(`^\tPN_(\w+) = .*,$`)
	structLine   = regexp.MustCompile(`^struct pn_(\w+) \{( // prefix)?$`)
	fieldLine    = regexp.MustCompile(`^\t.*?(?:\(\*(\w+)\)\(.*\)|(\w+)(?:\[\d+\])?);(?: // as (\S+))?$`)
)

// assertions turns each declaration of header into C that compiles only if the
// library's header agrees with it.
func assertions(t *testing.T, header string) string {
	var c strings.Builder
	c.WriteString("#include <infiniband/verbs.h>\n" + header)
	same := func(what, ours, theirs string) {
		fmt.Fprintf(&c, "_Static_assert((long)(%s) == (long)(%s), \"%s\");\n", ours, theirs, what)
	}
	var name string
	for line := range strings.SplitSeq(header, "\n") {
		if m := constantLine.FindStringSubmatch(line); m != nil {
			same("value of "+m[1], "PN_"+m[1], m[1])
		} else if m := structLine.FindStringSubmatch(line); m != nil {
			if name = m[1]; m[2] == "" {
				same("size of "+name, "sizeof(struct pn_"+name+")", "sizeof(struct "+name+")")
				same("alignment of "+name, "_Alignof(struct pn_"+name+")", "_Alignof(struct "+name+")")
			}
		} else if m := fieldLine.FindStringSubmatch(line); m != nil {
			ours, theirs := m[1]+m[2], m[3]
			if strings.HasPrefix(ours, "skip_") {
				continue
			}
			if theirs == "" {
				theirs = ours
			}
			for what, of := range map[string]string{"offset": "offsetof(struct %s, %s)", "size": "sizeof(((struct %s *)0)->%s)"} {
				same(what+" of "+name+"."+ours, fmt.Sprintf(of, "pn_"+name, ours), fmt.Sprintf(of, name, theirs))
			}
		} else {
			require.Regexp(t, `^($|//|#|enum \{$|\};$)`, line, "a line of abi.h that this test cannot check")
		}
	}
	return c.String()
}

func compile(source string) (string, error) {
	cc := exec.Command("cc", "-fsyntax-only", "-x", "c", "-")
	cc.Stdin = strings.NewReader(source)
	out, err := cc.CombinedOutput()
	return string(out), err
}

func TestABIMatchesTheRealHeader(t *testing.T) {
	if out, err := compile("#include <infiniband/verbs.h>"); err != nil {
		t.Skipf("it needs a C compiler and libibverbs-dev: %v\n%s", err, out)
	}
	header, err := os.ReadFile("abi.h")
	require.NoError(t, err)
	out, err := compile(assertions(t, string(header)))
	require.NoError(t, err, out)

	// The check must be able to fail.
	wrong := strings.NewReplacer("PN_IBV_WR_RDMA_READ = 4", "PN_IBV_WR_RDMA_READ = 5", "skip_memory[11]", "skip_memory[10]").Replace(string(header))
	out, err = compile(assertions(t, wrong))
	require.Error(t, err)
	for _, complaint := range []string{"value of IBV_WR_RDMA_READ", "size of ibv_context_ops", "offset of ibv_context_ops.poll_cq"} {
		assert.Contains(t, out, complaint)
	}
}
