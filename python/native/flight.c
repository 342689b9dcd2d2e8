// Calls, and the tensors that they hold while they are under way.

#include "native.h"

#include <string.h>

// An exchange receives the most: 1,024 tensors from each of 512 servers. The library holds any other call to its own limit.
#define MOST (4 * PINION_MAX_TENSORS)

void land(flight *f) {
	for (size_t i = 0; i < f->count; i++)
		let_go(&f->holds[i]);
	lib.free_error(f->error);
	Py_XDECREF(f->write_back);
	Py_XDECREF(f->lease);
	PyMem_Free(f);
}

// It takes the key's reference.
static int add(flight *f, PyObject *key, PyObject *object, int writes, PyObject *after) {
	if (!key)
		return -1;
	hold *h = &f->holds[f->count];
	pinion_tensor *t = &f->tensors[f->count++];
	Py_ssize_t size;
	if (!PyUnicode_Check(h->key = key))
		return PyErr_Format(PyExc_TypeError, "a key is a str, and %R is not", key), -1;
	if (take_hold(h, t, object, writes, after) || !(t->key = PyUnicode_AsUTF8AndSize(key, &size)))
		return -1;
	t->key_size = size;
	return 0;
}

// at_most lists what an iterable gives, up to one more than a call takes.
static PyObject *at_most(PyObject *given) {
	PyObject *iterator = given ? PyObject_GetIter(given) : NULL, *all = iterator ? PyList_New(0) : NULL, *item;
	while (all && PyList_Size(all) <= MOST && (item = PyIter_Next(iterator))) {
		if (PyList_Append(all, item))
			Py_CLEAR(all);
		Py_DECREF(item);
	}
	if (PyErr_Occurred())
		Py_CLEAR(all);
	Py_XDECREF(iterator);
	return all;
}

// listed gives a dict, a list or a tuple. Hooks run while it is read, so its length is not relied on.
static PyObject *listed(PyObject *given) {
	if (!given)
		return PyTuple_New(0);
	if (PyDict_CheckExact(given) || PyList_CheckExact(given) || PyTuple_CheckExact(given))
		return Py_NewRef(given);
	if (PyObject_HasAttrString(given, "keys")) {
		PyObject *items = PyObject_CallMethod(given, "items", NULL), *all = at_most(items);
		Py_XDECREF(items);
		return all;
	}
	if (PyObject_CheckBuffer(given) || PyObject_HasAttrString(given, "__dlpack__") || PyUnicode_Check(given))
		return PyErr_Format(PyExc_TypeError, "a call takes several tensors, as in {\"key\": tensor}, and not one %R", Py_TYPE(given));
	return at_most(given);
}

static int add_all(flight *f, PyObject *all, int writes, int unnamed, PyObject *after) {
	Py_ssize_t at = 0;
	for (int status = 0;; ) {
		PyObject *key, *item, *object;
		if (status || f->count == f->room)
			return status;
		if (PyDict_CheckExact(all)) {
			if (!PyDict_Next(all, &at, &key, &object))
				return 0;
			Py_INCREF(key), item = Py_NewRef(object);
		} else if (at >= PySequence_Size(all)) {
			return 0;
		} else if (!(object = item = PySequence_GetItem(all, at++))) {
			return -1;
		} else if (PyTuple_Check(item) && PyTuple_Size(item) == 2) {
			key = Py_NewRef(PyTuple_GetItem(item, 0)), object = PyTuple_GetItem(item, 1);
		} else if (unnamed && at <= 10) {
			key = PyUnicode_FromOrdinal('0' + at - 1);
		} else {
			key = unnamed ? PyUnicode_FromFormat("%zd", at - 1) : PyErr_Format(PyExc_TypeError, "each tensor needs a key, as in {\"key\": tensor}");
		}
		status = add(f, key, object, writes, after);
		Py_DECREF(item);
	}
}

// board gives the flight that holds a call's tensors, or NULL.
static flight *board(launch *l, PyObject *in, PyObject *out, int how, size_t traces, PyObject *after) {
	int unnamed = how & UNNAMED;
	size_t first = PyObject_Size(in), room = first + PyObject_Size(out), most = unnamed ? MOST : PINION_MAX_TENSORS;
	if (first > most || room - first > most)
		return refuse_size(most), NULL;
	flight *f = PyMem_Calloc(1, sizeof *f + room * (sizeof(hold) + sizeof(pinion_tensor)) + traces * sizeof(pinion_trace));
	if (!f)
		return PyErr_NoMemory(), NULL;
	f->tensors = (pinion_tensor *)(f->holds + room), f->traces = (pinion_trace *)(f->tensors + room);
	f->room = first, f->trace_count = traces;
	for (size_t i = first; i < room; i++)
		f->holds[i].unseen = how & UNSEEN;
	int status = add_all(f, in, 0, unnamed, after);
	l->first_count = f->count, f->room = room;
	if (status || add_all(f, out, 1, unnamed, after))
		land(f), f = NULL;
	return f;
}

// may_have_copies reports whether a call has destinations, and a source that went through hooks.adapt.
static int may_have_copies(const flight *f, size_t sources) {
	for (size_t i = 0; sources < f->count && i < sources; i++)
		if (f->holds[i].object && PyTuple_CheckExact(f->holds[i].object))
			return 1;
	return 0;
}

