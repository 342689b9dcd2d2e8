package main

import "fmt"

// neon writes arm64's vector instructions.
//
// R0 is the offset in the inputs, R1 its end, and R2 its value after this step.
// A vector of 16-bit floats is widened into two registers.
type neon struct{ *listing }

const neonVector = 16

// Vector registers, after the accumulators.
const (
	vInput = accumulators // and one more for each further accumulator
	vTemp  = 2*accumulators + iota
	vTemp2
	vFactor
	vZero
	vOne
	vBelowHalf // 0x7fff in each lane
)

func (neon) name() string { return "NEON" }

// arithmetic writes d = a op b. Go's assembler has no names for these
// vector instructions, so they are encoded here.
func (n neon) arithmetic(op string, e element, d, a, b int) {
	word, lanes := map[string]int{
		"fadd": 0x4e20d400, "fmul": 0x6e20dc00, "fdiv": 0x6e20fc00, "fcmeq": 0x4e20e400,
		"fmin": 0x4ea0f400, "fmax": 0x4e20f400, "smin": 0x4ea06c00, "smax": 0x4ea06400, "cmgt": 0x4ea03400,
	}[op], "4s"
	if e.bytes == 8 {
		word, lanes = word|1<<22, "2d"
	}
	n.op("WORD $%#08x // %s v%d.%s, v%d.%[4]s, v%[6]d.%[4]s", word|b<<16|a<<5|d, op, d, lanes, a, b)
}

// convert writes a conversion between float16 and float32.
func (n neon) convert(op string, d, a int) {
	form := map[string]struct {
		word     int
		to, from string
	}{
		"fcvtl": {0x0e217800, "4s", "4h"}, "fcvtl2": {0x4e217800, "4s", "8h"},
		"fcvtn": {0x0e216800, "4h", "4s"}, "fcvtn2": {0x4e216800, "8h", "4s"},
	}[op]
	n.op("WORD $%#08x // %s v%d.%s, v%d.%s", form.word|a<<5|d, op, d, form.to, a, form.from)
}

func (n neon) loops(steps []step, body func(step), end ...string) {
	for _, s := range steps {
		n.op("B %sTest", s.label)
		n.line("%s:", s.label)
		body(s)
		n.op("MOVD R2, R0")
		n.line("%sTest:", s.label)
		n.op("ADD $%d, R0, R2", s.bytes)
		n.op("CMP R1, R2")
		n.op("BLE %s", s.label)
	}
	for _, instruction := range end {
		n.op("%s", instruction)
	}
	n.op("RET")
}

// load reads a step's bytes at base into the registers from first.
func (n neon) load(s step, base string, first int) {
	switch {
	case !s.single:
		n.pairs("FLDPQ %[2]s, (F%[1]d, F%[3]d)", "FMOVQ %[2]s, F%[1]d", s, base, first)
	case s.bytes <= 2:
		n.op("%sU (%s), R9", scalarMove(s), base)
		n.op("FMOVS R9, F%d", first)
	default:
		n.op("%s (%s), F%d", scalarMove(s), base, first)
	}
}

// store is the reverse of load.
func (n neon) store(s step, base string, first int) {
	switch {
	case !s.single:
		n.pairs("FSTPQ (F%[1]d, F%[3]d), %[2]s", "FMOVQ F%[1]d, %[2]s", s, base, first)
	case s.bytes <= 2:
		n.op("FMOVS F%d, R9", first)
		n.op("%s R9, (%s)", scalarMove(s), base)
	default:
		n.op("%s F%d, (%s)", scalarMove(s), first, base)
	}
}

// pairs moves vectors two at a time. The formats take a register, an address, and
// for a pair the second register.
func (n neon) pairs(pair, alone string, s step, base string, first int) {
	for i := 0; i < s.vectors; i += 2 {
		if address := fmt.Sprintf("%d(%s)", i*neonVector, base); i+1 < s.vectors {
			n.op(pair, first+i, address, first+i+1)
		} else {
			n.op(alone, first+i, address)
		}
	}
}

