/* The frame loop: it decodes a clip's packets, checks the frames, and keeps the wanted ones.
 *
 * Each packet is stamped with its rank, its place in display order, which comes back on its frame.
 */
#include "core.h"

#include <structmember.h>

/* Where the loop has stopped, beside FFmpeg's errors, which are negative. */
enum { ENDED, AT_FRAME, AT_CORRUPT_FRAME, AT_MISORDERED_FRAME };

typedef struct {
    int64_t *items;
    Py_ssize_t count;
} Numbers;

typedef struct {
    PyObject_HEAD
    AVCodecContext *context;
    AVPacket *stamped;
    AVFrame *frame;
    /* The clip. With no frame `wanted`, all are given as they come, and none is checked. */
    PyObject *packets; /* a tuple */
    Numbers ranks, spare, wanted;
    long long sound_from; /* A frame of this rank or later must not be corrupt. */
    /* How far it has come. */
    Py_ssize_t sent, done;
    int64_t latest; /* the rank of `frame` */
    bool skips;
    const char *fault;
} Decoder;

/* Frame */

static void frame_dealloc(Frame *self) {
    ff.av_frame_free(&self->frame);
    PyObject_Free(self);
}

static PyObject *frame_tags(Frame *self, void *Py_UNUSED(closure)) {
    const AVFrame *frame = self->frame;
    return Py_BuildValue("{si si sz si si si si sN}",
                         "height", frame->height,
                         "width", frame->width,
                         "pixel_format", ff.av_get_pix_fmt_name(frame->format),
                         "colorspace", frame->colorspace,
                         "color_range", frame->color_range,
                         "transfer", frame->color_trc,
                         "primaries", frame->color_primaries,
                         "interlaced", PyBool_FromLong(frame->flags & AV_FRAME_FLAG_INTERLACED));
}

static PyObject *frame_rank(Frame *self, void *Py_UNUSED(closure)) {
    int64_t rank = self->frame->pts;
    return rank == AV_NOPTS_VALUE ? Py_NewRef(Py_None) : PyLong_FromLongLong(rank);
}

static PyObject *frame_is_keyframe(Frame *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->frame->flags & AV_FRAME_FLAG_KEY);
}

static PyObject *frame_side_data(Frame *self, void *type) {
    const AVFrameSideData *found = ff.av_frame_get_side_data(self->frame, (intptr_t)type);
    return found ? PyBytes_FromStringAndSize((char *)found->data, found->size) : Py_NewRef(Py_None);
}

static PyObject *frame_tobytes(Frame *self, PyObject *Py_UNUSED(args)) {
    const AVFrame *frame = self->frame;
    int size = ff.av_image_get_buffer_size(frame->format, frame->width, frame->height, 1);
    if (size < 0) return raise_ffmpeg(size);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, size);
    if (bytes)
        ff.av_image_copy_to_buffer((uint8_t *)PyBytes_AS_STRING(bytes), size, frame->data,
                                   frame->linesize, frame->format, frame->width, frame->height, 1);
    return bytes;
}

#define SIDE_DATA(name, type) {#name, (getter)frame_side_data, NULL, NULL, (void *)type}

PyTypeObject FrameType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "python_ops.media.video._core.Frame",
    .tp_basicsize = sizeof(Frame),
    .tp_dealloc = (destructor)frame_dealloc,
    .tp_methods = (PyMethodDef[]){{"tobytes", (PyCFunction)frame_tobytes, METH_NOARGS, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){
        {"tags", (getter)frame_tags, NULL, NULL, NULL},
        {"rank", (getter)frame_rank, NULL, NULL, NULL},
        {"is_keyframe", (getter)frame_is_keyframe, NULL, NULL, NULL},
        SIDE_DATA(display_matrix, AV_FRAME_DATA_DISPLAYMATRIX),
        SIDE_DATA(mastering_display, AV_FRAME_DATA_MASTERING_DISPLAY_METADATA),
        {0},
    },
};

static PyObject *new_frame(const AVFrame *frame) {
    AVFrame *copy = ff.av_frame_clone(frame); /* It shares the pixels. */
    Frame *self = copy ? PyObject_New(Frame, &FrameType) : NULL;
    if (!self) {
        ff.av_frame_free(&copy);
        return PyErr_NoMemory();
    }
    self->frame = copy;
    return (PyObject *)self;
}

