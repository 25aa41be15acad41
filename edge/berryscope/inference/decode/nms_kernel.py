"""NMS and box voting in one pass, in descending score order. The `nms` module defines the rule and calls this."""

from collections.abc import Sequence

from berryscope.preprocess.jit.vectors import FLOAT, INDEX, LANES, Kernel, Value

_DROPPED = -1
_EPSILON = 1e-30  # avoids division by zero and log(0)


def generate_ir(alpha: float, threshold: float) -> str:
    """Return the LLVM IR of a kernel that takes:

    - `table`: six rows of `pitch` floats (x0, y0, x1, y1, score, rank), with the boxes sorted by x0. The kernel marks
      a dropped box with a negative rank;
    - `strips`: rows of `count` indices, by rank: each box's column in the table, and the columns that it may overlap;
    - `votes`: five floats per rank. A kept box receives the sum of its voters' weighted offsets, and of their weights.
    """
    kernel = Kernel([FLOAT, INDEX, FLOAT], 2)
    (table, strips, votes), (pitch, count) = kernel.arrays, kernel.indices
    *coords, scores, ranks = (table + pitch * row for row in range(6))
    sums = kernel.allocate_vectors(5)

    with kernel.emit_loop(count) as rank:
        column, first, end = ((strips + count * row + rank).read_scalar() for row in range(3))
        with kernel.emit_if_not_below((ranks + column).read_scalar(), 0):
            box, box_rank = [(coord + column).read_broadcast() for coord in coords], (ranks + column).read_broadcast()
            for total in sums:
                total.write(box_rank * 0)
            with kernel.emit_loop(end - first, LANES) as step:
                index = first + step
                others, other_ranks = [(coord + index).read() for coord in coords], (ranks + index).read()
                overlaps = _compute_overlap_mask(box, others, alpha, threshold)
                (ranks + index).write(box_rank.select_below(other_ranks * overlaps, _DROPPED, other_ranks))
                rank_distance = (other_ranks - box_rank) * (other_ranks - box_rank)
                weight = (scores + index).read() * rank_distance.select_below(0.5, 1, overlaps)
                offsets = [(other - coord) * weight for other, coord in zip(others, box, strict=True)]
                for total, term in zip(sums, [*offsets, weight], strict=True):
                    total.write(total.read() + term)
            for component, total in enumerate(sums):
                (votes + rank * 5 + component).write_scalar(total.read().sum_lanes())
    return kernel.to_ir()


def _compute_overlap_mask(box: Sequence[Value], others: Sequence[Value], alpha: float, threshold: float) -> Value:
    """Return 1 in each lane where the Alpha-EIoU of `box` with `others` exceeds `threshold`, else 0."""
    intersection, enclosing, center_term, size_term, sizes, box_sizes = [], [], [], [], [], []
    for low, high in ((0, 2), (1, 3)):
        intersection.append((box[high].clamp_max(others[high]) - box[low].clamp_min(others[low])).clamp_min(0))
        enclosing.append(_square_value(box[high].clamp_min(others[high]) - box[low].clamp_max(others[low])) + _EPSILON)
        box_sizes.append(box[high] - box[low])
        sizes.append(others[high] - others[low])
        center_term.append(_square_value((box[low] - others[low] + (box[high] - others[high])) * 0.5))
        size_term.append(_square_value(box_sizes[-1] - sizes[-1]) / enclosing[-1])
    overlap = intersection[0] * intersection[1]
    excess = overlap / (box_sizes[0] * box_sizes[1] + sizes[0] * sizes[1] - overlap + _EPSILON) - threshold
    penalty = (center_term[0] + center_term[1]) / (enclosing[0] + enclosing[1]) + size_term[0] + size_term[1]
    # penalty ** alpha < excess, in log space
    is_below_excess = ((penalty + _EPSILON).log() * alpha).select_below(excess.clamp_min(_EPSILON).log(), 1, 0)
    return excess.select_below(_EPSILON, 0, is_below_excess)


def _square_value(value: Value) -> Value:
    return value * value
