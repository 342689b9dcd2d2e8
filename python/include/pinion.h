/*
 * Pinion's C interface. Link with -lpinion.
 *
 * Each function returns NULL, or an error that the caller frees. All are safe to call
 * from any thread. In a child that was forked after the library was loaded, all fail
 * with PINION_FORKED.
 *
 * Nodes, calls, requests and buffers are numbers. One that is not, or no longer, valid
 * gives PINION_INVALID. Zero a struct before filling it in.
 */
#ifndef PINION_H
#define PINION_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Errors */

typedef enum pinion_kind {
	PINION_FAILED = 1,  /* none of the kinds below */
	PINION_INVALID,     /* a wrong argument or setting */
	PINION_TIMEOUT,     /* the context's time ran out, or the job did not come together */
	PINION_CANCELLED,   /* by the context's function */
	PINION_MISMATCH,    /* a type or shape differs from the stored one, or from another process's */
	PINION_UNKNOWN_KEY, /* the key or the version is not stored */
	PINION_ABANDONED,   /* another process gave the call up */
	PINION_PEER_LEFT,   /* a process that was needed has closed */
	PINION_PEER_LOST,   /* it was killed, or cut off */
	PINION_REFUSED,     /* by a peer, which includes a wrong token or release */
	PINION_UNAVAILABLE, /* this machine lacks a provider or a GPU */
	PINION_LIMIT,       /* of the pool, of memlock, or of a table */
	PINION_GPU,         /* the GPU or its driver failed */
	PINION_CLOSED,      /* the node is */
	PINION_FORKED,
	PINION_ROLLED_BACK, /* with "durability=checkpoint", a server was lost, and the store went back to one; later calls work */
	PINION_REGROUPING,  /* a worker that was needed has called pinion_regroup */
	PINION_CHECKPOINT,  /* one could not be written, or is damaged */
	PINION_LOST         /* the key or table was on a server without "data" that was replaced; set it again, or delete it */
} pinion_kind;

typedef struct pinion_error {
	pinion_kind kind;
	int partial;        /* the write's outcome is unknown: it was applied wholly or not at all. If 0, nothing was applied. */
	int quarantined;    /* a peer may still touch the call's pool buffers: free them rather than reuse them */
	const char *cause;  /* what was tried, with the numbers */
	const char *remedy; /* the way out; may be empty */
	uint64_t version;   /* of that checkpoint, or 0 for an empty store */
	int touched;        /* a fetch had begun to fill its destination. If 0, that is unchanged. */
	int again;          /* a transaction may succeed if it is begun again */
} pinion_error;

/* Does nothing to NULL. */
void pinion_free_error(pinion_error *error);

/* What ends a call that blocks. With NULL, nothing does. */
typedef struct pinion_context {
	int64_t timeout_ns; /* 0 for none */

	/* If set, it is asked about 20 times a second, on the calling thread. */
	int (*cancelled)(void *argument);
	void *argument;
} pinion_context;

/* The most tensors that one call takes, and the most ids. */
#define PINION_MAX_TENSORS (1 << 17)
#define PINION_MAX_IDS (1 << 22)

/* Tensors */

/* A round can sum those of 8 bits or more. */
typedef enum pinion_dtype {
	PINION_FLOAT32 = 1, PINION_FLOAT64, PINION_FLOAT16, PINION_BFLOAT16, PINION_INT32, PINION_INT64,
	PINION_BOOL, PINION_INT8, PINION_INT16, PINION_UINT8, PINION_UINT16, PINION_UINT32, PINION_UINT64,
	PINION_COMPLEX64, PINION_FLOAT8_E4M3, PINION_FLOAT8_E5M2, PINION_FLOAT8_E8M0, PINION_FLOAT8_E4M3FNUZ,
	PINION_FLOAT8_E5M2FNUZ, PINION_FLOAT6_E2M3, PINION_FLOAT6_E3M2, PINION_FLOAT4, PINION_COMPLEX128
} pinion_dtype;

