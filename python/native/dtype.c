// The types of elements, as Pinion, the buffer protocol and DLPack each name them.

#include "native.h"

#include <string.h>

enum { INT, UINT, FLOAT };

const dtype_info dtypes[] = {
	[PINION_FLOAT32] = {"float32", "f", FLOAT, 32},
	[PINION_FLOAT64] = {"float64", "d", FLOAT, 64},
	[PINION_FLOAT16] = {"float16", "e", FLOAT, 16},
	[PINION_BFLOAT16] = {"bfloat16", NULL, 4, 16},
	[PINION_INT32] = {"int32", "i", INT, 32},
	[PINION_INT64] = {"int64", "l", INT, 64},
	[PINION_BOOL] = {"bool", "?", 6, 8},
	[PINION_INT8] = {"int8", "b", INT, 8},
	[PINION_INT16] = {"int16", "h", INT, 16},
	[PINION_UINT8] = {"uint8", "B", UINT, 8},
	[PINION_UINT16] = {"uint16", "H", UINT, 16},
	[PINION_UINT32] = {"uint32", "I", UINT, 32},
	[PINION_UINT64] = {"uint64", "L", UINT, 64},
	[PINION_COMPLEX64] = {"complex64", "Zf", 5, 64},
	[PINION_FLOAT8_E4M3] = {"float8_e4m3fn", NULL, 10, 8},
	[PINION_FLOAT8_E5M2] = {"float8_e5m2", NULL, 12, 8},
	[PINION_FLOAT8_E8M0] = {"float8_e8m0fnu", NULL, 14, 8},
	[PINION_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", NULL, 11, 8},
	[PINION_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", NULL, 13, 8},
	[PINION_FLOAT6_E2M3] = {"float6_e2m3fn", NULL, 15, 6},
	[PINION_FLOAT6_E3M2] = {"float6_e3m2fn", NULL, 16, 6},
	[PINION_FLOAT4] = {"float4_e2m1fn", NULL, 17, 4},
	[PINION_COMPLEX128] = {"complex128", "Zd", 5, 128},
};

pinion_dtype dtype_of_dlpack(int code, int bits) {
	for (int i = 1; i <= LAST_DTYPE; i++)
		if (dtypes[i].code == code && dtypes[i].bits == bits)
			return i;
	return 0;
}

pinion_dtype dtype_of_format(const char *format, Py_ssize_t size) {
	if (!format)
		return PINION_UINT8;
	if (*format == '@' || *format == '=' || *format == '<')
		format++;
	if (!strcmp(format, "Zf") || !strcmp(format, "Zd"))
		return format[1] == 'f' ? PINION_COMPLEX64 : PINION_COMPLEX128;
	if (!format[0] || format[1] || size > 8)
		return 0;
	if (*format == '?')
		return PINION_BOOL;
	int code = strchr("efd", *format) ? FLOAT : strchr("bhilqn", *format) ? INT : strchr("BHILQNc", *format) ? UINT : -1;
	return dtype_of_dlpack(code, 8 * size);
}

size_t bytes_of(const pinion_tensor *t) {
	size_t bits = dtypes[t->dtype].bits;
	for (int i = 0; i < t->dims; i++)
		bits *= t->shape[i];
	return bits / 8;
}

PyObject *shape_of(const pinion_tensor *t) {
	PyObject *shape = PyTuple_New(t->dims);
	for (int i = 0; shape && i < t->dims; i++) {
		PyObject *length = PyLong_FromLongLong(t->shape[i]);
		if (!length || PyTuple_SetItem(shape, i, length))
			Py_CLEAR(shape);
	}
	return shape;
}

PyObject *key_of(const pinion_tensor *t) { return PyUnicode_DecodeUTF8(t->key, t->key_size, "replace"); }
