// Tables.

#include "native.h"

static int as_table(PyObject *given, pinion_table *t) {
	PyObject *key;
	return PyArg_Parse(given, "(UlifKiLLL)", &key, &t->width, &t->init, &t->scale, &t->seed, &t->dtype, &t->max_rows, &t->expire_after_ns, &t->admit_after) &&
	       (t->key = PyUnicode_AsUTF8AndSize(key, (Py_ssize_t *)&t->key_size));
}

static int check_ids(const pinion_tensor *ids) {
	if (ids->dtype != PINION_INT64 && ids->dtype != PINION_UINT64)
		return invalid("give 64-bit integers", "the %.*s are %s", (int)ids->key_size, ids->key, dtypes[ids->dtype].name);
	return 0;
}

// check_rows wants a row for each element of ids, which may be the offsets of bags.
static int check_rows(int64_t width, const pinion_tensor *ids, const pinion_tensor *rows) {
	size_t count = bytes_of(ids) / 8;
	if (check_ids(ids))
		return -1;
	if (rows->dtype != PINION_FLOAT32)
		return invalid("convert them to float32", "the rows are %s", dtypes[rows->dtype].name);
	if (width > 0 && (bytes_of(rows) / 4 != count * width || (rows->dims > 1 && rows->shape[rows->dims - 1] != width)))
		return invalid("give one row for each", "there are %zu %.*s, and %zu elements that are not so many rows of %lld", count, (int)ids->key_size, ids->key,
			       bytes_of(rows) / 4, (long long)width);
	return 0;
}

// launch_with takes the references to in and out, of which the second may be NULL.
static int launch_with(launch *l, PyObject *in, PyObject *out, PyObject *const *last) {
	int failed = PyErr_Occurred() || prepare_launch(l, in, out, 0, 0, last);
	Py_XDECREF(in);
	Py_XDECREF(out);
	return failed;
}

// how is None to pull, the number that says whether to set, or an optimiser.
PyObject *py_rows(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	pinion_table table;
	pinion_optimizer o;
	PyObject *how, *given_ids, *given_rows, *last[3] = {Py_False};
	if (!PyArg_ParseTuple(args, "KO&OOOOO", &node, as_table, &table, &how, &given_ids, &given_rows, &last[1], &last[2]) || (PyTuple_Check(how) && !as_optimizer(how, &o)))
		return NULL;
	launch l;
	int pulls = how == Py_None, steps = PyTuple_Check(how), set = pulls || steps ? 0 : PyLong_AsLong(how);
	PyObject *in = pulls ? Py_BuildValue("{sO}", "ids", given_ids) : Py_BuildValue("{sOsO}", "ids", given_ids, "rows", given_rows);
	if (launch_with(&l, in, in && pulls ? Py_BuildValue("{sO}", "out", given_rows) : NULL, last))
		return NULL;
	const pinion_context *context = &l.blocking.context;
	const pinion_tensor *ids = l.flight->tensors, *rows = ids + 1;
	size_t count = bytes_of(ids) / 8;
	return launched(&l, pulls ? READ : WRITE, check_rows(table.width, ids, rows) ||
				    BLOCK(&l.blocking, pulls ? lib.pull_rows(context, node, &table, ids->data, count, rows->data, l.later)
							     : lib.push_rows(context, node, &table, set, steps ? &o : NULL, ids->data, count, rows->data, l.later)));
}

PyObject *py_delete_rows(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	pinion_table table;
	PyObject *given, *last[3] = {Py_False, NULL, Py_False};
	launch l;
	if (!PyArg_ParseTuple(args, "KO&OO", &node, as_table, &table, &given, &last[1]) || launch_with(&l, Py_BuildValue("{sO}", "ids", given), NULL, last))
		return NULL;
	const pinion_tensor *ids = l.flight->tensors;
	return launched(&l, WRITE, check_ids(ids) || BLOCK(&l.blocking, lib.delete_rows(&l.blocking.context, node, &table, ids->data, bytes_of(ids) / 8, NULL)));
}

// lists has the ids, the offsets and perhaps the weights.
PyObject *py_bags(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	pinion_table table;
	PyObject *lists, *out, *last[3] = {Py_False};
	launch l;
	if (!PyArg_ParseTuple(args, "KO&OOOO", &node, as_table, &table, &lists, &out, &last[1], &last[2]) ||
	    launch_with(&l, Py_NewRef(lists), Py_BuildValue("{sO}", "out", out), last))
		return NULL;
	const pinion_tensor *ids = l.flight->tensors, *offsets = ids + 1, *weights = l.flight->count > 3 ? ids + 2 : NULL, *sums = ids + l.flight->count - 1;
	const pinion_bags bags = {ids->data, weights ? weights->data : NULL, bytes_of(ids) / 8, offsets->data, bytes_of(offsets) / 8};
	return launched(&l, READ, check_ids(ids) || check_rows(table.width, offsets, sums) ||
				  (weights && (weights->dtype != PINION_FLOAT32 || bytes_of(weights) != 4 * bags.id_count) &&
				   invalid("give one float32 for each id", "there are %zu ids, and %zu bytes of %s as their weights", bags.id_count, bytes_of(weights), dtypes[weights->dtype].name)) ||
				  BLOCK(&l.blocking, lib.pull_bags(&l.blocking.context, node, &table, &bags, sums->data, l.later)));
}

PyObject *py_next_rows(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	pinion_table table;
	const char *cursor;
	PyObject *timeout, *result = NULL;
	pinion_row_batch *r = NULL;
	blocking b;
	if (PyArg_ParseTuple(args, "KO&sO", &node, as_table, &table, &cursor, &timeout) && !prepare(&b, timeout) && !BLOCK(&b, lib.next_rows(&b.context, node, &table, cursor, &r)))
		result = Py_BuildValue("iNNNsi", r->reset, PyByteArray_FromStringAndSize((char *)r->gone, 8 * r->gone_count), PyByteArray_FromStringAndSize((char *)r->ids, 8 * r->count),
				       PyByteArray_FromStringAndSize((char *)r->rows, 4 * r->count * table.width), r->cursor, r->done);
	free(r);
	return result;
}
