package main

import (
	"fmt"
	"strings"
)

// x86 writes AVX-512 (F, BW and VL), or AVX2 with F16C.
//
// AX is the offset in the inputs, DX its end, and R11 its value after this step.
// Of two NaNs, an add keeps its first source, which is always the accumulator.
type x86 struct {
	*listing
	avx512 bool
}

const (
	// streamBytes is the longest step of the loop that prefetches. Short steps cost
	// more instructions, but spread the requests evenly over the inputs.
	streamBytes = 256

	// prefetchDistance covers the latency of memory. A longer one gains nothing, and
	// holds more of the cache for each input.
	prefetchDistance = 2048

	// pairVectors is the step of the loop for two inputs. From 2 to 8 it makes no difference.
	pairVectors = 4
)

// Vector registers, after the accumulators.
const (
	xTemp = accumulators + iota
	xTemp2
	xFactor
	xHighHalf // 0xffff0000 in each lane
	xOne
	xBelowHalf // 0x7fff in each lane

	xSpare = xFactor // in the kernels that do not scale
)

func (x x86) name() string {
	if x.avx512 {
		return "AVX512"
	}
	return "AVX2"
}

func (x x86) pick(avx512, avx2 string) string {
	if x.avx512 {
		return avx512
	}
	return avx2
}

func (x x86) vector() int {
	if x.avx512 {
		return 64
	}
	return 32
}

// reg names a whole register, and half names its lower half.
func (x x86) reg(n int) string  { return fmt.Sprint(x.pick("Z", "Y"), n) }
func (x x86) half(n int) string { return fmt.Sprint(x.pick("Y", "X"), n) }

// bitwise names the instruction of and, or or xor.
func (x x86) bitwise(o operator) string { return "VP" + strings.ToUpper(string(o)) + x.pick("D", "") }

// loops writes a kernel's loops, the instructions that end it, and its return.
func (x x86) loops(steps []step, body func(step), end ...string) {
	for _, s := range steps {
		x.loop(s, body)
	}
	for _, instruction := range end {
		x.op("%s", instruction)
	}
	x.op("VZEROUPPER")
	x.op("RET")
}

func (x x86) loop(s step, body func(step)) {
	x.op("JMP %sTest", s.label)
	x.op("PCALIGN $32")
	x.line("%s:", s.label)
	body(s)
	x.op("MOVQ R11, AX")
	x.line("%sTest:", s.label)
	x.op("LEAQ %d(AX), R11", s.bytes)
	x.op("CMPQ R11, DX")
	x.op("JLE %s", s.label)
}

// operand names vector i at base, for an instruction that reads memory or a register.
// A single element is first loaded into the temporary, which view names.
func (x x86) operand(s step, base string, i int, view func(int) string) string {
	if !s.single {
		return fmt.Sprintf("%d(%s)", i*s.bytes/s.vectors, base)
	}
	if s.bytes <= 2 {
		x.op("%s (%s), CX", map[int]string{1: "MOVBLZX", 2: "MOVWLZX"}[s.bytes], base)
		x.op("VMOVD CX, X%d", xTemp)
	} else {
		x.op("%s (%s), X%d", map[int]string{4: "VMOVD", 8: "VMOVQ"}[s.bytes], base, xTemp)
	}
	return view(xTemp)
}

// store writes register n, which view names, as vector i at base.
func (x x86) store(s step, base string, i, n int, view func(int) string) {
	if s.single {
		x.op("%s X%d, (%s)", map[int]string{1: "VPEXTRB $0,", 2: "VPEXTRW $0,", 4: "VMOVD", 8: "VMOVQ"}[s.bytes], n, base)
	} else {
		x.op("VMOVUPS %s, %d(%s)", view(n), i*s.bytes/s.vectors, base)
	}
}

func (x x86) broadcast(value uint32, n int) {
	x.op("MOVL $%#x, CX", value)
	x.op("VMOVD CX, X%d", n)
	x.op("VPBROADCASTD X%d, %s", n, x.reg(n))
}

