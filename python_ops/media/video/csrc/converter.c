/* From a decoded frame to a sample's pixels, by a plan that `convert.py` has made.
 *
 * First come up to three steps of swscale, each on a box of the image before it. The last image is
 * packed RGB or gray. A box of that is copied out, turned upright, and given its final levels.
 */
#include "core.h"

#define MOST_STEPS 3
#define TONE_MAP_BYTES (3 << 24)

/* The compiler builds such a function twice, and the loader picks the one that the CPU can run. */
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

typedef struct {
    int top, left, height, width;
} Box;

typedef struct {
    Box box;
    void *scaler; /* NULL where `yuv420_to_rgb` does the step */
    AVFrame *result;
} Step;

/* All that decides how a frame is converted. */
typedef struct {
    int height, width, format, colorspace, range, transfer, primaries, interlaced;
} Tags;

struct Converter {
    PyObject_HEAD
    Tags tags;
    int matrix;    /* in place of the frame's own */
    int from_luma; /* whether the frame is taken for a gray one, which is its first plane */
    AVFrame *view; /* of a step's box. It owns no pixels. */
    Step steps[MOST_STEPS];
    int step_count;
    Box box;
    int transposed, flip_x, flip_y;
    int height, width, channels; /* of the output */
    int stretches;
    bool is_direct; /* whether the one step gives just the output, so that no copy is needed */
    Py_buffer tone_map;
    uint8_t *row; /* room for one in RGB */
};

static Tags tags_of(const AVFrame *frame) {
    return (Tags){frame->height,      frame->width,     frame->format,
                  frame->colorspace,  frame->color_range, frame->color_trc,
                  frame->color_primaries, frame->flags & AV_FRAME_FLAG_INTERLACED};
}

bool converter_takes(const Converter *self, const AVFrame *frame) {
    Tags tags = tags_of(frame);
    return !memcmp(&tags, &self->tags, sizeof tags);
}

size_t converted_bytes(const Converter *self) {
    return (size_t)self->height * self->width * self->channels;
}

/* Rows of pixels */

VECTORISED static void mirror_gray(uint8_t *restrict out, const uint8_t *restrict in, int width) {
    for (ptrdiff_t x = 0; x < width; x++) out[x] = in[-x];
}

/* `across` is the distance in bytes from one pixel of `in` to the next. */
static void copy_row(uint8_t *out, const uint8_t *in, int width, ptrdiff_t across, int depth) {
    if (across == depth)
        memcpy(out, in, (size_t)width * depth);
    else if (across == -1)
        mirror_gray(out, in, width);
    else if (depth == 1)
        for (int x = 0; x < width; x++) out[x] = in[x * across];
    else
        for (int x = 0; x < width; x++) memcpy(out + 3 * x, in + x * across, 3);
}

/* From video's 16 to 235 to the full scale. 255 / 219 is 1 + 12 / 73. */
VECTORISED static void stretch(uint8_t *luma, size_t count) {
    for (size_t index = 0; index < count; index++) {
        uint8_t level = luma[index] < 16 ? 16 : luma[index] > 235 ? 235 : luma[index];
        uint16_t above = level - 16, scaled = above * 12 + 36;
        luma[index] = (uint8_t)(above + scaled / 73);
    }
}

static void tone_map(uint8_t *rgb, int width, const uint8_t *table) {
    for (uint8_t *end = rgb + 3 * width; rgb < end; rgb += 3)
        memcpy(rgb, table + 3 * (rgb[0] << 16 | rgb[1] << 8 | rgb[2]), 3);
}

/* BT.601's weights 0.299, 0.587 and 0.114, in fixed point. */
VECTORISED static void to_gray(uint8_t *restrict out, const uint8_t *restrict rgb, int width) {
    for (ptrdiff_t x = 0; x < width; x++, rgb += 3)
        out[x] = (19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + 32768) >> 16;
}

/* Frames */

