/* Reading the packets of a file's video stream, made fit to be decoded from any keyframe. */
#include "core.h"

#include <structmember.h>
#include <unistd.h>

#define BUFFER_BYTES 32768
#define MOST_PACKETS 256 /* for one call of `read` */
#define ENCRYPTED 1      /* a result beside FFmpeg's errors, which are negative */

/* Side data that comes with one packet, and holds for all that follow. */
static const int LASTING[] = {AV_PKT_DATA_PALETTE, AV_PKT_DATA_NEW_EXTRADATA};

typedef struct {
    PyObject_HEAD
    /* The bytes lie at `start` in the file `descriptor`, or else come from `read`. */
    int descriptor;
    PyObject *read;
    int64_t start, size, offset;
    PyObject *failure[3]; /* what `read` raised, as FFmpeg may take it for damage or the end */
    AVIOContext *io;
    AVFormatContext *container;
    AVStream *stream;
    Syntax syntax;
    AVPacket *lasting; /* holds the latest side data of those types */
    bool has_read;     /* since the start, or the last seek */
    char changed, false_keyframes, ignores_single_ticks;
} Demuxer;

/* Packet */

static PyObject *new_packet(AVPacket *packet, PyObject *stream, int traits) {
    Packet *self = packet ? PyObject_New(Packet, &PacketType) : NULL;
    if (!self) {
        ff.av_packet_free(&packet);
        return PyErr_NoMemory();
    }
    self->packet = packet, self->stream = Py_NewRef(stream), self->traits = traits;
    return (PyObject *)self;
}

static void packet_dealloc(Packet *self) {
    ff.av_packet_free(&self->packet);
    Py_DECREF(self->stream);
    PyObject_Free(self);
}

static PyObject *timestamp(int64_t value) {
    return value == AV_NOPTS_VALUE ? Py_NewRef(Py_None) : PyLong_FromLongLong(value);
}

static int64_t *field_at(Packet *self, void *offset) {
    return (int64_t *)((char *)self->packet + (size_t)offset);
}

static PyObject *get_time(Packet *self, void *offset) { return timestamp(*field_at(self, offset)); }

static int set_time(Packet *self, PyObject *value, void *offset) {
    int overflow = 0;
    int64_t time = AV_NOPTS_VALUE;
    if (value && value != Py_None) time = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (PyErr_Occurred()) return -1;
    *field_at(self, offset) = overflow ? AV_NOPTS_VALUE : time;
    return 0;
}

static PyObject *get_flag(Packet *self, void *flag) {
    return PyBool_FromLong(self->packet->flags & (intptr_t)flag);
}

static PyObject *get_pos(Packet *self, void *Py_UNUSED(closure)) {
    return timestamp(self->packet->pos < 0 ? AV_NOPTS_VALUE : self->packet->pos);
}

static PyObject *get_new_header(Packet *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(
        ff.av_packet_get_side_data(self->packet, AV_PKT_DATA_NEW_EXTRADATA, NULL) != NULL);
}

static PyObject *packet_copy(Packet *self, PyObject *args) {
    int flags;
    if (!PyArg_ParseTuple(args, "i", &flags)) return NULL;
    AVPacket *copy = ff.av_packet_clone(self->packet);
    if (copy) copy->flags = flags;
    return new_packet(copy, self->stream, self->traits);
}

static int packet_buffer(Packet *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->packet->data, self->packet->size, 1,
                             flags);
}