/* When memory on a GPU may be used. No call blocks for it. Host memory is ready at once. */
typedef enum pinion_ready {
	PINION_AFTER_STREAM, /* after what is queued so far on a cudaStream_t; NULL is the default stream */
	PINION_AFTER_EVENT,  /* after a cudaEvent_t, which is left alone until the call has finished */
	PINION_NOW
} pinion_ready;

#define PINION_HOST (-1)

typedef uint64_t pinion_buffer;

/* A key, and memory that holds its elements in C order. The struct, its key and its shape are read only during a call. */
typedef struct pinion_tensor {
	const char *key;
	size_t key_size; /* 0 if the key ends with a NUL */
	void *data;      /* on the host or on any GPU, which the library finds out */
	const int64_t *shape;
	int32_t dims;
	pinion_dtype dtype;
	pinion_ready ready;
	void *after; /* the stream or the event */

	/* The library sets these in the tensors that it gives, and never reads gpu. */
	int32_t gpu; /* or PINION_HOST */
	pinion_buffer buffer;
} pinion_tensor;

/*
 * Gives a tensor, whose type and shape are set, pool memory on a GPU or PINION_HOST. That is the
 * fastest to move. It comes from the pool of the last node opened, and may outlast the node.
 * A forked child shares it, and it is not used again while such a child lives.
 */
pinion_error *pinion_alloc(pinion_tensor *tensor, int gpu);

/* Frees the tensor's buffer, if it has one. On a GPU it is not used again before the tensor is ready. */
pinion_error *pinion_free(pinion_tensor *tensor);

/*
 * The same for a tensor that several streams have used. If one of them is capturing a graph,
 * which may use the memory at any later time, that is never used again.
 */
pinion_error *pinion_free_after(pinion_tensor *tensor, void *const *streams, size_t count);

/* Copies between tensors of one size, wherever they lie. It waits for no stream. */
pinion_error *pinion_copy(const pinion_tensor *dst, const pinion_tensor *src);

/* Nodes */

typedef uint64_t pinion_node;

typedef enum pinion_role {
	PINION_WORKER = 1, /* has a rank, and may use every call of a client */
	PINION_VISITOR,    /* only pushes and pulls */
	PINION_RESPONDER,  /* a server, whose exchanges the caller answers */
	PINION_SERVER,     /* only stores and sums */
	PINION_SCHEDULER,
	PINION_RANK /* of a group, which needs no server; see Collectives */
} pinion_role;

/*
 * Joins a job, or as its scheduler starts one. A worker waits for all servers and workers, and
 * a server or a client for all servers.
 *
 * settings is NULL, or a list that ends with NULL. Each is "NAME=VALUE", named as the flags of
 * kvserver: "scheduler=node0:7070", "rank=1", "gpu=0". A scheduler takes "listen", "workers",
 * "servers" and "groups", and a server "data" and "durability".
 * The PINION_ variables, their file and the launcher supply the rest.
 */
pinion_error *pinion_open(const pinion_context *context, pinion_role role, const char *const *settings, pinion_node *node);

/* Leaves the job, or aborts a transaction. Calls that have not finished fail, and must still be waited for. A server with "data" loses nothing. */
pinion_error *pinion_close(pinion_node node);

typedef struct pinion_info {
	int32_t rank, workers, servers; /* 0 where the role has none; a group's size is in workers */
	char address[128];              /* at which a scheduler or a server listens */
} pinion_info;

pinion_error *pinion_describe(pinion_node node, pinion_info *info);

/* Gives the providers in use, and the counts of the pool and the transport, as JSON. The caller calls free(). */
pinion_error *pinion_stats(pinion_node node, char **json);

enum { PINION_BOTH_ROLES = 1, PINION_OWN_GROUP = 2 };

/* Waits for all workers, or on a responder for all servers. scope is 0 or the bits above. A cancelled call still counts. */
pinion_error *pinion_barrier(const pinion_context *context, pinion_node node, int scope);

