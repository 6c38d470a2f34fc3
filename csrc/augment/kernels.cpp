// CPU kernels of promea.ops.augment. Each loads a span of pixels into three float rows that stay in L1, transforms them
// in loops that the compiler vectorizes, and stores them once.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>

namespace nb = nanobind;

namespace {

using ImageArray = nb::ndarray<nb::device::cpu, nb::shape<-1, 3, -1, -1>>;
template <nb::ssize_t... Shape>
using FloatArray = nb::ndarray<const float, nb::device::cpu, nb::c_contig, nb::shape<Shape...>>;

constexpr int max_span_length = 256;
constexpr int64_t min_pixels_per_thread = 16384;  // for fewer, waking a thread costs more than it saves
constexpr nb::dlpack::dtype bfloat16_dtype{uint8_t(nb::dlpack::dtype_code::Bfloat), 16, 1};

// Adjacent pixels in one row of one image.
struct PixelSpan {
    int64_t image, y, x;
    int length;
};

struct alignas(64) PixelBuffer {
    float r[max_span_length], g[max_span_length], b[max_span_length];
};

template <class To, class From>
To bit_cast(From source) {
    To destination;
    std::memcpy(&destination, &source, sizeof destination);
    return destination;
}

// uint16_t holds the bits of a bfloat16.
float to_float(float value) { return value; }
float to_float(uint8_t value) { return float(value) / 255.0f; }
float to_float(uint16_t value) { return bit_cast<float>(uint32_t(value) << 16); }

void from_float(float value, float& out) { out = value; }
void from_float(float value, uint16_t& out) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    const uint32_t nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
    out = uint16_t((value != value ? 0x7fc00000 : nearest_even) >> 16);
}

// A batch of shape (N, 3, H, W) with any strides.
class ImageBatch {
  public:
    const int64_t batch_size, height, width;

    explicit ImageBatch(const ImageArray& array)
        : batch_size(array.shape(0)),
          height(array.shape(2)),
          width(array.shape(3)),
          data_(array.data()),
          bits_(array.dtype().bits),
          image_stride_(array.stride(0)),
          channel_stride_(array.stride(1)),
          row_stride_(array.stride(2)),
          column_stride_(array.stride(3)) {
        const auto dtype = array.dtype();
        if (dtype != nb::dtype<uint8_t>() && dtype != bfloat16_dtype && dtype != nb::dtype<float>())
            throw nb::type_error("image dtype must be uint8, bfloat16 or float32");
    }

    void validate_as_output(const ImageBatch& input) const {
        if (bits_ == 8) throw nb::type_error("out must be bfloat16 or float32, got uint8");
        if (batch_size != input.batch_size || height != input.height || width != input.width)
            throw std::invalid_argument("out must have the shape of the input");
    }

    void load(const PixelSpan& span, PixelBuffer& pixels) const {
        const auto read = [&](int i, auto& r, auto& g, auto& b) {
            pixels.r[i] = to_float(r), pixels.g[i] = to_float(g), pixels.b[i] = to_float(b);
        };
        if (bits_ == 8) for_each_pixel<uint8_t>(span, read);
        else if (bits_ == 16) for_each_pixel<uint16_t>(span, read);
        else for_each_pixel<float>(span, read);
    }

    void store(const PixelSpan& span, const PixelBuffer& pixels) const {
        const auto write = [&](int i, auto& r, auto& g, auto& b) {
            from_float(pixels.r[i], r), from_float(pixels.g[i], g), from_float(pixels.b[i], b);
        };
        if (bits_ == 16) for_each_pixel<uint16_t>(span, write);
        else for_each_pixel<float>(span, write);
    }

  private:
    template <class T, class Visitor>
    void for_each_pixel(const PixelSpan& span, Visitor visitor) const {
        T* first = static_cast<T*>(data_) + span.image * image_stride_ + span.y * row_stride_ + span.x * column_stride_;
        const int length = span.length;
        const auto loop = [&](int64_t channel_stride, int64_t column_stride) {
#pragma omp simd
            for (int i = 0; i < length; ++i)
                visitor(i, first[i * column_stride], first[i * column_stride + channel_stride],
                        first[i * column_stride + 2 * channel_stride]);
        };
        // Constant strides turn the contiguous and channels-last layouts into full-vector moves.
        if (column_stride_ == 1) loop(channel_stride_, 1);
        else if (column_stride_ == 3 && channel_stride_ == 1) loop(1, 3);
        else loop(channel_stride_, column_stride_);
    }

