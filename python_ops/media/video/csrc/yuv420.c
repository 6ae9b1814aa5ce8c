/* 8-bit 4:2:0 to packed RGB with AVX2: the conversion that nearly all video needs.
 *
 * It rounds as swscale does on x86, so the pixels are the same. But it is quicker, and writes no
 * byte past a row, so it can write straight into the sample. Other processors use swscale.
 */
#include "core.h"

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define PIXELS 32 /* at a time */

bool yuv420_takes(int height, int width) {
    return __builtin_cpu_supports("avx2") && width >= PIXELS && width % 2 == 0 && height % 2 == 0;
}

/* Levels get 3 bits of fraction and factors 13, so the upper half of a product is a level again. */
typedef struct {
    __m256i black, luma, v_to_red, u_to_blue, u_to_green, v_to_green;
    __m256i spread[3][3]; /* for each third of 16 pixels' bytes, which come from each colour */
} Constants;

/* From swscale's 16 bits of fraction. */
AVX2 static __m256i factor(int64_t value) { return _mm256_set1_epi16((int16_t)((value + 4) >> 3)); }

AVX2 static Constants constants_for(int matrix, bool full_range) {
    const int *chroma = ff.sws_getCoefficients(matrix); /* for the limited range */
    int64_t scale = full_range ? 224 : 255;
    Constants k = {
        .black = _mm256_set1_epi16(full_range ? 0 : 16 << 3),
        .luma = factor(full_range ? 65536 : 65536 * 255 / 219),
        .v_to_red = factor(chroma[0] * scale / 255),
        .u_to_blue = factor(chroma[1] * scale / 255),
        .u_to_green = factor(-chroma[2] * scale / 255),
        .v_to_green = factor(-chroma[3] * scale / 255),
    };
    /* A colour's vector has its 8 even pixels first, and then its 8 odd ones. -1 gives a zero. */
#define FROM(colour, byte) ((byte) % 3 != colour ? -1 : (byte) / 6 + (byte) / 3 % 2 * 8)
#define FOUR(c, b) FROM(c, b), FROM(c, b + 1), FROM(c, b + 2), FROM(c, b + 3)
#define THIRD(c, b) {FOUR(c, b), FOUR(c, b + 4), FOUR(c, b + 8), FOUR(c, b + 12)}
#define THIRDS(colour) {THIRD(colour, 0), THIRD(colour, 16), THIRD(colour, 32)}
    static const int8_t spread[3][3][16] = {THIRDS(0), THIRDS(1), THIRDS(2)};
    for (int colour = 0; colour < 3; colour++)
        for (int third = 0; third < 3; third++)
            k.spread[third][colour] =
                _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)spread[colour][third]));
    return k;
}

AVX2 static inline __m256i load_chroma(const uint8_t *in) {
    __m256i levels = _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)in));
    return _mm256_slli_epi16(_mm256_sub_epi16(levels, _mm256_set1_epi16(128)), 3);
}

/* `tints` are what the chroma adds to red, green and blue, for each pair of pixels. */
AVX2 static inline void write_pixels(const Constants *k, const uint8_t *luma, const __m256i *tints,
                                     uint8_t *out) {
    __m256i pairs = _mm256_loadu_si256((const void *)luma), colours[3], thirds[3];
    __m256i even = _mm256_and_si256(pairs, _mm256_set1_epi16(255));
    __m256i odd = _mm256_srli_epi16(pairs, 8);
    even = _mm256_mulhi_epi16(_mm256_sub_epi16(_mm256_slli_epi16(even, 3), k->black), k->luma);
    odd = _mm256_mulhi_epi16(_mm256_sub_epi16(_mm256_slli_epi16(odd, 3), k->black), k->luma);
    for (int colour = 0; colour < 3; colour++)
        colours[colour] = _mm256_packus_epi16(_mm256_add_epi16(even, tints[colour]),
                                              _mm256_add_epi16(odd, tints[colour]));
    for (int third = 0; third < 3; third++)
        thirds[third] = _mm256_shuffle_epi8(colours[0], k->spread[third][0]) |
                        _mm256_shuffle_epi8(colours[1], k->spread[third][1]) |
                        _mm256_shuffle_epi8(colours[2], k->spread[third][2]);
    /* The lower halves of the vectors hold the first 16 pixels, and the upper halves the rest. */
    _mm256_storeu_si256((void *)out, _mm256_permute2x128_si256(thirds[0], thirds[1], 0x20));
    _mm256_storeu_si256((void *)(out + 32), _mm256_permute2x128_si256(thirds[2], thirds[0], 0x30));
    _mm256_storeu_si256((void *)(out + 64), _mm256_permute2x128_si256(thirds[1], thirds[2], 0x31));
}

AVX2 void yuv420_to_rgb(const AVFrame *frame, uint8_t *out, ptrdiff_t out_line) {
    bool is_full = frame->color_range == AVCOL_RANGE_JPEG || frame->format == AV_PIX_FMT_YUVJ420P;
    const Constants k = constants_for(frame->colorspace, is_full);
    const ptrdiff_t line = frame->linesize[0], width = frame->width;
    for (ptrdiff_t y = 0; y < frame->height; y += 2) {
        const uint8_t *luma = frame->data[0] + y * line;
        const uint8_t *u_row = frame->data[1] + y / 2 * frame->linesize[1];
        const uint8_t *v_row = frame->data[2] + y / 2 * frame->linesize[2];
        for (ptrdiff_t next = 0; next < width; next += PIXELS) {
            ptrdiff_t x = Py_MIN(next, width - PIXELS); /* The last vector may overlap. */
            __m256i u = load_chroma(u_row + x / 2), v = load_chroma(v_row + x / 2);
            __m256i tints[] = {
                _mm256_mulhi_epi16(v, k.v_to_red),
                _mm256_add_epi16(_mm256_mulhi_epi16(u, k.u_to_green),
                                 _mm256_mulhi_epi16(v, k.v_to_green)),
                _mm256_mulhi_epi16(u, k.u_to_blue),
            };
            write_pixels(&k, luma + x, tints, out + y * out_line + 3 * x);
            write_pixels(&k, luma + line + x, tints, out + (y + 1) * out_line + 3 * x);
        }
    }
}

#else
bool yuv420_takes(int Py_UNUSED(height), int Py_UNUSED(width)) { return false; }
void yuv420_to_rgb(const AVFrame *Py_UNUSED(frame), uint8_t *Py_UNUSED(out),
                   ptrdiff_t Py_UNUSED(out_line)) {
    Py_UNREACHABLE();
}
#endif
