//go:build standin

package cuda

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// checks compile only if each constant has the real value, and each function the real number and widths of arguments.
const checks = `
#define SAME(name, value) _Static_assert((long)name == value, "value of " #name);
PN_CU_CONSTANTS(SAME)
#define FITS(name, ...) void *check_##name = (int (*)(__VA_ARGS__))name;
PN_CU_REQUIRED(FITS)
PN_CU_OPTIONAL(FITS)
_Static_assert(sizeof(pn_cu_ipc_handle) == sizeof(struct ours), "size of a handle");
`

func compile(t *testing.T, header string) (string, error) {
	include, _ := filepath.Glob(os.Getenv("PINION_TEST_CUDA") + "/targets/*/include")
	require.NotEmpty(t, include, "run this test with \"make test-gpu\"")
	// The compiler takes any pointer for any other, and an enum for an int only if their signs agree.
	header = strings.NewReplacer(
		"typedef uintptr_t pn_cu_handle", "typedef void *pn_cu_handle", "typedef struct {", "struct ours {",
		"} pn_cu_ipc_handle;", "};\ntypedef CUipcMemHandle pn_cu_ipc_handle;", " int,", " unsigned,", " int)", " unsigned)",
	).Replace(header)
	cc := exec.Command("cc", "-fsyntax-only", "-Werror=cast-function-type", "-I", include[0], "-x", "c", "-")
	cc.Stdin = strings.NewReader("#include <cuda.h>\n" + header + checks)
	out, err := cc.CombinedOutput()
	return string(out), err
}

func TestGPUABIMatchesTheRealHeader(t *testing.T) {
	header, err := os.ReadFile("abi.h")
	require.NoError(t, err)
	out, err := compile(t, string(header))
	require.NoError(t, err, out)

	// The check must be able to fail.
	out, err = compile(t, strings.NewReplacer("NOT_READY, 600", "NOT_READY, 601", "cuMemFree_v2, pn_cu_address", "cuMemFree_v2, unsigned").Replace(string(header)))
	require.Error(t, err)
	assert.Contains(t, out, "value of CUDA_ERROR_NOT_READY")
	assert.Contains(t, out, "cast between incompatible function types")
}

func TestGPUKernelsAssemble(t *testing.T) {
	for _, architecture := range []string{"sm_75", "sm_90", "sm_100"} {
		out, err := exec.Command(os.Getenv("PINION_TEST_CUDA")+"/bin/ptxas", "-Werror", "-arch", architecture, "-o", os.DevNull, "../../flags.ptx").CombinedOutput()
		require.NoError(t, err, "%s", out)
	}
}
