// The layout of libibverbs' types and the values of its constants.
//
// Each name is the library's with pn_ or PN_ in front. abi_test.go reads this file
// and checks it against the real header, so keep to one declaration a line.
// Fields named skip_* stand for fields that are not used. Of a struct marked "prefix"
// only the start is declared.

#ifndef PINION_VERBS_ABI_H
#define PINION_VERBS_ABI_H

#include <stddef.h>
#include <stdint.h>

enum {
	PN_IBV_ACCESS_LOCAL_WRITE = 1,
	PN_IBV_ACCESS_REMOTE_WRITE = 2,
	PN_IBV_ACCESS_REMOTE_READ = 4,
	PN_IBV_ACCESS_RELAXED_ORDERING = 1 << 20,

	PN_IBV_FORK_UNNEEDED = 2,

	PN_IBV_MTU_256 = 1,
	PN_IBV_MTU_4096 = 5,

	PN_IBV_PORT_ACTIVE = 4,
	PN_IBV_QPF_GRH_REQUIRED = 1,

	PN_IBV_QPT_RC = 2,

	PN_IBV_QPS_INIT = 1,
	PN_IBV_QPS_RTR = 2,
	PN_IBV_QPS_RTS = 3,
	PN_IBV_QPS_ERR = 6,

	PN_IBV_QP_STATE = 1 << 0,
	PN_IBV_QP_ACCESS_FLAGS = 1 << 3,
	PN_IBV_QP_PKEY_INDEX = 1 << 4,
	PN_IBV_QP_PORT = 1 << 5,
	PN_IBV_QP_AV = 1 << 7,
	PN_IBV_QP_PATH_MTU = 1 << 8,
	PN_IBV_QP_TIMEOUT = 1 << 9,
	PN_IBV_QP_RETRY_CNT = 1 << 10,
	PN_IBV_QP_RNR_RETRY = 1 << 11,
	PN_IBV_QP_RQ_PSN = 1 << 12,
	PN_IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
	PN_IBV_QP_MIN_RNR_TIMER = 1 << 15,
	PN_IBV_QP_SQ_PSN = 1 << 16,
	PN_IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
	PN_IBV_QP_DEST_QPN = 1 << 20,

	PN_IBV_WR_RDMA_WRITE = 0,
	PN_IBV_WR_RDMA_WRITE_WITH_IMM = 1,
	PN_IBV_WR_SEND_WITH_IMM = 3,
	PN_IBV_WR_RDMA_READ = 4,

	PN_IBV_SEND_SIGNALED = 2,
	PN_IBV_SEND_INLINE = 8,

	PN_IBV_WC_SUCCESS = 0,
	PN_IBV_WC_LOC_LEN_ERR = 1,
	PN_IBV_WC_LOC_PROT_ERR = 4,
	PN_IBV_WC_WR_FLUSH_ERR = 5,
	PN_IBV_WC_REM_INV_REQ_ERR = 9,
	PN_IBV_WC_REM_ACCESS_ERR = 10,
	PN_IBV_WC_REM_OP_ERR = 11,
	PN_IBV_WC_RETRY_EXC_ERR = 12,

	PN_IBV_EVENT_CQ_ERR = 0,
	PN_IBV_EVENT_QP_FATAL = 1,
	PN_IBV_EVENT_QP_REQ_ERR = 2,
	PN_IBV_EVENT_QP_ACCESS_ERR = 3,
	PN_IBV_EVENT_DEVICE_FATAL = 8,
	PN_IBV_EVENT_PORT_ERR = 10,
};

struct pn_ibv_device_attr {
	uint64_t skip_identity[10];
	uint64_t max_mr_size;
	uint64_t skip_pages;
	uint32_t skip_vendor[4];
	int max_qp_wr;
	int skip_sge[4];
	int max_cqe;
	int max_mr;
	int skip_domains;
	int max_qp_rd_atom;
	int skip_reads[2];
	int max_qp_init_rd_atom;
	int skip_rest[17];
};

// The exported ibv_query_port fills this much, whatever later headers have added.
struct pn_ibv_port_attr { // prefix
	uint32_t state;
	uint32_t skip_max_mtu;
	uint32_t active_mtu;
	uint32_t skip_tables[2];
	uint32_t max_msg_sz;
	uint8_t skip_rest[23];
	uint8_t flags;
};

