// Makes Soft-RoCE behave as real cards do where the two differ. Give it to a process
// in LD_PRELOAD, with any of these variables:
//
//   CARD                have the limits, queue sizes and errors of mlx5, mlx5-ib, bnxt_re, irdma or erdma; see as-card
//   CARD_PAGE           count all in pages of this size; without CARD, queues are charged as on mlx5
//   CARD_REGISTRATIONS  refuse more than this many at once
//   CARD_REGION         the longest registration, in bytes
//   CARD_DEPTH          the most entries in a send or a receive queue
//   CARD_GPU            reach the memory of tools/gpu/cuda.c by "dma-buf" or by "peer memory"
//   CARD_ARP            so many of the first queue pairs time out when they look for their neighbour
//   CARD_OLD_KERNEL     a fork does not copy pinned pages, so the library keeps them from the child
//   CARD_COUNTS         a file for a struct counts
//   CARD_LOG            print the path of each queue pair, and the flags of each registration, to stderr
//
// A charge is a real registration of unused memory, so the kernel counts and refuses it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define WRAPPED(X) \
	X(open_device) X(query_device) X(query_port) X(reg_mr) X(reg_dmabuf_mr) X(dereg_mr) X(create_cq) X(destroy_cq) \
	X(create_qp) X(modify_qp) X(destroy_qp) X(get_cq_event) X(fork_init) X(is_fork_initialized)

static struct {
#define DECLARE(name) __typeof__(ibv_##name) *name;
	WRAPPED(DECLARE)
	DECLARE(alloc_pd) DECLARE(dealloc_pd) DECLARE(reg_mr_iova)
} real;

static long setting(const char *name) {
	const char *text = getenv(name);
	return text ? atol(text) : 0;
}