static void copy_out(const Converter *self, const AVFrame *image, uint8_t *out) {
    int depth = self->from_luma ? 1 : 3;
    ptrdiff_t line = image->linesize[0];
    /* Rotation and mirroring are only where the copy starts, and how it steps. */
    const uint8_t *in = image->data[0] + self->box.top * line + self->box.left * depth;
    ptrdiff_t down = self->transposed ? depth : line, across = self->transposed ? line : depth;
    if (self->flip_y) in += (self->height - 1) * down, down = -down;
    if (self->flip_x) in += (self->width - 1) * across, across = -across;
    for (ptrdiff_t y = 0; y < self->height; y++) {
        uint8_t *target = out + y * self->width * self->channels;
        uint8_t *row = depth == self->channels ? target : self->row;
        copy_row(row, in + y * down, self->width, across, depth);
        if (self->tone_map.buf) tone_map(row, self->width, self->tone_map.buf);
        if (row != target) to_gray(target, row, self->width);
    }
    if (self->stretches) stretch(out, converted_bytes(self));
}

/* Point `view` at a box of an image. It gets no side data, transfer or primaries, with which
 * swscale would spend seconds on setting up a tone map of its own. */
static void look_at(AVFrame *view, const AVFrame *image, int format, Box box) {
    memcpy(view->data, image->data, sizeof view->data);
    memcpy(view->linesize, image->linesize, sizeof view->linesize);
    view->format = format, view->height = box.height, view->width = box.width;
    view->colorspace = image->colorspace, view->color_range = image->color_range;
    view->chroma_location = image->chroma_location;
    if (!box.top && !box.left) return;
    const AVPixFmtDescriptor *layout = ff.av_pix_fmt_desc_get(format);
    for (int index = 0; index < layout->nb_components; index++) {
        AVComponentDescriptor part = layout->comp[index];
        bool is_chroma = index == 1 || index == 2;
        ptrdiff_t top = box.top >> (is_chroma ? layout->log2_chroma_h : 0);
        ptrdiff_t left = box.left >> (is_chroma ? layout->log2_chroma_w : 0);
        view->data[part.plane] =
            image->data[part.plane] + top * image->linesize[part.plane] + left * part.step;
    }
}

int convert(Converter *self, const AVFrame *frame, uint8_t *out) {
    const AVFrame *image = frame;
    for (Step *step = self->steps; step < self->steps + self->step_count; step++) {
        look_at(self->view, image, self->from_luma ? AV_PIX_FMT_GRAY8 : image->format, step->box);
        if (image == frame) self->view->colorspace = self->matrix;
        self->view->flags = step->result->flags;
        if (self->is_direct) {
            yuv420_to_rgb(self->view, out, 3 * self->width);
            return 0;
        }
        int code = 0;
        if (step->scaler)
            code = ff.sws_scale_frame(step->scaler, step->result, self->view);
        else
            yuv420_to_rgb(self->view, step->result->data[0], step->result->linesize[0]);
        if (code < 0) return code;
        image = step->result;
    }
    copy_out(self, image, out);
    return 0;
}

/* Setting up. A plan is checked here, so that none can make the code above leave its memory. */

static bool check(bool holds, const char *what) {
    if (!holds) PyErr_Format(PyExc_ValueError, "the plan needs %s", what);
    return holds;
}

static bool check_box(Box box, const AVFrame *image) {
    return check(box.top >= 0 && box.height > 0 && box.height <= image->height - box.top &&
                     box.left >= 0 && box.width > 0 && box.width <= image->width - box.left,
                 "boxes that lie within their images");
}

static bool add_step(Converter *self, PyObject *plan, const AVFrame *image) {
    Step *step = &self->steps[self->step_count++];
    Box *box = &step->box;
    int height, width, flags, by_field;
    const char *name;
    if (!PyArg_ParseTuple(plan, "(iiii)(ii)sip", &box->top, &box->left, &box->height, &box->width,
                          &height, &width, &name, &flags, &by_field))
        return false;
    int format = ff.av_get_pix_fmt(name);
    bool can_cut = self->from_luma || image->format == AV_PIX_FMT_RGB24 ||
                   ff.av_pix_fmt_desc_get(image->format)->flags & AV_PIX_FMT_FLAG_PLANAR;
    if (!check_box(*box, image) || !check(can_cut || !(box->top || box->left), "planes to cut") ||
        !check(!self->from_luma || format == AV_PIX_FMT_GRAY8, "gray steps after luma"))
        return false;
    AVFrame *result = step->result = ff.av_frame_alloc();
    if (!result) return PyErr_NoMemory();
    bool is_420 = image->format == AV_PIX_FMT_YUV420P || image->format == AV_PIX_FMT_YUVJ420P;
    bool is_unscaled = height == box->height && width == box->width;
    if (!(is_420 && is_unscaled && format == AV_PIX_FMT_RGB24 && !by_field &&
          yuv420_takes(height, width))) {
        if (!(step->scaler = ff.sws_alloc_context())) return PyErr_NoMemory();
        ff.av_opt_set_int(step->scaler, "sws_flags", flags, 0);
        ff.av_opt_set_int(step->scaler, "threads", 1, 0);
    }
    result->format = format, result->height = height, result->width = width;
    result->flags = by_field ? AV_FRAME_FLAG_INTERLACED : 0;
    int code = ff.av_frame_get_buffer(result, 0);
    return code >= 0 || raise_ffmpeg(code);
}