int prepare_launch(launch *l, PyObject *sources, PyObject *destinations, int how, size_t traces, PyObject *const *last) {
	if (prepare(&l->blocking, last[1]))
		return -1;
	reap(2);
	PyObject *in = listed(sources), *out = in ? listed(destinations) : NULL;
	flight *f = out ? board(l, in, out, how, traces, last[0]) : NULL;
	if (f ? may_have_copies(f, l->first_count) : out && PyErr_ExceptionMatches(hooks.irregular)) {
		PyErr_Clear();
		PyObject *staged = PyObject_CallFunctionObjArgs(hooks.stage, in, out, NULL);
		if (f && staged != Py_None)
			land(f), f = NULL;
		if (!f && staged && PyTuple_Size(staged) == 2 && (f = board(l, in, PyTuple_GetItem(staged, 0), how, traces, last[0])))
			f->write_back = Py_NewRef(PyTuple_GetItem(staged, 1));
		Py_XDECREF(staged);
	}
	Py_XDECREF(in);
	Py_XDECREF(out);
	if (!(l->flight = f))
		return -1;
	f->lease = last[2] == Py_False ? NULL : Py_NewRef(last[2]);
	l->later = f->lease ? &f->call : NULL;
	return 0;
}

FAST(push) {
	ARITY(6);
	NODE(node);
	launch l;
	if (prepare_launch(&l, args[2], NULL, 0, 0, args + 3))
		return NULL;
	return launched(&l, WRITE, BLOCK(&l.blocking, lib.push(&l.blocking.context, node, args[1] == Py_True, l.flight->tensors, l.flight->count, l.later)));
}

FAST(pull) {
	ARITY(5);
	NODE(node);
	launch l;
	if (prepare_launch(&l, NULL, args[1], 0, 0, args + 2))
		return NULL;
	return launched(&l, READ, BLOCK(&l.blocking, lib.pull(&l.blocking.context, node, l.flight->tensors, l.flight->count, l.later)));
}

static int compare_keys(const pinion_tensor *a, const pinion_tensor *b) {
	return a->key_size != b->key_size ? (a->key_size < b->key_size ? -1 : 1) : memcmp(a->key, b->key, a->key_size);
}

static int compare_places(const void *a, const void *b) {
	const pinion_tensor *x = *(pinion_tensor *const *)a, *y = *(pinion_tensor *const *)b;
	int order = compare_keys(x, y);
	return order ? order : (x > y) - (x < y);
}

// pair_up orders the results as the tensors with the same keys are.
static int pair_up(flight *f, size_t count) {
	pinion_tensor *in = f->tensors, *out = in + count;
	size_t paired = 0;
	if (f->count != 2 * count)
		return invalid("give it the same keys", "out has %zu tensors, for %zu results", f->count - count, count);
	while (paired < count && !compare_keys(&in[paired], &out[paired]))
		paired++;
	if (paired == count)
		return 0;
	// Tensors with one key keep their order.
	pinion_tensor **sorted = PyMem_Calloc(2 * count, sizeof *sorted), *results = PyMem_Calloc(count, sizeof *results);
	int status = sorted && results ? 0 : (PyErr_NoMemory(), -1);
	for (size_t i = 0; !status && i < 2 * count; i++)
		sorted[i] = &in[i];
	for (int half = 0; !status && half < 2; half++)
		qsort(sorted + half * count, count, sizeof *sorted, compare_places);
	for (size_t i = 0; !status && i < count; i++) {
		int order = compare_keys(sorted[i], sorted[count + i]);
		if (order)
			status = invalid("give it the same keys", order < 0 ? "out has no tensor %R" : "out has a tensor %R, which has no input", f->holds[sorted[order < 0 ? i : count + i] - in].key);
		results[sorted[i] - in] = *sorted[count + i];
	}
	if (!status)
		memcpy(out, results, count * sizeof *out);
	PyMem_Free(sorted);
	PyMem_Free(results);
	return status;
}

FAST(push_pull) {
	ARITY(7);
	NODE(node);
	launch l;
	int in_place = args[3] == Py_None;
	if (prepare_launch(&l, in_place ? NULL : args[2], args[in_place ? 2 : 3], 0, 0, args + 4))
		return NULL;
	pinion_tensor *in = l.flight->tensors;
	size_t count = l.flight->count - l.first_count;
	return launched(&l, COLLECTIVE, (!in_place && pair_up(l.flight, l.first_count)) ||
				    BLOCK(&l.blocking, lib.push_pull(&l.blocking.context, node, args[1] == Py_True, in, in + l.first_count, count, l.later)));
}

// traces is 0, or the number of servers.
FAST(exchange) {
	ARITY(8);
	size_t traces = PyLong_AsSize_t(args[4]);
	NODE(node);
	launch l;
	if (prepare_launch(&l, args[1], args[2], UNNAMED, traces, args + 5))
		return NULL;
	flight *f = l.flight;
	pinion_exchange e = {f->tensors, l.first_count, f->tensors + l.first_count, f->count - l.first_count, args[3] == Py_True, traces ? f->traces : NULL};
	return launched(&l, COLLECTIVE, BLOCK(&l.blocking, lib.send_exchange(&l.blocking.context, node, &e, l.later)));
}
