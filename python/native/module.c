// Nodes, and the module's table.

#include "native.h"

#define NONE_UNLESS(failed) ((failed) ? NULL : Py_NewRef(Py_None))

static PyObject *py_setup(PyObject *Py_UNUSED(module), PyObject *args) {
	if (!PyArg_ParseTuple(args, "OOOOOOO", &hooks.error, &hooks.adapt, &hooks.when, &hooks.numpy, &hooks.torch, &hooks.irregular, &hooks.stage))
		return NULL;
	Py_INCREF(args);
	Py_RETURN_NONE;
}

static PyObject *py_reap(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
	reap(SIZE_MAX);
	Py_RETURN_NONE;
}

PyObject *opened(pinion_node node, const char *text) {
	pinion_info info;
	PyObject *result = check(lib.describe(node, &info)) ? NULL : Py_BuildValue("Kiiis", node, info.rank, info.workers, info.servers, text ? text : info.address);
	if (!result)
		lib.free_error(lib.close(node));
	return result;
}

// With an invitation it accepts that. With an empty one it invites, and gives the invitation for the address.
static PyObject *py_open(PyObject *Py_UNUSED(module), PyObject *args) {
	int role;
	PyObject *given, *timeout;
	const char *invitation = NULL;
	blocking b;
	if (!PyArg_ParseTuple(args, "iO!O|s", &role, &PyTuple_Type, &given, &timeout, &invitation) || prepare(&b, timeout))
		return NULL;
	char **settings = PyMem_Calloc(PyTuple_Size(given) + 1, sizeof *settings);
	if (!settings)
		return PyErr_NoMemory();
	int failed = 0;
	for (Py_ssize_t i = 0; !failed && i < PyTuple_Size(given); i++)
		failed = PyBytes_AsStringAndSize(PyTuple_GetItem(given, i), &settings[i], NULL);
	pinion_node node = 0;
	const char **all = (const char **)settings;
	char *made = NULL;
	failed = failed || BLOCK(&b, !invitation  ? lib.open(&b.context, role, all, &node)
				     : *invitation ? lib.accept(&b.context, all, invitation, &node)
						   : lib.invite(&b.context, all, &made, &node));
	PyMem_Free(settings);
	if (failed && node)
		lib.free_error(lib.close(node));
	PyObject *result = failed ? NULL : opened(node, made);
	free(made);
	return result;
}

// Each of these takes a node, and may take a timeout and a number.
#define ON_NODE(name, body) \
	static PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *args) { \
		unsigned long long node; \
		int number = 0; \
		PyObject *timeout = Py_None; \
		blocking b; \
		if (!PyArg_ParseTuple(args, "K|Oi", &node, &timeout, &number) || prepare(&b, timeout)) \
			return NULL; \
		body \
	}

PyObject *take_text(int failed, char **text) {
	PyObject *result = failed ? NULL : PyBytes_FromString(*text);
	free(*text);
	return result;
}

ON_NODE(close, return NONE_UNLESS(BLOCK(&b, lib.close(node)));)
ON_NODE(barrier, return NONE_UNLESS(BLOCK(&b, lib.barrier(&b.context, node, number)));)
ON_NODE(await_start, return NONE_UNLESS(BLOCK(&b, lib.await_start(&b.context, node)));)
ON_NODE(await_end, return NONE_UNLESS(BLOCK(&b, lib.await_end(&b.context, node)));)
ON_NODE(stats, char *json = NULL; return take_text(BLOCK(&b, lib.stats(node, &json)), &json);)
ON_NODE(stored, char *json = NULL; return take_text(BLOCK(&b, lib.list(&b.context, node, &json)), &json);)

ON_NODE(begin, pinion_node transaction; return BLOCK(&b, lib.begin(node, &transaction)) ? NULL : PyLong_FromUnsignedLongLong(transaction);)
ON_NODE(commit, return NONE_UNLESS(BLOCK(&b, lib.commit(&b.context, node)));)
ON_NODE(tables, char *json = NULL; return take_text(BLOCK(&b, lib.tables(&b.context, node, &json)), &json);)
ON_NODE(versions, char *json = NULL; return take_text(BLOCK(&b, lib.versions(&b.context, node, &json)), &json);)
ON_NODE(checkpoint, uint64_t version; return BLOCK(&b, lib.checkpoint(&b.context, node, &version)) ? NULL : PyLong_FromUnsignedLongLong(version);)

