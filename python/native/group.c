// Groups of ranks, and their calls.

#include "native.h"

// It takes a group, and ranks as 32-bit numbers in bytes.
PyObject *py_subgroup(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long parent;
	PyObject *ranks;
	pinion_node node;
	if (!PyArg_ParseTuple(args, "KS", &parent, &ranks) || load() ||
	    check(lib.subgroup(parent, (const int32_t *)PyBytes_AsString(ranks), PyBytes_Size(ranks) / sizeof(int32_t), &node)))
		return NULL;
	return opened(node, NULL);
}

// With None for the sources, the destinations are also those. A receive gives its source, in the bytes of one trace.
FAST(collective) {
	ARITY(10);
	pinion_collective c = {.kind = PyLong_AsLong(args[1]), .op = PyLong_AsLong(args[2]), .tag = PyLong_AsLongLong(args[4])};
	long peer = PyLong_AsLong(args[3]);
	NODE(node);
	launch l;
	int in_place = args[5] == Py_None, receives = c.kind == PINION_RECEIVE;
	if (prepare_launch(&l, in_place ? NULL : args[5], args[6], UNNAMED | UNSEEN, receives, args + 7))
		return NULL;
	flight *f = l.flight;
	c.peer = peer == (int32_t)peer ? peer : INT32_MAX, c.source = receives ? (int32_t *)f->traces : NULL;
	c.out = f->tensors + l.first_count, c.out_count = f->count - l.first_count;
	c.in = f->tensors, c.in_count = in_place ? c.out_count : l.first_count;
	return launched(&l, receives ? READ : COLLECTIVE, BLOCK(&l.blocking, lib.call_group(&l.blocking.context, node, &c, l.later)));
}
