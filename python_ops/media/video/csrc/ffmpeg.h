/* The part of FFmpeg's public interface that the core uses.
 *
 * The core calls the FFmpeg that PyAV has loaded, and PyAV ships no headers. So the functions are
 * looked up at run time, and the structures are declared here, as far as their last field that we
 * use. FFmpeg allocates them all, and keeps their layout within a major version.
 * `make test-layout` compares this file with the real headers.
 */
#pragma once

#include <errno.h>
#include <stddef.h>
#include <stdint.h>

#define AVERROR_EOF (-0x20464F45)
#define AVERROR_EXTERNAL (-0x20545845)
#define AVERROR_DECODER_NOT_FOUND (-0x434544F8)
#define AV_NOPTS_VALUE INT64_MIN

enum {
    AVMEDIA_TYPE_VIDEO = 0,
    AVMEDIA_TYPE_AUDIO = 1,
    AVDISCARD_DEFAULT = 0,
    AVDISCARD_NONREF = 8,
    AVDISCARD_ALL = 48,
    AVSEEK_SIZE = 0x10000,
    AVSEEK_FLAG_BACKWARD = 1,
    AVFMT_FLAG_GENPTS = 1,
    AV_DISPOSITION_ATTACHED_PIC = 1 << 10,
    AV_CODEC_PROP_INTRA_ONLY = 1,
    AV_PKT_FLAG_KEY = 1,
    AV_PKT_FLAG_CORRUPT = 2,
    AV_PKT_FLAG_DISCARD = 4,
    AV_PKT_DATA_PALETTE = 0,
    AV_PKT_DATA_NEW_EXTRADATA = 1,
    AV_PKT_DATA_ENCRYPTION_INFO = 25,
    AV_FRAME_FLAG_CORRUPT = 1,
    AV_FRAME_FLAG_KEY = 2,
    AV_FRAME_FLAG_INTERLACED = 8,
    AV_FRAME_DATA_DISPLAYMATRIX = 6,
    AV_FRAME_DATA_MASTERING_DISPLAY_METADATA = 11,
    AVCOL_RANGE_JPEG = 2,
    AV_PIX_FMT_YUV420P = 0,
    AV_PIX_FMT_RGB24 = 2,
    AV_PIX_FMT_GRAY8 = 8,
    AV_PIX_FMT_YUVJ420P = 12,
    AV_PIX_FMT_FLAG_PLANAR = 1 << 4,
};

typedef struct {
    int num, den;
} AVRational;

typedef struct {
    char *key, *value;
} AVDictionaryEntry;

typedef struct {
    int plane, step, offset, shift, depth;
} AVComponentDescriptor;

typedef struct {
    const char *name;
    uint8_t nb_components, log2_chroma_w, log2_chroma_h;
    uint64_t flags;
    AVComponentDescriptor comp[4];
} AVPixFmtDescriptor;

typedef struct {
    uint8_t *data;
    size_t size;
    int type;
} AVPacketSideData;

typedef struct {
    void *buf;
    int64_t pts, dts;
    uint8_t *data;
    int size, stream_index, flags;
    AVPacketSideData *side_data;
    int side_data_elems;
    int64_t duration, pos;
} AVPacket;

typedef struct {
    int type;
    uint8_t *data;
    size_t size;
} AVFrameSideData;

typedef struct {
    uint8_t *data[8];
    int linesize[8];
    uint8_t **extended_data;
    int width, height, nb_samples, format, pict_type;
    AVRational sample_aspect_ratio;
    int64_t pts, pkt_dts;
    AVRational time_base;
    int quality;
    void *opaque;
    int repeat_pict, sample_rate;
    void *buf[8], *extended_buf;
    int nb_extended_buf;
    AVFrameSideData **side_data;
    int nb_side_data, flags;
    int color_range, color_primaries, color_trc, colorspace, chroma_location;
    int64_t best_effort_timestamp;
    void *metadata;
    int decode_error_flags;
} AVFrame;

typedef struct {
    const char *name;
} AVCodec;

typedef struct {
    int id, type;
    const char *name, *long_name;
    int props;
} AVCodecDescriptor;

typedef struct {
    int codec_type, codec_id;
    uint32_t codec_tag;
    uint8_t *extradata;
    int extradata_size;
    AVPacketSideData *coded_side_data;
    int nb_coded_side_data, format;
    int64_t bit_rate;
    int bits_per_coded_sample, bits_per_raw_sample, profile, level, width, height;
    AVRational sample_aspect_ratio, framerate;
    int field_order, color_range, color_primaries, color_trc, color_space, chroma_location;
    int video_delay;
} AVCodecParameters;

typedef struct {
    const void *av_class;
    int log_level_offset, codec_type;
    const AVCodec *codec;
    int codec_id;
    unsigned codec_tag;
    void *priv_data, *internal, *opaque;
    int64_t bit_rate;
    int flags, flags2;
    uint8_t *extradata;
    int extradata_size;
    AVRational time_base, pkt_timebase, framerate;
    int delay, width, height, coded_width, coded_height;
    AVRational sample_aspect_ratio;
    int pix_fmt, sw_pix_fmt, color_primaries, color_trc, colorspace, color_range;
    int chroma_sample_location, field_order, refs, has_b_frames;
} AVCodecContext;

typedef struct {
    const void *av_class;
    unsigned char *buffer;
} AVIOContext;

