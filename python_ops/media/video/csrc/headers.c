/* What the first bytes of a compressed frame say about it, without decoding it.
 *
 * The bytes are untrusted. Whatever they hold gets an answer, and nothing past them is read.
 */
#include "core.h"

#define PLACEHOLDER_BYTES 9 /* DivX and Xvid write so few for a frame that they drop or delay. */

Syntax syntax_of(const char *codec, const uint8_t *extradata, size_t size) {
    static const struct {
        const char *name;
        int codec;
    } known[] = {
        {"h264", H264}, {"hevc", HEVC},        {"vp8", VP8},          {"vp9", VP9},
        {"av1", AV1},   {"mpeg1video", MPEG2}, {"mpeg2video", MPEG2}, {"mpeg4", MPEG4},
    };
    Syntax syntax = {OTHER_CODEC, 0};
    for (size_t index = 0; index < Py_ARRAY_LENGTH(known); index++)
        if (!strcmp(codec, known[index].name)) syntax.codec = known[index].codec;
    size_t offset = syntax.codec == H264 ? 4 : 21; /* in an avcC or hvcC record */
    if (size > offset && extradata[0] == 1) syntax.length_bytes = (extradata[offset] & 3) + 1;
    return syntax;
}

/* What follows the next start code, if that is at least `least` bytes. */
static const uint8_t *after_start_code(const uint8_t *data, const uint8_t *end, ptrdiff_t least) {
    const uint8_t *code = memmem(data, end - data, "\0\0\1", 3);
    return code && end - code >= 3 + least ? code + 3 : NULL;
}

/* The next NAL unit, of which two bytes can be read. It moves `*data` on. */
static const uint8_t *next_unit(int length_bytes, const uint8_t **data, const uint8_t *end) {
    if (!length_bytes) return *data = after_start_code(*data, end, 2);
    if (end - *data < length_bytes + 2) return NULL;
    int64_t length = 0;
    for (int index = 0; index < length_bytes; index++) length = length << 8 | (*data)[index];
    const uint8_t *unit = *data + length_bytes;
    *data = length < end - unit ? unit + length : end;
    return unit;
}

/* A slice begins with two Exp-Golomb numbers: its first block, here 0, and its type. Frames after
 * an I-frame that is no IDR may still refer to those before it, so only decoding tells of one. */
static int h264_slice_traits(uint8_t start) {
    if (start < 0x80) return 0;
    bool is_i = start >> 4 == 0xB || start == 0x88 || start == 0x8A; /* types 2, 7 and 9 */
    bool is_b = start >> 4 == 0xA || start >> 2 == 0x27;             /* types 1 and 6 */
    return is_i ? 0 : NO_KEYFRAME | (is_b ? B_FRAME : 0);
}

static int h264_traits(int length_bytes, const uint8_t *data, const uint8_t *end) {
    enum { SLICE = 1, IDR_SLICE = 5, SPS = 7 };
    int traits = 0, slices = 0;
    for (const uint8_t *unit; (unit = next_unit(length_bytes, &data, end));) {
        int type = unit[0] & 31;
        if (type == SPS) traits |= SEQUENCE_HEADER;
        if (type != SLICE && type != IDR_SLICE) continue;
        if (!slices++) traits |= type == IDR_SLICE ? TRUE_KEYFRAME : h264_slice_traits(unit[1]);
        traits |= (type == IDR_SLICE ? IDR : 0) | (unit[0] >> 5 ? REFERENCE : 0);
    }
    return traits;
}

static int hevc_traits(int length_bytes, const uint8_t *data, const uint8_t *end) {
    enum { FIRST_KEYFRAME = 16, FIRST_IDR = 19, LAST_IDR = 20, LAST_KEYFRAME = 21 };
    enum { LAST_SLICE = 31, SPS = 33 };
    int traits = 0, slices = 0;
    for (const uint8_t *unit; (unit = next_unit(length_bytes, &data, end));) {
        int type = unit[0] >> 1;
        if (type == SPS) traits |= SEQUENCE_HEADER;
        if ((unit[1] & 7) != 1) traits |= UPPER_LAYER;
        if (type > LAST_SLICE) continue;
        bool is_keyframe = FIRST_KEYFRAME <= type && type <= LAST_KEYFRAME;
        if (!slices++) traits |= is_keyframe ? TRUE_KEYFRAME : NO_KEYFRAME;
        if (type == FIRST_IDR || type == LAST_IDR) traits |= IDR;
        if (type % 2 || type > 14) traits |= REFERENCE; /* The other types say that it is none. */
    }
    return traits;
}

static int vp9_traits(uint8_t first, uint8_t last) {
    /* Two bits follow the profile: an old frame is shown again; it is no keyframe. */
    bool is_keyframe = !(first & ((first & 0x30) == 0x30 ? 0x06 : 0x0C));
    /* Shown means one new frame, in the first profile. Several frames would end with an index. */
    bool is_shown = (first & 0x0A) == 0x02 && (last & 0xE0) != 0xC0;
    return (is_keyframe ? TRUE_KEYFRAME : NO_KEYFRAME) | (is_shown ? 0 : HIDDEN);
}

/* Whether the first frame among the packet's units is a new keyframe that is shown at once. */
static int av1_traits(const uint8_t *data, size_t size) {
    enum { FRAME_HEADER = 3, FRAME = 6 };
    uint64_t offset = 0;
    while (offset < size && data[offset] & 2) { /* The unit's size follows its header. */
        int type = data[offset] >> 3 & 15;
        offset += data[offset] & 4 ? 2 : 1;
        uint64_t length = 0;
        for (int shift = 0; shift < 56 && offset < size; shift += 7) {
            length |= (uint64_t)(data[offset] & 127) << shift;
            if (data[offset++] < 128) break;
        }
        if (type == FRAME_HEADER || type == FRAME)
            return offset < size && data[offset] >> 4 == 1 ? TRUE_KEYFRAME : 0;
        offset += length;
    }
    return 0;
}

/* MPEG-1, 2 and 4. A packet may hold two frames, of which the second is the B-frame. */
static int mpeg_traits(bool is_mpeg4, const uint8_t *data, const uint8_t *end) {
    enum { I_PICTURE = 1, B_PICTURE = 3 }; /* as MPEG-2 counts; MPEG-4 counts from 0 */
    int traits = is_mpeg4 && end - data <= PLACEHOLDER_BYTES ? HIDDEN : 0, pictures = 0;
    while ((data = after_start_code(data, end, is_mpeg4 ? 2 : 3))) {
        if (data[0] != (is_mpeg4 ? 0xB6 : 0)) continue;
        int type = is_mpeg4 ? (data[1] >> 6) + 1 : data[2] >> 3 & 7;
        if (!pictures++ && type != I_PICTURE) traits |= NO_KEYFRAME;
        if (type == B_PICTURE) traits |= B_FRAME;
    }
    return traits;
}

int traits_of(Syntax syntax, const uint8_t *data, size_t size) {
    if (!size) return 0;
    switch (syntax.codec) {
    case H264: return h264_traits(syntax.length_bytes, data, data + size);
    case HEVC: return hevc_traits(syntax.length_bytes, data, data + size);
    case VP8: return (data[0] & 1 ? NO_KEYFRAME : TRUE_KEYFRAME) | (data[0] & 0x10 ? 0 : HIDDEN);
    case VP9: return vp9_traits(data[0], data[size - 1]);
    case AV1: return av1_traits(data, size);
    case MPEG2:
    case MPEG4: return mpeg_traits(syntax.codec == MPEG4, data, data + size);
    default: return 0;
    }
}
