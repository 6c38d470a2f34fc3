"""Triton kernels between the forward and the inverse FFT. `FrequencyKernels` has the same formulas.

An image's half spectrum (C, H, V) is a flat array of `bin_count` complex numbers. One program processes
`BLOCK_BINS` bins of `BLOCK_IMAGES` images, which share the loads of the bank and the index arithmetic.
"""

import triton
import triton.language as tl

# The GPU's rsqrt flushes subnormal inputs to zero.
MIN_NORMAL_FLOAT32 = tl.constexpr(1.1754944e-38)


@triton.jit
def _get_tile(
    batch_size: tl.tensor, bin_count: tl.tensor, BLOCK_IMAGES: tl.constexpr, BLOCK_BINS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's image indices (a column), bin indices (a row), offsets and bounds mask."""
    # The grid has one axis, because axes 1 and 2 are limited to 65,535 programs.
    block_count = tl.cdiv(bin_count, BLOCK_BINS)
    image = (tl.program_id(0) // block_count).to(tl.int64) * BLOCK_IMAGES + tl.arange(0, BLOCK_IMAGES)
    bins = tl.program_id(0) % block_count * BLOCK_BINS + tl.arange(0, BLOCK_BINS)
    # Two bins per thread in every access, real or complex, so that no layout conversion uses shared memory.
    image, bins = image[:, None], tl.max_contiguous(tl.multiple_of(bins, 2), 2)[None, :]
    return image, bins, image * bin_count + bins, (image < batch_size) & (bins < bin_count)


@triton.jit
def _load_complex(array_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # Loaded as one 64-bit word, a complex number stays in the thread that holds the bin's real values.
    pair = tl.load(array_ptr.to(tl.pointer_type(tl.uint64)) + offsets, mask, other=0)
    real, imag = pair.to(tl.uint32), (pair >> 32).to(tl.uint32)
    return real.to(tl.float32, bitcast=True), imag.to(tl.float32, bitcast=True)


@triton.jit
def _load_spectra(
    spectrum_ptr: tl.tensor, grad_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the real and imaginary parts of X and of G, then |X|^2 and Re(conj(X) G)."""
    real, imag = _load_complex(spectrum_ptr, offsets, mask)
    grad_real, grad_imag = _load_complex(grad_ptr, offsets, mask)
    return real, imag, grad_real, grad_imag, real * real + imag * imag, real * grad_real + imag * grad_imag


@triton.jit
def _store_complex(
    array_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor, real: tl.tensor, imag: tl.tensor
) -> None:
    real, imag = real.to(tl.uint32, bitcast=True), imag.to(tl.uint32, bitcast=True)
    pair = real.to(tl.uint64) | (imag.to(tl.uint64) << 32)
    tl.store(array_ptr.to(tl.pointer_type(tl.uint64)) + offsets, pair, mask)


@triton.jit
def _get_bin_geometry(bins: tl.tensor, height: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each bin's squared radius, and the number of full-spectrum bins that it represents."""
    column_count = width // 2 + 1
    row, column = bins // column_count % height, bins % column_count
    fy, fx = tl.minimum(row, height - row) * (1.0 / height), column * (1.0 / width)
    return fy * fy + fx * fx, tl.where((column == 0) | (2 * column == width), 1.0, 2.0)


@triton.jit
def _mix_amplitudes(
    bank_ptr: tl.tensor, weights_ptr: tl.tensor, image: tl.tensor, bins: tl.tensor, batch_size: tl.tensor,
    bin_count: tl.tensor, STYLE_COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((image.shape[0], bins.shape[1]), tl.float32)
    for k in range(STYLE_COUNT):
        weight = tl.load(weights_ptr + image * STYLE_COUNT + k, image < batch_size, other=0.0)
        total += weight * tl.load(bank_ptr + bins, bins < bin_count, other=0.0)
        bank_ptr += bin_count
    return total


@triton.jit
def _load_amplitude(
    amplitude_ptr: tl.tensor, stride_an: tl.tensor, period: tl.tensor, weights_ptr: tl.tensor,
    image: tl.tensor, bins: tl.tensor, batch_size: tl.tensor, bin_count: tl.tensor, STYLE_COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `weights @ amplitude`, or without a bank the amplitude, which repeats every `period` bins."""
    if STYLE_COUNT > 0:
        value = _mix_amplitudes(amplitude_ptr, weights_ptr, image, bins, batch_size, bin_count, STYLE_COUNT)
    else:
        value_ptr = amplitude_ptr + image * stride_an + bins % period
        value = tl.load(value_ptr, (image < batch_size) & (bins < bin_count), other=0.0)
    return value


@triton.jit
def _compute_inverse_norm(energy: tl.tensor, min_energy: tl.tensor) -> tl.tensor:
    is_zero = energy <= tl.maximum(min_energy, MIN_NORMAL_FLOAT32)
    return tl.where(is_zero, 0.0, tl.rsqrt(tl.where(is_zero, 1.0, energy)))


@triton.jit(do_not_specialize=["batch_size"])
def recombine_kernel(
    spectrum_ptr: tl.tensor, out_ptr: tl.tensor, amplitude_ptr: tl.tensor, stride_an: tl.tensor,
    period: tl.tensor, weights_ptr: tl.tensor, eps: tl.tensor, batch_size: tl.tensor, bin_count: tl.tensor,
    STYLE_COUNT: tl.constexpr, BLOCK_IMAGES: tl.constexpr, BLOCK_BINS: tl.constexpr,
) -> None:  # fmt: skip
    image, bins, offsets, mask = _get_tile(batch_size, bin_count, BLOCK_IMAGES, BLOCK_BINS)
    real, imag = _load_complex(spectrum_ptr, offsets, mask)
    # Y = A X / sqrt(|X|^2 + eps^2)
    scale = _load_amplitude(
        amplitude_ptr, stride_an, period, weights_ptr, image, bins, batch_size, bin_count, STYLE_COUNT
    )
    scale *= tl.rsqrt(real * real + imag * imag + eps * eps)
    _store_complex(out_ptr, offsets, mask, real * scale, imag * scale)


@triton.jit(do_not_specialize=["pair_count"])
def make_hermitian_kernel(
    spectrum_ptr: tl.tensor, pair_count: tl.tensor, height: tl.tensor, width: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Keep the Hermitian part, as a CPU's inverse FFT does; cuFFT's is undefined for other input.

    In column 0, and in column W / 2 of an even W, row (H - i) % H must hold the conjugate of row i.
    One thread processes both rows of a pair.
    """
    pair = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    edge_count, row_count, column_count = 2 - width % 2, height // 2 + 1, width // 2 + 1
    plane, row = pair // edge_count // row_count, pair // edge_count % row_count
    column = pair % edge_count * (column_count - 1)
    upper = (plane * height + row) * column_count + column
    lower = (plane * height + (height - row) % height) * column_count + column
    upper_real, upper_imag = _load_complex(spectrum_ptr, upper, pair < pair_count)
    lower_real, lower_imag = _load_complex(spectrum_ptr, lower, pair < pair_count)
    real, imag = 0.5 * (upper_real + lower_real), 0.5 * (upper_imag - lower_imag)
    _store_complex(spectrum_ptr, upper, pair < pair_count, real, imag)
    _store_complex(spectrum_ptr, lower, pair < pair_count, real, -imag)


@triton.jit(do_not_specialize=["batch_size"])
def amplitude_grad_kernel(
    spectrum_ptr: tl.tensor, grad_ptr: tl.tensor, out_ptr: tl.tensor, eps: tl.tensor,
    height: tl.tensor, width: tl.tensor, batch_size: tl.tensor, bin_count: tl.tensor,
    WITH_MAGNITUDES: tl.constexpr, BLOCK_IMAGES: tl.constexpr, BLOCK_BINS: tl.constexpr,
) -> None:  # fmt: skip
    image, bins, offsets, mask = _get_tile(batch_size, bin_count, BLOCK_IMAGES, BLOCK_BINS)
    _, _, _, _, power, dot = _load_spectra(spectrum_ptr, grad_ptr, offsets, mask)
    squared_radius, multiplicity = _get_bin_geometry(bins, height, width)
    # dA = multiplicity Re(conj(X) G) / sqrt(|X|^2 + eps^2)
    tl.store(out_ptr + offsets, multiplicity * dot * tl.rsqrt(power + eps * eps), mask)
    if WITH_MAGNITUDES:
        tl.store(out_ptr + (image + batch_size) * bin_count + bins, tl.sqrt(power) * squared_radius, mask)


@triton.jit(do_not_specialize=["batch_size"])
def spectrum_grad_kernel(
    spectrum_ptr: tl.tensor, grad_ptr: tl.tensor, amplitude_ptr: tl.tensor, stride_an: tl.tensor,
    period: tl.tensor, weights_ptr: tl.tensor, eps: tl.tensor, bank_coefficients_ptr: tl.tensor,
    magnitude_coefficients_ptr: tl.tensor, height: tl.tensor, width: tl.tensor, batch_size: tl.tensor,
    bin_count: tl.tensor, STYLE_COUNT: tl.constexpr, BLOCK_IMAGES: tl.constexpr, BLOCK_BINS: tl.constexpr,
) -> None:  # fmt: skip
    image, bins, offsets, mask = _get_tile(batch_size, bin_count, BLOCK_IMAGES, BLOCK_BINS)
    real, imag, grad_real, grad_imag, power, dot = _load_spectra(spectrum_ptr, grad_ptr, offsets, mask)
    squared_radius, multiplicity = _get_bin_geometry(bins, height, width)
    # dX = A s (G - s^2 Re(conj(X) G) X), with s = 1 / sqrt(|X|^2 + eps^2)
    inverse_norm = tl.rsqrt(power + eps * eps)
    scale = inverse_norm * _load_amplitude(
        amplitude_ptr, stride_an, period, weights_ptr, image, bins, batch_size, bin_count, STYLE_COUNT
    )
    radial = -scale * (dot * inverse_norm * inverse_norm)
    if bank_coefficients_ptr is not None:
        # The cosines add (bank_coefficients @ bank - magnitude_coefficients |X|) radius^2 to d|X|.
        cosine_term = _mix_amplitudes(
            amplitude_ptr, bank_coefficients_ptr, image, bins, batch_size, bin_count, STYLE_COUNT
        ) * _compute_inverse_norm(power, 0.0)
        cosine_term -= tl.load(magnitude_coefficients_ptr + image, image < batch_size, other=0.0)
        radial += cosine_term * (squared_radius / multiplicity)
    grad_real, grad_imag = scale * grad_real + radial * real, scale * grad_imag + radial * imag
    _store_complex(grad_ptr, offsets, mask, grad_real, grad_imag)


@triton.jit(do_not_specialize=["batch_size", "style_count"])
def cosine_sums_kernel(
    spectrum_ptr: tl.tensor, bank_ptr: tl.tensor, sums_ptr: tl.tensor, batch_size: tl.tensor,
    style_count: tl.tensor, bin_count: tl.tensor, height: tl.tensor, width: tl.tensor,
    BLOCK_STYLES: tl.constexpr, BLOCK_IMAGES: tl.constexpr, BLOCK_BINS: tl.constexpr,
    STEP_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Reduce one chunk of `STEP_COUNT * BLOCK_BINS` bins into `sums` (chunk_count, B + 1, K + 2).

    With u = |X| radius and v = bank radius, an image's row holds u.v for each style, then u.u and |X|^2.
    The last row holds v.v. The caller sums the chunks, because atomics would be nondeterministic.
    """
    chunk_count = tl.cdiv(bin_count, STEP_COUNT * BLOCK_BINS)
    chunk, image_block = tl.program_id(0) % chunk_count, tl.program_id(0) // chunk_count
    image = image_block.to(tl.int64) * BLOCK_IMAGES + tl.arange(0, BLOCK_IMAGES)[:, None, None]
    style = tl.program_id(1).to(tl.int64) * BLOCK_STYLES + tl.arange(0, BLOCK_STYLES)[None, :, None]
    image_mask, style_mask = image < batch_size, style < style_count
    products = tl.zeros((BLOCK_IMAGES, BLOCK_STYLES, BLOCK_BINS), tl.float32)
    image_energy = tl.zeros((BLOCK_IMAGES, 1, BLOCK_BINS), tl.float32)
    image_power = tl.zeros((BLOCK_IMAGES, 1, BLOCK_BINS), tl.float32)
    bank_energy = tl.zeros((1, BLOCK_STYLES, BLOCK_BINS), tl.float32)
    for step in range(STEP_COUNT):
        bins = (chunk * STEP_COUNT + step) * BLOCK_BINS + tl.arange(0, BLOCK_BINS)
        bins = tl.max_contiguous(tl.multiple_of(bins, 1), 1)[None, None, :]  # one bin per thread
        real, imag = _load_complex(spectrum_ptr, image * bin_count + bins, image_mask & (bins < bin_count))
        amplitude = tl.load(bank_ptr + style * bin_count + bins, style_mask & (bins < bin_count), other=0.0)
        squared_radius, _ = _get_bin_geometry(bins, height, width)
        power = real * real + imag * imag
        products += tl.sqrt(power) * (amplitude * squared_radius)
        image_energy += power * squared_radius
        image_power += power
        bank_energy += amplitude * (amplitude * squared_radius)

    chunk_ptr = sums_ptr + chunk.to(tl.int64) * (batch_size + 1) * (style_count + 2)
    row_ptr = chunk_ptr + image * (style_count + 2)
    tl.store(row_ptr + style, tl.sum(products, 2, keep_dims=True), image_mask & style_mask)
    if tl.program_id(1) == 0:
        tl.store(row_ptr + style_count, tl.sum(image_energy, 2, keep_dims=True), image_mask)
        tl.store(row_ptr + style_count + 1, tl.sum(image_power, 2, keep_dims=True), image_mask)
    if image_block == 0:
        last_row_ptr = chunk_ptr + batch_size.to(tl.int64) * (style_count + 2)
        tl.store(last_row_ptr + style, tl.sum(bank_energy, 2, keep_dims=True), style_mask)


@triton.jit(do_not_specialize=["batch_size", "style_count"])
def cosine_weights_kernel(
    sums_ptr: tl.tensor, weights_ptr: tl.tensor, similarity_ptr: tl.tensor, cosines_ptr: tl.tensor,
    image_scale_ptr: tl.tensor, bank_scale_ptr: tl.tensor, temperature: tl.tensor,
    flat_energy_fraction: tl.tensor, batch_size: tl.tensor, style_count: tl.tensor,
    SOFTMAX: tl.constexpr, BLOCK_STYLES: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one image's entries of an `Alignment` from `sums` (B + 1, K + 2)."""
    image, style = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_STYLES)
    row_ptr = sums_ptr + image * (style_count + 2)
    last_row_ptr = sums_ptr + batch_size.to(tl.int64) * (style_count + 2)
    mask = style < style_count
    energy = tl.load(row_ptr + style_count)
    image_scale = _compute_inverse_norm(energy, flat_energy_fraction * tl.load(row_ptr + style_count + 1))
    bank_scale = _compute_inverse_norm(tl.load(last_row_ptr + style, mask, other=0.0), 0.0)
    cosine = tl.load(row_ptr + style, mask, other=0.0) * image_scale * bank_scale
    if SOFTMAX:
        logit = tl.where(mask, cosine, -float("inf"))
        numerator = tl.exp((logit - tl.max(logit, 0)) / temperature)
        weight = numerator / tl.sum(numerator, 0)
    else:
        weight = cosine / style_count
    tl.store(weights_ptr + image * style_count + style, weight, mask)
    tl.store(cosines_ptr + image * style_count + style, cosine, mask)
    tl.store(similarity_ptr + image, tl.sum(cosine, 0) / style_count)
    tl.store(image_scale_ptr + image, image_scale)
    if image == 0:
        tl.store(bank_scale_ptr + style, bank_scale, mask)


@triton.jit
def gate_kernel(
    x_ptr: tl.tensor, stride_xn: tl.tensor, stride_xc: tl.tensor, stride_xp: tl.tensor, out_ptr: tl.tensor,
    similarity_ptr: tl.tensor, threshold: tl.tensor, channels: tl.tensor, pixel_count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Copy each image with `similarity >= threshold` from `x` to `out`. Other images are not accessed."""
    block_count = tl.cdiv(pixel_count, BLOCK_SIZE)
    plane = (tl.program_id(0) // block_count).to(tl.int64)
    image, channel = plane // channels, plane % channels
    if tl.load(similarity_ptr + image) >= threshold:
        pixel = tl.program_id(0) % block_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        source_ptr = x_ptr + image * stride_xn + channel * stride_xc + pixel.to(tl.int64) * stride_xp
        mask = pixel < pixel_count
        tl.store(out_ptr + plane * pixel_count + pixel, tl.load(source_ptr, mask), mask)
