// Finding a Python object's memory. What is plain is read here, and the rest goes through hooks.adapt.

#include "native.h"

#include "dlpack.h"

void let_go(hold *h) {
	if (h->lent && h->lent->release)
		h->lent->release(h->lent);
	h->lent = NULL;
	PyBuffer_Release(&h->view);
	Py_CLEAR(h->object);
	Py_CLEAR(h->storage);
	Py_CLEAR(h->written);
	Py_CLEAR(h->key);
}

// It reports whether the object is a buffer that can be used as it lies.
static int from_buffer(hold *h, pinion_tensor *t, PyObject *object) {
	if (!PyObject_CheckBuffer(object))
		return 0;
	if (PyObject_GetBuffer(object, &h->view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) {
		PyErr_Clear();
		return 0;
	}
	if (!(t->dtype = dtype_of_format(h->view.format, h->view.itemsize))) {
		PyBuffer_Release(&h->view);
		return 0;
	}
	t->data = h->view.buf, t->shape = (const int64_t *)h->view.shape, t->dims = h->view.ndim, h->readonly = h->view.readonly;
	return 1;
}

static int in_c_order(const dl_tensor *d) {
	int ordered = 1;
	int64_t step = 1;
	for (int i = d->dims - 1; d->strides && i >= 0; step *= d->shape[i--]) {
		if (d->shape[i] == 0)
			return 1;
		ordered &= d->shape[i] == 1 || d->strides[i] == step;
	}
	return ordered;
}

// Without this, a driver that Pinion cannot use would leave its pointers taken for the host's.
static int check_gpu(int gpu) {
	static uint64_t usable;
	if ((unsigned)gpu < 64 && usable >> gpu & 1)
		return 0;
	pinion_tensor nothing = {.dtype = PINION_UINT8, .dims = 1, .shape = (int64_t[]){0}, .ready = PINION_NOW};
	if (check(lib.alloc(&nothing, gpu)) || check(lib.free(&nothing)))
		return -1;
	usable |= (unsigned)gpu < 64 ? 1ull << gpu : 0;
	return 0;
}

static int from_dlpack(hold *h, pinion_tensor *t, const dl_tensor *d, uint64_t flags, int writes) {
	if (d->lanes != 1 || flags & DL_PADDED || !(t->dtype = dtype_of_dlpack(d->code, d->bits)))
		return invalid("view it as uint8", "tensor %R has the DLPack type (%d, %d, %d), which Pinion lacks", h->key, d->code, d->bits, d->lanes);
	if (!in_c_order(d))
		return invalid("give a contiguous tensor", "tensor %R is strided: its elements are not in C order with no gaps", h->key);
	if (writes && flags & DL_COPIED)
		return invalid("give another kind of tensor", "tensor %R is a destination, and its library lends only a copy of it", h->key);
	t->data = (char *)d->data + d->offset, t->shape = d->shape, t->dims = d->dims, h->readonly = flags & DL_READ_ONLY;
	if (d->device_type == DL_CUDA || d->device_type == DL_CUDA_MANAGED)
		return check_gpu(t->gpu = d->device_id);
	if (d->device_type != DL_CPU && d->device_type != DL_CUDA_HOST)
		return invalid("move it to the host or to a CUDA GPU", "tensor %R is on a device of the DLPack type %d", h->key, d->device_type);
	return 0;
}

// The capsule is never marked as used, so dropping it releases the tensor.
static int from_capsule(hold *h, pinion_tensor *t, PyObject *capsule, int writes) {
	if (PyCapsule_IsValid(capsule, DL_PLAIN))
		return from_dlpack(h, t, &((dl_plain *)PyCapsule_GetPointer(capsule, DL_PLAIN))->tensor, 0, writes);
	dl_versioned *v = PyCapsule_IsValid(capsule, DL_VERSIONED) ? PyCapsule_GetPointer(capsule, DL_VERSIONED) : NULL;
	if (!v || v->major != 1)
		return invalid("", "tensor %R gives %R, which is not an unused capsule of DLPack 1", h->key, capsule);
	return from_dlpack(h, t, &v->tensor, v->flags, writes);
}

// find_changed looks up PyTorch's function that tells autograd that tensors were changed in place.
static int find_changed(void) {
	PyObject *torch = PyImport_ImportModule("torch._C");
	hooks.changed = torch ? PyObject_GetAttrString(torch, "_increment_version") : NULL;
	Py_XDECREF(torch);
	return hooks.changed != NULL;
}

// table_of gives the table of PyTorch's tensors, whose streams hooks.when knows, or NULL. It remembers the last type.
static const dl_table *table_of(PyTypeObject *type) {
	static PyTypeObject *last;
	static const dl_table *table;
	if (type != last) {
		PyObject *capsule = PyObject_HasAttrString((PyObject *)type, "is_neg") && (hooks.changed || find_changed()) ? PyObject_GetAttrString((PyObject *)type, "__dlpack_c_exchange_api__") : NULL;
		PyTypeObject *old = last;
		table = PyCapsule_IsValid(capsule, DL_TABLE) ? PyCapsule_GetPointer(capsule, DL_TABLE) : NULL;
		last = (PyTypeObject *)Py_NewRef((PyObject *)type);
		PyErr_Clear();
		Py_XDECREF(capsule);
		Py_XDECREF((PyObject *)old);
	}
	return table && table->major == 1 ? table : NULL;
}

static int may_be_negated(PyObject *tensor) {
	PyObject *negated = PyObject_CallMethod(tensor, "is_neg", NULL);
	PyErr_Clear();
	Py_XDECREF(negated);
	return negated != Py_False;
}

// It reports whether the object has been lent as a tensor that needs no second look. A view that is
// conjugated or negated does, and DLPack hides that. Such a view is complex, strided, or one element.
static int borrow(hold *h, PyObject *object) {
	const dl_table *table = table_of(Py_TYPE(object));
	dl_versioned *v;
	if (!table || table->lend(object, &v)) {
		PyErr_Clear();
		return 0;
	}
	const dl_tensor *d = &v->tensor;
	pinion_dtype dtype = dtype_of_dlpack(d->code, d->bits);
	int several = 0;
	for (int i = 0; i < d->dims; i++)
		several |= d->shape[i] > 1;
	if (d->data && dtype && dtype != PINION_COMPLEX64 && dtype != PINION_COMPLEX128 && in_c_order(d) && (several || !may_be_negated(object)))
		h->lent = v;
	else if (v->release)
		v->release(v);
	return h->lent != NULL;
}

// What PyTorch lends holds the tensor, and not its storage, which the tensor gives up if it is given other data.
static int hold_storage(hold *h, PyObject *tensor, int writes) {
	static PyObject *name;
	if (!name && !(name = PyUnicode_InternFromString("untyped_storage")))
		return -1;
	return (h->storage = PyObject_CallMethodObjArgs(tensor, name, NULL)) && (!writes || h->unseen || (h->written = PyTuple_Pack(1, tensor))) ? 0 : -1;
}

// A tensor that hooks.adapt has lent comes with a function for this, since older releases of PyTorch have another.
int note_change(hold *h) {
	if (!h->written)
		return 0;
	PyObject *told = PyTuple_CheckExact(h->written) ? PyObject_CallFunctionObjArgs(hooks.changed, h->written, NULL) : PyObject_CallNoArgs(h->written);
	Py_XDECREF(told);
	return told ? 0 : -1;
}

// The hook gives a buffer or a capsule, and the true type if that one stands in for it.
static int adapt(hold *h, pinion_tensor *t, PyObject *object, int writes, PyObject *after) {
	if (borrow(h, object))
		return from_dlpack(h, t, &h->lent->tensor, h->lent->flags, writes) || hold_storage(h, object, writes) ? -1 : 0;
	PyObject *source, *written = NULL;
	int dtype;
	h->object = PyObject_CallFunctionObjArgs(hooks.adapt, h->key, object, writes ? Py_True : Py_False, after, NULL);
	if (!h->object || !PyArg_ParseTuple(h->object, "Oi|O", &source, &dtype, &written))
		return -1;
	h->written = h->unseen ? NULL : Py_XNewRef(written);
	if (!from_buffer(h, t, source) && from_capsule(h, t, source, writes))
		return -1;
	if (dtype > 0 && dtype <= LAST_DTYPE && dtypes[dtype].bits == dtypes[t->dtype].bits)
		t->dtype = dtype;
	return 0;
}

static int set_ready(pinion_tensor *t, PyObject *object, PyObject *after) {
	unsigned long long pointer;
	int ready;
	PyObject *when = PyObject_CallFunctionObjArgs(hooks.when, object, after, NULL);
	if (when && when != Py_None && PyArg_ParseTuple(when, "iK", &ready, &pointer))
		t->ready = ready, t->after = (void *)pointer;
	Py_XDECREF(when);
	return PyErr_Occurred() ? -1 : 0;
}

int take_hold(hold *h, pinion_tensor *t, PyObject *object, int writes, PyObject *after) {
	*t = (pinion_tensor){.gpu = PINION_HOST};
	if (Py_TYPE(object) == tensor_type) {
		*t = ((Tensor *)object)->t;
		t->buffer = 0, h->object = Py_NewRef(object), h->readonly = ((Tensor *)object)->base.readonly;
	} else if (!from_buffer(h, t, object) && adapt(h, t, object, writes, after)) {
		return -1;
	}
	if (writes && h->readonly)
		return invalid("give a writable tensor, such as a copy of it", "tensor %R is a destination, and it is read-only", h->key);
	return note_change(h) || (t->gpu != PINION_HOST && set_ready(t, object, after)) ? -1 : 0;
}
