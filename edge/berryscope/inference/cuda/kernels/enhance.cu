// From the 8-bit image to the network's input: crop, white balance, I-MSRCR and padding in one pass.

constexpr int SPAN_WIDTH = BLOCK_WIDTH + 2 * RADIUS;
constexpr int BLOCK_THREADS = BLOCK_WIDTH / RUN * BLOCK_HEIGHT;
// A thread loads one column, and issues several rows' loads before it uses the first, to hide memory latency.
constexpr int COLUMN_THREADS = SPAN_WIDTH < BLOCK_THREADS ? SPAN_WIDTH : BLOCK_THREADS;
constexpr int ROW_THREADS = BLOCK_THREADS / COLUMN_THREADS;
constexpr int LOADS_PER_STEP = 9;
constexpr int ROWS_PER_STEP = ROW_THREADS * LOADS_PER_STEP;
constexpr int SPAN_HEIGHT = (BLOCK_HEIGHT + 2 * RADIUS + ROWS_PER_STEP - 1) / ROWS_PER_STEP * ROWS_PER_STEP;

// Rows have odd length where a warp reads sums_y a column, to avoid shared-memory bank conflicts.
struct Scratch {
    float lightness[SPAN_HEIGHT][SPAN_WIDTH];
    float blurred_y[BLOCK_HEIGHT][SPAN_WIDTH + 1];
    unsigned pixels[BLOCK_HEIGHT][BLOCK_WIDTH + 1];
    unsigned row_offsets[SPAN_HEIGHT];
    Tables tables;
};

__device__ int reflect_101(int index, int size) {
    const int period = max(2 * size - 2, 1);
    index = abs(index) % period;
    return index < size ? index : period - index;
}

__device__ __forceinline__ void load_column(Scratch& smem, const unsigned char* __restrict__ source, unsigned column) {
    const auto& luminance = smem.tables.luminance;
#pragma unroll 1
    for (unsigned first = threadIdx.x / COLUMN_THREADS; first < SPAN_HEIGHT; first += ROWS_PER_STEP) {
        unsigned blue[LOADS_PER_STEP], green[LOADS_PER_STEP], red[LOADS_PER_STEP];
#pragma unroll
        for (int load = 0; load < LOADS_PER_STEP; ++load) {
            const unsigned char* pixel = source + smem.row_offsets[first + load * ROW_THREADS];
            blue[load] = pixel[0], green[load] = pixel[1], red[load] = pixel[2];
        }
#pragma unroll
        for (int load = 0; load < LOADS_PER_STEP; ++load) {
            const unsigned row = first + load * ROW_THREADS;
            const float y = luminance[0][blue[load]] + luminance[1][green[load]] + luminance[2][red[load]];
            const float cie = y > 216.f / 24389 ? 116 * __powf(y, 1.f / 3) - 16 : 24389.f / 27 * y;
            smem.lightness[row][column] = 2.55f * cie + 1;
            if (row - RADIUS < BLOCK_HEIGHT && column - RADIUS < BLOCK_WIDTH)
                smem.pixels[row - RADIUS][column - RADIUS] = blue[load] | green[load] << 8 | red[load] << 16;
        }
    }
}

// Adjacent outputs share all but one input, so a thread reads each input once for `RUN` outputs.
template <int SCALE, int STEP>
__device__ __forceinline__ void blur_run(const float* values, float (&sums)[RUN]) {
    constexpr int WIDTH = 2 * RADII[SCALE] + 1;
#pragma unroll
    for (int index = 0; index < RUN + WIDTH - 1; ++index) {
        const float value = values[index * STEP];
#pragma unroll
        for (int result = 0; result < RUN; ++result)
            if (index >= result && index - result < WIDTH) sums[result] += TAPS[SCALE][index - result] * value;
    }
}

// Multiplies in the blurs of this scale and all later ones: one logarithm of the product replaces a sum of logarithms.
template <int SCALE>
__device__ __forceinline__ void multiply_blurs(Scratch& smem, int row, int column, float (&products)[RUN]) {
    constexpr int MARGIN = RADIUS - RADII[SCALE], COLUMNS = SPAN_WIDTH - 2 * MARGIN;
    __syncthreads();
    for (int index = threadIdx.x; index < COLUMNS * BLOCK_HEIGHT / RUN; index += BLOCK_THREADS) {
        const int top = index / COLUMNS * RUN, left = index % COLUMNS;
        float sums_y[RUN] = {};
        blur_run<SCALE, SPAN_WIDTH>(&smem.lightness[top + MARGIN][left + MARGIN], sums_y);
#pragma unroll
        for (int step = 0; step < RUN; ++step) smem.blurred_y[top + step][left] = sums_y[step];
    }
    __syncthreads();
    float sums_x[RUN] = {};
    blur_run<SCALE, 1>(&smem.blurred_y[row][column], sums_x);
#pragma unroll
    for (int step = 0; step < RUN; ++step) products[step] *= sums_x[step];
    if constexpr (SCALE + 1 < SCALES) multiply_blurs<SCALE + 1>(smem, row, column, products);
}

