/* What the files of the compiled core share. `_core.pyi` documents it as Python sees it.
 *
 * The core does what must be done for each packet and frame, without the GIL. Python decides all
 * else, once a clip. An object of the core is for one thread at a time.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#include "ffmpeg.h"

#pragma GCC visibility push(hidden)

/* module.c */

extern FFmpeg ff;
/* Raise PyAV's exception for FFmpeg's error code, and return NULL. */
PyObject *raise_ffmpeg(int code);
/* Copy a dict of strings to an AVDictionary. False, with an exception set, if that fails. */
bool copy_options(PyObject *options, void **dictionary);

/* headers.c: what a compressed frame's header says. These bits follow AV_PKT_FLAG_*. */

enum {
    TRUE_KEYFRAME = 1 << 8,
    NO_KEYFRAME = 1 << 9, /* With neither bit, only decoding tells. */
    IDR = 1 << 10,
    B_FRAME = 1 << 11,
    REFERENCE = 1 << 12,
    UPPER_LAYER = 1 << 13,
    SEQUENCE_HEADER = 1 << 14,
    HIDDEN = 1 << 15,
};

typedef struct {
    enum { OTHER_CODEC, H264, HEVC, VP8, VP9, AV1, MPEG2, MPEG4 } codec;
    int length_bytes; /* of the length before each NAL unit; 0 where start codes separate them */
} Syntax;

Syntax syntax_of(const char *codec, const uint8_t *extradata, size_t size);
int traits_of(Syntax syntax, const uint8_t *data, size_t size);

/* demuxer.c */

typedef struct {
    PyObject_HEAD
    AVPacket *packet;
    PyObject *stream;
    int traits;
} Packet;

extern PyTypeObject PacketType, DemuxerType;
/* The video stream of a Demuxer. NULL, with an exception set, once that is closed. */
const AVStream *stream_of(PyObject *demuxer);
PyObject *packet_table(PyObject *module, PyObject *packets);

/* decoder.c */

typedef struct {
    PyObject_HEAD
    AVFrame *frame;
} Frame;

extern PyTypeObject FrameType, DecoderType;

/* converter.c. These three need no GIL. */

typedef struct Converter Converter;
extern PyTypeObject ConverterType;
size_t converted_bytes(const Converter *converter);
bool converter_takes(const Converter *converter, const AVFrame *frame);
int convert(Converter *converter, const AVFrame *frame, uint8_t *out);

/* yuv420.c */

bool yuv420_takes(int height, int width);
void yuv420_to_rgb(const AVFrame *frame, uint8_t *out, ptrdiff_t out_line);

#pragma GCC visibility pop
