// The extension module pinion._native: it lends Python objects' memory to libpinion, with the GIL released.
// ../src/pinion/_native.pyi gives its signatures.

#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include <stdio.h>
#include <stdlib.h>

#include "pinion.h"

// library.c

#define FUNCTIONS(X) \
	X(free_error) X(alloc) X(free) X(copy) X(open) X(close) X(describe) X(stats) X(barrier) X(await_start) X(await_end) X(wait) X(poll) \
	X(push) X(pull) X(list) X(push_pull) X(send_exchange) X(next_batch) X(respond) X(refuse) X(receive_into) X(fix_addresses) X(free_after) X(map_flag) X(queue_flag) \
	X(regroup) X(checkpoint) X(delete) X(step) X(pull_rows) X(push_rows) X(pull_bags) X(delete_rows) X(next_rows) X(tables) X(begin) X(commit) \
	X(invite) X(accept) X(subgroup) X(call_group) X(publish) X(fetch) X(open_version) X(versions) X(unpublish)

// The library is opened when it is first needed, so that a process may fork until then.
extern struct library {
#define MEMBER(name) __typeof__(pinion_##name) *name;
	FUNCTIONS(MEMBER)
} lib;

// What the package does in Python.
extern struct hooks {
	PyObject *error, *adapt, *when, *numpy, *torch, *irregular, *stage, *changed;
} hooks;

// Functions that return int give 0, or -1 with an exception set.
int load(void);
int check(pinion_error *error);
int invalid(const char *remedy, const char *format, ...);
int refuse_size(size_t most);
PyObject *exception_of(pinion_error *error);

// A call that blocks lies between begin and end. Signal handlers run meanwhile, and one that raises cancels it.
typedef struct {
	pinion_context context;
	PyThreadState *thread;
} blocking;

int prepare(blocking *b, PyObject *timeout);
void begin(blocking *b);
int end(blocking *b, pinion_error *error);

#define BLOCK(b, call) (begin(b), end(b, call))

// dtype.c

typedef struct {
	const char *name, *format; // format is NULL if the buffer protocol has none
	uint8_t code, bits;        // DLPack's
} dtype_info;

#define LAST_DTYPE PINION_COMPLEX128
extern const dtype_info dtypes[LAST_DTYPE + 1];

// These give 0 for a type that Pinion lacks.
pinion_dtype dtype_of_format(const char *format, Py_ssize_t size);
pinion_dtype dtype_of_dlpack(int code, int bits);

size_t bytes_of(const pinion_tensor *t);
PyObject *shape_of(const pinion_tensor *t);
PyObject *key_of(const pinion_tensor *t);

// hold.c

// A hold keeps a Python object's memory in place.
typedef struct {
	PyObject *object, *key;
	PyObject *storage; // a PyTorch tensor's, which the tensor itself may give up
	Py_buffer view;
	struct dl_versioned *lent;
	PyObject *written; // for note_change, if it is PyTorch's and a destination
	int readonly;
	int unseen; // autograd is not told
} hold;

// It fills t but for its key. h starts zeroed and has its key, and is to be let go even after a failure.
int take_hold(hold *h, pinion_tensor *t, PyObject *object, int writes, PyObject *after);
void let_go(hold *h);

// It tells autograd that a destination is being changed.
int note_change(hold *h);

// tensor.c

typedef struct Tensor {
	PyObject_VAR_HEAD
	pinion_tensor t; // with no key
	hold base;       // if the memory is another object's
	struct Tensor *next, **link; // among those of which a forked child gets a copy
	void *copy;      // during a fork
	void **streams;  // all that it has been lent to
	size_t stream_count;
	int64_t axes[];  // the shape, then the strides in bytes, then in elements
} Tensor;

extern PyTypeObject *tensor_type;
extern PyType_Spec tensor_spec;

// The tensor owns t's buffer, which is freed if it cannot be made.
Tensor *new_tensor(pinion_tensor *t);

