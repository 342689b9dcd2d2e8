#include "textflag.h"

// DIFFER stores a bit for each of 16 units that differ. It needs only SSE2.
#define DIFFER(at) \
	MOVOU    (16*at)(SI), X0      \
	MOVOU    (16*at+16)(SI), X1   \
	MOVOU    (16*at)(DX), X2      \
	MOVOU    (16*at+16)(DX), X3   \
	PCMPEQW  X2, X0               \
	PCMPEQW  X3, X1               \
	PACKSSWB X1, X0               \
	PMOVMSKB X0, AX               \
	NOTL     AX                   \
	MOVW     AX, at(DI)

// func compareGroups(masks []uint64, old, now []byte)
TEXT ·compareGroups(SB), NOSPLIT, $0-72
	MOVQ masks_base+0(FP), DI
	MOVQ masks_len+8(FP), CX
	MOVQ old_base+24(FP), SI
	MOVQ now_base+48(FP), DX

loop:
	SUBQ       $1, CX
	JLT        done
	PREFETCHT0 4096(SI)
	PREFETCHT0 4160(SI)
	PREFETCHT0 4096(DX)
	PREFETCHT0 4160(DX)
	DIFFER(0)
	DIFFER(2)
	DIFFER(4)
	DIFFER(6)
	ADDQ       $128, SI
	ADDQ       $128, DX
	ADDQ       $8, DI
	JMP        loop

done:
	RET
