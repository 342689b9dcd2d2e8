// pinion.Tensor: memory that other libraries take through the buffer protocol or DLPack.

#include "native.h"

#include "dlpack.h"

PyTypeObject *tensor_type;

Tensor *new_tensor(pinion_tensor *t) {
	Tensor *self = (Tensor *)PyType_GenericAlloc(tensor_type, 3 * t->dims);
	if (!self) {
		lib.free_error(lib.free(t));
		return NULL;
	}
	self->t = *t;
	self->t.key = NULL, self->t.key_size = 0, self->t.shape = self->axes;
	int64_t step = 1;
	for (int i = t->dims - 1; i >= 0; step *= t->shape[i--]) {
		self->axes[i] = t->shape[i];
		self->axes[t->dims + i] = step * dtypes[t->dtype].bits / 8;
		self->axes[2 * t->dims + i] = step;
	}
	return self;
}

static void dealloc(Tensor *self) {
	drop_copy(self);
	forget_private(self);
	if (self->t.buffer)
		lib.free_error(lib.free_after(&self->t, self->streams, self->stream_count)); // It fails only in a forked child, or with the GPU.
	free(self->streams);
	let_go(&self->base);
	PyObject_Free(self);
	Py_DECREF(tensor_type);
}

static int get_buffer(Tensor *self, Py_buffer *view, int flags) {
	static char nothing;
	const pinion_tensor *t = &self->t;
	const dtype_info *type = &dtypes[t->dtype];
	view->obj = NULL;
	if (t->gpu != PINION_HOST)
		return PyErr_Format(PyExc_BufferError, "this tensor is on GPU %d: use DLPack, or pinion.copy", t->gpu), -1;
	if (flags & PyBUF_FORMAT && !type->format)
		return PyErr_Format(PyExc_BufferError, "the buffer protocol has no type %s: use DLPack", type->name), -1;
	if (PyBuffer_FillInfo(view, (PyObject *)self, t->data ? t->data : &nothing, bytes_of(t), self->base.readonly, flags))
		return -1;
	if (flags & PyBUF_FORMAT && flags & PyBUF_ND) {
		view->format = (char *)type->format, view->itemsize = type->bits / 8, view->ndim = t->dims, view->shape = (Py_ssize_t *)self->axes;
		view->strides = view->strides ? view->shape + t->dims : NULL;
	}
	return 0;
}

// A consumer may release a tensor on any thread.
static void release(void *managed, PyObject *owner) {
	free(managed);
	if (Py_IsInitialized()) {
		PyGILState_STATE state = PyGILState_Ensure();
		Py_DECREF(owner);
		PyGILState_Release(state);
	}
}

static void release_plain(dl_plain *m) { release(m, m->owner); }
static void release_versioned(dl_versioned *m) { release(m, m->owner); }

// A consumer renames the capsule that it takes.
static void drop_capsule(PyObject *capsule) {
	if (PyCapsule_IsValid(capsule, DL_PLAIN))
		release_plain(PyCapsule_GetPointer(capsule, DL_PLAIN));
	else if (PyCapsule_IsValid(capsule, DL_VERSIONED))
		release_versioned(PyCapsule_GetPointer(capsule, DL_VERSIONED));
}

static PyObject *dlpack_device(Tensor *self, PyObject *Py_UNUSED(none)) {
	return self->t.gpu == PINION_HOST ? Py_BuildValue("ii", DL_CPU, 0) : Py_BuildValue("ii", DL_CUDA, self->t.gpu);
}

// Calls wait for the last stream that a tensor was lent to, and the freeing of its memory waits for all.
// DLPack's 1 is the default stream. Its 2 is the lending thread's own, for which the default stream waits on any thread.
static int lend(Tensor *self, long long handle) {
	self->t.after = handle <= 2 ? NULL : (void *)handle;
	for (size_t i = 0; i < self->stream_count; i++)
		if (self->streams[i] == self->t.after)
			return 0;
	void **more = realloc(self->streams, (self->stream_count + 1) * sizeof *more);
	if (!more)
		return PyErr_NoMemory(), -1;
	(self->streams = more)[self->stream_count++] = self->t.after;
	return 0;
}