struct charge {
	void *owner;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct charge *next;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct charge *charges;
static _Atomic long registrations;

static void release(struct charge *c) {
	if (!c)
		return;
	if (c->mr) {
		void *mem = c->mr->addr;
		size_t size = c->mr->length;
		real.dereg_mr(c->mr);
		munmap(mem, size);
	}
	if (c->pd)
		real.dealloc_pd(c->pd);
	free(c);
}

// take gives NULL, with errno set, if the kernel refuses.
static struct charge *take(struct ibv_context *context, size_t size) {
	struct charge *c = calloc(1, sizeof *c);
	if (!size)
		return c;
	void *mem = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if ((c->pd = real.alloc_pd(context)) && (c->mr = real.reg_mr(c->pd, mem, size, IBV_ACCESS_LOCAL_WRITE)))
		return c;
	munmap(mem, size);
	release(c);
	errno = ENOMEM;
	return NULL;
}

// keep ties a charge to what was made, or undoes it if nothing was.
static void *keep(struct charge *c, void *owner) {
	if (!owner) {
		int cause = errno;
		release(c);
		errno = cause;
		return NULL;
	}
	pthread_mutex_lock(&mutex);
	c->owner = owner, c->next = charges, charges = c;
	pthread_mutex_unlock(&mutex);
	return owner;
}

// find returns an owner's charge, and with forget, takes it off the list.
static struct charge *find(void *owner, int forget) {
	pthread_mutex_lock(&mutex);
	struct charge **at = &charges;
	while (*at && (*at)->owner != owner)
		at = &(*at)->next;
	struct charge *c = *at;
	if (c && forget)
		*at = c->next;
	pthread_mutex_unlock(&mutex);
	return c;
}

static size_t span(size_t addr, size_t size, size_t page) { return (addr % page + size + page - 1) / page * page; }

static size_t page_size(void) { return setting("CARD_PAGE") ?: getenv("CARD") ? getpagesize() : 0; }
static size_t pages(size_t size) { return page_size() ? span(0, size, page_size()) : 0; }

static size_t power_of_two(size_t least) {
	size_t n = 1;
	while (n < least)
		n *= 2;
	return n;
}

// These give what each driver of rdma-core 65 pins for a queue pair with one piece of memory in a request, and for a completion queue.

// A send entry has room for the 192 bytes that bind a memory window, beside what goes inline.
static size_t mlx5_pair(struct ibv_qp_cap *c) {
	return pages(power_of_two(c->max_send_wr * span(0, 192 + span(0, 4 + c->max_inline_data, 16), 64)) + 16 * power_of_two(c->max_recv_wr));
}
static size_t mlx5_cq(size_t n) { return pages(64 * power_of_two(n + 1)); }

// With static entries. The send queue has 129 to spare, and 16 bytes beside each for finding packets again.
static size_t bnxt_pair(struct ibv_qp_cap *c) { return pages((128 + 16) * power_of_two(c->max_send_wr + 129)) + pages(128 * power_of_two(c->max_recv_wr + 1)); }
static size_t bnxt_cq(size_t n) { return pages(32 * power_of_two(2 * n + 1)); }

// An E810 counts in 32 bytes, of which the send queue has 258 to spare. Each queue has 64 bytes behind it.
static size_t irdma_pair(struct ibv_qp_cap *c) {
	size_t sends = 32 * power_of_two(c->max_send_wr * (c->max_inline_data > 39 ? 4 : 2) + 258), receives = 32 * power_of_two(c->max_recv_wr + 1);
	return pages(span(0, sends, 4096) + span(0, receives, 4096) + 64);
}
static size_t irdma_cq(size_t n) { return pages(32 * 2 * (n + 1)) + pages(64); }

static size_t erdma_pair(struct ibv_qp_cap *c) { return pages(32 * power_of_two(4 * c->max_send_wr)) + pages(32 * power_of_two(c->max_recv_wr)); }
static size_t erdma_cq(size_t n) { return pages(32 * power_of_two(n < 64 ? 64 : n)); }

static const struct model {
	const char *name;
	int most_inline, depth, reads, shares_receives;
	int doorbells;  // it pins a page of them
	int cq_refusal; // the errno, whatever the cause
	size_t (*pair)(struct ibv_qp_cap *), (*cq)(size_t);
} models[] = {
	{"mlx5", 828, 32768, 16, 1, 1, ENOMEM, mlx5_pair, mlx5_cq},
	{"mlx5-ib", 828, 32768, 16, 1, 1, ENOMEM, mlx5_pair, mlx5_cq},
	{"bnxt_re", 96, 32768, 126, 1, 0, ENOMEM, bnxt_pair, bnxt_cq},
	{"irdma", 101, 4063, 127, 0, 0, ENOMEM, irdma_pair, irdma_cq},
	{"erdma", 96, 8192, 128, 0, 1, EIO, erdma_pair, erdma_cq},
}, *model = models;

static int infiniband(void) { return model == &models[1]; }

static struct counts {
	_Atomic long sends, inline_sends, writes, writes_with_imm, reads, doorbells, empty_polls, sleeps;
} uncounted, *counts = &uncounted;

__attribute__((constructor)) static void start(void) {
	while (strcmp(model->name, getenv("CARD") ?: "mlx5"))
		if (++model == models + sizeof models / sizeof *models)
			abort();
	if (getenv("CARD_COUNTS")) {
		int fd = open(getenv("CARD_COUNTS"), O_RDWR);
		counts = mmap(NULL, sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
		close(fd);
	}
}

static struct ibv_context_ops real_ops;

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
	counts->doorbells++;
	for (struct ibv_send_wr *r = first; r; r = r->next)
		++*(r->opcode == IBV_WR_RDMA_READ ? &counts->reads : r->opcode == IBV_WR_RDMA_WRITE ? &counts->writes :
		    r->opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? &counts->writes_with_imm : r->send_flags & IBV_SEND_INLINE ? &counts->inline_sends : &counts->sends);
	return real_ops.post_send(qp, first, bad);
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions) {
	int count = real_ops.poll_cq(cq, most, completions);
	counts->empty_polls += !count;
	return count;
}

// Going to sleep takes one of these calls, and waking takes the other until it fails.
static int req_notify_cq(struct ibv_cq *cq, int solicited) {
	counts->sleeps++;
	return real_ops.req_notify_cq(cq, solicited);
}

static int get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **owner) {
	int result = real.get_cq_event(channel, cq, owner);
	counts->sleeps += result != 0;
	return result;
}