// fork.c

void keep_private(Tensor *t);
void forget_private(Tensor *t);
void drop_copy(Tensor *t);
PyObject *py_before_fork(PyObject *module, PyObject *args);
PyObject *py_after_fork(PyObject *module, PyObject *in_child);

// module.c

// It gives (node, rank, workers, servers, address), or closes the node. text, if it is set, stands for the address.
PyObject *opened(pinion_node node, const char *text);

// It frees a text of the library's, and gives it as bytes unless the call has failed.
PyObject *take_text(int failed, char **text);

// flight.c, started.c, store.c, table.c, version.c, group.c, respond.c and memory.c

// What a call is to a program that ends without waiting for it.
typedef enum { READ, WRITE, COLLECTIVE } call_kind;

// A flight is what a call holds until it has finished.
typedef struct flight {
	struct flight *next; // among those that were dropped
	PyObject *lease;     // keeps the node open
	PyObject *write_back; // if some destinations are copies
	struct flight *later, **link; // among those that nobody waits for yet
	PyObject *capsule;            // its handle's, which it does not own; or NULL
	call_kind kind;
	int ended; // poll has found it finished, and has taken its error
	pinion_error *error;
	pinion_call call;
	size_t count, room, trace_count;
	pinion_tensor *tensors;
	pinion_trace *traces;
	hold holds[];
} flight;

// Every call ends with the same three arguments: after, timeout and later. That is False, or what a started call keeps alive.
typedef struct {
	flight *flight;
	size_t first_count;
	pinion_call *later;
	blocking blocking;
} launch;

enum {
	UNNAMED = 1, // A tensor that comes with no key is named by its index.
	UNSEEN = 2,  // Autograd is not told that destinations change, as it is not by PyTorch's own collectives.
};

// It reads sources, and then destinations. Either may be NULL. how is 0 or the bits above.
int prepare_launch(launch *l, PyObject *sources, PyObject *destinations, int how, size_t traces, PyObject *const *last);
PyObject *launched(launch *l, call_kind kind, int status);
void land(flight *f);
void reap(size_t most);

#define FAST(name) PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs)
#define ARITY(n) \
	if (nargs != n) \
	return PyErr_Format(PyExc_TypeError, "%s takes %d arguments", __func__, n)

#define NODE(name) \
	pinion_node name = PyLong_AsUnsignedLongLong(args[0]); \
	if (PyErr_Occurred()) \
	return NULL

FAST(push); FAST(pull); FAST(push_pull); FAST(exchange); FAST(wait); FAST(poll); FAST(spent);
PyObject *py_settle(PyObject *module, PyObject *args);
PyObject *py_step(PyObject *module, PyObject *args);
int as_optimizer(PyObject *given, pinion_optimizer *o);
PyObject *py_rows(PyObject *module, PyObject *args);
PyObject *py_bags(PyObject *module, PyObject *args);
PyObject *py_delete_rows(PyObject *module, PyObject *args);
PyObject *py_next_rows(PyObject *module, PyObject *args);
PyObject *py_delete(PyObject *module, PyObject *args);
PyObject *py_publish(PyObject *module, PyObject *args);
PyObject *py_fetch(PyObject *module, PyObject *args);
PyObject *py_open_version(PyObject *module, PyObject *args);
PyObject *py_unpublish(PyObject *module, PyObject *args);
FAST(collective);
PyObject *py_subgroup(PyObject *module, PyObject *args);
FAST(next_batch); FAST(respond); FAST(refuse);
PyObject *py_fix_addresses(PyObject *module, PyObject *args);
PyObject *py_receive_into(PyObject *module, PyObject *args);
PyObject *py_empty(PyObject *module, PyObject *args);
PyObject *py_view(PyObject *module, PyObject *args);
PyObject *py_copy(PyObject *module, PyObject *args);
PyObject *py_map_flag(PyObject *module, PyObject *args);