    void* data_;
    int bits_;
    int64_t image_stride_, channel_stride_, row_stride_, column_stride_;
};

// p -> M p + b, from the rows of [M | b].
struct ColorMatrix {
    float m[3][4];

    explicit ColorMatrix(const float* rows) { std::memcpy(m, rows, sizeof m); }

    ColorMatrix transpose() const {
        ColorMatrix result = *this;
        for (int i = 0; i < 3; ++i)
            for (int j = 0; j < 4; ++j) result.m[i][j] = j < 3 ? m[j][i] : 0.0f;
        return result;
    }

    void apply(PixelBuffer& pixels, int length) const {
        const ColorMatrix c = *this;  // a local copy cannot alias the pixels
        for (int i = 0; i < length; ++i) {
            const float r = pixels.r[i], g = pixels.g[i], b = pixels.b[i];
            pixels.r[i] = c.m[0][3] + c.m[0][0] * r + c.m[0][1] * g + c.m[0][2] * b;
            pixels.g[i] = c.m[1][3] + c.m[1][0] * r + c.m[1][1] * g + c.m[1][2] * b;
            pixels.b[i] = c.m[2][3] + c.m[2][0] * r + c.m[2][1] * g + c.m[2][2] * b;
        }
    }
};

void clamp_to_unit(PixelBuffer& pixels, int length) {
    const auto clamp_value = [](float value) {  // NaN propagates, as in torch.clamp
        const float lower_bounded = value < 0.0f ? 0.0f : value;
        return value > 1.0f ? 1.0f : lower_bounded;
    };
    for (int i = 0; i < length; ++i)
        pixels.r[i] = clamp_value(pixels.r[i]), pixels.g[i] = clamp_value(pixels.g[i]),
        pixels.b[i] = clamp_value(pixels.b[i]);
}

void zero_where_clamped(PixelBuffer& grad, const PixelBuffer& pixels, int length) {
    const auto mask_grad = [](float g, float value) { return (value >= 0.0f) & (value <= 1.0f) ? g : 0.0f; };
    for (int i = 0; i < length; ++i) {
        grad.r[i] = mask_grad(grad.r[i], pixels.r[i]);
        grad.g[i] = mask_grad(grad.g[i], pixels.g[i]);
        grad.b[i] = mask_grad(grad.b[i], pixels.b[i]);
    }
}

// The source coordinates of a span on one axis: the index of the lower sample and the interpolation weight of the next.
struct alignas(64) SampleCoordinates {
    int32_t index[max_span_length];
    float fraction[max_span_length];

    // `row` is the warp's row for this axis, which maps [-1, 1] to [-1, 1].
    SampleCoordinates(const float* row, int64_t size, const PixelSpan& span, int64_t height, int64_t width) {
        const double half = 0.5 * size, x = (2.0 * span.x + 1) / width - 1, y = (2.0 * span.y + 1) / height - 1;
        const float start = float((row[0] * x + row[1] * y + row[2] + 1) * half - 0.5);
        const float step = float(row[0] * 2.0 * half / width), last = float(size - 1);
        const int length = span.length;
        for (int i = 0; i < length; ++i) {
            const float position = start + step * float(i);
            const float lower_bounded = position > 0.0f ? position : 0.0f;  // NaN is clamped to 0
            fraction[i] = position > last ? last : lower_bounded;
        }
        for (int i = 0; i < length; ++i) {
            index[i] = int32_t(fraction[i]);
            fraction[i] -= float(index[i]);
        }
    }
};