/*
 * Starts a new generation of workers, with those that joined and without those that left. Every worker calls it
 * at the same point. ranks has room for all workers, and count is set to how many there are now.
 */
pinion_error *pinion_regroup(const pinion_context *context, pinion_node node, int32_t *ranks, size_t *count);

/* Has the servers write a checkpoint. It holds every write that had finished. */
pinion_error *pinion_checkpoint(const pinion_context *context, pinion_node node, uint64_t *version);

/* For a scheduler: until its job has come together, and until no worker or server of it is left. The first is also for pinion_invite. */
pinion_error *pinion_await_start(const pinion_context *context, pinion_node node);
pinion_error *pinion_await_end(const pinion_context *context, pinion_node node);

/*
 * Calls
 *
 * With later NULL, a function returns when its call has finished. Otherwise it only starts the
 * call, and the tensors' memory must be left alone until pinion_wait has returned.
 *
 * A call that writes happens wholly or not at all, whatever its keys and servers.
 */

typedef uint64_t pinion_call;

/* Ends a call. If the context ends first, the call is cancelled. */
pinion_error *pinion_wait(const pinion_context *context, pinion_call call);

/* Says whether pinion_wait would return at once. */
pinion_error *pinion_poll(pinion_call call, int *finished);

/* Adds tensors to the store, or with set replaces the stored values. */
pinion_error *pinion_push(const pinion_context *context, pinion_node node, int set, const pinion_tensor *tensors, size_t count, pinion_call *later);

pinion_error *pinion_pull(const pinion_context *context, pinion_node node, const pinion_tensor *tensors, size_t count, pinion_call *later);

/* Lists the stored keys as JSON: [{"key": "w", "dtype": 1, "shape": [2, 3]}]. The caller calls free(). */
pinion_error *pinion_list(const pinion_context *context, pinion_node node, char **json);

/* Removes the tensors and tables under these tensors' keys. Their other fields are not read. */
pinion_error *pinion_delete(const pinion_context *context, pinion_node node, const pinion_tensor *keys, size_t count);

typedef enum pinion_optimizer_kind { PINION_SGD, PINION_ADAGRAD, PINION_ADAM, PINION_ADAMW, PINION_ROWWISE_ADAGRAD, PINION_FTRL } pinion_optimizer_kind;

/* The fields are as in PyTorch, and have no defaults. Adam's usual ones are 0.9, 0.999 and 1e-8. */
typedef struct pinion_optimizer {
	pinion_optimizer_kind kind;
	double learning_rate, weight_decay, momentum, beta1, beta2, epsilon;
	double l1, l2, beta; /* of FTRL, whose alpha is the learning rate */
} pinion_optimizer;

/* Has the servers apply gradients to stored keys of float32. */
pinion_error *pinion_step(const pinion_context *context, pinion_node node, const pinion_optimizer *optimizer, const pinion_tensor *gradients,
			  size_t count, pinion_call *later);

typedef enum pinion_init { PINION_ZEROS, PINION_UNIFORM /* from -scale to scale */, PINION_NORMAL /* with the deviation scale */ } pinion_init;

/* Rows by id. The table and each row are stored when they are first written. Every call gives the same description, up to dtype. */
typedef struct pinion_table {
	const char *key;
	size_t key_size; /* 0 if the key ends with a NUL */
	int64_t width;
	pinion_init init;
	float scale;
	uint64_t seed;
	pinion_dtype dtype; /* of the stored values: 0 for float32, PINION_BFLOAT16 or PINION_FLOAT16. Calls take and give float32. */

	/* These are off at 0. They are taken from each write, and reads ignore them. */
	int64_t max_rows;        /* the rows that were written longest ago go first */
	int64_t expire_after_ns; /* since a row's last write */
	int64_t admit_after;     /* the add or the step at which an id gets a row */
} pinion_table;

/*
 * Fills rows, which has count x width elements. A row that was never written has its first value, and is not
 * stored by this. ids and rows are host memory, here and below.
 */