struct pn_ibv_async_event {
	uint64_t element;
	uint32_t event_type;
};

struct pn_ibv_wc {
	uint64_t wr_id;
	uint32_t status;
	uint32_t skip_opcode;
	uint32_t vendor_err;
	uint32_t byte_len;
	uint32_t imm_data;
	uint32_t qp_num;
	uint32_t skip_rest[4];
};

struct pn_ibv_global_route {
	_Alignas(8) uint8_t dgid[16];
	uint32_t flow_label;
	uint8_t sgid_index;
	uint8_t hop_limit;
	uint8_t traffic_class;
};

struct pn_ibv_ah_attr {
	struct pn_ibv_global_route grh;
	uint16_t dlid;
	uint8_t sl;
	uint8_t skip_path[2];
	uint8_t is_global;
	uint8_t port_num;
};

struct pn_ibv_qp_cap {
	uint32_t max_send_wr;
	uint32_t max_recv_wr;
	uint32_t max_send_sge;
	uint32_t max_recv_sge;
	uint32_t max_inline_data;
};

struct pn_ibv_qp_init_attr {
	void *qp_context;
	struct pn_ibv_cq *send_cq;
	struct pn_ibv_cq *recv_cq;
	void *skip_shared;
	struct pn_ibv_qp_cap cap;
	uint32_t qp_type;
	int sq_sig_all;
};

struct pn_ibv_qp_attr {
	uint32_t qp_state;
	uint32_t skip_current;
	uint32_t path_mtu;
	uint32_t skip_qkey[2];
	uint32_t rq_psn;
	uint32_t sq_psn;
	uint32_t dest_qp_num;
	uint32_t qp_access_flags;
	struct pn_ibv_qp_cap cap;
	struct pn_ibv_ah_attr ah_attr;
	struct pn_ibv_ah_attr alt_ah_attr;
	uint16_t pkey_index;
	uint8_t skip_drain[4];
	uint8_t max_rd_atomic;
	uint8_t max_dest_rd_atomic;
	uint8_t min_rnr_timer;
	uint8_t port_num;
	uint8_t timeout;
	uint8_t retry_cnt;
	uint8_t rnr_retry;
	uint8_t skip_alternate[2];
	uint32_t rate_limit;
};

struct pn_ibv_sge {
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
};

struct pn_ibv_send_wr {
	uint64_t wr_id;
	struct pn_ibv_send_wr *next;
	struct pn_ibv_sge *sg_list;
	int num_sge;
	uint32_t opcode;
	uint32_t send_flags;
	uint32_t imm_data;
	uint64_t remote_addr; // as wr.rdma.remote_addr
	uint32_t rkey; // as wr.rdma.rkey
	uint64_t skip_rest[9];
};

struct pn_ibv_recv_wr {
	uint64_t wr_id;
	struct pn_ibv_recv_wr *next;
	struct pn_ibv_sge *sg_list;
	int num_sge;
};

struct pn_ibv_mr { // prefix
	void *skip_owners[3];
	size_t length;
	uint32_t skip_handle;
	uint32_t lkey;
	uint32_t rkey;
};

struct pn_ibv_comp_channel { // prefix
	struct pn_ibv_context *context;
	int fd;
};

struct pn_ibv_cq { // prefix
	struct pn_ibv_context *context;
};

struct pn_ibv_qp { // prefix
	struct pn_ibv_context *context;
	void *skip_owners[5];
	uint32_t skip_handle;
	uint32_t qp_num;
};

struct pn_ibv_context_ops {
	void *skip_memory[11];
	int (*poll_cq)(struct pn_ibv_cq *, int, struct pn_ibv_wc *);
	int (*req_notify_cq)(struct pn_ibv_cq *, int);
	void *skip_queues[12];
	int (*post_send)(struct pn_ibv_qp *, struct pn_ibv_send_wr *, struct pn_ibv_send_wr **);
	int (*post_recv)(struct pn_ibv_qp *, struct pn_ibv_recv_wr *, struct pn_ibv_recv_wr **);
	void *skip_rest[5];
};

struct pn_ibv_context { // prefix
	void *device;
	struct pn_ibv_context_ops ops;
	int cmd_fd;
	int async_fd;
	int num_comp_vectors;
};

#endif