// fold keeps dst in DI, the list of inputs from SI to BX, and by.mode in R8.
//
// A vector of bfloat16 is split into its even and odd elements, each in an
// accumulator of its own, which takes no shuffle.
func (x x86) fold(o operator, e element) {
	x.op("MOVQ dst_base+0(FP), DI")
	x.op("MOVQ srcs_base+24(FP), SI")
	x.op("MOVQ srcs_len+32(FP), BX")
	x.op("LEAQ (BX)(BX*2), BX")
	x.op("LEAQ (SI)(BX*8), BX")
	x.op("MOVQ from+48(FP), AX")
	x.op("MOVQ to+56(FP), DX")
	if o == sum {
		x.op("MOVL $0, flags+88(FP)")
	}
	var end []string
	scaled := o == sum && e.float
	if scaled {
		x.op("MOVQ by_mode+64(FP), R8")
		x.op("CMPQ R8, $const_keep")
		x.op("JEQ cleared")
		x.op("STMXCSR flags+88(FP)")
		x.op("BTRL $const_overflowBit, flags+88(FP)")
		x.op("JCC cleared")
		x.op("LDMXCSR flags+88(FP)")
		x.line("cleared:")
		end = []string{"CMPQ R8, $const_keep", "JEQ 2(PC)", "STMXCSR flags+88(FP)"}
		x.op("VBROADCASTSD by_factor+72(FP), %s", x.reg(xFactor))
	}
	vector, perVector := x.vector(), 1
	switch e {
	case f16:
		vector /= 2
	case bf16:
		perVector = 2
		x.broadcast(0xffff0000, xHighHalf)
		x.roundingConstants()
	}

	unroll := o.unroll() / perVector
	all := steps(e, vector, unroll)
	if o == sum {
		stream := step{label: "stream", vectors: min(unroll, streamBytes/vector), prefetch: true}
		stream.bytes = stream.vectors * vector
		all = append([]step{stream}, all...)
		x.op("CMPB prefetch+80(FP), $0")
		x.op("JNE streamTest")
		if e != f16 && e != bf16 {
			x.pair(e)
		}
		x.op("JMP wideTest")
	}
	x.loops(all, func(s step) {
		x.op("MOVQ (SI), R10")
		x.read(o, e, s, true)
		x.op("LEAQ 24(SI), R9")
		x.line("%sInput:", s.label)
		x.op("MOVQ (R9), R10")
		x.read(o, e, s, false)
		x.op("ADDQ $24, R9")
		x.op("CMPQ R9, BX")
		x.op("JNE %sInput", s.label)
		if scaled {
			x.scale(e, s.label, s.vectors*perVector)
		}
		x.op("LEAQ (DI)(AX*1), R10")
		x.prefetch(s)
		for i := range s.vectors {
			x.write(e, s, i)
		}
	}, end...)
}

// pair sums two inputs with their addresses in registers, and leaves the tail and any
// other sum to the next loops. In the first-level cache, walking the list costs a quarter.
func (x x86) pair(e element) {
	x.op("CMPQ srcs_len+32(FP), $2")
	x.op("JNE wideTest")
	if e.float {
		x.op("CMPQ R8, $const_keep")
		x.op("JNE wideTest")
	}
	x.op("MOVQ (SI), R9")
	x.op("MOVQ 24(SI), R10")
	s := step{label: "pair", vectors: pairVectors, bytes: pairVectors * x.vector()}
	x.loop(s, func(s step) {
		for i := range s.vectors {
			x.op("VMOVUPS %d(R9)(AX*1), %s", i*x.vector(), x.reg(i))
			x.combine(sum, e, fmt.Sprintf("%d(R10)(AX*1)", i*x.vector()), i)
			x.op("VMOVUPS %s, %d(DI)(AX*1)", x.reg(i), i*x.vector())
		}
	})
}

