#define _GNU_SOURCE
#include "shim.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>

// SYMBOLS lists all that the library must have. Only this file calls the last three.
#define SYMBOLS(X) \
	PN_PLAIN_CALLS(X) \
	PN_ERRNO_CALLS(X) \
	X(fork_init, "1.1", int, (void), ()) \
	X(get_cq_event, "1.1", int, (struct pn_ibv_comp_channel *, struct pn_ibv_cq **, void **), ()) \
	X(ack_cq_events, "1.1", void, (struct pn_ibv_cq *, unsigned), ())

static struct {
#define DECLARE(name, version, result, parameters, arguments) result (*name) parameters;
	SYMBOLS(DECLARE)
	struct pn_ibv_mr *(*reg_dmabuf_mr)(void *, uint64_t, size_t, uint64_t, int, int);
} ibv;

static int features;

int pn_features(void) { return features; }

#ifdef __GLIBC__
#define lookup dlvsym
#else
// musl has no dlvsym, and gives a name's default version.
#define lookup(library, name, version) dlsym(library, name)
#endif

int pn_load(char *why, size_t size) {
	void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
	if (!library)
		goto fail;
#define RESOLVE(name, version, ...) \
	if (!(ibv.name = lookup(library, "ibv_" #name, "IBVERBS_" version))) \
		goto fail;
	SYMBOLS(RESOLVE)
	ibv.reg_dmabuf_mr = lookup(library, "ibv_reg_dmabuf_mr", "IBVERBS_1.12"); // Only GPU memory needs it.
	// From this symbol on, the library leaves out a flag of access that the kernel does not know.
	if (lookup(library, "ibv_reg_mr_iova2", "IBVERBS_1.8"))
		features |= PN_RELAXED_ORDERING;
	// An older kernel may give the parent a copy of a queue after a fork, unless the library keeps its pages from the child.
	// The call fails if another library has registered memory without it, and nothing can be done then.
	int (*fork_status)(void) = lookup(library, "ibv_is_fork_initialized", "IBVERBS_1.13");
	if (fork_status && fork_status() == PN_IBV_FORK_UNNEEDED)
		features |= PN_COPY_ON_FORK;
	else
		ibv.fork_init();
	return 0;
fail:;
	const char *complaint = dlerror();
	snprintf(why, size, "%s", complaint ? complaint : "a symbol is missing");
	return -1;
}

// Drivers disagree on how to fail: with an errno, its negative, or -1 and errno set.
static int code(int result) {
	if (result == -1 && errno)
		return errno;
	return result < 0 ? -result : result;
}

#define DEFINE_PLAIN(name, version, result, parameters, arguments) \
	result pn_##name parameters { return ibv.name arguments; }
PN_PLAIN_CALLS(DEFINE_PLAIN)

#define DEFINE_ERRNO(name, version, result, parameters, arguments) \
	result pn_##name parameters { \
		errno = 0; \
		return code(ibv.name arguments); \
	}
PN_ERRNO_CALLS(DEFINE_ERRNO)

struct pn_ibv_mr *pn_reg_dmabuf_mr(void *pd, int fd, uint64_t offset, uint64_t addr, size_t length, int access) {
	if (ibv.reg_dmabuf_mr)
		return ibv.reg_dmabuf_mr(pd, offset, length, addr, fd, access);
	errno = EOPNOTSUPP;
	return NULL;
}

int pn_poll_cqs(const uintptr_t *cqs, int cq_count, int most, struct pn_ibv_wc *completions) {
	int count = 0;
	for (int i = 0; i < cq_count && count < most; i++) {
		struct pn_ibv_cq *cq = (void *)cqs[i];
		int more = cq->context->ops.poll_cq(cq, most - count, completions + count);
		if (more < 0)
			return more;
		count += more;
	}
	return count;
}

int pn_req_notify_cqs(struct pn_ibv_cq **cqs, int count) {
	int result = 0;
	for (int i = 0; i < count && !result; i++)
		result = code(cqs[i]->context->ops.req_notify_cq(cqs[i], 0));
	return result;
}

// Each event is acknowledged at once, because ibv_destroy_cq waits for all of them.
void pn_clear_cq_events(struct pn_ibv_comp_channel *channel) {
	struct pn_ibv_cq *cq;
	void *unused;
	while (ibv.get_cq_event(channel, &cq, &unused) == 0)
		ibv.ack_cq_events(cq, 1);
}

// The requests are chained here, on the C stack, because Go may not pass memory that holds Go pointers.
// Each run of requests for one queue pair takes one doorbell, and its receives are posted before its sends.
int pn_post(struct pn_request *requests, int count, const uint8_t *inline_bytes) {
	union {
		struct pn_ibv_send_wr send;
		struct pn_ibv_recv_wr receive;
	} made[PN_MAX_CHAIN];
	struct pn_ibv_sge pieces[PN_MAX_CHAIN];
	int refused = 0;
	for (int i = 0; i < count;) {
		struct pn_request *first = &requests[i];
		struct pn_ibv_qp *qp = (void *)first->qp;
		struct pn_ibv_send_wr *sends = NULL, **next_send = &sends;
		struct pn_ibv_recv_wr *receives = NULL, **next_receive = &receives;
		for (; i < count && requests[i].qp == first->qp; i++) {
			const struct pn_request *r = &requests[i];
			uint64_t base = r->flags & PN_IBV_SEND_INLINE ? (uintptr_t)inline_bytes : 0;
			pieces[i] = (struct pn_ibv_sge){base + r->addr, r->length, r->lkey};
			if (r->opcode == PN_RECEIVE) {
				made[i].receive = (struct pn_ibv_recv_wr){.wr_id = r->id, .sg_list = &pieces[i], .num_sge = 1};
				*next_receive = &made[i].receive, next_receive = &made[i].receive.next;
				continue;
			}
			made[i].send = (struct pn_ibv_send_wr){
				.wr_id = r->id,
				.sg_list = &pieces[i],
				.num_sge = r->length > 0, // Some cards take a length of 0 for 2 GiB.
				.opcode = r->opcode,
				.send_flags = r->flags,
				.imm_data = r->imm,
				.remote_addr = r->remote_addr,
				.rkey = r->rkey,
			};
			*next_send = &made[i].send, next_send = &made[i].send.next;
		}
		if (receives)
			first->refusal = code(qp->context->ops.post_recv(qp, receives, &receives));
		if (sends && !first->refusal)
			first->refusal = code(qp->context->ops.post_send(qp, sends, &sends));
		refused |= first->refusal != 0;
	}
	return refused;
}
