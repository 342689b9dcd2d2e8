// Making, viewing and copying tensors.

#include "native.h"

// More dimensions than the library takes.
#define MAX_DIMS 255

PyObject *py_empty(PyObject *Py_UNUSED(module), PyObject *args) {
	int64_t lengths[MAX_DIMS];
	pinion_tensor t = {.shape = lengths};
	PyObject *shape;
	int gpu;
	blocking b;
	if (!PyArg_ParseTuple(args, "O!ii", &PyTuple_Type, &shape, &t.dtype, &gpu) || prepare(&b, Py_None))
		return NULL;
	if (PyTuple_Size(shape) > MAX_DIMS)
		return invalid("", "a tensor cannot have %zd dimensions", PyTuple_Size(shape)), NULL;
	for (; t.dims < PyTuple_Size(shape); t.dims++)
		if ((lengths[t.dims] = PyLong_AsLongLong(PyTuple_GetItem(shape, t.dims))) == -1 && PyErr_Occurred())
			return NULL;
	return BLOCK(&b, lib.alloc(&t, gpu)) ? NULL : (PyObject *)new_tensor(&t);
}

// view_of gives a tensor that holds the object, as t describes it after edit.
static PyObject *view_of(PyObject *key, PyObject *object, int writes, int (*edit)(pinion_tensor *, int64_t *), int64_t *values) {
	hold h = {.key = Py_NewRef(key)};
	pinion_tensor t;
	Tensor *view = load() || take_hold(&h, &t, object, writes, Py_None) || edit(&t, values) ? NULL : new_tensor(&t);
	if (view)
		view->base = h;
	else
		let_go(&h);
	if (!view && PyErr_ExceptionMatches(hooks.irregular)) {
		PyErr_Clear();
		invalid("give a contiguous tensor in this machine's byte order", "tensor %R is strided or big-endian, and is to be used where it lies", key);
	}
	return (PyObject *)view;
}

// values are a piece's index and the number of pieces, which becomes its length.
static int cut(pinion_tensor *t, int64_t *values) {
	size_t size = bytes_of(t);
	if (values[0] < 0 || values[0] >= values[1] || size % values[1])
		return invalid("", "a tensor of %zu bytes cannot be cut into %lld equal pieces", size, (long long)values[1]);
	values[1] = size / values[1];
	t->data = (char *)t->data + values[0] * values[1], t->dtype = PINION_UINT8, t->dims = 1, t->shape = &values[1];
	return 0;
}

PyObject *py_view(PyObject *Py_UNUSED(module), PyObject *args) {
	PyObject *key, *object;
	long long piece, pieces;
	return PyArg_ParseTuple(args, "OOLL", &key, &object, &piece, &pieces) ? view_of(key, object, 1, cut, (int64_t[]){piece, pieces}) : NULL;
}

static int map(pinion_tensor *t, int64_t *gpu) { return check(lib.map_flag(t->gpu = *gpu, t->data, &t->data)); }

PyObject *py_map_flag(PyObject *Py_UNUSED(module), PyObject *args) {
	PyObject *key, *object;
	int gpu;
	return PyArg_ParseTuple(args, "OOi", &key, &object, &gpu) ? view_of(key, object, 1, map, (int64_t[]){gpu}) : NULL;
}

PyObject *py_copy(PyObject *Py_UNUSED(module), PyObject *args) {
	PyObject *dst, *src;
	launch l;
	if (!PyArg_ParseTuple(args, "OO", &dst, &src) || prepare_launch(&l, src, dst, 0, 0, (PyObject *[]){Py_None, Py_None, Py_False}))
		return NULL;
	pinion_tensor *t = l.flight->tensors;
	return launched(&l, READ, l.first_count == 1 && l.flight->count == 2 ? BLOCK(&l.blocking, lib.copy(&t[1], &t[0])) : invalid("", "a copy takes two tensors"));
}
