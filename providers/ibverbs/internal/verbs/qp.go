package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"math/bits"
	"syscall"
	"time"
)

const (
	// maxInline fills the 256 bytes that mlx5 can take in one write of the processor.
	maxInline = 220

	// The codes stand for 4.096 µs << code: about 67 ms and 0.5 s. Shorter recovers sooner from a lost packet.
	// Soft-RoCE reads 7 retries as no limit, so there only the fabric finds a dead peer.
	minAckTimeout, maxAckTimeout = 14, 17
	maxRetries                   = 7

	// Credits keep a receiver from being unready, so these are never used. The code is 0.64 ms.
	rnrForever, rnrDelay = 7, 12

	hopLimit = 64
)

// A QP is a reliable queue pair.
type QP struct {
	qp *C.struct_pn_ibv_qp

	Number uint32
	Inline int // the longest inline message
}

// NewQP makes a queue pair with room for depth requests in each direction, which reports to the ith of cqs.
func (d *Device) NewQP(cqs *CQs, i, depth int) (qp *QP, err error) {
	// No query gives the inline limit, so it is found by trying those of mlx5, irdma, bnxt_re and erdma, and older cards.
	for _, inline := range []C.uint32_t{maxInline, 101, 96, 48, 0} {
		init := C.struct_pn_ibv_qp_init_attr{send_cq: cqs.queues[i], recv_cq: cqs.queues[i], qp_type: C.PN_IBV_QPT_RC}
		init.cap = C.struct_pn_ibv_qp_cap{max_send_wr: C.uint32_t(depth), max_recv_wr: C.uint32_t(depth), max_send_sge: 1, max_recv_sge: 1, max_inline_data: inline}
		made, errno := C.pn_create_qp(d.pd, &init)
		if made != nil {
			return &QP{qp: made, Number: uint32(made.qp_num), Inline: min(maxInline, int(init.cap.max_inline_data))}, nil
		}
		if err = refused(errno); !errors.Is(err, syscall.EINVAL) {
			break
		}
	}
	return nil, err
}

// A Path leads from a local port to a peer's queue pair.
type Path struct {
	Port, GIDIndex, PartitionIndex int
	TrafficClass, ServiceLevel     uint8
	MTU                            int // in bytes: a power of two from 256 to 4096
	PSN                            uint32
	Reads                          int // under way at once, in each direction

	// Patience is how long a packet is sent again before the queue pair fails, up to about 4 s.
	Patience time.Duration

	// Retries is how often a neighbour that has not answered is looked for again. The kernel waits a second each time.
	Retries int

	Global          bool // packets carry the GIDs, as on RoCE
	PeerGID         [16]byte
	PeerLID         uint16
	PeerQP, PeerPSN uint32
}

// Connect makes the queue pair ready to receive and to send.
func (q *QP) Connect(p Path) error {
	attr := C.struct_pn_ibv_qp_attr{
		port_num:           C.uint8_t(p.Port),
		pkey_index:         C.uint16_t(p.PartitionIndex),
		qp_access_flags:    remoteAccess,
		max_rd_atomic:      C.uint8_t(p.Reads),
		max_dest_rd_atomic: C.uint8_t(p.Reads),
		path_mtu:           C.uint32_t(C.PN_IBV_MTU_256 + bits.TrailingZeros(uint(p.MTU/256))),
		dest_qp_num:        C.uint32_t(p.PeerQP),
		rq_psn:             C.uint32_t(p.PeerPSN),
		sq_psn:             C.uint32_t(p.PSN),
		min_rnr_timer:      rnrDelay,
		rnr_retry:          rnrForever,
		timeout:            C.uint8_t(min(max(bits.Len64(uint64(p.Patience)/(maxRetries+1)/4096), minAckTimeout), maxAckTimeout)),
		retry_cnt:          maxRetries,
	}
	to := &attr.ah_attr
	to.port_num, to.dlid, to.sl = attr.port_num, C.uint16_t(p.PeerLID), C.uint8_t(p.ServiceLevel)
	if p.Global {
		to.is_global, to.grh.sgid_index, to.grh.hop_limit = 1, C.uint8_t(p.GIDIndex), hopLimit
		to.grh.traffic_class = C.uint8_t(p.TrafficClass)
		for i, b := range p.PeerGID {
			to.grh.dgid[i] = C.uint8_t(b)
		}
	}
	for _, step := range []struct {
		name  string
		state C.uint32_t
		mask  C.int
	}{
		{"INIT", C.PN_IBV_QPS_INIT, C.PN_IBV_QP_PKEY_INDEX | C.PN_IBV_QP_PORT | C.PN_IBV_QP_ACCESS_FLAGS},
		{"RTR", C.PN_IBV_QPS_RTR, C.PN_IBV_QP_AV | C.PN_IBV_QP_PATH_MTU | C.PN_IBV_QP_DEST_QPN |
			C.PN_IBV_QP_RQ_PSN | C.PN_IBV_QP_MAX_DEST_RD_ATOMIC | C.PN_IBV_QP_MIN_RNR_TIMER},
		{"RTS", C.PN_IBV_QPS_RTS, C.PN_IBV_QP_TIMEOUT | C.PN_IBV_QP_RETRY_CNT | C.PN_IBV_QP_RNR_RETRY |
			C.PN_IBV_QP_SQ_PSN | C.PN_IBV_QP_MAX_QP_RD_ATOMIC},
	} {
		attr.qp_state = step.state
		err := error(syscall.ETIMEDOUT)
		for try := 0; try <= p.Retries && errors.Is(err, syscall.ETIMEDOUT); try++ {
			err = check(C.pn_modify_qp(q.qp, &attr, C.PN_IBV_QP_STATE|step.mask))
		}
		if err != nil {
			return fmt.Errorf("enter state %s: %w", step.name, err)
		}
	}
	return nil
}

// Stop ends all traffic, and flushes what is queued.
func (q *QP) Stop() error {
	attr := C.struct_pn_ibv_qp_attr{qp_state: C.PN_IBV_QPS_ERR}
	return released(C.pn_modify_qp(q.qp, &attr, C.PN_IBV_QP_STATE))
}

// Close destroys the queue pair. No completion is added for it afterwards.
func (q *QP) Close() error { return released(C.pn_destroy_qp(q.qp)) }