/* The loop, which runs without the GIL */

/* After the last packet, it tells the decoder to give the frames that it still holds. */
static int send_next_packet(Decoder *self) {
    Py_ssize_t index = self->sent++;
    if (index >= self->ranks.count) return ff.avcodec_send_packet(self->context, NULL);
    bool skips = index < self->spare.count && self->spare.items[index];
    int discard = skips ? AVDISCARD_NONREF : AVDISCARD_DEFAULT;
    if (skips != self->skips) ff.av_opt_set_int(self->context, "skip_frame", discard, 0);
    self->skips = skips;
    Packet *packet = (Packet *)PyTuple_GET_ITEM(self->packets, index);
    int code = ff.av_packet_ref(self->stamped, packet->packet);
    if (code < 0) return code;
    self->stamped->pts = self->ranks.items[index], self->stamped->dts = AV_NOPTS_VALUE;
    code = ff.avcodec_send_packet(self->context, self->stamped);
    ff.av_packet_unref(self->stamped);
    return code;
}

static int decode_next_frame(Decoder *self) {
    int code;
    while ((code = ff.avcodec_receive_frame(self->context, self->frame)) == -EAGAIN)
        if ((code = send_next_packet(self)) < 0) break;
    return code == AVERROR_EOF ? ENDED : code < 0 ? code : AT_FRAME;
}

/* Wanted frames go to `out`, up to one that `converter` does not take, or that has a fault. */
static int run(Decoder *self, Converter *converter, uint8_t *out) {
    if (!self->wanted.count) return decode_next_frame(self);
    for (;;) {
        const AVFrame *frame = self->frame;
        /* One frame may be wanted several times. */
        while (self->done < self->wanted.count && frame->pts == self->wanted.items[self->done]) {
            Py_ssize_t index = self->done++;
            if (!converter || !converter_takes(converter, frame)) return AT_FRAME;
            int code = convert(converter, frame, out + index * converted_bytes(converter));
            if (code < 0) return code;
        }
        int outcome = decode_next_frame(self);
        if (outcome != AT_FRAME) return outcome;
        if (frame->pts == AV_NOPTS_VALUE) continue;
        bool matters = frame->pts >= self->sound_from && self->done < self->wanted.count;
        bool is_corrupt = frame->flags & AV_FRAME_FLAG_CORRUPT || frame->decode_error_flags;
        if (is_corrupt && matters) return AT_CORRUPT_FRAME;
        if (frame->pts < self->latest) return AT_MISORDERED_FRAME;
        self->latest = frame->pts;
    }
}

/* Decoder */

static int open_decoder(Decoder *self, const AVStream *stream, void **options) {
    const AVCodec *codec = ff.avcodec_find_decoder(stream->codecpar->codec_id);
    if (!codec) return AVERROR_DECODER_NOT_FOUND;
    self->context = ff.avcodec_alloc_context3(codec);
    self->stamped = ff.av_packet_alloc(), self->frame = ff.av_frame_alloc();
    if (!self->context || !self->stamped || !self->frame) return -ENOMEM;
    int code = ff.avcodec_parameters_to_context(self->context, stream->codecpar);
    return code < 0 ? code : ff.avcodec_open2(self->context, codec, options);
}

static PyObject *decoder_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *demuxer, *dict;
    const AVStream *stream;
    void *options = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", &DemuxerType, &demuxer, &PyDict_Type, &dict) ||
        !(stream = stream_of(demuxer)) || !copy_options(dict, &options))
        return NULL;
    Decoder *self = (Decoder *)type->tp_alloc(type, 0);
    int code = -ENOMEM;
    Py_BEGIN_ALLOW_THREADS
    if (self) code = open_decoder(self, stream, &options);
    Py_END_ALLOW_THREADS
    ff.av_dict_free(&options);
    if (code >= 0) return (PyObject *)self;
    Py_XDECREF(self);
    return self ? raise_ffmpeg(code) : NULL;
}

static void forget_clip(Decoder *self) {
    Py_CLEAR(self->packets);
    Numbers *lists[] = {&self->ranks, &self->spare, &self->wanted};
    for (size_t index = 0; index < Py_ARRAY_LENGTH(lists); index++) {
        PyMem_Free(lists[index]->items);
        *lists[index] = (Numbers){0};
    }
}