pinion_error *pinion_pull_rows(const pinion_context *context, pinion_node node, const pinion_table *table, const uint64_t *ids, size_t count,
			       float *rows, pinion_call *later);

/* Runs of ids, as torch.nn.EmbeddingBag takes them. */
typedef struct pinion_bags {
	const uint64_t *ids;
	const float *weights; /* NULL, or one for each id */
	size_t id_count;
	const int64_t *offsets; /* where each bag starts in ids; the first is 0 */
	size_t count;
} pinion_bags;

/* Fills sums, which has a row for each bag. The servers sum where that moves fewer bytes. */
pinion_error *pinion_pull_bags(const pinion_context *context, pinion_node node, const pinion_table *table, const pinion_bags *bags, float *sums,
			       pinion_call *later);

/* As the set of pinion_push_rows, it also clears the rows' optimizer state. */
#define PINION_RESET 2

/* Adds to rows, or with set replaces them, or with an optimizer applies them as gradients. Those of a repeated id are merged first. */
pinion_error *pinion_push_rows(const pinion_context *context, pinion_node node, const pinion_table *table, int set, const pinion_optimizer *optimizer,
			       const uint64_t *ids, size_t count, const float *rows, pinion_call *later);

/* Removes rows, with their state. An id that has none is no error. */
pinion_error *pinion_delete_rows(const pinion_context *context, pinion_node node, const pinion_table *table, const uint64_t *ids, size_t count,
				 pinion_call *later);

/* A page of a scan. A copy of the table keeps up by taking each one's fields in order. */
typedef struct pinion_row_batch {
	int reset; /* the whole table follows, so a copy drops what it has */
	const uint64_t *gone;
	size_t gone_count;
	const uint64_t *ids;
	const float *rows;
	size_t count;
	const char *cursor; /* where to go on; once done is set, to the changes since the scan began */
	int done;
} pinion_row_batch;

/* Gives the batch that follows a cursor, on which the caller calls free(). With NULL a scan has all rows, and with "now" none. */
pinion_error *pinion_next_rows(const pinion_context *context, pinion_node node, const pinion_table *table, const char *cursor, pinion_row_batch **batch);

/* Lists the tables as JSON, each with the fields of a pinion_table and "rows": [{"key": "t", "width": 8, ... "rows": 5}]. The caller calls free(). */
pinion_error *pinion_tables(const pinion_context *context, pinion_node node, char **json);

/*
 * Gives a transaction on a client or a worker: a node that takes the calls above, from any thread. Its writes are staged,
 * and happen wholly or not at all at pinion_commit. Its reads see the store without them, and a pull of a key that it has
 * written is PINION_INVALID. End it with pinion_commit, or abort it with pinion_close.
 */
pinion_error *pinion_begin(pinion_node node, pinion_node *transaction);

/*
 * Waits for the transaction's calls, and applies its writes. If one of them has failed, it fails and applies none.
 * Whatever the result, the transaction has ended. Calls that were only started must still be given to pinion_wait.
 */
pinion_error *pinion_commit(const pinion_context *context, pinion_node transaction);

/* Gives each tensor of out the sum, or the mean, of all workers' tensors at that index of in. They may be the same. */
pinion_error *pinion_push_pull(const pinion_context *context, pinion_node node, int mean, const pinion_tensor *in, const pinion_tensor *out,
			       size_t count, pinion_call *later);

/* Nanoseconds on CLOCK_MONOTONIC. The middle four are of the server's host. */
typedef struct pinion_trace {
	int64_t started, sent;                       /* the call was made; its GPU tensors were ready */
	int64_t arrived, landed, responded, replied; /* it was announced; its tensors were there; replies were given; and written */
	int64_t received, finished;                  /* word of that came; the wait returned */
} pinion_trace;

typedef struct pinion_exchange {
	const pinion_tensor *send; /* to every server */
	size_t send_count;
	const pinion_tensor *receive; /* in equal runs, the first from server 0 */
	size_t receive_count;
	int loose;            /* a reply may be shorter than its tensor, or of another type */
	pinion_trace *traces; /* NULL, or one for each server, filled when the call has finished */
} pinion_exchange;

