// Box decoding, from the network's output to image coordinates. One thread per anchor point of each tile.

__device__ float clip_value(float value, float limit) { return fminf(fmaxf(value, 0), limit); }

extern "C" __global__ void decode_boxes(Batch batch, const float* __restrict__ predictions, Candidate* candidates,
                                        Counters* counters, int input_width, int input_height, int anchors,
                                        float image_width, float image_height, float min_logit) {
    const int anchor = blockIdx.x * blockDim.x + threadIdx.x;
    if (anchor >= anchors) return;
    const float* values = predictions + (static_cast<size_t>(blockIdx.y) * anchors + anchor) * (4 + CLASSES);
    int label = 0;
    for (int other = 1; other < CLASSES; ++other)
        if (values[4 + other] > values[4 + label]) label = other;
    const float logit = values[4 + label];
    if (!(logit >= min_logit)) return;

    int index = anchor, stride = STRIDES[0];
    for (int next = 1; index >= (input_width / stride) * (input_height / stride); ++next) {
        index -= (input_width / stride) * (input_height / stride);
        stride = STRIDES[next];
    }
    const int columns = input_width / stride;
    const float x = (index % columns + 0.5f) * stride, y = (index / columns + 0.5f) * stride;
    const Tile& tile = batch.tiles[blockIdx.y];
    if (x < tile.valid_left || x >= tile.valid_right || y < tile.valid_top || y >= tile.valid_bottom) return;

    const Box raw = {x - values[0] * stride, y - values[1] * stride, x + values[2] * stride, y + values[3] * stride};
    const float width = raw.right - raw.left, height = raw.bottom - raw.top, size = fmaxf(width, height);
    if (!(width > 0 && height > 0 && size >= tile.min_size && size <= tile.max_size)) return;  // NaN fails too
    const float overhang = fmaxf(fmaxf(tile.valid_left - raw.left, raw.right - tile.valid_right),
                                 fmaxf(tile.valid_top - raw.top, raw.bottom - tile.valid_bottom));
    if (size > TRUNCATED_MIN_SIZE && tile.max_size < INFINITY && overhang >= TRUNCATED_MIN_OVERHANG) return;
    const Box box = {clip_value((raw.left + tile.x) * tile.factor, image_width),
                     clip_value((raw.top + tile.y) * tile.factor, image_height),
                     clip_value((raw.right + tile.x) * tile.factor, image_width),
                     clip_value((raw.bottom + tile.y) * tile.factor, image_height)};
    if (box.right <= box.left || box.bottom <= box.top) return;

    const unsigned slot = atomicAdd(&counters->candidates, 1u);
    if (slot >= MAX_CANDIDATES) return;
    candidates[slot] = {box, logit, tile.first_anchor + anchor, label, 1 / (1 + expf(-logit))};
}
