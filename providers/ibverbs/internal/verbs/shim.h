// What Go calls. Unless it says otherwise, a function that returns an int gives 0
// or an errno, and one that returns a pointer gives NULL and sets errno.

#ifndef PINION_VERBS_SHIM_H
#define PINION_VERBS_SHIM_H

#include "abi.h"

enum { PN_MAX_CHAIN = 128, PN_RECEIVE = 255 };

// What pn_post and pn_poll_cqs are given has integers for pointers, so that Go does not search it at each call.
struct pn_request {
	uintptr_t qp;
	uint64_t id;
	uint64_t addr; // for an inline request, an offset into the inline bytes
	uint64_t remote_addr;
	uint32_t qp_num;
	uint32_t length;
	uint32_t lkey;
	uint32_t rkey;
	uint32_t imm;
	uint32_t opcode; // or PN_RECEIVE
	uint32_t flags;
	int refusal; // 0, or the errno with which posting failed from here on
};

// Go calls each of these functions of the library as pn_NAME. An entry has the name, the version of
// the symbol, the result, the parameters and the arguments. The library still exports version 1.0
// of most names, with other layouts, so the version is the one that abi.h describes.

// The results of these are passed on unchanged.
#define PN_PLAIN_CALLS(X) \
	X(get_device_list, "1.1", void **, (int *count), (count)) \
	X(free_device_list, "1.1", void, (void **list), (list)) \
	X(get_device_name, "1.1", const char *, (void *device), (device)) \
	X(open_device, "1.1", struct pn_ibv_context *, (void *device), (device)) \
	X(ack_async_event, "1.1", void, (struct pn_ibv_async_event *event), (event)) \
	X(event_type_str, "1.1", const char *, (uint32_t type), (type)) \
	X(wc_status_str, "1.1", const char *, (uint32_t status), (status)) \
	X(alloc_pd, "1.1", void *, (struct pn_ibv_context *context), (context)) \
	X(reg_mr, "1.1", struct pn_ibv_mr *, (void *pd, uintptr_t addr, size_t length, int access), (pd, addr, length, access)) \
	X(create_comp_channel, "1.0", struct pn_ibv_comp_channel *, (struct pn_ibv_context *context), (context)) \
	X(create_cq, "1.1", struct pn_ibv_cq *, \
	  (struct pn_ibv_context *context, int entries, void *owner, struct pn_ibv_comp_channel *channel, int vector), \
	  (context, entries, owner, channel, vector)) \
	X(create_qp, "1.1", struct pn_ibv_qp *, (void *pd, struct pn_ibv_qp_init_attr *attr), (pd, attr))

// The results of these are turned into 0 or an errno.
#define PN_ERRNO_CALLS(X) \
	X(close_device, "1.1", int, (struct pn_ibv_context *context), (context)) \
	X(query_device, "1.1", int, (struct pn_ibv_context *context, struct pn_ibv_device_attr *attr), (context, attr)) \
	X(query_port, "1.1", int, (struct pn_ibv_context *context, uint8_t port, struct pn_ibv_port_attr *attr), (context, port, attr)) \
	X(get_async_event, "1.1", int, (struct pn_ibv_context *context, struct pn_ibv_async_event *event), (context, event)) \
	X(dealloc_pd, "1.1", int, (void *pd), (pd)) \
	X(dereg_mr, "1.1", int, (struct pn_ibv_mr *mr), (mr)) \
	X(destroy_comp_channel, "1.0", int, (struct pn_ibv_comp_channel *channel), (channel)) \
	X(destroy_cq, "1.1", int, (struct pn_ibv_cq *cq), (cq)) \
	X(modify_qp, "1.1", int, (struct pn_ibv_qp *qp, struct pn_ibv_qp_attr *attr, int mask), (qp, attr, mask)) \
	X(destroy_qp, "1.1", int, (struct pn_ibv_qp *qp), (qp))

#define PN_PROTOTYPE(name, version, result, parameters, arguments) result pn_##name parameters;
PN_PLAIN_CALLS(PN_PROTOTYPE)
PN_ERRNO_CALLS(PN_PROTOTYPE)

// pn_load gives 0, or -1 with the loader's complaint in why.
int pn_load(char *why, size_t size);

// pn_features says what the library and the kernel can do.
enum { PN_RELAXED_ORDERING = 1, PN_COPY_ON_FORK = 2 };
int pn_features(void);

struct pn_ibv_mr *pn_reg_dmabuf_mr(void *pd, int fd, uint64_t offset, uint64_t addr, size_t length, int access);

// pn_poll_cqs gives the number of completions, or less than 0.
int pn_poll_cqs(const uintptr_t *cqs, int cq_count, int most, struct pn_ibv_wc *completions);
int pn_req_notify_cqs(struct pn_ibv_cq **cqs, int count);
void pn_clear_cq_events(struct pn_ibv_comp_channel *channel);

// pn_post gives 1 if any request has a refusal, and otherwise 0.
int pn_post(struct pn_request *requests, int count, const uint8_t *inline_bytes);

#endif