static bool has_luma_plane(const AVFrame *frame) {
    AVComponentDescriptor first = ff.av_pix_fmt_desc_get(frame->format)->comp[0];
    return first.plane == 0 && first.step == 1 && first.depth == 8;
}

static bool set_up(Converter *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"frame",  "matrix", "from_luma", "steps",     "box",      "transposed",
                            "flip_x", "flip_y", "channels",  "stretches", "tone_map", NULL};
    Frame *frame;
    PyObject *steps;
    Box *box = &self->box;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "O!ipO!(iiii)pppipz*", names, &FrameType, &frame, &self->matrix,
            &self->from_luma, &PyList_Type, &steps, &box->top, &box->left, &box->height,
            &box->width, &self->transposed, &self->flip_x, &self->flip_y, &self->channels,
            &self->stretches, &self->tone_map))
        return false;
    const AVFrame *image = frame->frame;
    self->tags = tags_of(image);
    if (!check(PyList_GET_SIZE(steps) <= MOST_STEPS, "fewer steps") ||
        !check(!self->from_luma || has_luma_plane(image), "8-bit luma"))
        return false;
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(steps); index++) {
        if (!add_step(self, PyList_GET_ITEM(steps, index), image)) return false;
        image = self->steps[index].result;
    }
    bool is_rgb = !self->from_luma;
    if (!check_box(*box, image) || !check(!is_rgb || image->format == AV_PIX_FMT_RGB24, "RGB") ||
        !check(self->channels == 1 || (is_rgb && self->channels == 3), "1 or 3 channels") ||
        !check(!self->tone_map.buf || (is_rgb && self->tone_map.len == TONE_MAP_BYTES),
               "a tone map of every colour"))
        return false;
    self->height = self->transposed ? box->width : box->height;
    self->width = self->transposed ? box->height : box->width;
    bool is_whole = box->height == image->height && box->width == image->width;
    bool is_turned = self->transposed || self->flip_x || self->flip_y;
    self->is_direct = self->step_count == 1 && !self->steps[0].scaler && is_whole && !is_turned &&
                      self->channels == 3 && !self->tone_map.buf;
    self->view = ff.av_frame_alloc(), self->row = PyMem_Malloc(3 * (size_t)self->width);
    return (self->view && self->row) || PyErr_NoMemory();
}

static PyObject *converter_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Converter *self = (Converter *)type->tp_alloc(type, 0);
    if (self && !set_up(self, args, keywords)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void converter_dealloc(Converter *self) {
    for (Step *step = self->steps; step < self->steps + self->step_count; step++) {
        ff.sws_freeContext(step->scaler);
        ff.av_frame_free(&step->result);
    }
    if (self->view) ff.av_frame_free(&self->view);
    PyBuffer_Release(&self->tone_map);
    PyMem_Free(self->row);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *converter_write(Converter *self, PyObject *args) {
    Frame *frame;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "O!w*", &FrameType, &frame, &out)) return NULL;
    bool fits = converter_takes(self, frame->frame) && (size_t)out.len == converted_bytes(self);
    int code = 0;
    Py_BEGIN_ALLOW_THREADS
    if (fits) code = convert(self, frame->frame, out.buf);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&out);
    if (!check(fits, "a frame like its first, and room for it")) return NULL;
    return code < 0 ? raise_ffmpeg(code) : Py_NewRef(Py_None);
}

PyTypeObject ConverterType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "python_ops.media.video._core.Converter",
    .tp_basicsize = sizeof(Converter),
    .tp_new = converter_new,
    .tp_dealloc = (destructor)converter_dealloc,
    .tp_methods = (PyMethodDef[]){{"write", (PyCFunction)converter_write, METH_VARARGS, NULL}, {0}},
};