// The hardware's logarithms are binary, so they are converted only once, in their product.
__device__ __forceinline__ void restore_color(const Tables& tables, unsigned pixel, float retinex, unsigned* result) {
    constexpr float LN_2 = 0.69314718f;
    float values[3];
#pragma unroll
    for (int channel = 0; channel < 3; ++channel)
        values[channel] = tables.balanced[channel][pixel >> 8 * channel & 255];
    const float shared_term = LOG2_ALPHA - __log2f(values[0] + values[1] + values[2] + 3);
    const float strength = BETA * LN_2 * LN_2 * retinex;
#pragma unroll
    for (int channel = 0; channel < 3; ++channel) {
        const float restored = values[channel] + strength * (__log2f(values[channel] + 1) + shared_term);
        result[channel] = __float2uint_rn(255 * __saturatef(GAINS[channel] / 255 * restored));
    }
}

// A block computes one rectangle of one input; a thread computes `RUN` pixels of one row. Requesting only four
// resident blocks leaves registers for more loads in flight.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 4)
    enhance_tiles(Batch batch, const unsigned char* __restrict__ level, const Tables* __restrict__ tables,
                  unsigned char* __restrict__ inputs, int level_width, int input_width, int input_height) {
    __shared__ Scratch smem;
    const Tile& tile = batch.tiles[blockIdx.z];
    const int left = blockIdx.x * BLOCK_WIDTH, top = blockIdx.y * BLOCK_HEIGHT;
#pragma unroll 1
    for (int index = threadIdx.x; index < sizeof(Tables) / sizeof(uint4); index += BLOCK_THREADS)
        reinterpret_cast<uint4*>(&smem.tables)[index] = reinterpret_cast<const uint4*>(tables)[index];
#pragma unroll 1
    for (int row = threadIdx.x; row < SPAN_HEIGHT; row += BLOCK_THREADS)
        smem.row_offsets[row] = 3u * level_width * (tile.y + reflect_101(top + row - RADIUS, tile.height));
    __syncthreads();
    if (threadIdx.x < ROW_THREADS * COLUMN_THREADS)
        for (int column = threadIdx.x % COLUMN_THREADS; column < SPAN_WIDTH; column += COLUMN_THREADS)
            load_column(smem, level + 3 * (tile.x + reflect_101(left + column - RADIUS, tile.width)), column);

    const int row = threadIdx.x % BLOCK_HEIGHT, column = threadIdx.x / BLOCK_HEIGHT * RUN;
    float products[RUN];
#pragma unroll
    for (int step = 0; step < RUN; ++step) products[step] = 1;
    multiply_blurs<0>(smem, row, column, products);

    const int x = left + column, y = top + row;
    if (x >= input_width || y >= input_height) return;
    unsigned long long words[3 * RUN / 8] = {};
#pragma unroll
    for (int step = 0; step < RUN; ++step) {
        const float lightness = smem.lightness[row + RADIUS][column + step + RADIUS];
        const float retinex = __log2f(lightness) - __log2f(products[step]) * (1.f / SCALES);
        unsigned result[3];
        restore_color(smem.tables, smem.pixels[row][column + step], retinex, result);
        const bool inside = x + step < tile.width && y < tile.height;
#pragma unroll
        for (int channel = 0; channel < 3; ++channel) {
            const int byte = 3 * step + channel;
            words[byte / 8] |= static_cast<unsigned long long>(inside ? result[channel] : PADDING_GRAY) << byte % 8 * 8;
        }
    }
    const size_t first_pixel = (static_cast<size_t>(blockIdx.z) * input_height + y) * input_width + x;
#pragma unroll
    for (int word = 0; word < 3 * RUN / 8; ++word)
        reinterpret_cast<unsigned long long*>(inputs + 3 * first_pixel)[word] = words[word];
}

// One thread per byte of the halved image.
extern "C" __global__ void halve_image(const unsigned char* __restrict__ source, unsigned char* __restrict__ target,
                                       int source_width) {
    const size_t source_row = 3 * source_width, target_row = 3 * (source_width / 2);
    const unsigned index = blockIdx.y * blockDim.x + threadIdx.x;
    if (index >= target_row) return;
    const unsigned char* corner = source + 2 * source_row * blockIdx.x + index / 3 * 6 + index % 3;
    const unsigned sum = corner[0] + corner[3] + corner[source_row] + corner[source_row + 3];
    target[target_row * blockIdx.x + index] = (sum + 2) / 4;
}
