"""Triton kernels of `promea.ops.augment`. One program processes `BLOCK_SIZE` pixels of one image."""

import triton
import triton.language as tl


@triton.jit
def _get_image_and_offset(pixel_count: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    # The grid has one axis, because axes 1 and 2 are limited to 65,535 programs.
    block_count = tl.cdiv(pixel_count, BLOCK_SIZE)
    return (tl.program_id(0) // block_count).to(tl.int64), tl.program_id(0) % block_count * BLOCK_SIZE


@triton.jit
def _load_rgb(
    image_ptr: tl.tensor, stride_c: tl.tensor, stride_p: tl.tensor, offset: tl.tensor, pixel_count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    pixel = offset + tl.arange(0, BLOCK_SIZE)
    red_ptr = image_ptr + pixel.to(tl.int64) * stride_p
    r = tl.load(red_ptr, pixel < pixel_count).to(tl.float32)
    g = tl.load(red_ptr + stride_c, pixel < pixel_count).to(tl.float32)
    b = tl.load(red_ptr + stride_c + stride_c, pixel < pixel_count).to(tl.float32)
    return r, g, b


@triton.jit
def _store_rgb(
    image_ptr: tl.tensor, r: tl.tensor, g: tl.tensor, b: tl.tensor, offset: tl.tensor, pixel_count: tl.tensor,
    CHANNELS_LAST: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    dtype = image_ptr.dtype.element_ty
    r, g, b = r.to(dtype), g.to(dtype), b.to(dtype)
    if CHANNELS_LAST:
        # For vector stores, interleave as R G B B (sizes must be powers of two) and drop the second B.
        padded = tl.interleave(tl.interleave(r, b), tl.interleave(g, b))
        index = tl.arange(0, 4 * BLOCK_SIZE)
        packed = tl.gather(padded, (index + index // 3) % (4 * BLOCK_SIZE), 0)
        out_ptr = image_ptr + 3 * offset + index
        tl.store(out_ptr, packed, (index < 3 * BLOCK_SIZE) & (index < 3 * (pixel_count - offset)))
    else:
        pixel = offset + tl.arange(0, BLOCK_SIZE)
        tl.store(image_ptr + pixel, r, pixel < pixel_count)
        tl.store(image_ptr + pixel_count + pixel, g, pixel < pixel_count)
        tl.store(image_ptr + 2 * pixel_count + pixel, b, pixel < pixel_count)


@triton.jit
def _add_dot(
    bias: tl.tensor, row_ptr: tl.tensor, stride: tl.tensor, r: tl.tensor, g: tl.tensor, b: tl.tensor
) -> tl.tensor:
    return bias + tl.load(row_ptr) * r + tl.load(row_ptr + stride) * g + tl.load(row_ptr + 2 * stride) * b


@triton.jit
def _apply_matrix(
    matrix_ptr: tl.tensor, r: tl.tensor, g: tl.tensor, b: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return M p + b for the row-major (3, 4) matrix [M | b]."""
    return (
        _add_dot(tl.load(matrix_ptr + 3), matrix_ptr, 1, r, g, b),
        _add_dot(tl.load(matrix_ptr + 7), matrix_ptr + 4, 1, r, g, b),
        _add_dot(tl.load(matrix_ptr + 11), matrix_ptr + 8, 1, r, g, b),
    )


@triton.jit
def _apply_transposed_matrix(
    matrix_ptr: tl.tensor, r: tl.tensor, g: tl.tensor, b: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    out_r, out_g = _add_dot(0.0, matrix_ptr, 4, r, g, b), _add_dot(0.0, matrix_ptr + 1, 4, r, g, b)
    return out_r, out_g, _add_dot(0.0, matrix_ptr + 2, 4, r, g, b)


@triton.jit
def _clamp_unit(value: tl.tensor) -> tl.tensor:
    """Clamp to [0, 1]. NaN propagates, as in torch.clamp."""
    return tl.where(value < 0.0, 0.0, tl.where(value > 1.0, 1.0, value))


@triton.jit
def _compute_source_indices(
    row_ptr: tl.tensor, x: tl.tensor, y: tl.tensor, size: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the two indices around a warped position on one axis, and the weight of the second."""
    normalized = tl.load(row_ptr) * x + tl.load(row_ptr + 1) * y + tl.load(row_ptr + 2)
    position = (normalized + 1.0) * (0.5 * size) - 0.5
    # NaN fails the comparison, so it is clamped to 0.
    position = tl.minimum(tl.where(position > 0.0, position, 0.0), size - 1.0)
    lower_index = position.to(tl.int32)
    return lower_index, tl.minimum(lower_index + 1, size - 1), position - lower_index


@triton.jit
def _sample_bilinear(
    top_ptr: tl.tensor, bottom_ptr: tl.tensor, left: tl.tensor, right: tl.tensor, weight_x: tl.tensor,
    weight_y: tl.tensor,
) -> tl.tensor:  # fmt: skip
    top_left, bottom_left = tl.load(top_ptr + left).to(tl.float32), tl.load(bottom_ptr + left).to(tl.float32)
    top = top_left + weight_x * (tl.load(top_ptr + right).to(tl.float32) - top_left)
    bottom = bottom_left + weight_x * (tl.load(bottom_ptr + right).to(tl.float32) - bottom_left)
    return (top + weight_y * (bottom - top)) * (1 / 255)


@triton.jit
def augment_kernel(
    images_ptr: tl.tensor, height: tl.tensor, width: tl.tensor, warp_ptr: tl.tensor, color_ptr: tl.tensor,
    normalization_ptr: tl.tensor, out_ptr: tl.tensor, pixel_count: tl.tensor,
    CHANNELS_LAST: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    n, offset = _get_image_and_offset(pixel_count, BLOCK_SIZE)
    pixel = offset + tl.arange(0, BLOCK_SIZE)
    x = (pixel % width + 0.5) * (2.0 / width) - 1.0
    y = (pixel // width + 0.5) * (2.0 / height) - 1.0
    # The indices are clamped to the image, so these loads need no mask.
    left, right, weight_x = _compute_source_indices(warp_ptr + 6 * n, x, y, width)
    top, bottom, weight_y = _compute_source_indices(warp_ptr + 6 * n + 3, x, y, height)
    top_ptr = images_ptr + 3 * (n * pixel_count + top * width)
    bottom_ptr = images_ptr + 3 * (n * pixel_count + bottom * width)
    r = _sample_bilinear(top_ptr, bottom_ptr, 3 * left, 3 * right, weight_x, weight_y)
    g = _sample_bilinear(top_ptr + 1, bottom_ptr + 1, 3 * left, 3 * right, weight_x, weight_y)
    b = _sample_bilinear(top_ptr + 2, bottom_ptr + 2, 3 * left, 3 * right, weight_x, weight_y)
    r, g, b = _apply_matrix(color_ptr + 12 * n, r, g, b)
    r, g, b = _apply_matrix(normalization_ptr, _clamp_unit(r), _clamp_unit(g), _clamp_unit(b))
    _store_rgb(out_ptr + 3 * n * pixel_count, r, g, b, offset, pixel_count, CHANNELS_LAST, BLOCK_SIZE)


@triton.jit
def encode_kernel(
    images_ptr: tl.tensor, normalization_ptr: tl.tensor, out_ptr: tl.tensor, pixel_count: tl.tensor,
    CHANNELS_LAST: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    n, offset = _get_image_and_offset(pixel_count, BLOCK_SIZE)
    r, g, b = _load_rgb(images_ptr + 3 * n * pixel_count, 1, 3, offset, pixel_count, BLOCK_SIZE)
    r, g, b = _apply_matrix(normalization_ptr, r * (1 / 255), g * (1 / 255), b * (1 / 255))
    _store_rgb(out_ptr + 3 * n * pixel_count, r, g, b, offset, pixel_count, CHANNELS_LAST, BLOCK_SIZE)


@triton.jit
def recolour_kernel(
    x_ptr: tl.tensor, stride_xn: tl.tensor, stride_xc: tl.tensor, stride_xp: tl.tensor, color_ptr: tl.tensor,
    normalization_ptr: tl.tensor, out_ptr: tl.tensor, pixel_count: tl.tensor,
    CHANNELS_LAST: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    n, offset = _get_image_and_offset(pixel_count, BLOCK_SIZE)
    r, g, b = _load_rgb(x_ptr + n * stride_xn, stride_xc, stride_xp, offset, pixel_count, BLOCK_SIZE)
    r, g, b = _apply_matrix(color_ptr, r, g, b)
    r, g, b = _apply_matrix(normalization_ptr, _clamp_unit(r), _clamp_unit(g), _clamp_unit(b))
    _store_rgb(out_ptr + 3 * n * pixel_count, r, g, b, offset, pixel_count, CHANNELS_LAST, BLOCK_SIZE)


@triton.jit
def recolour_backward_kernel(
    grad_ptr: tl.tensor, stride_gn: tl.tensor, stride_gc: tl.tensor, stride_gp: tl.tensor, x_ptr: tl.tensor,
    stride_xn: tl.tensor, stride_xc: tl.tensor, stride_xp: tl.tensor, color_ptr: tl.tensor,
    normalization_ptr: tl.tensor, out_ptr: tl.tensor, pixel_count: tl.tensor,
    CHANNELS_LAST: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    n, offset = _get_image_and_offset(pixel_count, BLOCK_SIZE)
    r, g, b = _load_rgb(x_ptr + n * stride_xn, stride_xc, stride_xp, offset, pixel_count, BLOCK_SIZE)
    dr, dg, db = _load_rgb(grad_ptr + n * stride_gn, stride_gc, stride_gp, offset, pixel_count, BLOCK_SIZE)
    r, g, b = _apply_matrix(color_ptr, r, g, b)
    dr, dg, db = _apply_transposed_matrix(normalization_ptr, dr, dg, db)
    dr = tl.where(_clamp_unit(r) == r, dr, 0.0)
    dg = tl.where(_clamp_unit(g) == g, dg, 0.0)
    db = tl.where(_clamp_unit(b) == b, db, 0.0)
    dr, dg, db = _apply_transposed_matrix(color_ptr, dr, dg, db)
    _store_rgb(out_ptr + 3 * n * pixel_count, dr, dg, db, offset, pixel_count, CHANNELS_LAST, BLOCK_SIZE)
