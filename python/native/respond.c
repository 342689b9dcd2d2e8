// A responder's requests.

#include "native.h"

// A capsule's pointer is its request's id, and it has a destructor until the request has ended.
#define REQUEST "pinion.request"

static void drop_request(PyObject *capsule) {
	lib.free_error(lib.refuse((uint64_t)PyCapsule_GetPointer(capsule, REQUEST), "its code dropped the request without responding"));
}

// berths maps (worker, key) to the memory that was named for it, which a tensor that lies there must keep.
static PyObject *adopt(pinion_tensor *t, int worker, PyObject *key, PyObject *berths) {
	Tensor *tensor = new_tensor(t);
	if (tensor && t->buffer && t->gpu == PINION_HOST && bytes_of(t))
		keep_private(tensor);
	t->buffer = 0;
	if (tensor && PyDict_Size(berths) > 0) {
		PyObject *at = Py_BuildValue("iO", worker, key);
		if (!at)
			Py_CLEAR(tensor);
		else
			tensor->base.object = Py_XNewRef(PyDict_GetItem(berths, at));
		Py_XDECREF(at);
	}
	return (PyObject *)tensor;
}

static int put(PyObject *list, size_t i, PyObject *item) { return !item || PyList_SetItem(list, i, item); }

// It gives (capsule, worker, keys, tensors, wanted, error).
static PyObject *describe(pinion_request *q, PyObject *berths) {
	if (q->error) {
		PyObject *error = exception_of(q->error);
		q->error = NULL;
		return Py_BuildValue("Oi[][][]N", Py_None, q->worker, error);
	}
	PyObject *keys = PyList_New(q->count), *tensors = PyList_New(q->count), *wanted = PyList_New(q->wanted_count), *capsule = NULL, *result = NULL;
	int failed = !keys || !tensors || !wanted;
	for (size_t i = 0; !failed && i < q->count; i++)
		failed = put(keys, i, key_of(&q->tensors[i])) || put(tensors, i, adopt(&q->tensors[i], q->worker, PyList_GetItem(keys, i), berths));
	for (size_t i = 0; !failed && i < q->wanted_count; i++)
		failed = put(wanted, i, Py_BuildValue("NiN", key_of(&q->wanted[i]), q->wanted[i].dtype, shape_of(&q->wanted[i])));
	if (!failed && (capsule = PyCapsule_New((void *)q->id, REQUEST, drop_request))) {
		q->id = q->count = 0;
		result = Py_BuildValue("NiOOOO", capsule, q->worker, keys, tensors, wanted, Py_None);
	}
	Py_XDECREF(keys);
	Py_XDECREF(tensors);
	Py_XDECREF(wanted);
	return result;
}

// discard ends what describe has not taken.
static void discard(pinion_request *q) {
	for (size_t i = 0; i < q->count; i++)
		lib.free_error(lib.free(&q->tensors[i]));
	if (q->id)
		lib.free_error(lib.refuse(q->id, "its code was interrupted"));
	lib.free_error(q->error);
}

FAST(next_batch) {
	ARITY(4);
	pinion_node node = PyLong_AsUnsignedLongLong(args[0]);
	size_t workers = PyLong_AsSize_t(args[1]);
	blocking b;
	if (PyErr_Occurred() || PyDict_Size(args[2]) < 0 || prepare(&b, args[3]))
		return NULL;
	pinion_request *batch = PyMem_Calloc(workers, sizeof *batch);
	if (!batch)
		return PyErr_NoMemory();
	PyObject *list = BLOCK(&b, lib.next_batch(&b.context, node, 1, batch, workers)) ? NULL : PyList_New(workers);
	for (size_t i = 0; i < workers; i++) {
		if (list && put(list, i, describe(&batch[i], args[2])))
			Py_CLEAR(list);
		discard(&batch[i]);
	}
	PyMem_Free(batch);
	return list;
}

FAST(respond) {
	ARITY(5);
	uint64_t id = (uint64_t)PyCapsule_GetPointer(args[0], REQUEST);
	launch l;
	if (!id || prepare_launch(&l, args[1], NULL, 1, 0, args + 2))
		return NULL;
	int status = BLOCK(&l.blocking, lib.respond(&l.blocking.context, id, l.flight->tensors, l.flight->count, l.later));
	if (!status)
		PyCapsule_SetDestructor(args[0], NULL);
	return launched(&l, COLLECTIVE, status);
}

FAST(refuse) {
	ARITY(2);
	uint64_t id = (uint64_t)PyCapsule_GetPointer(args[0], REQUEST);
	const char *why = id ? PyUnicode_AsUTF8AndSize(args[1], NULL) : NULL;
	return !why || check(lib.refuse(id, why)) ? NULL : Py_NewRef(Py_None);
}

PyObject *py_fix_addresses(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	blocking b;
	return !PyArg_ParseTuple(args, "K", &node) || prepare(&b, Py_None) || BLOCK(&b, lib.fix_addresses(node)) ? NULL : Py_NewRef(Py_None);
}

PyObject *py_receive_into(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	int worker;
	PyObject *key, *memory;
	blocking b;
	if (!PyArg_ParseTuple(args, "KiUO", &node, &worker, &key, &memory) || prepare(&b, Py_None))
		return NULL;
	pinion_tensor t = Py_TYPE(memory) == tensor_type ? ((Tensor *)memory)->t : (pinion_tensor){0};
	t.key = PyUnicode_AsUTF8AndSize(key, (Py_ssize_t *)&t.key_size);
	return !t.key || BLOCK(&b, lib.receive_into(node, worker, &t)) ? NULL : Py_NewRef(Py_None);
}
