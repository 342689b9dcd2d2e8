// Calls the library wrongly, in a whole job of one process.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <pinion.h>

static void expect(int line, int kind, pinion_error *error) {
	if ((error ? (int)error->kind : 0) != kind) {
		printf("line %d: wanted the kind %d, and got %d: %s\n", line, kind, error ? (int)error->kind : 0, error ? error->cause : "no error");
		exit(1);
	}
	pinion_free_error(error);
}

#define OK(call) expect(__LINE__, 0, call)
#define FAILS(kind, call) expect(__LINE__, PINION_##kind, call)

static int always(void *calls) { return ++*(int *)calls; }

static void misuse_a_group(pinion_node worker, const pinion_tensor *good) {
	pinion_node first, second, sub;
	pinion_info info;
	char *invitation;
	const char *inviting[] = {"rank=0", "workers=2", "listen=127.0.0.1:0", NULL}, *accepting[] = {"rank=1", "workers=2", "listen=127.0.0.1:0", NULL};
	FAILS(INVALID, pinion_invite(NULL, inviting, NULL, &first));
	FAILS(INVALID, pinion_invite(NULL, inviting, &invitation, NULL));
	FAILS(INVALID, pinion_accept(NULL, accepting, NULL, &second));
	FAILS(INVALID, pinion_accept(NULL, accepting, "nonsense", &second));
	OK(pinion_invite(NULL, inviting, &invitation, &first));
	OK(pinion_accept(NULL, accepting, invitation, &second));
	OK(pinion_await_start(NULL, first));
	free(invitation);

	FAILS(INVALID, pinion_subgroup(first, NULL, 1, &sub));
	FAILS(INVALID, pinion_subgroup(first, (int32_t[]){0}, SIZE_MAX, &sub));
	FAILS(INVALID, pinion_subgroup(first, (int32_t[]){0, 7}, 2, &sub));
	OK(pinion_subgroup(second, (int32_t[]){1}, 1, &sub));
	OK(pinion_describe(sub, &info));
	if (info.rank != 0 || info.workers != 1)
		exit(1);

	const pinion_collective sum = {.kind = PINION_ALL_REDUCE, .in = good, .in_count = 1, .out = good, .out_count = 1}, barrier = {.kind = PINION_BARRIER};
	pinion_collective bad[5] = {sum, sum, sum, sum, sum};
	bad[0].kind = 0, bad[1].kind = 256 + PINION_ALL_REDUCE, bad[2].op = 256, bad[3].in = NULL, bad[4].out_count = 0;
	for (int i = 0; i < 5; i++)
		FAILS(INVALID, pinion_call_group(NULL, sub, &bad[i], NULL));
	OK(pinion_call_group(NULL, sub, &sum, NULL));
	FAILS(INVALID, pinion_call_group(NULL, sub, NULL, NULL));
	FAILS(INVALID, pinion_call_group(NULL, worker, &sum, NULL));
	FAILS(INVALID, pinion_push(NULL, first, 0, good, 1, NULL));
	FAILS(INVALID, pinion_await_end(NULL, first));

	int asked = 0;
	pinion_call call;
	OK(pinion_call_group(NULL, first, &barrier, &call));
	FAILS(MISMATCH, pinion_call_group(NULL, second, &sum, NULL));
	FAILS(MISMATCH, pinion_wait(NULL, call));
	FAILS(CANCELLED, pinion_call_group(&(pinion_context){.cancelled = always, .argument = &asked}, first, &sum, NULL));

	OK(pinion_close(second));
	FAILS(CLOSED, pinion_call_group(NULL, sub, &barrier, NULL));
	OK(pinion_close(sub));
	OK(pinion_close(first));
}