// combine sets accumulator n to itself o term, which is in memory or a temporary. 16-bit floats come as float32.
func (x x86) combine(o operator, e element, term string, n int) {
	acc, spare := x.reg(n), x.reg(xSpare)
	apply := func(instruction, second, first, to string) { x.op("%s %s, %s, %s", instruction, second, first, to) }
	stem := map[operator]string{sum: "ADD", product: "MUL", minimum: "MIN", maximum: "MAX"}[o]
	lanes := "PS"
	if e == f64 {
		lanes = "PD"
	}
	switch ordered := o == minimum || o == maximum; {
	case e == u8:
		apply(x.bitwise(o), term, acc, acc)
	case !ordered && e.float:
		apply("V"+stem+lanes, term, acc, acc)
	case !ordered:
		apply("VP"+stem+map[element]string{i32: "D", i64: "Q"}[e], term, acc, acc)
	case e == i32 || e == i64 && x.avx512:
		apply("VP"+stem+map[element]string{i32: "SD", i64: "SQ"}[e], term, acc, acc)
	case e == i64:
		if term = x.inRegister(term); o == minimum {
			apply("VPCMPGTQ", term, acc, spare)
		} else {
			apply("VPCMPGTQ", acc, term, spare)
		}
		x.op("VBLENDVPD %s, %s, %s, %[3]s", spare, term, acc)
	default:
		// Given a NaN or two zeros, the instruction returns its second source, so it runs both ways.
		// The union of the two results' bits is a NaN if either is, and −0 if either is.
		term = x.inRegister(term)
		apply("V"+stem+lanes, acc, term, spare)
		apply("V"+stem+lanes, term, acc, acc)
		if o == maximum {
			apply(x.bitwise(xor), acc, spare, spare)
		}
		apply(x.bitwise(or), spare, acc, acc)
		if o == maximum { // The bits that differ are −0 for unlike zeros, and −0 − −0 is +0.
			apply("VSUB"+lanes, spare, acc, acc)
		}
	}
}

// inRegister loads an operand into the temporary, if it is in memory.
func (x x86) inRegister(operand string) string {
	if !strings.HasSuffix(operand, ")") {
		return operand
	}
	x.op("VMOVUPS %s, %s", operand, x.reg(xTemp))
	return x.reg(xTemp)
}

// prefetch asks for the lines that a later step will need from R10. It stops at the
// second-level cache: on Zen 4, going on to the first is slower than no prefetch.
func (x x86) prefetch(s step) {
	for line := 0; s.prefetch && line < s.bytes; line += 64 {
		x.op("PREFETCHT1 %d(R10)", prefetchDistance+line)
	}
}

// read combines the input at R10 with the accumulators. The first input sets them, since
// a sum that started from +0 could not give -0.
func (x x86) read(o operator, e element, s step, first bool) {
	convert := func(instruction string, n, temp int) {
		if first {
			x.op("%s, %s", instruction, x.reg(n))
			return
		}
		x.op("%s, %s", instruction, x.reg(temp))
		x.combine(o, e, x.reg(temp), n)
	}
	x.op("ADDQ AX, R10")
	x.prefetch(s)
	for i := range s.vectors {
		switch {
		case e == f16:
			convert("VCVTPH2PS "+x.operand(s, "R10", i, x.half), i, xTemp)
		case e == bf16:
			x.inRegister(x.operand(s, "R10", i, x.reg))
			convert("VPSLLD $16, "+x.reg(xTemp), 2*i, xTemp2)
			convert(fmt.Sprintf("%s %s, %s", x.bitwise(and), x.reg(xHighHalf), x.reg(xTemp)), 2*i+1, xTemp)
		case first:
			x.op("VMOVUPS %s, %s", x.operand(s, "R10", i, x.reg), x.reg(i))
		default:
			x.combine(o, e, x.operand(s, "R10", i, x.reg), i)
		}
	}
}

// scale applies by to the first n accumulators.
func (x x86) scale(e element, label string, n int) {
	each := func(instruction string) {
		if e == f64 {
			instruction += "PD"
		} else {
			instruction += "PS"
		}
		for i := range n {
			x.op("%s %s, %s, %[3]s", instruction, x.reg(xFactor), x.reg(i))
		}
	}
	x.op("CMPQ R8, $const_multiply")
	x.op("JLT %sStore", label)
	x.op("JGT %sDivide", label)
	each("VMUL")
	x.op("JMP %sStore", label)
	x.line("%sDivide:", label)
	each("VDIV")
	x.line("%sStore:", label)
}

// write stores vector i of a result at R10.
func (x x86) write(e element, s step, i int) {
	switch e {
	case f16:
		x.op("VCVTPS2PH $0, %s, %s", x.reg(i), x.half(i))
		x.store(s, "R10", i, i, x.half)
	case bf16:
		// A NaN here has a bfloat16's payload or the default one. Its low half is
		// zero, so rounding leaves it a NaN.
		even, odd := x.reg(2*i), x.reg(2*i+1)
		for _, r := range []string{even, odd} {
			x.increment(r)
			x.op("VPADDD %s, %s, %[2]s", x.reg(xTemp), r)
		}
		x.op("VPSRLD $16, %s, %[1]s", even)
		if x.avx512 {
			x.op("VPTERNLOGD $0xf8, %s, %s, %s // even |= odd & high half", x.reg(xHighHalf), odd, even)
		} else {
			x.op("VPBLENDW $0xaa, %s, %s, %[2]s", odd, even)
		}
		x.store(s, "R10", i, 2*i, x.reg)
	default:
		x.store(s, "R10", i, i, x.reg)
	}
}