#define TIME(name) \
    {#name, (getter)get_time, (setter)set_time, NULL, (void *)offsetof(AVPacket, name)}
#define FLAG(name, flag) {#name, (getter)get_flag, NULL, NULL, (void *)flag}

PyTypeObject PacketType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "python_ops.media.video._core.Packet",
    .tp_basicsize = sizeof(Packet),
    .tp_dealloc = (destructor)packet_dealloc,
    .tp_as_buffer = &(PyBufferProcs){(getbufferproc)packet_buffer, NULL},
    .tp_methods = (PyMethodDef[]){
        {"with_flags", (PyCFunction)packet_copy, METH_VARARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"stream", T_OBJECT, offsetof(Packet, stream), READONLY, NULL},
        {"traits", T_INT, offsetof(Packet, traits), READONLY, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        TIME(pts),
        TIME(dts),
        TIME(duration),
        FLAG(is_keyframe, AV_PKT_FLAG_KEY),
        FLAG(is_corrupt, AV_PKT_FLAG_CORRUPT),
        FLAG(is_discard, AV_PKT_FLAG_DISCARD),
        {"pos", (getter)get_pos, NULL, NULL, NULL},
        {"has_new_header", (getter)get_new_header, NULL, NULL, NULL},
        {0},
    },
};

PyObject *packet_table(PyObject *Py_UNUSED(module), PyObject *packets) {
    if (!PyList_Check(packets)) return PyErr_Format(PyExc_TypeError, "a list is needed");
    Py_ssize_t count = PyList_GET_SIZE(packets);
    PyObject *table = PyBytes_FromStringAndSize(NULL, 5 * count * sizeof(int64_t));
    if (!table) return NULL;
    int64_t *cells = (int64_t *)PyBytes_AS_STRING(table);
    for (Py_ssize_t index = 0; index < count; index++) {
        Packet *item = (Packet *)PyList_GET_ITEM(packets, index);
        if (!Py_IS_TYPE(item, &PacketType)) {
            Py_DECREF(table);
            return PyErr_Format(PyExc_TypeError, "packets are needed");
        }
        AVPacket *packet = item->packet;
        int64_t row[] = {packet->pts, packet->dts, packet->pos, packet->size,
                         packet->flags | item->traits};
        for (int column = 0; column < 5; column++) cells[column * count + index] = row[column];
    }
    return table;
}

/* The file's bytes. FFmpeg calls these without the GIL. */

static int read_from_python(Demuxer *self, uint8_t *buffer, int count) {
    if (self->failure[0]) return AVERROR_EXTERNAL;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *data = PyObject_CallFunction(self->read, "Li", (long long)self->offset, count);
    if (data && PyBytes_Check(data) && PyBytes_GET_SIZE(data) == count) {
        memcpy(buffer, PyBytes_AS_STRING(data), count);
    } else {
        if (data) PyErr_SetString(PyExc_TypeError, "read must return the bytes asked for");
        PyErr_Fetch(&self->failure[0], &self->failure[1], &self->failure[2]);
        count = AVERROR_EXTERNAL;
    }
    Py_XDECREF(data);
    PyGILState_Release(state);
    return count;
}

static int read_bytes(void *opaque, uint8_t *buffer, int count) {
    Demuxer *self = opaque;
    if (self->offset >= self->size) return AVERROR_EOF;
    if (count > self->size - self->offset) count = (int)(self->size - self->offset);
    int done;
    if (self->descriptor < 0) {
        done = read_from_python(self, buffer, count);
    } else {
        do done = (int)pread(self->descriptor, buffer, count, self->start + self->offset);
        while (done < 0 && errno == EINTR);
        if (done < 0) done = -errno;
    }
    if (done > 0) self->offset += done;
    return done ? done : AVERROR_EOF;
}

static int64_t seek_bytes(void *opaque, int64_t offset, int whence) {
    Demuxer *self = opaque;
    if (whence == AVSEEK_SIZE) return self->size;
    if (whence != SEEK_SET || offset < 0) return -EINVAL;
    return self->offset = offset;
}

/* After each call of FFmpeg that may have read. If it failed, an exception is now set. */
static bool has_failed(Demuxer *self, int code) {
    if (self->failure[0]) {
        PyErr_Restore(self->failure[0], self->failure[1], self->failure[2]);
        memset(self->failure, 0, sizeof self->failure);
        return true;
    }
    if (code < 0) raise_ffmpeg(code);
    return code < 0;
}

/* Demuxer */

const AVStream *stream_of(PyObject *demuxer) {
    const AVStream *stream = ((Demuxer *)demuxer)->stream;
    if (!stream) PyErr_SetString(PyExc_ValueError, "the video stream is not open");
    return stream;
}

static void close_file(Demuxer *self) {
    self->stream = NULL;
    if (self->container) ff.avformat_close_input(&self->container);
    if (self->io) {
        ff.av_free(self->io->buffer);
        ff.avio_context_free(&self->io);
    }
    if (self->lasting) ff.av_packet_free(&self->lasting);
    Py_CLEAR(self->read);
}

static int open_file(Demuxer *self, const char *format, void **options) {
    uint8_t *buffer = ff.av_malloc(BUFFER_BYTES);
    if (buffer)
        self->io =
            ff.avio_alloc_context(buffer, BUFFER_BYTES, 0, self, read_bytes, NULL, seek_bytes);
    if (!self->io) ff.av_free(buffer);
    self->lasting = ff.av_packet_alloc();
    self->container = ff.avformat_alloc_context();
    if (!self->io || !self->lasting || !self->container) return -ENOMEM;
    self->container->pb = self->io;
    self->container->flags |= AVFMT_FLAG_GENPTS;
    const AVInputFormat *known = format ? ff.av_find_input_format(format) : NULL;
    int code = ff.avformat_open_input(&self->container, "", known, options);
    if (code >= 0) code = ff.avformat_find_stream_info(self->container, NULL);
    if (code < 0) return code;

    AVFormatContext *container = self->container;
    int best = ff.av_find_best_stream(container, AVMEDIA_TYPE_VIDEO, -1, -1, NULL, 0);
    if (best < 0 || container->streams[best]->disposition & AV_DISPOSITION_ATTACHED_PIC) return 0;
    self->stream = container->streams[best];
    for (unsigned index = 0; index < container->nb_streams; index++)
        if (container->streams[index] != self->stream)
            container->streams[index]->discard = AVDISCARD_ALL; /* Their bytes are then not read. */
    return 0;
}

/* For each audio stream that can be decoded, its declared length. It also counts video streams. */
static PyObject *survey(AVFormatContext *container, int *videos) {
    PyObject *lengths = PyList_New(0);
    for (unsigned index = 0; lengths && index < container->nb_streams; index++) {
        AVStream *stream = container->streams[index];
        int type = stream->codecpar->codec_type;
        *videos += type == AVMEDIA_TYPE_VIDEO;
        if (type != AVMEDIA_TYPE_AUDIO || !ff.avcodec_find_decoder(stream->codecpar->codec_id))
            continue;
        AVRational tick = stream->time_base;
        PyObject *seconds = PyFloat_FromDouble((double)stream->nb_frames * tick.num / tick.den);
        if (!seconds || PyList_Append(lengths, seconds)) Py_CLEAR(lengths);
        Py_XDECREF(seconds);
    }
    return lengths;
}

static PyObject *header_of(Demuxer *self) {
    AVFormatContext *container = self->container;
    AVStream *stream = self->stream;
    const AVCodecParameters *codec = stream->codecpar;
    const AVCodecDescriptor *about = ff.avcodec_descriptor_get(codec->codec_id);
    const char *name = about && ff.avcodec_find_decoder(codec->codec_id) ? about->name : NULL;
    self->syntax = syntax_of(name ? name : "", codec->extradata, codec->extradata_size);
    AVRational guessed = ff.av_guess_frame_rate(container, stream, NULL);
    AVRational aspect = ff.av_guess_sample_aspect_ratio(container, stream, NULL);
    AVDictionaryEntry *tag = ff.av_dict_get(stream->metadata, "DURATION", NULL, 1 /* match case */);
    int videos = 0;
    PyObject *sounds = survey(container, &videos);
    return Py_BuildValue(
        "{ss si sN sN si sz sN sy# sz si si si si si sN sN sN sL sy"
        " s(ii) s(ii) s(ii) s(ii) s(ii)}",
        "format", container->iformat->name,
        "video_streams", videos,
        "sound_seconds", sounds,
        "file_microseconds", timestamp(container->duration),
        "id", stream->id,
        "codec", name,
        "intra_only", PyBool_FromLong(about && about->props & AV_CODEC_PROP_INTRA_ONLY),
        "extradata", codec->extradata_size ? codec->extradata : NULL,
        (Py_ssize_t)codec->extradata_size,
        "pixel_format", ff.av_get_pix_fmt_name(codec->format),
        "width", codec->width,
        "height", codec->height,
        "colorspace", codec->color_space,
        "transfer", codec->color_trc,
        "primaries", codec->color_primaries,
        "has_b_frames", PyBool_FromLong(codec->video_delay),
        "start_time", timestamp(stream->start_time),
        "duration", timestamp(stream->duration),
        "frames", (long long)stream->nb_frames,
        "duration_tag", tag ? tag->value : "",
        "time_base", stream->time_base.num, stream->time_base.den,
        "guessed_rate", guessed.num, guessed.den,
        "average_rate", stream->avg_frame_rate.num, stream->avg_frame_rate.den,
        "codec_rate", codec->framerate.num, codec->framerate.den,
        "pixel_aspect", aspect.num, aspect.den);
}

static PyObject *demuxer_open(Demuxer *self, PyObject *args) {
    PyObject *read, *dict;
    int descriptor, code;
    long long start, size;
    const char *format;
    void *options = NULL;
    if (!PyArg_ParseTuple(args, "iLLOzO!", &descriptor, &start, &size, &read, &format, &PyDict_Type,
                          &dict) ||
        !copy_options(dict, &options))
        return NULL;
    close_file(self);
    self->descriptor = descriptor, self->read = Py_NewRef(read);
    self->start = start, self->size = size, self->offset = 0;
    Py_BEGIN_ALLOW_THREADS
    code = open_file(self, format, &options);
    Py_END_ALLOW_THREADS
    ff.av_dict_free(&options);
    if (has_failed(self, code)) return NULL;
    return self->stream ? header_of(self) : Py_NewRef(Py_None);
}

/* Copy side data of one type, if there is any, over what `target` has of it. */
static int copy_side_data(const AVPacket *source, AVPacket *target, int type) {
    size_t size;
    const uint8_t *data = ff.av_packet_get_side_data(source, type, &size);
    if (!data) return 0;
    uint8_t *copy = ff.av_packet_new_side_data(target, type, size);
    if (!copy) return -ENOMEM;
    memcpy(copy, data, size);
    return 1;
}

/* A frame whose header says that it is no keyframe loses the flag. Each keyframe gets the palette
 * and the codec header that hold for it. */
static int tidy(Demuxer *self, AVPacket *packet, int traits) {
    if (ff.av_packet_get_side_data(packet, AV_PKT_DATA_ENCRYPTION_INFO, NULL)) return ENCRYPTED;
    if (self->ignores_single_ticks && packet->duration == 1) packet->duration = 0;
    if (packet->flags & AV_PKT_FLAG_KEY && traits & NO_KEYFRAME) {
        packet->flags &= ~AV_PKT_FLAG_KEY;
        self->false_keyframes = true;
    }
    for (size_t index = 0; index < Py_ARRAY_LENGTH(LASTING); index++) {
        int found = copy_side_data(packet, self->lasting, LASTING[index]);
        if (found > 0 && self->has_read) self->changed = true;
        if (!found && packet->flags & AV_PKT_FLAG_KEY)
            found = copy_side_data(self->lasting, packet, LASTING[index]);
        if (found < 0) return found;
    }
    self->has_read = true;
    return 0;
}

static int read_packet(Demuxer *self, AVPacket *packet, int *traits) {
    do {
        ff.av_packet_unref(packet);
        int code = ff.av_read_frame(self->container, packet);
        if (code < 0) return code;
    } while (packet->stream_index != self->stream->index || !packet->size);
    *traits = traits_of(self->syntax, packet->data, packet->size);
    return tidy(self, packet, *traits);
}

static PyObject *demuxer_read(Demuxer *self, PyObject *args) {
    int wanted, count = 0, code = 0, traits[MOST_PACKETS];
    double stop = -INFINITY;
    AVPacket *packets[MOST_PACKETS];
    if (!PyArg_ParseTuple(args, "i|d", &wanted, &stop) || !stream_of((PyObject *)self)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    while (wanted > 0 && count < MOST_PACKETS) {
        AVPacket *packet = ff.av_packet_alloc();
        if ((code = packet ? read_packet(self, packet, &traits[count]) : -ENOMEM)) {
            ff.av_packet_free(&packet);
            break;
        }
        wanted -= (double)Py_MAX(packet->pts, packet->dts) >= stop;
        packets[count++] = packet;
    }
    Py_END_ALLOW_THREADS
    PyObject *list = NULL;
    if (!has_failed(self, code == AVERROR_EOF ? 0 : code))
        list = code == ENCRYPTED ? Py_NewRef(Py_None) : PyList_New(count);
    for (int index = 0; index < count; index++) {
        if (!list || list == Py_None) {
            ff.av_packet_free(&packets[index]);
            continue;
        }
        PyObject *packet = new_packet(packets[index], (PyObject *)self, traits[index]);
        PyList_SET_ITEM(list, index, packet);
        if (!packet) Py_CLEAR(list);
    }
    return list;
}

static PyObject *demuxer_seek(Demuxer *self, PyObject *args) {
    long long time;
    int code;
    if (!PyArg_ParseTuple(args, "L", &time) || !stream_of((PyObject *)self)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    code = ff.av_seek_frame(self->container, self->stream->index, time, AVSEEK_FLAG_BACKWARD);
    Py_END_ALLOW_THREADS
    self->has_read = false;
    return has_failed(self, code) ? NULL : Py_NewRef(Py_None);
}

static PyObject *demuxer_close(Demuxer *self, PyObject *Py_UNUSED(args)) {
    close_file(self);
    Py_RETURN_NONE;
}

static void demuxer_dealloc(Demuxer *self) {
    close_file(self);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject DemuxerType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "python_ops.media.video._core.Demuxer",
    .tp_basicsize = sizeof(Demuxer),
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)demuxer_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"_open", (PyCFunction)demuxer_open, METH_VARARGS, NULL},
        {"_read", (PyCFunction)demuxer_read, METH_VARARGS, NULL},
        {"seek", (PyCFunction)demuxer_seek, METH_VARARGS, NULL},
        {"close", (PyCFunction)demuxer_close, METH_NOARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"changed", T_BOOL, offsetof(Demuxer, changed), 0, NULL},
        {"false_keyframes", T_BOOL, offsetof(Demuxer, false_keyframes), READONLY, NULL},
        {"_ignores_single_ticks", T_BOOL, offsetof(Demuxer, ignores_single_ticks), 0, NULL},
        {0},
    },
};