static void misuse_versions(pinion_node worker, const pinion_tensor *good) {
	pinion_publication publication = {.name = "m", .metadata = "{\"step\": 1}"};
	const pinion_want newest = {.name = "m"}, next = {.name = "m", .wait = 1, .after = 1};
	const pinion_slice second_half = {(int64_t[]){4}, (int64_t[]){2}}, outside = {(int64_t[]){4}, (int64_t[]){3}}, nowhere = {(int64_t[]){4}, NULL};
	float values[2];
	const pinion_tensor half = {.key = good->key, .data = values, .dtype = PINION_FLOAT32, .dims = 1, .shape = (int64_t[]){2}};
	pinion_node open;
	uint64_t version;
	char *json;
	FAILS(UNKNOWN_KEY, pinion_fetch(NULL, worker, &newest, good, NULL, 1, NULL, NULL));
	FAILS(INVALID, pinion_publish(NULL, worker, NULL, good, NULL, 1, NULL, NULL));
	FAILS(INVALID, pinion_publish(NULL, worker, &publication, good, NULL, 1, NULL, NULL));
	publication.metadata = "{\"step\": \"1\"}";
	FAILS(INVALID, pinion_publish(NULL, worker, &publication, NULL, NULL, 1, NULL, NULL));
	FAILS(INVALID, pinion_publish(NULL, worker, &publication, &half, &nowhere, 1, NULL, NULL));
	FAILS(INVALID, pinion_publish(NULL, worker, &publication, &half, &second_half, 1, NULL, NULL));
	OK(pinion_publish(NULL, worker, &publication, good, NULL, 1, NULL, NULL));
	FAILS(INVALID, pinion_fetch(NULL, worker, NULL, good, NULL, 1, NULL, NULL));
	FAILS(MISMATCH, pinion_fetch(NULL, worker, &newest, &half, NULL, 1, NULL, NULL));
	FAILS(INVALID, pinion_fetch(NULL, worker, &newest, &half, &outside, 1, NULL, NULL));
	FAILS(TIMEOUT, pinion_fetch(&(pinion_context){.timeout_ns = 1000000}, worker, &next, good, NULL, 1, NULL, NULL));
	FAILS(INVALID, pinion_open_version(NULL, worker, &newest, NULL, NULL));
	FAILS(INVALID, pinion_versions(NULL, worker, NULL));
	FAILS(INVALID, pinion_unpublish(NULL, worker, NULL));

	OK(pinion_open_version(NULL, worker, &newest, &open, NULL));
	OK(pinion_unpublish(NULL, worker, "m"));
	OK(pinion_fetch(NULL, open, NULL, &half, &second_half, 1, &version, &json));
	if (version != 1 || values[0] != 3 || values[1] != 4 || !strstr(json, "\"step\""))
		exit(printf("fetched %g, %g of %s\n", values[0], values[1], json));
	free(json);
	OK(pinion_close(open));
	FAILS(CLOSED, pinion_fetch(NULL, open, NULL, good, NULL, 1, NULL, NULL));
}

