// Ranks in C, with no server: they sum a vector, and pass their ranks around a ring.
//
//   cc allreduce.c -I$prefix/include -L$prefix/lib -Wl,-rpath,$prefix/lib -lpinion -o allreduce
//   for rank in 0 1 2; do ./allreduce scheduler=127.0.0.1:7070 workers=3 rank=$rank & done

#include <stdio.h>
#include <stdlib.h>

#include <pinion.h>

static void must(pinion_error *error) {
	if (error) {
		fprintf(stderr, "%s\n%s\n", error->cause, error->remedy);
		exit(1);
	}
}

int main(int argc, char **argv) {
	(void)argc;
	const pinion_context a_minute = {.timeout_ns = 60000000000};
	pinion_node group;
	pinion_info own;
	must(pinion_open(&a_minute, PINION_RANK, (const char *const *)argv + 1, &group));
	must(pinion_describe(group, &own));

	float values[2] = {1, (float)own.rank};
	const pinion_tensor vector = {.data = values, .dtype = PINION_FLOAT32, .dims = 1, .shape = (int64_t[]){2}};
	const pinion_collective sum = {.kind = PINION_ALL_REDUCE, .op = PINION_SUM, .in = &vector, .in_count = 1, .out = &vector, .out_count = 1};
	must(pinion_call_group(&a_minute, group, &sum, NULL));

	// The send is only started, so that no rank waits for the next.
	int32_t number, source;
	const pinion_tensor sent = {.data = &own.rank, .dtype = PINION_INT32}, received = {.data = &number, .dtype = PINION_INT32};
	const pinion_collective send = {.kind = PINION_SEND, .peer = (own.rank + 1) % own.workers, .in = &sent, .in_count = 1};
	const pinion_collective receive = {.kind = PINION_RECEIVE, .peer = PINION_ANY_SOURCE, .out = &received, .out_count = 1, .source = &source};
	pinion_call sending;
	must(pinion_call_group(&a_minute, group, &send, &sending));
	must(pinion_call_group(&a_minute, group, &receive, NULL));
	must(pinion_wait(&a_minute, sending));

	printf("the sums are %g and %g, and rank %d sent %d\n", values[0], values[1], source, number);
	must(pinion_close(group));
	return 0;
}