/* A worker's nth exchange is in each responder's nth batch, even if it is cancelled. */
pinion_error *pinion_send_exchange(const pinion_context *context, pinion_node node, const pinion_exchange *exchange, pinion_call *later);

/*
 * Versions
 *
 * slices is NULL, or has one for each tensor. version and json may be NULL. json describes the version, and the caller calls free():
 * {"name": "policy", "version": 7, "time": "2026-01-01T00:00:00Z", "bytes": 24, "moved_bytes": 3, "metadata": {"step": "70"}}
 */

/* Makes a tensor a part of a larger one. Both have the tensor's dimensions, or are NULL if it is whole. */
typedef struct pinion_slice {
	const int64_t *whole, *start;
} pinion_slice;

typedef struct pinion_publication {
	const char *name;
	const char *metadata; /* NULL, or a JSON object of strings */
	int32_t keep;         /* how many versions remain; 0 for two */

	/* For processes that publish one version together. They give the same tag, and another for each version. */
	int32_t rank, ranks;
	const char *tag;
	int64_t join_timeout_ns; /* for which they wait for each other; 0 for the node's */
} pinion_publication;

/* Stores tensors as the next version of a name. Those that are the same memory are stored once. */
pinion_error *pinion_publish(const pinion_context *context, pinion_node node, const pinion_publication *publication, const pinion_tensor *tensors,
			     const pinion_slice *slices, size_t count, uint64_t *version, char **json);

/* With only a name, it is the newest. */
typedef struct pinion_want {
	const char *name;
	uint64_t version; /* that one */
	int wait;         /* the newest, once that is later than after */
	uint64_t after;
	int subset; /* the destination may lack some of its keys */
} pinion_want;

/* Fills tensors from one version. If the node is an open version, it is that one, and want is not read. */
pinion_error *pinion_fetch(const pinion_context *context, pinion_node node, const pinion_want *want, const pinion_tensor *tensors,
			   const pinion_slice *slices, size_t count, uint64_t *version, char **json);

/*
 * Has the servers keep a version until pinion_close, for a caller that must see it first. Its json also has
 * "tensors": [{"key": "w", "dtype": 1, "shape": [2, 3], "tie": 0}], where tie is the index of the first with the same memory.
 */
pinion_error *pinion_open_version(const pinion_context *context, pinion_node node, const pinion_want *want, pinion_node *version, char **json);

/* Lists the versions that are kept, without their metadata. */
pinion_error *pinion_versions(const pinion_context *context, pinion_node node, char **json);

/* Removes every version of a name. */
pinion_error *pinion_unpublish(const pinion_context *context, pinion_node node, const char *name);

/*
 * Collectives
 *
 * A group is a node. Each of its processes opens it as PINION_RANK, with the settings "rank" and "workers" unless a launcher
 * gives them. Rank 0 listens at "scheduler", and the others dial that. Closing the group closes its subgroups.
 */

/*
 * For ranks that have no address to meet at, but can pass a text. Rank 0 invites, which returns at once, and then calls
 * pinion_await_start. The others accept. Unless a token is set, the invitation holds a new one, so keep it secret. The caller calls free().
 */
pinion_error *pinion_invite(const pinion_context *context, const char *const *settings, char **invitation, pinion_node *group);
pinion_error *pinion_accept(const pinion_context *context, const char *const *settings, const char *invitation, pinion_node *group);

/* Gives a group of these ranks, in this order, on the same connections. It waits for nobody. Only they call it, and for equal lists in one order. */
pinion_error *pinion_subgroup(pinion_node group, const int32_t *ranks, size_t count, pinion_node *subgroup);

