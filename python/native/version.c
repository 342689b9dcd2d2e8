// Published versions. Each call gives the library's JSON.

#include "native.h"

static int as_want(PyObject *given, pinion_want *w) { return PyArg_Parse(given, "(sKpKp)", &w->name, &w->version, &w->wait, &w->after, &w->subset); }

// slices_of points into a list of bytes, which its caller has made and does not change. The result is for PyMem_Free.
static pinion_slice *slices_of(PyObject *given, const flight *f) {
	pinion_slice *all = PyMem_Calloc(f->count + 1, sizeof *all);
	if (!all)
		return PyErr_NoMemory(), NULL;
	for (size_t i = 0; i < f->count; i++) {
		char *numbers;
		Py_ssize_t size, dims = f->tensors[i].dims;
		PyObject *item = PyList_GetItem(given, i);
		if (!item || PyBytes_AsStringAndSize(item, &numbers, &size) ||
		    (size && size != 16 * dims && invalid("", "the slice of %R has %zd dimensions, and its whole has %zd", f->holds[i].key, dims, size / 16)))
			return PyMem_Free(all), NULL;
		if (size)
			all[i] = (pinion_slice){(int64_t *)numbers, (int64_t *)numbers + dims};
	}
	return all;
}

static PyObject *ended(launch *l, call_kind kind, int status, pinion_slice *slices, char *json) {
	PyObject *none = launched(l, kind, status);
	PyMem_Free(slices);
	Py_XDECREF(none);
	return take_text(!none, &json);
}

PyObject *py_publish(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	pinion_publication p;
	double seconds;
	PyObject *tensors, *places, *last[3] = {NULL, NULL, Py_False};
	launch l;
	if (!PyArg_ParseTuple(args, "K(ssiiisd)OOOO", &node, &p.name, &p.metadata, &p.keep, &p.rank, &p.ranks, &p.tag, &seconds, &tensors, &places, &last[0], &last[1]) ||
	    prepare_launch(&l, tensors, NULL, 0, 0, last))
		return NULL;
	p.join_timeout_ns = seconds >= 0 ? (int64_t)((seconds < 1e9 ? seconds : 1e9) * 1e9) : -1;
	char *json = NULL;
	pinion_slice *slices = slices_of(places, l.flight);
	int status = !slices || BLOCK(&l.blocking, lib.publish(&l.blocking.context, node, &p, l.flight->tensors, slices, l.flight->count, NULL, &json));
	return ended(&l, WRITE, status, slices, json);
}

PyObject *py_fetch(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	pinion_want w;
	PyObject *tensors, *places, *last[3] = {Py_None, NULL, Py_False};
	launch l;
	if (!PyArg_ParseTuple(args, "KO&OOO", &node, as_want, &w, &tensors, &places, &last[1]) || prepare_launch(&l, NULL, tensors, 0, 0, last))
		return NULL;
	char *json = NULL;
	pinion_slice *slices = slices_of(places, l.flight);
	int status = !slices || BLOCK(&l.blocking, lib.fetch(&l.blocking.context, node, &w, l.flight->tensors, slices, l.flight->count, NULL, &json));
	return ended(&l, READ, status, slices, json);
}

PyObject *py_open_version(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	pinion_want w;
	PyObject *timeout;
	blocking b;
	if (!PyArg_ParseTuple(args, "KO&O", &node, as_want, &w, &timeout) || prepare(&b, timeout))
		return NULL;
	pinion_node version = 0;
	char *json = NULL;
	int failed = BLOCK(&b, lib.open_version(&b.context, node, &w, &version, &json));
	PyObject *result = Py_BuildValue("KN", (unsigned long long)version, take_text(failed, &json));
	if (!result && version)
		lib.free_error(lib.close(version));
	return result;
}

PyObject *py_unpublish(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	const char *name;
	PyObject *timeout;
	blocking b;
	if (!PyArg_ParseTuple(args, "KsO", &node, &name, &timeout) || prepare(&b, timeout) || BLOCK(&b, lib.unpublish(&b.context, node, name)))
		return NULL;
	Py_RETURN_NONE;
}