static struct ibv_context *open_device(struct ibv_device *device) {
	struct ibv_context *context = real.open_device(device);
	if (context) {
		real_ops = context->ops;
		context->ops.post_send = post_send, context->ops.poll_cq = poll_cq, context->ops.req_notify_cq = req_notify_cq;
	}
	return context;
}

static int query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
	int result = real.query_device(context, attr);
	attr->max_qp_wr = setting("CARD_DEPTH") ?: model->depth;
	attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = model->reads;
	if (!model->shares_receives)
		attr->max_srq = attr->max_srq_wr = 0;
	if (setting("CARD_REGION"))
		attr->max_mr_size = setting("CARD_REGION");
	return result;
}

static int query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr) {
	int result = real.query_port(context, port, attr);
	((struct ibv_port_attr *)attr)->flags = infiniband() ? IBV_QPF_GRH_REQUIRED : 0;
	return result;
}

static int protects_forks;

static int fork_init(void) { return protects_forks = setting("CARD_OLD_KERNEL"), 0; }

static enum ibv_fork_status is_fork_initialized(void) {
	return !setting("CARD_OLD_KERNEL") ? real.is_fork_initialized() : protects_forks ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

static void *refuse(int cause) { return errno = cause, NULL; }

// window gives what a card reaches at a GPU's address by the given path, or NULL.
static void *window(const char *path, uint64_t addr) {
	void *cuda = strcmp(getenv("CARD_GPU") ?: "", path) ? NULL : dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
	return cuda ? ((void *(*)(uint64_t))dlsym(cuda, "standin_window"))(addr) : NULL;
}

static struct ibv_mr *reg_window(struct ibv_pd *pd, void *mem, size_t size, uint64_t addr, int access) {
	struct ibv_mr *mr = real.reg_mr_iova(pd, mem, size, addr, access);
	registrations += mr != NULL;
	return mr;
}

static struct ibv_mr *reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t size, uint64_t addr, int fd, int access) {
	uint64_t range[2];
	void *mem = window("dma-buf", addr);
	if (mem && pread(fd, range, sizeof range, 0) == sizeof range && range[0] + offset == addr && offset + size <= range[1])
		return reg_window(pd, mem, size, addr, access);
	errno = mem ? EINVAL : EOPNOTSUPP;
	return NULL;
}

static struct ibv_mr *reg_mr(struct ibv_pd *pd, void *addr, size_t size, int access) {
	size_t page = page_size(), region = setting("CARD_REGION");
	long most = setting("CARD_REGISTRATIONS");
	if ((region && size > region) || (most && registrations >= most)) {
		errno = region && size > region ? EINVAL : ENOMEM;
		return NULL;
	}
	void *mem = window("peer memory", (uint64_t)addr);
	if (mem)
		return reg_window(pd, mem, size, (uint64_t)addr, access);
	struct charge *c = take(pd->context, page ? span((size_t)addr, size, page) - span((size_t)addr, size, getpagesize()) : 0);
	struct ibv_mr *mr = c ? keep(c, real.reg_mr(pd, addr, size, access)) : NULL;
	registrations += mr != NULL;
	if (mr && protects_forks)
		madvise((char *)addr - (size_t)addr % getpagesize(), span((size_t)addr, size, getpagesize()), MADV_DONTFORK);
	if (setting("CARD_LOG"))
		fprintf(stderr, "card: registered with %s ordering\n", access & IBV_ACCESS_RELAXED_ORDERING ? "relaxed" : "strict");
	return mr;
}

static int dereg_mr(struct ibv_mr *mr) {
	registrations--;
	release(find(mr, 1));
	return real.dereg_mr(mr);
}