static void decoder_dealloc(Decoder *self) {
    forget_clip(self);
    ff.av_frame_free(&self->frame);
    ff.av_packet_free(&self->stamped);
    ff.avcodec_free_context(&self->context);
    Py_TYPE(self)->tp_free(self);
}

/* Of a list of integers that are not negative. */
static bool copy_numbers(PyObject *list, Numbers *numbers) {
    Py_ssize_t count = PyList_GET_SIZE(list);
    if (!(numbers->items = PyMem_New(int64_t, count))) return PyErr_NoMemory();
    for (Py_ssize_t index = 0; index < count; index++)
        numbers->items[index] = (int64_t)PyLong_AsSize_t(PyList_GET_ITEM(list, index));
    numbers->count = count;
    return !PyErr_Occurred();
}

static bool copy_clip(Decoder *self, PyObject *args) {
    PyObject *packets, *ranks, *spare, *wanted;
    if (!PyArg_ParseTuple(args, "OO!O!O!L", &packets, &PyList_Type, &ranks, &PyList_Type, &spare,
                          &PyList_Type, &wanted, &self->sound_from) ||
        !(self->packets = PySequence_Tuple(packets)) || !copy_numbers(ranks, &self->ranks) ||
        !copy_numbers(spare, &self->spare) || !copy_numbers(wanted, &self->wanted))
        return false;
    bool is_valid = PyTuple_GET_SIZE(self->packets) == self->ranks.count;
    for (Py_ssize_t index = 0; is_valid && index < self->ranks.count; index++)
        is_valid = Py_IS_TYPE(PyTuple_GET_ITEM(self->packets, index), &PacketType);
    if (!is_valid) PyErr_SetString(PyExc_ValueError, "a packet is needed for each rank");
    return is_valid;
}

static PyObject *decoder_start(Decoder *self, PyObject *args) {
    if (self->sent) ff.avcodec_flush_buffers(self->context);
    ff.av_frame_unref(self->frame);
    forget_clip(self);
    self->sent = self->done = 0, self->latest = -1, self->fault = NULL;
    if (copy_clip(self, args)) Py_RETURN_NONE;
    forget_clip(self);
    return NULL;
}

static PyObject *decoder_advance(Decoder *self, PyObject *args) {
    PyObject *object = NULL;
    Py_buffer out = {0};
    if (!PyArg_ParseTuple(args, "|O!w*", &ConverterType, &object, &out)) return NULL;
    Converter *converter = (Converter *)object;
    if (converter && (size_t)out.len != self->wanted.count * converted_bytes(converter)) {
        PyBuffer_Release(&out);
        return PyErr_Format(PyExc_ValueError, "out must be as large as the wanted frames");
    }
    int outcome = ENDED;
    Py_BEGIN_ALLOW_THREADS
    if (!self->fault) outcome = run(self, converter, out.buf);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&out);
    if (outcome < 0) return raise_ffmpeg(outcome);
    if (outcome == AT_CORRUPT_FRAME) self->fault = "corrupt";
    if (outcome == AT_MISORDERED_FRAME) self->fault = "misordered";
    return outcome == AT_FRAME ? new_frame(self->frame) : Py_NewRef(Py_None);
}

static PyObject *decoder_findings(Decoder *self, PyObject *Py_UNUSED(args)) {
    const AVCodecContext *context = self->context;
    return Py_BuildValue("(ii)(ii)(ii)N",
                         context->coded_height, context->coded_width,
                         context->sample_aspect_ratio.num, context->sample_aspect_ratio.den,
                         context->framerate.num, context->framerate.den,
                         PyBool_FromLong(context->has_b_frames));
}

PyTypeObject DecoderType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "python_ops.media.video._core.Decoder",
    .tp_basicsize = sizeof(Decoder),
    .tp_new = decoder_new,
    .tp_dealloc = (destructor)decoder_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"start", (PyCFunction)decoder_start, METH_VARARGS, NULL},
        {"advance", (PyCFunction)decoder_advance, METH_VARARGS, NULL},
        {"findings", (PyCFunction)decoder_findings, METH_NOARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"done", T_PYSSIZET, offsetof(Decoder, done), READONLY, NULL},
        {"fault", T_STRING, offsetof(Decoder, fault), READONLY, NULL},
        {0},
    },
};
