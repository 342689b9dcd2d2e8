// Command asmgen writes the vector kernels of package reduce, and the Go code that
// calls them, into the current folder. Run it with "go generate".
//
// Every kernel is three loops with one body: over several vectors, over one
// vector, and over one element in a vector's lowest lane. They differ only in how
// they load and store, so an element gets the same bits from each, NaNs included.
// On x86 a sum also has a loop that prefetches, and one for two inputs.
// A mean clears the processor's overflow flag first, and returns the flags at its end.
package main

import (
	"fmt"
	"go/format"
	"log"
	"os"
	"strings"
)

// accumulators is how many registers the widest loop of a sum adds into. That
// hides the latency of an add, and leaves AVX2 room for its constants.
const accumulators = 8

// An element is a type that has kernels. Its name is its constant in package dtype.
type element struct {
	name  string
	bytes int
	float bool
}

var (
	f32  = element{"Float32", 4, true}
	f64  = element{"Float64", 8, true}
	f16  = element{"Float16", 2, true}
	bf16 = element{"BFloat16", 2, true}
	i32  = element{"Int32", 4, false}
	i64  = element{"Int64", 8, false}
	u8   = element{"Uint8", 1, false} // for the bitwise operators, on any integers
)

// An operator combines two elements. Only the kernels of a sum scale their result.
type operator string

const (
	sum     operator = "sum"
	product operator = "product"
	minimum operator = "min"
	maximum operator = "max"
	and     operator = "and"
	or      operator = "or"
	xor     operator = "xor"
)

// unroll is how many accumulators the widest loop has. The rarer operators trade a little speed for half the code.
func (o operator) unroll() int {
	if o == sum {
		return accumulators
	}
	return accumulators / 2
}

// An isa writes the bodies of the kernels for one instruction set.
type isa interface {
	// name ends the names of its functions. In lower case it is a kernel in package reduce.
	name() string

	fold(o operator, e element)
	accumulate(e element)
	widen(e element)
}

// An operation is a family of kernels.
type operation struct {
	name     string
	elements []element
	body     func(isa, element)

	params, args       string // of the Go method that chooses a kernel
	asmParams, asmArgs string
	frame              int    // the bytes of asmParams and the result
	overflows          bool   // the result says whether a sum for a mean has overflowed
	op                 string // its constant in package reduce, if foldBlock chooses among its kernels
}

var operations = []operation{{
	name: "sum", elements: []element{f32, f64, f16, bf16, i32, i64}, body: func(set isa, e element) { set.fold(sum, e) },
	params: "dst []byte, srcs [][]byte, from, to, divisor int", args: "dst, srcs, from, to, divisor",
	asmParams: "dst []byte, srcs [][]byte, from, to int, by scale, prefetch bool",
	asmArgs:   "dst, srcs, from, to, scaleFor(t, divisor), worthPrefetching(dst, srcs)",
	frame:     92, overflows: true,
}, {
	name: "accumulate", elements: []element{f16, bf16}, body: isa.accumulate,
	params: "acc, dst, src []byte", args: "acc, dst, src",
	asmParams: "acc, dst, src []byte", asmArgs: "acc, dst, src",
	frame: 72,
}, {
	name: "widen", elements: []element{f16, bf16}, body: isa.widen,
	params: "acc, src []byte", args: "acc, src",
	asmParams: "acc, src []byte", asmArgs: "acc, src",
	frame: 48,
},
	folding(product, f32, f64, f16, bf16),
	folding(minimum, f32, f64, f16, bf16, i32, i64),
	folding(maximum, f32, f64, f16, bf16, i32, i64),
	folding(and, u8), folding(or, u8), folding(xor, u8),
}

// folding is the family of an operator other than the sum.
func folding(o operator, elements ...element) operation {
	const params, args = "dst []byte, srcs [][]byte, from, to int", "dst, srcs, from, to"
	return operation{
		name: string(o), elements: elements, body: func(set isa, e element) { set.fold(o, e) },
		params: params, args: args, asmParams: params, asmArgs: args, frame: 64,
		op: "Op" + strings.ToUpper(string(o[:1])) + string(o[1:]),
	}
}

