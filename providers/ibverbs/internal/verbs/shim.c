#define _GNU_SOURCE
#include "shim.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>

// SYMBOLS lists all that the library must have. Only this file calls the last two.
#define SYMBOLS(X) \
	PN_PLAIN_CALLS(X) \
	PN_ERRNO_CALLS(X) \
	X(get_cq_event, "1.1", int, (struct pn_ibv_comp_channel *, struct pn_ibv_cq **, void **), ()) \
	X(ack_cq_events, "1.1", void, (struct pn_ibv_cq *, unsigned), ())

static struct {
#define DECLARE(name, version, result, parameters, arguments) result (*name) parameters;
	SYMBOLS(DECLARE)
	struct pn_ibv_mr *(*reg_dmabuf_mr)(void *, uint64_t, size_t, uint64_t, int, int);
} ibv;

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

int pn_poll_cq(struct pn_ibv_cq *cq, int count, struct pn_ibv_wc *completions) {
	return cq->context->ops.poll_cq(cq, count, completions);
}

int pn_req_notify_cq(struct pn_ibv_cq *cq) { return code(cq->context->ops.req_notify_cq(cq, 0)); }

// Each event is acknowledged at once, because ibv_destroy_cq waits for all of them.
void pn_clear_cq_events(struct pn_ibv_comp_channel *channel) {
	struct pn_ibv_cq *cq;
	void *unused;
	while (ibv.get_cq_event(channel, &cq, &unused) == 0)
		ibv.ack_cq_events(cq, 1);
}

int pn_post_receives(struct pn_ibv_srq *srq, uint64_t id_base, uint64_t addr, uint32_t size,
		     uint32_t lkey, const int32_t *slots, int count) {
	struct pn_ibv_recv_wr requests[PN_MAX_RECEIVES], *bad;
	struct pn_ibv_sge pieces[PN_MAX_RECEIVES];
	if (count < 1 || count > PN_MAX_RECEIVES)
		return EINVAL;
	for (int i = 0; i < count; i++) {
		pieces[i] = (struct pn_ibv_sge){addr + (uint64_t)slots[i] * size, size, lkey};
		requests[i] = (struct pn_ibv_recv_wr){
			.wr_id = id_base + slots[i],
			.next = i + 1 < count ? &requests[i + 1] : NULL,
			.sg_list = &pieces[i],
			.num_sge = 1,
		};
	}
	return code(srq->context->ops.post_srq_recv(srq, requests, &bad));
}

// The requests are chained here, on the C stack, because Go may not pass memory that holds Go pointers.
int pn_post_sends(struct pn_ibv_qp *qp, const struct pn_send *sends, int count, const uint8_t *inline_bytes) {
	struct pn_ibv_send_wr requests[PN_MAX_SENDS], *bad;
	struct pn_ibv_sge pieces[PN_MAX_SENDS];
	if (count < 1 || count > PN_MAX_SENDS)
		return EINVAL;
	for (int i = 0; i < count; i++) {
		const struct pn_send *send = &sends[i];
		uint64_t base = send->flags & PN_IBV_SEND_INLINE ? (uintptr_t)inline_bytes : 0;
		pieces[i] = (struct pn_ibv_sge){base + send->addr, send->length, send->lkey};
		requests[i] = (struct pn_ibv_send_wr){
			.wr_id = send->id,
			.next = i + 1 < count ? &requests[i + 1] : NULL,
			.sg_list = &pieces[i],
			.num_sge = 1,
			.opcode = send->opcode,
			.send_flags = send->flags,
			.remote_addr = send->remote_addr,
			.rkey = send->rkey,
		};
	}
	return code(qp->context->ops.post_send(qp, requests, &bad));
}