// Bilinear sampling. Two horizontally adjacent pixels are six adjacent bytes, so two scalar loads fetch all twelve
// values of a sample; vector gathers would need four loads.
void sample_bilinear(const uint8_t* image, int64_t height, int64_t width, const float* warp, const PixelSpan& span,
                     PixelBuffer& pixels) {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    const SampleCoordinates xs(warp, width, span, height, width), ys(warp + 3, height, span, height, width);
    const int length = span.length;
    const int32_t pitch = int32_t(3 * width), image_bytes = int32_t(pitch * height), last_row = int32_t(height - 1);

    alignas(64) int32_t offsets[2][max_span_length];
    int32_t max_offset = 0;
    for (int i = 0; i < length; ++i) {
        offsets[0][i] = ys.index[i] * pitch + 3 * xs.index[i];
        offsets[1][i] = offsets[0][i] + (ys.index[i] < last_row ? pitch : 0);
        max_offset = std::max(max_offset, offsets[1][i]);
    }

    alignas(64) uint32_t words[2][2 * max_span_length];  // R0 G0 B0 R1, then G1 B1 and two unused bytes
    for (int row = 0; row < 2; ++row) {
        if (max_offset <= image_bytes - 8) {
#pragma GCC unroll 4
            for (int i = 0; i < length; ++i) std::memcpy(&words[row][2 * i], image + offsets[row][i], 8);
        } else {
            std::memset(words[row], 0, sizeof words[row]);
            for (int i = 0; i < length; ++i) {
                const int32_t offset = offsets[row][i];
                std::memcpy(&words[row][2 * i], image + offset, std::min(8, image_bytes - offset));
            }
        }
    }

    const auto extract_byte = [](uint32_t word, int byte_index) {
        return float(int32_t(word >> 8 * byte_index & 0xff));
    };
    const auto lerp = [](float a, float b, float fraction) { return a + fraction * (b - a); };
    for (int i = 0; i < length; ++i) {
        const uint32_t a = words[0][2 * i], b = words[0][2 * i + 1];
        const uint32_t c = words[1][2 * i], d = words[1][2 * i + 1];
        const float x = xs.fraction[i], y = ys.fraction[i], scale = 1.0f / 255.0f;
        pixels.r[i] = scale * lerp(lerp(extract_byte(a, 0), extract_byte(a, 3), x),
                                   lerp(extract_byte(c, 0), extract_byte(c, 3), x), y);
        pixels.g[i] = scale * lerp(lerp(extract_byte(a, 1), extract_byte(b, 0), x),
                                   lerp(extract_byte(c, 1), extract_byte(d, 0), x), y);
        pixels.b[i] = scale * lerp(lerp(extract_byte(a, 2), extract_byte(b, 1), x),
                                   lerp(extract_byte(c, 2), extract_byte(d, 1), x), y);
    }
}

// `flatten` inlines the kernel into each entry point, which compiles it for that instruction set.
template <class Kernel>
[[gnu::flatten]] void run_portable(const Kernel& kernel, const PixelSpan& span) {
    kernel(span);
}

#if defined(__x86_64__)
template <class Kernel>
[[gnu::flatten, gnu::target("avx2,fma")]] void run_avx2(const Kernel& kernel, const PixelSpan& span) {
    kernel(span);
}

template <class Kernel>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma")]]
void run_avx512(const Kernel& kernel, const PixelSpan& span) {
    kernel(span);
}
#endif

// Fills `out` span by span with the values from `compute(span, pixels)`.
template <class Compute>
void fill_output(const ImageBatch& out, int thread_count, Compute compute) {
    const auto kernel = [&](const PixelSpan& span) {
        PixelBuffer pixels;
        compute(span, pixels);
        out.store(span, pixels);
    };
    auto* entry_point = run_portable<decltype(kernel)>;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) entry_point = run_avx2;
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) entry_point = run_avx512;
#endif
    const int64_t row_count = out.batch_size * out.height;
    thread_count =
        int(std::max<int64_t>(1, std::min<int64_t>(thread_count, row_count * out.width / min_pixels_per_thread)));
    nb::gil_scoped_release release;
#pragma omp parallel for num_threads(thread_count) schedule(static)
    for (int64_t row = 0; row < row_count; ++row)
        for (int64_t x = 0; x < out.width; x += max_span_length) {
            const int length = int(std::min<int64_t>(max_span_length, out.width - x));
            entry_point(kernel, {row / out.height, row % out.height, x, length});
        }
}