/* "Parts" is a tensor for each rank, or one tensor that is cut into equal parts. What is not named is left empty. */
typedef enum pinion_collective_kind {
	PINION_ALL_REDUCE = 1, /* in, out */
	PINION_REDUCE,         /* in, and out on the root */
	PINION_REDUCE_SCATTER, /* parts in, out */
	PINION_ALL_GATHER,     /* in, parts out */
	PINION_GATHER,         /* in, and parts out on the root */
	PINION_SCATTER,        /* parts in on the root, out */
	PINION_BROADCAST,      /* out */
	PINION_ALL_TO_ALL,     /* parts in, parts out */
	PINION_BARRIER,
	PINION_SEND,   /* in */
	PINION_RECEIVE /* out */
} pinion_collective_kind;

typedef enum pinion_op { PINION_SUM, PINION_MEAN, PINION_PRODUCT, PINION_MIN, PINION_MAX, PINION_AND, PINION_OR, PINION_XOR } pinion_op;

#define PINION_ANY_SOURCE (-1)

typedef struct pinion_collective {
	pinion_collective_kind kind;
	pinion_op op;
	int32_t peer; /* the root, the destination or the source */
	int64_t tag;  /* of a send or a receive */
	const pinion_tensor *in; /* may share memory with out; keys are not used, and of shapes only the lengths */
	size_t in_count;
	const pinion_tensor *out;
	size_t out_count;
	int32_t *source; /* NULL, or set when a receive has finished */
} pinion_collective;

/*
 * A group's collectives run in the order of the calls. Sends and receives are independent of them, and of each other.
 * If the ranks' calls differ, all fail and nothing is changed. A collective that times out, is cancelled or needs a lost rank
 * breaks the group for good.
 */
pinion_error *pinion_call_group(const pinion_context *context, pinion_node group, const pinion_collective *collective, pinion_call *later);

/* Responding */

/* One worker's part of a batch. What it points to is valid until it has been refused, or its response has finished. */
typedef struct pinion_request {
	uint64_t id;
	int32_t worker;
	pinion_tensor *tensors; /* that the worker sent */
	size_t count;
	const pinion_tensor *wanted; /* that it waits for, with no data */
	size_t wanted_count;
	pinion_error *error; /* If set, the request has failed and needs no ending. The caller frees it. */
} pinion_request;

/*
 * Waits for each worker's next request, and fills batch, which has room for all workers, in rank
 * order. A call that is cancelled loses nothing. With keep, each tensor's memory outlasts its
 * request, until pinion_free. Once a worker has gone, it fails once.
 */
pinion_error *pinion_next_batch(const pinion_context *context, pinion_node node, int keep, pinion_request *batch, size_t room);

/* Writes a reply into each tensor that is wanted. After PINION_MISMATCH or PINION_INVALID the request is still open. */
pinion_error *pinion_respond(const pinion_context *context, uint64_t request, const pinion_tensor *replies, size_t count, pinion_call *later);

/* Ends a request, and makes the worker's exchange fail with why. */
pinion_error *pinion_refuse(uint64_t request, const char *why);

/* Has what a worker sends under the tensor's key land in its memory, one request at a time. With no data, it stops that. */
pinion_error *pinion_receive_into(pinion_node node, int worker, const pinion_tensor *tensor);

/*
 * Has each worker's key land at the same address whenever it has the same size, as a CUDA graph needs.
 * A key's next tensor waits until the request with its last has ended, and then overwrites that, even if it was kept.
 */
pinion_error *pinion_fix_addresses(pinion_node node);

/* Flags, by which a GPU stream signals the host or waits for it, also inside a graph */

/* Gives the address by which a GPU reaches page-locked host memory. */
pinion_error *pinion_map_flag(int gpu, void *host, void **mapped);

typedef enum pinion_flag_op {
	PINION_WRITE_FLAG,   /* sets the flag to the count */
	PINION_WAIT_FLAG,    /* holds the stream until the flag has reached the count */
	PINION_ADVANCE_COUNT /* adds 1 to the count */
} pinion_flag_op;

pinion_error *pinion_queue_flag(int gpu, void *stream, pinion_flag_op op, int64_t *flag, int64_t *count);

#ifdef __cplusplus
}
#endif

#endif