typedef struct {
    const char *name;
} AVInputFormat;

typedef struct {
    const void *av_class;
    int index, id;
    AVCodecParameters *codecpar;
    void *priv_data;
    AVRational time_base;
    int64_t start_time, duration, nb_frames;
    int disposition, discard;
    AVRational sample_aspect_ratio;
    void *metadata;
    AVRational avg_frame_rate;
} AVStream;

typedef struct {
    const void *av_class;
    const AVInputFormat *iformat;
    const void *oformat;
    void *priv_data;
    AVIOContext *pb;
    int ctx_flags;
    unsigned nb_streams;
    AVStream **streams;
    unsigned nb_stream_groups;
    void *stream_groups;
    unsigned nb_chapters;
    void *chapters;
    char *url;
    int64_t start_time, duration, bit_rate;
    unsigned packet_size;
    int max_delay, flags;
} AVFormatContext;

typedef int ReadCallback(void *, uint8_t *, int);
typedef int64_t SeekCallback(void *, int64_t, int);

/* Each as (result, name, arguments...). Opaque types are void. */
#define FFMPEG_FUNCTIONS(F)                                                                        \
    F(void *, av_malloc, size_t)                                                                   \
    F(void, av_free, void *)                                                                       \
    F(int, av_dict_set, void **, const char *, const char *, int)                                  \
    F(AVDictionaryEntry *, av_dict_get, const void *, const char *, const void *, int)             \
    F(void, av_dict_free, void **)                                                                 \
    F(int, av_opt_set_int, void *, const char *, int64_t, int)                                     \
    F(int, av_get_pix_fmt, const char *)                                                           \
    F(const char *, av_get_pix_fmt_name, int)                                                      \
    F(const AVPixFmtDescriptor *, av_pix_fmt_desc_get, int)                                        \
    F(int, av_image_get_buffer_size, int, int, int, int)                                           \
    F(int, av_image_copy_to_buffer, uint8_t *, int, uint8_t *const *, const int *, int, int, int,  \
      int)                                                                                         \
    F(AVFrame *, av_frame_alloc, void)                                                             \
    F(AVFrame *, av_frame_clone, const AVFrame *)                                                  \
    F(int, av_frame_get_buffer, AVFrame *, int)                                                    \
    F(AVFrameSideData *, av_frame_get_side_data, const AVFrame *, int)                             \
    F(void, av_frame_unref, AVFrame *)                                                             \
    F(void, av_frame_free, AVFrame **)                                                             \
    F(AVPacket *, av_packet_alloc, void)                                                           \
    F(AVPacket *, av_packet_clone, const AVPacket *)                                               \
    F(int, av_packet_ref, AVPacket *, const AVPacket *)                                            \
    F(uint8_t *, av_packet_get_side_data, const AVPacket *, int, size_t *)                         \
    F(uint8_t *, av_packet_new_side_data, AVPacket *, int, size_t)                                 \
    F(void, av_packet_unref, AVPacket *)                                                           \
    F(void, av_packet_free, AVPacket **)                                                           \
    F(const AVCodec *, avcodec_find_decoder, int)                                                  \
    F(const AVCodecDescriptor *, avcodec_descriptor_get, int)                                      \
    F(AVCodecContext *, avcodec_alloc_context3, const AVCodec *)                                   \
    F(int, avcodec_parameters_to_context, AVCodecContext *, const AVCodecParameters *)             \
    F(int, avcodec_open2, AVCodecContext *, const AVCodec *, void **)                              \
    F(int, avcodec_send_packet, AVCodecContext *, const AVPacket *)                                \
    F(int, avcodec_receive_frame, AVCodecContext *, AVFrame *)                                     \
    F(void, avcodec_flush_buffers, AVCodecContext *)                                               \
    F(void, avcodec_free_context, AVCodecContext **)                                               \
    F(AVIOContext *, avio_alloc_context, unsigned char *, int, int, void *, ReadCallback *,        \
      void *, SeekCallback *)                                                                      \
    F(void, avio_context_free, AVIOContext **)                                                     \
    F(const AVInputFormat *, av_find_input_format, const char *)                                   \
    F(AVFormatContext *, avformat_alloc_context, void)                                             \
    F(int, avformat_open_input, AVFormatContext **, const char *, const AVInputFormat *, void **)  \
    F(int, avformat_find_stream_info, AVFormatContext *, void *)                                   \
    F(int, av_find_best_stream, AVFormatContext *, int, int, int, void *, int)                     \
    F(AVRational, av_guess_frame_rate, AVFormatContext *, AVStream *, AVFrame *)                   \
    F(AVRational, av_guess_sample_aspect_ratio, AVFormatContext *, AVStream *, AVFrame *)          \
    F(int, av_read_frame, AVFormatContext *, AVPacket *)                                           \
    F(int, av_seek_frame, AVFormatContext *, int, int64_t, int)                                    \
    F(void, avformat_close_input, AVFormatContext **)                                              \
    F(const int *, sws_getCoefficients, int)                                                       \
    F(void *, sws_alloc_context, void)                                                             \
    F(int, sws_scale_frame, void *, AVFrame *, const AVFrame *)                                    \
    F(void, sws_freeContext, void *)

#define DECLARE_POINTER(result, name, ...) result (*name)(__VA_ARGS__);
typedef struct {
    FFMPEG_FUNCTIONS(DECLARE_POINTER)
} FFmpeg;