int main(void) {
	pinion_node scheduler, server, worker;
	pinion_info info;
	char setting[160];
	FAILS(INVALID, pinion_open(NULL, PINION_SCHEDULER, NULL, NULL));
	FAILS(INVALID, pinion_open(NULL, PINION_SCHEDULER, (const char *[]){"workers", NULL}, &scheduler));
	OK(pinion_open(NULL, PINION_SCHEDULER, NULL, &scheduler));
	OK(pinion_describe(scheduler, &info));
	snprintf(setting, sizeof setting, "scheduler=%s", info.address);
	const char *settings[] = {setting, NULL};
	FAILS(INVALID, pinion_open(NULL, 99, settings, &worker));
	OK(pinion_open(NULL, PINION_RESPONDER, settings, &server));
	OK(pinion_open(NULL, PINION_WORKER, settings, &worker));

	float values[4] = {1, 2, 3, 4};
	const pinion_tensor good = {.key = "x", .data = values, .dtype = PINION_FLOAT32, .dims = 1, .shape = (int64_t[]){4}};
	pinion_tensor bad[6] = {good, good, good, good, good, good};
	bad[0].data = NULL, bad[1].shape = NULL, bad[2].dims = -1, bad[3].dtype = 0, bad[4].dtype = 257, bad[5].shape = (int64_t[]){-4};
	for (int i = 0; i < 6; i++)
		FAILS(INVALID, pinion_push(NULL, worker, 0, &bad[i], 1, NULL));
	FAILS(INVALID, pinion_push(NULL, worker, 0, NULL, 1, NULL));
	FAILS(INVALID, pinion_push(NULL, server, 0, &good, 1, NULL));
	FAILS(CLOSED, pinion_push(NULL, 0, 0, &good, 1, NULL));
	FAILS(INVALID, pinion_send_exchange(NULL, worker, NULL, NULL));
	FAILS(INVALID, pinion_describe(worker, NULL));
	FAILS(INVALID, pinion_stats(worker, NULL));
	FAILS(INVALID, pinion_barrier(NULL, worker, 64));
	FAILS(INVALID, pinion_alloc(NULL, PINION_HOST));
	FAILS(INVALID, pinion_copy(NULL, &good));

	pinion_tensor owned = good;
	OK(pinion_alloc(&owned, PINION_HOST));
	pinion_tensor stale = owned;
	OK(pinion_free(&owned));
	FAILS(INVALID, pinion_free(&stale));

	const pinion_table table = {.key = "t", .width = 2};
	const pinion_optimizer sgd = {.kind = PINION_SGD, .learning_rate = 2};
	const uint64_t ids[] = {7, 7};
	float rows[4];
	FAILS(INVALID, pinion_pull_rows(NULL, worker, NULL, ids, 2, rows, NULL));
	FAILS(INVALID, pinion_pull_rows(NULL, worker, &table, ids, 2, NULL, NULL));
	FAILS(LIMIT, pinion_pull_rows(NULL, worker, &table, ids, 1 << 30, rows, NULL));
	FAILS(INVALID, pinion_push_rows(NULL, worker, &table, 0, &(pinion_optimizer){.kind = PINION_ADAM}, ids, 2, values, NULL));
	FAILS(INVALID, pinion_step(NULL, worker, NULL, &good, 1, NULL));
	FAILS(UNKNOWN_KEY, pinion_step(NULL, worker, &sgd, &good, 1, NULL));
	FAILS(INVALID, pinion_regroup(NULL, worker, NULL, NULL));
	FAILS(CHECKPOINT, pinion_checkpoint(NULL, worker, NULL));
	OK(pinion_push_rows(NULL, worker, &table, 0, &sgd, ids, 2, values, NULL));
	OK(pinion_pull_rows(NULL, worker, &table, ids, 1, rows, NULL));
	if (rows[0] != -8 || rows[1] != -12)
		return printf("the row is %g, %g\n", rows[0], rows[1]);

	pinion_row_batch *batch;
	pinion_bags bags = {.ids = ids, .id_count = 2, .count = 1};
	FAILS(INVALID, pinion_pull_bags(NULL, worker, &table, NULL, rows, NULL));
	FAILS(INVALID, pinion_pull_bags(NULL, worker, &table, &bags, rows, NULL));
	FAILS(INVALID, pinion_delete_rows(NULL, worker, &table, NULL, 1, NULL));
	FAILS(INVALID, pinion_delete_rows(NULL, worker, &(pinion_table){.key = "t", .width = 2, .max_rows = -1}, ids, 1, NULL));
	FAILS(INVALID, pinion_next_rows(NULL, worker, &table, NULL, NULL));
	FAILS(INVALID, pinion_next_rows(NULL, worker, &table, "?", &batch));
	bags.offsets = (int64_t[]){0};
	OK(pinion_pull_bags(NULL, worker, &table, &bags, rows, NULL));
	OK(pinion_next_rows(NULL, worker, &table, NULL, &batch));
	if (rows[1] != -24 || !batch->reset || batch->count != 1 || batch->ids[0] != 7 || batch->rows[1] != -12)
		return printf("the bag has %g, and the scan %zu rows\n", rows[1], batch->count);
	free(batch);
	OK(pinion_delete_rows(NULL, worker, &table, ids, 2, NULL));

	pinion_node transaction, inner;
	FAILS(INVALID, pinion_begin(worker, NULL));
	FAILS(INVALID, pinion_begin(server, &transaction));
	FAILS(INVALID, pinion_commit(NULL, worker));
	OK(pinion_begin(worker, &transaction));
	FAILS(INVALID, pinion_begin(transaction, &inner));
	FAILS(INVALID, pinion_barrier(NULL, transaction, 0));
	OK(pinion_push(NULL, transaction, 0, &good, 1, NULL));
	OK(pinion_close(transaction));
	FAILS(CLOSED, pinion_commit(NULL, transaction));
	OK(pinion_begin(worker, &transaction));
	OK(pinion_push(NULL, transaction, 0, &good, 1, NULL));
	FAILS(INVALID, pinion_push(NULL, transaction, 0, &bad[1], 1, NULL));
	FAILS(INVALID, pinion_commit(NULL, transaction));
	OK(pinion_begin(worker, &transaction));
	OK(pinion_push(NULL, transaction, 0, &good, 1, NULL));
	OK(pinion_commit(NULL, transaction));
	FAILS(CLOSED, pinion_push(NULL, transaction, 0, &good, 1, NULL));
	OK(pinion_pull(NULL, worker, &good, 1, NULL));
	if (values[0] != 1)
		return printf("%g of three transactions were applied\n", values[0]);

	int asked = 0;
	pinion_call call;
	pinion_request request;
	FAILS(INVALID, pinion_next_batch(NULL, server, 0, &request, 0));
	FAILS(TIMEOUT, pinion_next_batch(&(pinion_context){.timeout_ns = 1000}, server, 0, &request, 1));
	FAILS(CANCELLED, pinion_next_batch(&(pinion_context){.cancelled = always, .argument = &asked}, server, 0, &request, 1));
	OK(pinion_send_exchange(NULL, worker, &(pinion_exchange){.send = &good, .send_count = 1, .receive = &good, .receive_count = 1}, &call));
	OK(pinion_next_batch(NULL, server, 0, &request, 1));
	FAILS(MISMATCH, pinion_respond(NULL, request.id, NULL, 0, NULL));
	OK(pinion_respond(NULL, request.id, request.tensors, 1, NULL));
	FAILS(INVALID, pinion_refuse(request.id, NULL));
	OK(pinion_wait(NULL, call));
	FAILS(INVALID, pinion_wait(NULL, call));

	misuse_versions(worker, &good);
	misuse_a_group(worker, &good);

	OK(pinion_close(worker));
	FAILS(INVALID, pinion_close(worker));
	OK(pinion_close(server));
	OK(pinion_close(scheduler));
	puts("all refused");
	return 0;
}