func scalarMove(s step) string {
	return map[int]string{1: "MOVB", 2: "MOVH", 4: "FMOVS", 8: "FMOVD"}[s.bytes]
}

// loadWide reads 16-bit floats at base, and leaves them as float32 in twice as many
// registers from first. It works backwards, so that none is overwritten unread.
func (n neon) loadWide(e element, s step, base string, first int) {
	n.load(s, base, first)
	for i := s.vectors - 1; i >= 0; i-- {
		if from, low := first+i, first+2*i; e == f16 {
			n.convert("fcvtl2", low+1, from)
			n.convert("fcvtl", low, from)
		} else {
			n.op("VZIP2 V%d.H8, V%d.H8, V%d.H8", from, vZero, low+1)
			n.op("VZIP1 V%d.H8, V%d.H8, V%d.H8", from, vZero, low)
		}
	}
}

// storeNarrow rounds the accumulators to 16-bit floats and writes them at base.
//
// Rounding to bfloat16 could carry out of a NaN's payload, unless its low half is
// zero, as in a sum of bfloat16. With anyNaN, a NaN is cut short instead.
func (n neon) storeNarrow(e element, s step, base string, anyNaN bool) {
	for i := range s.vectors {
		if e == f16 {
			n.convert("fcvtn", i, 2*i)
			n.convert("fcvtn2", i, 2*i+1)
			continue
		}
		for _, r := range []int{2 * i, 2*i + 1} {
			n.op("VUSHR $16, V%d.S4, V%d.S4", r, vTemp)
			n.op("VAND V%d.B16, V%d.B16, V%[2]d.B16", vOne, vTemp)
			n.op("VADD V%d.S4, V%d.S4, V%[2]d.S4", vBelowHalf, vTemp)
			if anyNaN {
				n.arithmetic("fcmeq", e, vTemp2, r, r)
				n.op("VAND V%d.B16, V%d.B16, V%[2]d.B16", vTemp2, vTemp)
			}
			n.op("VADD V%d.S4, V%d.S4, V%[2]d.S4", vTemp, r)
		}
		n.op("VUZP2 V%d.H8, V%d.H8, V%d.H8", 2*i+1, 2*i, i)
	}
	n.store(s, base, 0)
}

func (n neon) constants(e element) {
	if e != bf16 {
		return
	}
	for i, value := range []int{0, 1, 0x7fff} {
		n.op("MOVD $%#x, R9", value)
		n.op("VDUP R9, V%d.S4", vZero+i)
	}
}

// fold keeps dst in R3, the list of inputs from R4 to R5, and by.mode in R6.
func (n neon) fold(o operator, e element) {
	n.op("MOVD dst_base+0(FP), R3")
	n.op("MOVD srcs_base+24(FP), R4")
	n.op("MOVD srcs_len+32(FP), R5")
	n.op("ADD R5<<1, R5, R5")
	n.op("ADD R5<<3, R4, R5")
	n.op("MOVD from+48(FP), R0")
	n.op("MOVD to+56(FP), R1")
	var end []string
	if o == sum {
		n.op("MOVD ZR, FPSR")
		end = []string{"MOVD FPSR, R9", "MOVW R9, flags+88(FP)"}
	}
	scaled := o == sum && e.float
	if scaled {
		n.op("MOVD by_mode+64(FP), R6")
		n.op("MOVD by_factor+72(FP), R9")
		n.op("VDUP R9, V%d.D2", vFactor)
	}
	n.constants(e)
	perVector := 1
	if e.bytes == 2 {
		perVector = 2
	}

	n.loops(steps(e, neonVector, o.unroll()/perVector), func(s step) {
		read := func(first int) {
			n.op("MOVD.P 24(R7), R8")
			n.op("ADD R0, R8")
			if e.bytes == 2 {
				n.loadWide(e, s, "R8", first)
			} else {
				n.load(s, "R8", first)
			}
		}
		// The first input sets the accumulators, since a sum from +0 could not give -0.
		n.op("MOVD R4, R7")
		read(0)
		n.line("%sInput:", s.label)
		read(vInput)
		for i := range s.vectors * perVector {
			n.combine(o, e, vInput+i, i)
		}
		n.op("CMP R5, R7")
		n.op("BNE %sInput", s.label)
		if scaled {
			n.scale(e, s.label, s.vectors*perVector)
		}
		n.op("ADD R0, R3, R8")
		if e.bytes == 2 {
			n.storeNarrow(e, s, "R8", false)
		} else {
			n.store(s, "R8", 0)
		}
	}, end...)
}