// The number is how many workers the job has. It gives the ranks as bytes.
static PyObject *regroup(blocking *b, pinion_node node, int workers) {
	size_t count;
	int32_t *ranks = PyMem_Calloc(workers, sizeof *ranks);
	if (!ranks)
		return PyErr_NoMemory();
	PyObject *result = BLOCK(b, lib.regroup(&b->context, node, ranks, &count)) ? NULL : PyBytes_FromStringAndSize((char *)ranks, count * sizeof *ranks);
	PyMem_Free(ranks);
	return result;
}

ON_NODE(regroup, return regroup(&b, node, number);)

static PyObject *py_queue_flag(PyObject *Py_UNUSED(module), PyObject *args) {
	int gpu, op;
	unsigned long long stream, flag, count;
	blocking b;
	return NONE_UNLESS(!PyArg_ParseTuple(args, "iKiKK", &gpu, &stream, &op, &flag, &count) || prepare(&b, Py_None) ||
			   BLOCK(&b, lib.queue_flag(gpu, (void *)stream, op, (int64_t *)flag, (int64_t *)count)));
}

#define PLAIN(name) {#name, py_##name, METH_VARARGS, NULL}
#define QUICK(name) {#name, (PyCFunction)(void (*)(void))py_##name, METH_FASTCALL, NULL}

static PyMethodDef functions[] = {
	PLAIN(setup), PLAIN(reap), PLAIN(open), PLAIN(close), PLAIN(barrier), PLAIN(await_start), PLAIN(await_end), PLAIN(stats), PLAIN(stored),
	PLAIN(tables), PLAIN(checkpoint), PLAIN(regroup), PLAIN(step), PLAIN(rows), PLAIN(bags), PLAIN(delete_rows), PLAIN(next_rows),
	PLAIN(delete), PLAIN(begin), PLAIN(commit),
	PLAIN(publish), PLAIN(fetch), PLAIN(open_version), PLAIN(versions), PLAIN(unpublish),
	PLAIN(empty), PLAIN(view), PLAIN(copy), PLAIN(map_flag), PLAIN(queue_flag), PLAIN(receive_into), PLAIN(fix_addresses),
	QUICK(push), QUICK(pull), QUICK(push_pull), QUICK(exchange), QUICK(wait), QUICK(poll), QUICK(spent),
	PLAIN(settle), PLAIN(before_fork), {"after_fork", py_after_fork, METH_O, NULL},
	QUICK(next_batch), QUICK(respond), QUICK(refuse), QUICK(collective), PLAIN(subgroup),
	{0},
};

// It gives (name, bits) for each type, by its number.
static PyObject *list_dtypes(void) {
	PyObject *all = PyTuple_New(LAST_DTYPE + 1);
	for (int i = 0; all && i <= LAST_DTYPE; i++) {
		PyObject *entry = Py_BuildValue("si", i ? dtypes[i].name : "", dtypes[i].bits);
		if (!entry || PyTuple_SetItem(all, i, entry))
			Py_CLEAR(all);
	}
	return all;
}

PyMODINIT_FUNC PyInit__native(void) {
	static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pinion._native", .m_size = -1, .m_methods = functions};
	PyObject *module = PyModule_Create(&definition), *types = module ? list_dtypes() : NULL;
	if (!types || PyModule_AddObjectRef(module, "DTYPES", types) || !(tensor_type = (PyTypeObject *)PyType_FromSpec(&tensor_spec)) ||
	    PyModule_AddType(module, tensor_type) || PyModule_AddIntConstant(module, "MAX_IDS", PINION_MAX_IDS))
		Py_CLEAR(module);
	Py_XDECREF(types);
	return module;
}