static PyObject *dlpack(Tensor *self, PyObject *args, PyObject *keywords) {
	static char *names[] = {"stream", "max_version", "dl_device", "copy", NULL};
	PyObject *stream = Py_None, *version = Py_None, *device = Py_None, *copy = Py_None;
	pinion_tensor *t = &self->t;
	int host = t->gpu == PINION_HOST, major = 0, minor, type = host ? DL_CPU : DL_CUDA, id = host ? 0 : t->gpu, to_type = type, to_id = id;
	if (!PyArg_ParseTupleAndKeywords(args, keywords, "|$OOOO", names, &stream, &version, &device, &copy) ||
	    (version != Py_None && !PyArg_Parse(version, "(ii)", &major, &minor)) || (device != Py_None && !PyArg_Parse(device, "(ii)", &to_type, &to_id)))
		return NULL;
	if (copy == Py_True || to_type != type || to_id != id)
		return PyErr_Format(PyExc_BufferError, "a pinion.Tensor lends only its own memory: use pinion.copy");
	long long handle = host || stream == Py_None ? 1 : PyLong_AsLongLong(stream);
	if (PyErr_Occurred() || (!host && handle >= 0 && lend(self, handle)))
		return NULL;
	dl_tensor d = {t->data, type, id, t->dims, dtypes[t->dtype].code, dtypes[t->dtype].bits, 1, self->axes, self->axes + 2 * t->dims, 0};
	void *managed = malloc(sizeof(dl_versioned));
	if (!managed)
		return PyErr_NoMemory();
	if (major >= 1)
		*(dl_versioned *)managed = (dl_versioned){1, 0, self, release_versioned, self->base.readonly ? DL_READ_ONLY : 0, d};
	else
		*(dl_plain *)managed = (dl_plain){d, self, release_plain};
	PyObject *capsule = PyCapsule_New(managed, major >= 1 ? DL_VERSIONED : DL_PLAIN, drop_capsule);
	if (capsule)
		Py_INCREF((PyObject *)self);
	else
		free(managed);
	return capsule;
}

static PyObject *as_numpy(PyObject *self, PyObject *Py_UNUSED(none)) { return PyObject_CallFunctionObjArgs(hooks.numpy, self, NULL); }
static PyObject *as_torch(PyObject *self, PyObject *Py_UNUSED(none)) { return PyObject_CallFunctionObjArgs(hooks.torch, self, NULL); }

// NumPy asks for this when the buffer protocol has failed, and would otherwise make an array of objects.
static PyObject *as_array(PyObject *self, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords)) { return as_numpy(self, NULL); }

static PyObject *get_shape(Tensor *self, void *Py_UNUSED(c)) { return shape_of(&self->t); }
static PyObject *get_dtype(Tensor *self, void *Py_UNUSED(c)) { return PyUnicode_FromString(dtypes[self->t.dtype].name); }
static PyObject *get_nbytes(Tensor *self, void *Py_UNUSED(c)) { return PyLong_FromSize_t(bytes_of(&self->t)); }
static PyObject *get_address(Tensor *self, void *Py_UNUSED(c)) { return PyLong_FromVoidPtr(self->t.data); }
static PyObject *get_gpu(Tensor *self, void *Py_UNUSED(c)) { return self->t.gpu == PINION_HOST ? Py_NewRef(Py_None) : PyLong_FromLong(self->t.gpu); }

static PyObject *repr(Tensor *self) {
	PyObject *shape = shape_of(&self->t), *gpu = get_gpu(self, NULL);
	PyObject *text = shape && gpu ? PyUnicode_FromFormat("pinion.Tensor(%R, '%s', gpu=%R)", shape, dtypes[self->t.dtype].name, gpu) : NULL;
	Py_XDECREF(shape);
	Py_XDECREF(gpu);
	return text;
}

static PyMethodDef methods[] = {
	{"numpy", as_numpy, METH_NOARGS, "Give a NumPy array that shares this memory."},
	{"torch", as_torch, METH_NOARGS, "Give a PyTorch tensor that shares this memory."},
	{"__array__", (PyCFunction)(void (*)(void))as_array, METH_VARARGS | METH_KEYWORDS, NULL},
	{"__dlpack__", (PyCFunction)(void (*)(void))dlpack, METH_VARARGS | METH_KEYWORDS, NULL},
	{"__dlpack_device__", (PyCFunction)dlpack_device, METH_NOARGS, NULL},
	{0},
};

static PyGetSetDef properties[] = {
	{.name = "shape", .get = (getter)get_shape},
	{.name = "dtype", .get = (getter)get_dtype, .doc = "The name of the elements' type, such as 'float32'."},
	{.name = "nbytes", .get = (getter)get_nbytes},
	{.name = "address", .get = (getter)get_address},
	{.name = "gpu", .get = (getter)get_gpu, .doc = "The GPU's number, or None on the host."},
	{0},
};

PyType_Spec tensor_spec = {
	.name = "pinion.Tensor",
	.basicsize = sizeof(Tensor),
	.itemsize = sizeof(int64_t),
	.flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE,
	.slots = (PyType_Slot[]){
		{Py_tp_doc, "Memory on the host or a GPU, with a type and a shape. It lasts as long as any array that shares it."},
		{Py_tp_dealloc, dealloc}, {Py_tp_repr, repr}, {Py_bf_getbuffer, get_buffer}, {Py_tp_methods, methods}, {Py_tp_getset, properties}, {0},
	},
};