// combine sets register acc to itself o register term. 16-bit floats come as float32.
func (n neon) combine(o operator, e element, term, acc int) {
	stem := map[operator]string{sum: "add", product: "mul", minimum: "min", maximum: "max"}[o]
	switch {
	case e.float:
		n.arithmetic("f"+stem, e, acc, acc, term)
	case e == u8:
		n.op("V%s V%d.B16, V%d.B16, V%[3]d.B16", map[operator]string{and: "AND", or: "ORR", xor: "EOR"}[o], term, acc)
	case o == sum:
		n.op("VADD V%d.%s, V%d.%[2]s, V%[3]d.%[2]s", term, map[element]string{i32: "S4", i64: "D2"}[e], acc)
	case e == i32:
		n.arithmetic("s"+stem, e, acc, acc, term)
	default: // The term goes in where the accumulator is greater, or where it is not.
		n.arithmetic("cmgt", e, vTemp, acc, term)
		n.op("%s V%d.B16, V%d.B16, V%d.B16", map[operator]string{minimum: "VBIT", maximum: "VBIF"}[o], vTemp, term, acc)
	}
}

// scale applies by to the first count accumulators.
func (n neon) scale(e element, label string, count int) {
	each := func(op string) {
		for i := range count {
			n.arithmetic(op, e, i, i, vFactor)
		}
	}
	n.op("CMP $const_multiply, R6")
	n.op("BLT %sStore", label)
	n.op("BGT %sDivide", label)
	each("fmul")
	n.op("B %sStore", label)
	n.line("%sDivide:", label)
	each("fdiv")
	n.line("%sStore:", label)
}

// widening writes the loops of a kernel with acc in R3 and src in R4. body gets src
// as float32 in the input registers, and the step and address R7 of acc.
func (n neon) widening(e element, body func(s, wide step)) {
	n.op("MOVD ZR, R0")
	n.constants(e)
	n.loops(steps(e, neonVector, accumulators/2), func(s step) {
		n.op("ADD R0, R4, R8")
		n.op("ADD R0<<1, R3, R7")
		n.loadWide(e, s, "R8", vInput)
		body(s, step{vectors: 2 * s.vectors, bytes: 2 * s.bytes, single: s.single})
	})
}

func (n neon) widen(e element) {
	n.op("MOVD acc_base+0(FP), R3")
	n.op("MOVD src_base+24(FP), R4")
	n.op("MOVD src_len+32(FP), R1")
	n.widening(e, func(_, wide step) { n.store(wide, "R7", vInput) })
}

// accumulate keeps dst in R5.
func (n neon) accumulate(e element) {
	n.op("MOVD acc_base+0(FP), R3")
	n.op("MOVD dst_base+24(FP), R5")
	n.op("MOVD src_base+48(FP), R4")
	n.op("MOVD src_len+56(FP), R1")
	n.widening(e, func(s, wide step) {
		n.load(wide, "R7", 0)
		for i := range wide.vectors {
			n.arithmetic("fadd", e, i, i, vInput+i)
		}
		n.store(wide, "R7", 0)
		n.op("ADD R0, R5, R8")
		n.storeNarrow(e, s, "R8", true)
	})
}