void augment(nb::ndarray<const uint8_t, nb::device::cpu, nb::c_contig, nb::shape<-1, -1, -1, 3>> images,
             FloatArray<-1, 2, 3> warp, FloatArray<-1, 3, 4> color_matrix, FloatArray<3, 4> normalization_matrix,
             ImageArray out, int thread_count) {
    const ImageBatch output(out);
    output.validate_as_output(output);
    const int64_t height = output.height, width = output.width;
    const size_t batch_size = out.shape(0);
    if (images.shape(0) != batch_size || images.shape(1) != out.shape(2) || images.shape(2) != out.shape(3) ||
        warp.shape(0) != batch_size || color_matrix.shape(0) != batch_size)
        throw std::invalid_argument("images, warp and color_matrix must match the batch size and image size of out");
    // Offsets within an image are 32-bit, and coordinates must be exact as floats.
    if (3 * height * width > INT32_MAX || std::max(height, width) > 1 << 24)
        throw std::invalid_argument("images must have fewer than 2^31 bytes each, and height and width at most 2^24");
    const ColorMatrix normalization(normalization_matrix.data());
    fill_output(output, thread_count, [&](const PixelSpan& span, PixelBuffer& pixels) {
        const uint8_t* image = images.data() + span.image * height * width * 3;
        sample_bilinear(image, height, width, warp.data() + 6 * span.image, span, pixels);
        ColorMatrix(color_matrix.data() + 12 * span.image).apply(pixels, span.length);
        clamp_to_unit(pixels, span.length);
        normalization.apply(pixels, span.length);
    });
}

void encode(ImageArray images, FloatArray<3, 4> normalization_matrix, ImageArray out, int thread_count) {
    const ImageBatch input(images), output(out);
    output.validate_as_output(input);
    const ColorMatrix normalization(normalization_matrix.data());
    fill_output(output, thread_count, [&](const PixelSpan& span, PixelBuffer& pixels) {
        input.load(span, pixels);
        normalization.apply(pixels, span.length);
    });
}

void recolour(ImageArray x, FloatArray<3, 4> color_matrix, FloatArray<3, 4> normalization_matrix, ImageArray out,
              int thread_count) {
    const ImageBatch input(x), output(out);
    output.validate_as_output(input);
    const ColorMatrix color(color_matrix.data()), normalization(normalization_matrix.data());
    fill_output(output, thread_count, [&](const PixelSpan& span, PixelBuffer& pixels) {
        input.load(span, pixels);
        color.apply(pixels, span.length);
        clamp_to_unit(pixels, span.length);
        normalization.apply(pixels, span.length);
    });
}

void recolour_backward(ImageArray grad, ImageArray x, FloatArray<3, 4> color_matrix,
                       FloatArray<3, 4> normalization_matrix, ImageArray out, int thread_count) {
    const ImageBatch grad_output(grad), input(x), output(out);
    output.validate_as_output(grad_output);
    output.validate_as_output(input);
    const ColorMatrix color(color_matrix.data());
    const ColorMatrix color_transposed = color.transpose(),
                      normalization_transposed = ColorMatrix(normalization_matrix.data()).transpose();
    fill_output(output, thread_count, [&](const PixelSpan& span, PixelBuffer& pixels) {
        PixelBuffer unclamped;
        input.load(span, unclamped);
        color.apply(unclamped, span.length);
        grad_output.load(span, pixels);
        normalization_transposed.apply(pixels, span.length);
        zero_where_clamped(pixels, unclamped, span.length);
        color_transposed.apply(pixels, span.length);
    });
}

}  // namespace

void bind_augment(nb::module_& module) {
    const auto array = [](const char* name) { return nb::arg(name).noconvert(); };
    const nb::arg thread_count("thread_count");
    module.def("augment", augment, array("images"), array("warp"), array("color_matrix"), array("normalization_matrix"),
               array("out"), thread_count);
    module.def("encode", encode, array("images"), array("normalization_matrix"), array("out"), thread_count);
    module.def("recolour", recolour, array("x"), array("color_matrix"), array("normalization_matrix"), array("out"),
               thread_count);
    module.def("recolour_backward", recolour_backward, array("grad"), array("x"), array("color_matrix"),
               array("normalization_matrix"), array("out"), thread_count);
}
