// The library's functions. Go's runtime does not survive a fork, so each checks for one before it enters Go.

#include <pthread.h>
#include <string.h>

#include "_cgo_export.h"

static int forked;

static void note_fork(void) { forked = 1; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

// This error is never freed, so that a child need not allocate.
static pinion_error fork_error = {
	.kind = PINION_FORKED,
	.cause = "this process was forked from one that had loaded Pinion, which cannot be used in it",
	.remedy = "start the process by spawn or forkserver, or fork before Pinion is first used",
};

static pinion_error memory_error = {.kind = PINION_LIMIT, .cause = "a call failed, and there is no memory to say why", .remedy = ""};

pinion_error *new_error(pinion_kind kind, _GoString_ cause, _GoString_ remedy) {
	pinion_error *e = calloc(1, sizeof *e + cause.n + remedy.n + 2);
	if (!e)
		return &memory_error;
	char *text = (char *)(e + 1);
	*e = (pinion_error){.kind = kind, .cause = memcpy(text, cause.p, cause.n), .remedy = text + cause.n + 1};
	if (remedy.n)
		memcpy(text + cause.n + 1, remedy.p, remedy.n);
	return e;
}

void pinion_free_error(pinion_error *e) {
	if (e != &fork_error && e != &memory_error)
		free(e);
}

int is_cancelled(const pinion_context *context) { return context->cancelled(context->argument); }

char **current_environment(void) {
	extern char **environ;
	return environ;
}

// cgo declares no pointer as const.
#pragma GCC diagnostic ignored "-Wdiscarded-qualifiers"
#pragma GCC diagnostic ignored "-Wincompatible-pointer-types"
#define GO(call) { return forked ? &fork_error : call; }
#define CONTEXT const pinion_context *x
#define TENSORS const pinion_tensor *

pinion_error *pinion_alloc(pinion_tensor *t, int gpu) GO(goAlloc(t, gpu))
pinion_error *pinion_free(pinion_tensor *t) GO(goFree(t, NULL, 0))
pinion_error *pinion_free_after(pinion_tensor *t, void *const *streams, size_t count) GO(goFree(t, streams, count))
pinion_error *pinion_copy(TENSORS dst, TENSORS src) GO(goCopy(dst, src))
pinion_error *pinion_open(CONTEXT, pinion_role role, const char *const *settings, pinion_node *n) GO(goOpen(x, role, settings, n))
pinion_error *pinion_close(pinion_node n) GO(goClose(n))
pinion_error *pinion_begin(pinion_node n, pinion_node *transaction) GO(goBegin(n, transaction))
pinion_error *pinion_commit(CONTEXT, pinion_node transaction) GO(goCommit(x, transaction))
pinion_error *pinion_describe(pinion_node n, pinion_info *info) GO(goDescribe(n, info))
pinion_error *pinion_stats(pinion_node n, char **json) GO(goStats(n, json))
pinion_error *pinion_barrier(CONTEXT, pinion_node n, int scope) GO(goBarrier(x, n, scope))
pinion_error *pinion_await_start(CONTEXT, pinion_node n) GO(goAwaitJob(x, n, 0))
pinion_error *pinion_await_end(CONTEXT, pinion_node n) GO(goAwaitJob(x, n, 1))
pinion_error *pinion_wait(CONTEXT, pinion_call call) GO(goWait(x, call))
pinion_error *pinion_poll(pinion_call call, int *finished) GO(goPoll(call, finished))
pinion_error *pinion_push(CONTEXT, pinion_node n, int set, TENSORS t, size_t count, pinion_call *later) GO(goPush(x, n, set, t, count, later))
pinion_error *pinion_pull(CONTEXT, pinion_node n, TENSORS t, size_t count, pinion_call *later) GO(goPull(x, n, t, count, later))
pinion_error *pinion_list(CONTEXT, pinion_node n, char **json) GO(goList(x, n, json))
pinion_error *pinion_regroup(CONTEXT, pinion_node n, int32_t *ranks, size_t *count) GO(goRegroup(x, n, ranks, count))
pinion_error *pinion_checkpoint(CONTEXT, pinion_node n, uint64_t *version) GO(goCheckpoint(x, n, version))
pinion_error *pinion_delete(CONTEXT, pinion_node n, TENSORS keys, size_t count) GO(goDelete(x, n, keys, count))
pinion_error *pinion_step(CONTEXT, pinion_node n, const pinion_optimizer *o, TENSORS t, size_t count, pinion_call *later) GO(goStep(x, n, o, t, count, later))
pinion_error *pinion_pull_rows(CONTEXT, pinion_node n, const pinion_table *t, const uint64_t *ids, size_t count, float *rows, pinion_call *later)
	GO(goPullRows(x, n, t, ids, count, rows, later))
pinion_error *pinion_push_rows(CONTEXT, pinion_node n, const pinion_table *t, int set, const pinion_optimizer *o, const uint64_t *ids, size_t count,
			       const float *rows, pinion_call *later) GO(goPushRows(x, n, t, set, o, ids, count, rows, later))
pinion_error *pinion_pull_bags(CONTEXT, pinion_node n, const pinion_table *t, const pinion_bags *bags, float *sums, pinion_call *later)
	GO(goPullBags(x, n, t, bags, sums, later))
pinion_error *pinion_delete_rows(CONTEXT, pinion_node n, const pinion_table *t, const uint64_t *ids, size_t count, pinion_call *later)
	GO(goDeleteRows(x, n, t, ids, count, later))
pinion_error *pinion_next_rows(CONTEXT, pinion_node n, const pinion_table *t, const char *cursor, pinion_row_batch **batch) GO(goNextRows(x, n, t, cursor, batch))
pinion_error *pinion_tables(CONTEXT, pinion_node n, char **json) GO(goTables(x, n, json))
pinion_error *pinion_publish(CONTEXT, pinion_node n, const pinion_publication *p, TENSORS t, const pinion_slice *s, size_t count, uint64_t *version, char **json)
	GO(goPublish(x, n, p, t, s, count, version, json))
pinion_error *pinion_fetch(CONTEXT, pinion_node n, const pinion_want *w, TENSORS t, const pinion_slice *s, size_t count, uint64_t *version, char **json)
	GO(goFetch(x, n, w, t, s, count, version, json))
pinion_error *pinion_open_version(CONTEXT, pinion_node n, const pinion_want *w, pinion_node *version, char **json) GO(goOpenVersion(x, n, w, version, json))
pinion_error *pinion_versions(CONTEXT, pinion_node n, char **json) GO(goVersions(x, n, json))
pinion_error *pinion_unpublish(CONTEXT, pinion_node n, const char *name) GO(goUnpublish(x, n, name))
pinion_error *pinion_push_pull(CONTEXT, pinion_node n, int mean, TENSORS in, TENSORS out, size_t count, pinion_call *later)
	GO(goPushPull(x, n, mean, in, out, count, later))
pinion_error *pinion_send_exchange(CONTEXT, pinion_node n, const pinion_exchange *e, pinion_call *later) GO(goExchange(x, n, e, later))
pinion_error *pinion_invite(CONTEXT, const char *const *settings, char **invitation, pinion_node *n) GO(goInvite(x, settings, invitation, n))
pinion_error *pinion_accept(CONTEXT, const char *const *settings, const char *invitation, pinion_node *n) GO(goAccept(x, settings, invitation, n))
pinion_error *pinion_subgroup(pinion_node n, const int32_t *ranks, size_t count, pinion_node *sub) GO(goSubgroup(n, ranks, count, sub))
pinion_error *pinion_call_group(CONTEXT, pinion_node n, const pinion_collective *c, pinion_call *later) GO(goCollective(x, n, c, later))
pinion_error *pinion_next_batch(CONTEXT, pinion_node n, int keep, pinion_request *batch, size_t room) GO(goNextBatch(x, n, keep, batch, room))
pinion_error *pinion_respond(CONTEXT, uint64_t request, TENSORS t, size_t count, pinion_call *later) GO(goRespond(x, request, t, count, later))
pinion_error *pinion_refuse(uint64_t request, const char *why) GO(goRefuse(request, why))
pinion_error *pinion_receive_into(pinion_node n, int worker, TENSORS t) GO(goReceiveInto(n, worker, t))
pinion_error *pinion_fix_addresses(pinion_node n) GO(goFixAddresses(n))
pinion_error *pinion_map_flag(int gpu, void *host, void **mapped) GO(goMapFlag(gpu, (uintptr_t)host, (uintptr_t *)mapped))
pinion_error *pinion_queue_flag(int gpu, void *stream, pinion_flag_op op, int64_t *flag, int64_t *count)
	GO(goQueueFlag(gpu, (uintptr_t)stream, op, (uintptr_t)flag, (uintptr_t)count))
