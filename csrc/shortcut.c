// The usual launch from generated code, as a Python extension; see `_runtime/shortcut.py`.

#include <Python.h>
#include <stdint.h>

// The driver's `CUlaunchConfig`. Its header is part of the toolkit.
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
} Config;

typedef struct {
  int (*launch_kernel)(const Config *config, void *function, void **parameters, void **extra);
  const Config *config;
  void *function;
  int64_t low_bits, tensor_count, word_count;
  int64_t words[];  // the first are the offsets from the tensors' addresses
} Call;

static PyObject *data_ptr;

// Takes the reference to `number`, which may be NULL after an error.
static int read_address(PyObject *number, void **address) {
  if (!number) return 0;
  *address = PyLong_AsVoidPtr(number);
  Py_DECREF(number);
  return *address || !PyErr_Occurred();
}

static PyObject *launch(PyObject *state, PyObject *tensors) {
  const Call *call = (const Call *)PyBytes_AS_STRING(PyTuple_GET_ITEM(state, 0));
  PyObject *current_stream = PyTuple_GET_ITEM(state, 1), *device = PyTuple_GET_ITEM(state, 2);
  if (!PyTuple_Check(tensors) || PyTuple_GET_SIZE(tensors) != call->tensor_count) Py_RETURN_FALSE;

  // These are copies, so threads need no lock.
  Config config = *call->config;
  int64_t words[call->word_count];
  memcpy(words, call->words, sizeof words);

  for (int at = 0; at < call->tensor_count; at++) {
    void *address;
    PyObject *tensor = PyTuple_GET_ITEM(tensors, at);
    if (!read_address(PyObject_CallMethodNoArgs(tensor, data_ptr), &address)) return NULL;
    if ((intptr_t)address & call->low_bits) Py_RETURN_FALSE;
    words[at] += (intptr_t)address;
  }
  if (!read_address(PyObject_CallOneArg(current_stream, device), &config.stream)) return NULL;

  void *parameters[] = {words};
  PyThreadState *thread = PyEval_SaveThread();  // the driver waits while its queue is full
  int status = call->launch_kernel(&config, call->function, parameters, NULL);
  PyEval_RestoreThread(thread);
  return PyBool_FromLong(status == 0);
}

// `state` starts with the bytes of a `Call`, a getter of the current stream, and its device.
static PyObject *bind_to(PyObject *module, PyObject *state) {
  static PyMethodDef method = {"launch", launch, METH_O};
  return PyCFunction_New(&method, state);
}

PyMODINIT_FUNC PyInit_fx_fusion_shortcut(void) {
  static PyMethodDef methods[] = {{"bind", bind_to, METH_O}, {NULL}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fx_fusion_shortcut", NULL, -1, methods};
  data_ptr = PyUnicode_InternFromString("data_ptr");
  return data_ptr ? PyModule_Create(&module) : NULL;
}