func (x x86) roundingConstants() {
	x.broadcast(1, xOne)
	x.broadcast(0x7fff, xBelowHalf)
}

// increment puts in the temporary what rounds the high halves of r to nearest even.
// VCVTNEPS2BF16 is of no use, because it flushes subnormals to zero.
func (x x86) increment(r string) {
	x.op("VPSRLD $16, %s, %s", r, x.reg(xTemp))
	x.op("%s %s, %s, %[3]s", x.bitwise(and), x.reg(xOne), x.reg(xTemp))
	x.op("VPADDD %s, %s, %[2]s", x.reg(xBelowHalf), x.reg(xTemp))
}

// widening writes the loops of a kernel with acc in DI and src in SI. body gets
// vector i of src as float32 in register 0, and the step and address R9 of acc.
func (x x86) widening(e element, body func(s, wide step, i int)) {
	x.op("XORL AX, AX")
	x.loops(steps(e, x.vector()/2, 4), func(s step) {
		wide := s
		wide.bytes *= 2
		x.op("LEAQ (SI)(AX*1), R10")
		x.op("LEAQ (DI)(AX*2), R9")
		for i := range s.vectors {
			if from := x.operand(s, "R10", i, x.half); e == f16 {
				x.op("VCVTPH2PS %s, %s", from, x.reg(0))
			} else {
				x.op("VPMOVZXWD %s, %s", from, x.reg(0))
				x.op("VPSLLD $16, %s, %[1]s", x.reg(0))
			}
			body(s, wide, i)
		}
	})
}

func (x x86) widen(e element) {
	x.op("MOVQ acc_base+0(FP), DI")
	x.op("MOVQ src_base+24(FP), SI")
	x.op("MOVQ src_len+32(FP), DX")
	x.widening(e, func(_, wide step, i int) { x.store(wide, "R9", i, 0, x.reg) })
}

// accumulate keeps dst in BX.
func (x x86) accumulate(e element) {
	x.op("MOVQ acc_base+0(FP), DI")
	x.op("MOVQ dst_base+24(FP), BX")
	x.op("MOVQ src_base+48(FP), SI")
	x.op("MOVQ src_len+56(FP), DX")
	if e == bf16 {
		x.roundingConstants()
	}
	x.widening(e, func(s, wide step, i int) {
		if i == 0 {
			x.op("LEAQ (BX)(AX*1), R8")
		}
		x.op("VMOVUPS %s, %s", x.operand(wide, "R9", i, x.reg), x.reg(1))
		x.op("VADDPS %s, %s, %[2]s", x.reg(0), x.reg(1))
		x.store(wide, "R9", i, 1, x.reg)
		if e == f16 {
			x.op("VCVTPS2PH $0, %s, %s", x.reg(1), x.half(1))
		} else {
			x.narrowBFloat16(1)
		}
		x.store(s, "R8", i, 1, x.half)
	})
}

// narrowBFloat16 rounds register n into its lower half. A NaN, which the add has
// made quiet, is cut short instead, since rounding could carry out of its payload.
func (x x86) narrowBFloat16(n int) {
	r, temp := x.reg(n), x.reg(xTemp)
	x.increment(r)
	if x.avx512 {
		x.op("VCMPPS $7, %s, %[1]s, K1 // ordered", r)
		x.op("VPADDD %s, %s, K1, %[2]s", temp, r)
		x.op("VPSRLD $16, %s, %[1]s", r)
		x.op("VPMOVDW %s, %s", r, x.half(n))
		return
	}
	x.op("VCMPPS $7, %s, %[1]s, %s // ordered", r, x.reg(xTemp2))
	x.op("VPAND %s, %s, %[2]s", x.reg(xTemp2), temp)
	x.op("VPADDD %s, %s, %[2]s", temp, r)
	x.op("VPSRLD $16, %s, %[1]s", r)
	x.op("VEXTRACTI128 $1, %s, X%d", r, xTemp)
	x.op("VPACKUSDW X%d, X%d, X%[2]d", xTemp, n)
}
