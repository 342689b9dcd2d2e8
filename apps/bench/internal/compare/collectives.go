package compare

import (
	"context"
	"embed"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Each of these takes BYTES and COUNT, checks a sum, and prints the mean and the median in µs.
//
//go:embed programs/allreduce.c programs/allreduce.py
var programs embed.FS

func (m *machine) unpack(name string) (string, error) {
	text, err := programs.ReadFile("programs/" + name)
	if err != nil {
		return "", err
	}
	path := filepath.Join(m.dir, name)
	return path, os.WriteFile(path, text, 0o600)
}

var openMPI = peer{
	name:    "openmpi",
	install: `run "apt install openmpi-bin libopenmpi-dev"`,
	entries: func(ctx context.Context, m *machine, w Work) (entries []entry, err error) {
		ways := map[string][]string{
			"shm":     {"pml ob1 btl self,vader", "pml ob1 btl self,vader btl_vader_single_copy_mechanism none"},
			"tcp":     {"pml ob1 btl self,tcp btl_tcp_if_include lo"},
			"ibverbs": {"pml ucx"},
		}[w.Provider]
		if !w.sums() || len(ways) == 0 {
			return nil, nil
		}
		program, err := m.once("allreduce", func() (string, error) { return m.buildAllreduce(ctx) })
		if err != nil {
			return nil, err
		}
		for _, way := range ways {
			// 0 is Open MPI's own choice, 4 a ring, and 5 a ring in segments.
			for _, algorithm := range []string{"0", "4", "5"} {
				for _, place := range []string{"in-place", "apart"} {
					entries = append(entries, m.mpiEntry(w, program, way, algorithm, place))
				}
			}
		}
		return entries, nil
	},
}

func (m *machine) buildAllreduce(ctx context.Context) (string, error) {
	compilers := m.installed("mpicc")
	if len(compilers) == 0 || len(m.installed("mpirun")) == 0 {
		return "", errAbsent
	}
	source, err := m.unpack("allreduce.c")
	if err != nil {
		return "", err
	}
	program := strings.TrimSuffix(source, ".c")
	if _, err = m.run(ctx, m.cores[:], nil, compilers[0], "-O2", "-o", program, source); err != nil {
		return "", fmt.Errorf("%w whole (%w)", errAbsent, err)
	}
	return program, nil
}

func (m *machine) mpiEntry(w Work, program, way, algorithm, place string) entry {
	env := []string{
		"OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", "UCX_TLS=rc",
		"OMPI_MCA_coll_tuned_use_dynamic_rules=1", "OMPI_MCA_coll_tuned_allreduce_algorithm=" + algorithm, "OMPI_MCA_oob_tcp_if_include=lo",
	}
	for pair := range slices.Chunk(strings.Fields(way), 2) {
		env = append(env, "OMPI_MCA_"+pair[0]+"="+pair[1])
	}
	return entry{fmt.Sprintf("%s, algorithm %s, %s", place, algorithm, way), func(ctx context.Context, count int) (figure, error) {
		out, err := m.run(ctx, m.cores[:], env, m.installed("mpirun")[0], "-n", "2", "--host", "localhost:2", "--bind-to", "none",
			program, fmt.Sprint(w.Bytes), fmt.Sprint(count), place, fmt.Sprint(m.cores[0]), fmt.Sprint(m.cores[1]))
		return reading(out, err, 0, 1)
	}}
}

// Gloo has only TCP, and is set beside shm as well, because it is what PyTorch uses on one host.
var gloo = peer{
	name:       "gloo",
	slowMicros: 2000,
	install:    `run "apt install python3-torch", or "micromamba create -p DIR -c conda-forge pytorch-cpu" and give --prefix DIR`,
	entries: func(ctx context.Context, m *machine, w Work) ([]entry, error) {
		if !w.sums() || w.Provider == "ibverbs" {
			return nil, nil
		}
		python, err := m.once("torch", func() (string, error) {
			for _, python := range m.installed("python3") {
				if _, err := m.run(ctx, m.cores[:], nil, python, "-I", "-c", "import torch.distributed as d; assert d.is_gloo_available()"); err == nil {
					return python, nil
				}
			}
			return "", errAbsent
		})
		if err != nil {
			return nil, err
		}
		script, err := m.unpack("allreduce.py")
		return []entry{{"in-place", func(ctx context.Context, count int) (figure, error) {
			env := []string{"GLOO_SOCKET_IFNAME=lo", "THP_MEM_ALLOC_ENABLE=1", "OMP_NUM_THREADS=1"}
			out, err := m.run(ctx, m.cores[:], env, python, "-I", script, fmt.Sprint(w.Bytes), fmt.Sprint(count))
			return reading(out, err, 0, 1)
		}}}, err
	},
}