// A step is one turn of a loop.
type step struct {
	label    string
	vectors  int
	bytes    int  // of each input
	single   bool // it handles one element
	prefetch bool
}

// steps lists the loops of a kernel that loads vector bytes of input at a time.
func steps(e element, vector, unroll int) []step {
	return []step{
		{label: "wide", vectors: unroll, bytes: unroll * vector},
		{label: "vector", vectors: 1, bytes: vector},
		{label: "element", vectors: 1, bytes: e.bytes, single: true},
	}
}

// A listing is source text.
type listing struct{ strings.Builder }

func (l *listing) line(format string, args ...any) { fmt.Fprintf(&l.Builder, format+"\n", args...) }

// op writes an instruction.
func (l *listing) op(format string, args ...any) { l.line("\t"+format, args...) }

// generate gives the content of each file by its name.
func generate() (map[string][]byte, error) {
	var amd64, arm64 listing
	files := map[string][]byte{}
	for _, arch := range []struct {
		name string
		asm  *listing
		isas []isa
	}{
		{"amd64", &amd64, []isa{x86{&amd64, true}, x86{&amd64, false}}},
		{"arm64", &arm64, []isa{neon{&arm64}}},
	} {
		const notice = "// Code generated by internal/asmgen. DO NOT EDIT.\n"
		var calls listing
		calls.line("%s\npackage reduce\n\nimport %q", notice, "github.com/pinion-ps/pinion/kv/dtype")
		arch.asm.line("%s\n#include %q\n#include %q", notice, "go_asm.h", "textflag.h")
		var folds listing
		for _, o := range operations {
			o.write(&calls, arch.asm, arch.isas)
			if o.op != "" {
				folds.line("case %s:\nk.%sBlock(t, %s)", o.op, o.name, o.args)
			}
		}
		calls.line("func (k kernel) foldBlock(op Op, t dtype.Type, dst []byte, srcs [][]byte, from, to int) {\nswitch op {\n%s}\n}", folds.String())
		source, err := format.Source([]byte(calls.String()))
		if err != nil {
			return nil, err
		}
		files["vector_"+arch.name+".go"] = source
		files["vector_"+arch.name+".s"] = []byte(arch.asm.String())
	}
	return files, nil
}

// write adds the kernels to asm, and their declarations and the choice among them to calls.
func (o operation) write(calls, asm *listing, isas []isa) {
	var declarations listing
	result, asmResult, call, asmCall := "", "", "%s(%s)", "%s(%s)"
	if o.overflows {
		result, asmResult, call, asmCall = "(overflowed bool)", " (flags uint32)", "%s(%s)\nreturn false", "return %s(%s)>>overflowBit&1 != 0"
	}
	calls.line("\nfunc (k kernel) %sBlock(t dtype.Type, %s) %s {\nswitch {", o.name, o.params, result)
	for _, set := range isas {
		for _, e := range o.elements {
			function := o.name + e.name + set.name()
			calls.line("case k == %s && t == dtype.%s:\n"+asmCall, strings.ToLower(set.name()), e.name, function, o.asmArgs)
			declarations.line("\n//go:noescape\nfunc %s(%s)%s", function, o.asmParams, asmResult)
			asm.line("\n// func %s(%s)%s\nTEXT ·%[1]s(SB), NOSPLIT, $0-%[4]d", function, o.asmParams, asmResult, o.frame)
			o.body(set, e)
		}
	}
	plain, args := o.name+"Plain", "t, "+o.args
	if o.op != "" {
		plain, args = "foldPlain", o.op+", "+args
	}
	calls.line("default:\n"+call+"\n}\n}\n%s", plain, args, declarations.String())
}

func main() {
	files, err := generate()
	if err != nil {
		log.Fatal(err)
	}
	for name, content := range files {
		if err := os.WriteFile(name, content, 0o666); err != nil {
			log.Fatal(err)
		}
	}
}