// The first completion queue of a channel also stands for its device's page of doorbells.
static struct ibv_cq *create_cq(struct ibv_context *context, int entries, void *data, struct ibv_comp_channel *channel, int vector) {
	struct charge *bells = channel->refcnt ? NULL : take(context, model->doorbells * pages(64));
	if (!channel->refcnt && !keep(bells, bells ? channel : NULL))
		return refuse(model->cq_refusal);
	struct charge *c = take(context, model->cq(entries));
	struct ibv_cq *cq = c ? keep(c, real.create_cq(context, entries, data, channel, vector)) : NULL;
	if (!channel->refcnt)
		release(find(channel, 1));
	return cq ?: refuse(model->cq_refusal);
}

static int destroy_cq(struct ibv_cq *cq) {
	if (cq->channel->refcnt == 1)
		release(find(cq->channel, 1));
	release(find(cq, 1));
	return real.destroy_cq(cq);
}

static struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
	struct ibv_qp_cap asked = attr->cap;
	long most = setting("CARD_DEPTH") ?: model->depth;
	if (asked.max_send_wr > most || asked.max_recv_wr > most || asked.max_inline_data > model->most_inline || (attr->srq && !model->shares_receives))
		return refuse(EINVAL);
	// After a fork, the card and the process would have different pages for this queue.
	if (setting("CARD_OLD_KERNEL") && !protects_forks)
		return refuse(EFAULT);
	struct charge *c = take(pd->context, model->pair(&asked));
	struct ibv_qp *qp = c ? keep(c, real.create_qp(pd, attr)) : NULL;
	attr->cap = asked;
	return qp;
}

// An InfiniBand GID of as-card's ends in the device's IPv4 address. Only the second partition lets two ports talk.
static int modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *given, int mask) {
	static _Atomic long lookups;
	struct ibv_qp_attr attr = *given;
	struct ibv_ah_attr *to = &attr.ah_attr;
	if (attr.max_rd_atomic > model->reads || attr.max_dest_rd_atomic > model->reads || (infiniband() && mask & IBV_QP_PKEY_INDEX && attr.pkey_index-- != 1))
		return EINVAL;
	if (!(mask & IBV_QP_AV))
		return real.modify_qp(qp, &attr, mask);
	if (setting("CARD_LOG"))
		fprintf(stderr, "card: traffic class %d, service level %d, MTU %d\n", to->grh.traffic_class, to->sl, 128 << attr.path_mtu);
	if (lookups++ < setting("CARD_ARP"))
		return ETIMEDOUT;
	if (infiniband()) {
		if (!to->is_global || to->grh.sgid_index || to->dlid != to->grh.dgid.raw[15])
			return EINVAL;
		memcpy(to->grh.dgid.raw, (uint8_t[12]){[10] = 0xff, 0xff}, 12);
		to->grh.sgid_index = 1, to->dlid = 0;
	}
	return real.modify_qp(qp, &attr, mask);
}

static int destroy_qp(struct ibv_qp *qp) {
	release(find(qp, 1));
	return real.destroy_qp(qp);
}

// Pinion finds the library's functions by dlvsym, which a preloaded name does not affect.
void *dlvsym(void *library, const char *name, const char *version) {
	__typeof__(dlvsym) *lookup = dlsym(RTLD_NEXT, "dlvsym");
	void *found = lookup(library, name, version);
#define NOTE(wrapped) \
	if (strcmp(name, "ibv_" #wrapped) == 0) \
		real.wrapped = found;
	WRAPPED(NOTE) NOTE(alloc_pd) NOTE(dealloc_pd)
	if (strcmp(name, "ibv_reg_mr") == 0)
		real.reg_mr_iova = lookup(library, "ibv_reg_mr_iova", "IBVERBS_1.7");
#define REPLACE(wrapped) \
	if (found && strcmp(name, "ibv_" #wrapped) == 0) \
		return wrapped;
	WRAPPED(REPLACE)
	return found;
}
