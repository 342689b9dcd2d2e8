// Optimisers, tables and deletion.

#include "native.h"

static int as_optimizer(PyObject *given, pinion_optimizer *o) {
	return PyArg_Parse(given, "(idddddd)", &o->kind, &o->learning_rate, &o->weight_decay, &o->momentum, &o->beta1, &o->beta2, &o->epsilon);
}

PyObject *py_step(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	pinion_optimizer o;
	PyObject *gradients, *last[3];
	launch l;
	if (!PyArg_ParseTuple(args, "KO&OOOO", &node, as_optimizer, &o, &gradients, &last[0], &last[1], &last[2]) || prepare_launch(&l, gradients, NULL, 0, 0, last))
		return NULL;
	return launched(&l, WRITE, BLOCK(&l.blocking, lib.step(&l.blocking.context, node, &o, l.flight->tensors, l.flight->count, l.later)));
}

static int check_rows(const pinion_table *table, const pinion_tensor *ids, const pinion_tensor *rows) {
	size_t count = bytes_of(ids) / 8;
	if (ids->dtype != PINION_INT64 && ids->dtype != PINION_UINT64)
		return invalid("give 64-bit integers", "the ids are %s", dtypes[ids->dtype].name);
	if (rows->dtype != PINION_FLOAT32)
		return invalid("convert them to float32", "the rows are %s", dtypes[rows->dtype].name);
	if (table->width > 0 && (bytes_of(rows) / 4 != count * table->width || (rows->dims > 1 && rows->shape[rows->dims - 1] != table->width)))
		return invalid("give one row for each id", "there are %zu ids, and %zu elements that are not so many rows of %lld", count, bytes_of(rows) / 4,
			       (long long)table->width);
	return 0;
}

// how is None to pull, whether to set, or an optimiser.
PyObject *py_rows(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	pinion_table table;
	pinion_optimizer o;
	PyObject *key, *how, *given_ids, *given_rows, *last[3] = {Py_False};
	if (!PyArg_ParseTuple(args, "K(UlifK)OOOOO", &node, &key, &table.width, &table.init, &table.scale, &table.seed, &how, &given_ids, &given_rows, &last[1], &last[2]) ||
	    !(table.key = PyUnicode_AsUTF8AndSize(key, (Py_ssize_t *)&table.key_size)) || (PyTuple_Check(how) && !as_optimizer(how, &o)))
		return NULL;
	launch l;
	int pulls = how == Py_None;
	PyObject *in = pulls ? Py_BuildValue("{sO}", "ids", given_ids) : Py_BuildValue("{sOsO}", "ids", given_ids, "rows", given_rows);
	PyObject *out = in && pulls ? Py_BuildValue("{sO}", "out", given_rows) : NULL;
	int failed = PyErr_Occurred() || prepare_launch(&l, in, out, 0, 0, last);
	Py_XDECREF(in);
	Py_XDECREF(out);
	if (failed)
		return NULL;
	const pinion_context *context = &l.blocking.context;
	const pinion_tensor *ids = l.flight->tensors, *rows = ids + 1;
	size_t count = bytes_of(ids) / 8;
	return launched(&l, pulls ? READ : WRITE, check_rows(&table, ids, rows) ||
				    BLOCK(&l.blocking, pulls ? lib.pull_rows(context, node, &table, ids->data, count, rows->data, l.later)
							     : lib.push_rows(context, node, &table, how == Py_True, PyTuple_Check(how) ? &o : NULL, ids->data, count,
									     rows->data, l.later)));
}

PyObject *py_delete(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	PyObject *keys, *last[3] = {Py_None, NULL, Py_False};
	launch l;
	if (!PyArg_ParseTuple(args, "KOO", &node, &keys, &last[1]) || prepare_launch(&l, keys, NULL, 0, 0, last))
		return NULL;
	return launched(&l, WRITE, BLOCK(&l.blocking, lib.delete(&l.blocking.context, node, l.flight->tensors, l.flight->count)));
}
