// Greedy Alpha-EIoU non-maximum suppression (NMS). The box count is known only on the GPU, so both kernels run on a
// fixed grid in which each warp processes one box at a time.

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
enum State : int { UNDECIDED, KEPT, DROPPED };

// A box's rank is the number of higher-scoring boxes.
extern "C" __global__ void rank_boxes(const Candidate* __restrict__ candidates, const Counters* counters,
                                      Candidate* __restrict__ ranked, int* states) {
    const unsigned count = min(counters->candidates, MAX_CANDIDATES), lane = threadIdx.x % WARP;
    const unsigned warps = gridDim.x * blockDim.x / WARP;
    for (unsigned index = (blockIdx.x * blockDim.x + threadIdx.x) / WARP; index < count; index += warps) {
        const Candidate current = candidates[index];
        unsigned rank = 0;
        for (unsigned other = lane; other < count; other += WARP) {
            const float logit = candidates[other].logit;
            rank += logit > current.logit || (logit == current.logit && candidates[other].order < current.order);
        }
        for (int distance = WARP / 2; distance; distance /= 2) rank += __shfl_xor_sync(ALL_LANES, rank, distance);
        if (lane == 0) {
            ranked[rank] = current;
            states[rank] = UNDECIDED;
        }
    }
}

__device__ float square(float value) { return value * value; }

__device__ bool is_duplicate(const Box a, const Box b) {
    const float overlap_width = fminf(a.right, b.right) - fmaxf(a.left, b.left);
    const float overlap_height = fminf(a.bottom, b.bottom) - fmaxf(a.top, b.top);
    if (overlap_width <= 0 || overlap_height <= 0) return false;
    const float a_width = a.right - a.left, a_height = a.bottom - a.top;
    const float b_width = b.right - b.left, b_height = b.bottom - b.top;
    const float intersection = overlap_width * overlap_height;
    const float iou = intersection / (a_width * a_height + b_width * b_height - intersection);
    if (iou <= NMS_THRESHOLD) return false;
    const float hull_width = square(fmaxf(a.right, b.right) - fminf(a.left, b.left));
    const float hull_height = square(fmaxf(a.bottom, b.bottom) - fminf(a.top, b.top));
    const float distance = square((a.left + a.right - b.left - b.right) / 2) +
                           square((a.top + a.bottom - b.top - b.bottom) / 2);
    const float penalty = distance / (hull_width + hull_height) + square(a_width - b_width) / hull_width +
                          square(a_height - b_height) / hull_height;
    return iou - powf(penalty, NMS_ALPHA) > NMS_THRESHOLD;
}

__device__ float sum_over_warp(float value) {
    for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// Box voting: the score-weighted mean of a kept box and all boxes that overlap it above the threshold.
__device__ Box vote_box(const Candidate* __restrict__ ranked, unsigned count, unsigned kept, unsigned lane) {
    const Box current = ranked[kept].box;
    float left = 0, top = 0, right = 0, bottom = 0, weight = 0;  // offsets round less than coordinates
    for (unsigned other = lane; other < count; other += WARP) {
        const Candidate voter = ranked[other];
        if (other != kept && !is_duplicate(current, voter.box)) continue;
        left += voter.score * (voter.box.left - current.left);
        top += voter.score * (voter.box.top - current.top);
        right += voter.score * (voter.box.right - current.right);
        bottom += voter.score * (voter.box.bottom - current.bottom);
        weight += voter.score;
    }
    weight = sum_over_warp(weight);
    return {current.left + sum_over_warp(left) / weight, current.top + sum_over_warp(top) / weight,
            current.right + sum_over_warp(right) / weight, current.bottom + sum_over_warp(bottom) / weight};
}

// A box spins on the states of the higher-ranked boxes that overlap it. Warps claim boxes by ticket in rank order, so
// each of those already belongs to a running warp, and no deadlock is possible.
extern "C" __global__ void apply_nms(const Candidate* __restrict__ ranked, Counters* counters, volatile int* states,
                                     Candidate* detections) {
    const unsigned count = min(counters->candidates, MAX_CANDIDATES), lane = threadIdx.x % WARP;
    if ((blockIdx.x * blockDim.x + threadIdx.x) / WARP >= count) return;
    while (true) {
        const unsigned rank = __shfl_sync(ALL_LANES, lane == 0 ? atomicAdd(&counters->tickets, 1u) : 0, 0);
        if (rank >= count) return;
        Candidate current = ranked[rank];
        bool dropped = false;
        for (unsigned first = 0; first < rank && !dropped; first += WARP) {
            const unsigned higher = first + lane;
            bool waiting = higher < rank && is_duplicate(current.box, ranked[higher].box);
            while (!dropped && __any_sync(ALL_LANES, waiting)) {
                const int state = waiting ? states[higher] : DROPPED;
                waiting = state == UNDECIDED;
                dropped = __any_sync(ALL_LANES, state == KEPT);
            }
        }
        if (lane == 0) states[rank] = dropped ? DROPPED : KEPT;
        if (dropped) continue;
        current.order = rank;
        if (VOTE) current.box = vote_box(ranked, count, rank, lane);
        if (lane == 0) detections[atomicAdd(&counters->detections, 1u)] = current;
    }
}
