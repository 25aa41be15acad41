"""I-MSRCR in one pass over a band of rows. `berryscope.preprocess.enhance` has the formula, and calls this.

The lightness of the latest rows is in a ring buffer, which stays in the CPU cache. Each new row completes the
neighborhood of the row one blur radius above it, which is then computed and written.
"""

import math
from collections.abc import Sequence

from berryscope.preprocess.jit.vectors import BYTE, FLOAT, INDEX, LANES, Kernel, Memory, Value
from berryscope.preprocess.settings import LUMINANCE_BGR, EnhanceSettings

# L* is a cube root above this luminance, and the root's tangent below it. sRGB has a knee of the same kind.
_KNEE = (6 / 29) ** 3
_SRGB_KNEE = 0.04045 * 255


def generate_ir(settings: EnhanceSettings, gaussians: list[list[float]], ring_rows: int, margin: int) -> str:
    """Return the LLVM IR of a kernel that takes:

    - `image` and `out`, at their first rows and with their strides in bytes;
    - `scratch`: the ring, then a row for each blur, all `pitch` floats long with `margin` before the first pixel;
    - `rows`: the `row_count` rows to read, which are the band from `first_row` on and one blur radius on each side;
    - `columns`: the column to read for each position in a row, including one blur radius on each side.
    """
    radius = settings.max_radius
    kernel = Kernel([BYTE, BYTE, FLOAT, INDEX, INDEX], 6)
    image, out, scratch, rows, columns = kernel.arrays
    image_stride, out_stride, pitch, width, first_row, row_count = kernel.indices
    blurred = [scratch + pitch * (ring_rows + scale) + margin for scale in range(len(gaussians))]

    def get_row(step: Value) -> Memory:
        return image + (rows + step).read_scalar() * image_stride

    def get_ring_row(step: Value) -> Memory:
        return scratch + (step & ring_rows - 1) * pitch + margin

    with kernel.emit_loop(row_count) as step:
        source, newest = get_row(step), get_ring_row(step)
        with kernel.emit_loop(width, LANES) as x:
            x = x.clamp_max(width - LANES)  # the last pixels overlap those before, so that nothing is read past the row
            (newest + x).write(_compute_lightness((source + x * 3).read_pixels()))
        with kernel.emit_loop(radius) as position:
            for outside in (position, position + width + radius):
                (newest + (outside - radius)).write_scalar((newest + (columns + outside).read_scalar()).read_scalar())

        with kernel.emit_if_not_below(step, 2 * radius):
            window = [get_ring_row(step - radius + offset) for offset in range(-radius, radius + 1)]
            with kernel.emit_loop(width + 2 * margin, LANES) as x:
                column = [(row + (x - margin)).read() for row in window]
                for taps, row in zip(gaussians, blurred, strict=True):
                    (row + (x - margin)).write(_apply_gaussian(column, taps))

            source, target = get_row(step - radius), out + (first_row + step - 2 * radius) * out_stride
            with kernel.emit_loop(width, LANES) as x:
                x = x.clamp_max(width - LANES)
                surrounds = [
                    _apply_gaussian([(row + x + offset).read() for offset in range(-radius, radius + 1)], taps)
                    for taps, row in zip(gaussians, blurred, strict=True)
                ]
                retinex = _compute_retinex((window[radius] + x).read(), surrounds)
                (target + x * 3).write_pixels(_restore_color((source + x * 3).read_pixels(), retinex, settings))
    return kernel.to_ir()


def _compute_lightness(bgr: Sequence[Value]) -> Value:
    blue, green, red = (_linearize_srgb(value) * weight for value, weight in zip(bgr, LUMINANCE_BGR, strict=True))
    luminance = blue + green + red
    # A power near 1 is almost linear, so a low-degree polynomial of the fourth root approximates the cube root.
    cube_root = luminance.sqrt().sqrt().fit_polynomial(lambda root: root ** (4 / 3), _KNEE**0.25, 1, 6)
    linear, curved = luminance * (2.55 * 24389 / 27) + 1, cube_root * (2.55 * 116) + (1 - 2.55 * 16)
    return luminance.select_below(_KNEE, linear, curved)


def _linearize_srgb(value: Value) -> Value:
    """Convert sRGB (0 to 255) to linear (0 to 1), with x ** 2.4 computed as x ** 2 * sqrt(x) ** 0.8."""
    base = value * (1 / 255 / 1.055) + 0.055 / 1.055
    curved = base * base * base.sqrt().fit_polynomial(lambda root: root**0.8, 0.3, 1, 6)
    return value.select_below(_SRGB_KNEE, value * (1 / 255 / 12.92), curved)


def _apply_gaussian(values: Sequence[Value], taps: Sequence[float]) -> Value:
    """Return the blurred center element of `values`. The Gaussian is symmetric, so each tap weights two elements."""
    center, radius = len(values) // 2, len(taps) // 2
    total = values[center] * taps[radius]
    for offset in range(1, radius + 1):
        total += (values[center - offset] + values[center + offset]) * taps[radius + offset]
    return total


def _compute_retinex(lightness: Value, surrounds: Sequence[Value]) -> Value:
    """Return the multi-scale retinex (MSR). Multiplying the ratios first needs only one logarithm."""
    numerator = math.prod([lightness] * (len(surrounds) - 1), start=lightness)
    return (numerator / math.prod(surrounds[1:], start=surrounds[0])).log() * (1 / len(surrounds))


def _restore_color(bgr: Sequence[Value], retinex: Value, settings: EnhanceSettings) -> list[Value]:
    detail, total = retinex * settings.beta, (bgr[0] + bgr[1] + bgr[2] + 3) * (1 / settings.alpha)
    return [
        (value + detail * ((value + 1) / total).log()) * (3 * weight)
        for value, weight in zip(bgr, settings.weights[::-1], strict=True)
    ]
