#include "textflag.h"

// func adagradFours(values, sums, gradients []float32, rate, decay, epsilon float32) int
TEXT ·adagradFours(SB), NOSPLIT, $0-96
	MOVQ   values_base+0(FP), DI
	MOVQ   values_len+8(FP), CX
	MOVQ   sums_base+24(FP), DX
	MOVQ   gradients_base+48(FP), SI
	MOVSS  rate+72(FP), X4
	MOVSS  decay+76(FP), X5
	MOVSS  epsilon+80(FP), X6
	SHUFPS $0, X4, X4
	SHUFPS $0, X5, X5
	SHUFPS $0, X6, X6
	MOVL   decay+76(FP), BX
	ANDQ   $-4, CX
	MOVQ   CX, ret+88(FP)
	XORQ   AX, AX
	JMP    more

four:
	MOVUPS (DI)(AX*4), X0
	MOVUPS (SI)(AX*4), X1
	TESTL  BX, BX
	JZ     decayed
	MOVAPS X0, X2
	MULPS  X5, X2
	ADDPS  X2, X1

decayed:
	MOVAPS X1, X2
	MULPS  X1, X2
	MOVUPS (DX)(AX*4), X3
	ADDPS  X3, X2
	MOVUPS X2, (DX)(AX*4)
	SQRTPS X2, X2
	ADDPS  X6, X2
	MULPS  X4, X1
	DIVPS  X2, X1
	SUBPS  X1, X0
	MOVUPS X0, (DI)(AX*4)
	ADDQ   $4, AX

more:
	CMPQ AX, CX
	JL   four
	RET
