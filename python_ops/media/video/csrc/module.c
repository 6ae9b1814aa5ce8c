/* The module itself, and finding FFmpeg's functions. */
#include "core.h"

#include <dlfcn.h>

FFmpeg ff;
static PyObject *raise_error; /* PyAV's, and NULL until `bind` has succeeded */

PyObject *raise_ffmpeg(int code) {
    Py_XDECREF(PyObject_CallFunction(raise_error, "i", code));
    if (!PyErr_Occurred()) PyErr_Format(PyExc_RuntimeError, "FFmpeg gave the error %d", code);
    return NULL;
}

bool copy_options(PyObject *options, void **dictionary) {
    if (!raise_error) {
        PyErr_SetString(PyExc_RuntimeError, "bind() must be called first");
        return false;
    }
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(options, &position, &key, &value);) {
        const char *name = PyUnicode_AsUTF8(key), *text = name ? PyUnicode_AsUTF8(value) : NULL;
        if (!text || ff.av_dict_set(dictionary, name, text, 0) < 0) {
            if (text) PyErr_NoMemory();
            ff.av_dict_free(dictionary);
            return false;
        }
    }
    return true;
}

/* Through a module of PyAV, because other packages load FFmpegs of their own. */
static void *find(PyObject *modules, const char *name) {
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(modules); index++) {
        const char *path = PyBytes_AsString(PyList_GET_ITEM(modules, index));
        if (!path) return NULL;
        void *module = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
        void *function = module ? dlsym(module, name) : NULL;
        if (function) return function;
    }
    return PyErr_Format(PyExc_ImportError, "the FFmpeg that PyAV has loaded lacks %s", name);
}

static PyObject *bind(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *modules, *raiser;
    if (!PyArg_ParseTuple(args, "O!O", &PyList_Type, &modules, &raiser)) return NULL;
    if (raise_error) Py_RETURN_NONE;
#define FIND(result, name, ...) \
    if (!(ff.name = find(modules, #name))) return NULL;
    FFMPEG_FUNCTIONS(FIND)
    raise_error = Py_NewRef(raiser);
    Py_RETURN_NONE;
}

static PyObject *header_traits(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *codec, *extradata;
    Py_ssize_t size;
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "sz#y*", &codec, &extradata, &size, &data)) return NULL;
    int traits = traits_of(syntax_of(codec, (const uint8_t *)extradata, size), data.buf, data.len);
    PyBuffer_Release(&data);
    return PyLong_FromLong(traits);
}

static PyMethodDef functions[] = {
    {"bind", bind, METH_VARARGS, NULL},
    {"header_traits", header_traits, METH_VARARGS, NULL},
    {"packet_table", packet_table, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "python_ops.media.video._core",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    PyTypeObject *types[] = {&PacketType, &DemuxerType, &FrameType, &DecoderType, &ConverterType};
    bool failed = false;
    for (size_t index = 0; index < Py_ARRAY_LENGTH(types); index++)
        failed = failed || PyModule_AddType(module, types[index]);
#define ADD(name, value) failed = failed || PyModule_AddIntConstant(module, #name, value)
    ADD(KEYFRAME, AV_PKT_FLAG_KEY);
    ADD(CORRUPT, AV_PKT_FLAG_CORRUPT);
    ADD(DISCARD, AV_PKT_FLAG_DISCARD);
    ADD(TRUE_KEYFRAME, TRUE_KEYFRAME);
    ADD(NO_KEYFRAME, NO_KEYFRAME);
    ADD(IDR, IDR);
    ADD(B_FRAME, B_FRAME);
    ADD(REFERENCE, REFERENCE);
    ADD(UPPER_LAYER, UPPER_LAYER);
    ADD(SEQUENCE_HEADER, SEQUENCE_HEADER);
    ADD(HIDDEN, HIDDEN);
    if (failed) Py_CLEAR(module);
    return module;
}
