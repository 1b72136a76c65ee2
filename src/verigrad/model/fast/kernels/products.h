// Linear layers with their LoRA adapters, forwards and backwards.

// Up to so many rows use packed weights, which are fetched so many vectors before their turn.
enum { FEW_ROWS = 8, AHEAD = 64 };
// A backward product sums over so many outputs at a time, whose weights lie side by side.
// It widens those of so many inputs together.
enum { DEPTH = 64, STRIP = 96 };

// The weights are float32, or bfloat16 where `size` is 2. `gradient` has their shape, and is null for frozen ones.
typedef struct {
    const char *weight;
    const float *bias;
    long inputs, outputs, size;
    float scale;
    const Bits *packed;
    float *gradient;
} Matrix;
typedef struct { Matrix base, down, up; } Linear;

// Copy `count` weights from the one at `start` on, as floats. A bfloat16 is the upper half of its float32.
INLINED void widen(const Matrix *matrix, long start, long count, float *to) {
    if (matrix->size == 4) {
        memcpy(to, matrix->weight + 4 * start, 4 * count);
        return;
    }
    const unsigned short *halves = (const unsigned short *)matrix->weight + start;
#pragma omp simd
    for (long i = 0; i < count; i++) ((Word *)to)[i] = (unsigned)halves[i] << 16;
}

// Where a thread's share of a panel's `features` begins, in whole blocks. Threads take the panels in order, so most
// rows stay in one core's cache. The last panel may be narrow, and reading its weights costs as much as half a tile.
static long share_from(long thread, Shape shape, long tile, long features) {
    const long blocks = (features - 1) / BLOCK + 1, all = 2 * shape.tiles + panels_of(shape);
    const long before = 2 * tile + tile / PANEL, own = 2 * stride_of(shape, tile) + 1;
    const long block = (all * blocks * thread / omp_get_num_threads() - before * blocks) / own;
    return block < 0 ? 0 : least(block * BLOCK, features);
}

// `block` has the weights of `count` outputs from `first` on.
INLINED void multiply_block(const Matrix *matrix, const float *block, long first, long count, const Vector *x,
                            Vector *y, long tiles, int span, int adds) {
    const long inputs = matrix->inputs, step = BLOCK * matrix->size;
    const char *next = matrix->weight + (first + BLOCK) * inputs * matrix->size;
    const float *weights[BLOCK];
    Vector sums[BLOCK][SPAN] = {0};
    for (int i = 0; i < BLOCK; i++) weights[i] = block + (i < count ? i : 0) * inputs;
    for (long k = 0; k < inputs; k++) {
        // The next block comes in from memory while this one is multiplied.
        __builtin_prefetch(next + k * step, 0, 2);
        for (int i = 0; i < BLOCK; i++)
            for (int t = 0; t < span; t++) sums[i][t] += weights[i][k] * x[k * tiles + t];
    }
#pragma GCC unroll 8
    for (int i = 0; i < BLOCK; i++)
        for (int t = 0; t < span; t++) {
            if (i >= count) continue;
            Vector *to = y + (first + i) * tiles + t;
            const float bias = matrix->bias ? matrix->bias[first + i] : 0;
            *to = sums[i][t] * matrix->scale + bias + (adds ? *to : (Vector){0});
        }
}

// A few rows wait on memory and leave lanes idle. So weights that bfloat16 holds exactly, as those of most published
// models are, get a copy in bfloat16 whose lanes are outputs: [outputs / 2 LANES][input][LANES], two in a lane.
// Returns whether the copy is exact.
long pack(const Matrix *matrix, unsigned *packed, long threads) {
    const long inputs = matrix->inputs;
    unsigned lost = 0;
#pragma omp parallel for schedule(static) reduction(| : lost) num_threads(threads)
    for (long first = 0; first < matrix->outputs; first += 2 * LANES)
        for (int lane = 0; lane < LANES; lane++) {
            Word low[inputs], high[inputs];
            widen(matrix, (first + lane) * inputs, inputs, (float *)low);
            widen(matrix, (first + LANES + lane) * inputs, inputs, (float *)high);
            for (long k = 0; k < inputs; k++) {
                packed[first / 2 * inputs + k * LANES + lane] = low[k] >> 16 | high[k];
                lost |= (low[k] | high[k]) << 16;
            }
        }
    return !lost;
}

// Each sum has the same terms in the same order as in `multiply_block`, so the copy changes no bit of a result.
static void multiply_packed(const Matrix *matrix, const float *x, float *y, Shape shape, int adds) {
    const long inputs = matrix->inputs, stride = shape.tiles * LANES;
#pragma omp for schedule(static)
    for (long first = 0; first < matrix->outputs; first += 2 * LANES)
        for (long row = 0; row < shape.count; row += LANES / 2) {
            const Bits *weights = matrix->packed + first / (2 * LANES) * inputs;
            Vector low[LANES / 2] = {0}, high[LANES / 2] = {0};
            for (long k = 0; k < inputs; k++) {
                __builtin_prefetch(weights + k + AHEAD, 0, 2);
                const Vector of_low = (Vector)(weights[k] << 16), of_high = (Vector)(weights[k] & 0xffff0000u);
                for (int r = 0; r < LANES / 2; r++) {
                    const float value = x[k * stride + row + r];
                    low[r] += of_low * value, high[r] += of_high * value;
                }
            }
            float sums[LANES / 2][2 * LANES];
#pragma GCC unroll 8
            for (int r = 0; r < LANES / 2; r++) *(Vector *)sums[r] = low[r], *(Vector *)(sums[r] + LANES) = high[r];
            for (int i = 0; i < 2 * LANES; i++) {
                float *to = y + (first + i) * stride + row;
                const float bias = matrix->bias ? matrix->bias[first + i] : 0;
                for (int r = 0; r < LANES / 2; r++) to[r] = sums[r][i] * matrix->scale + bias + (adds ? to[r] : 0);
            }
        }
}

static void multiply(const Matrix *matrix, const Vector *x, Vector *y, Shape shape, int adds) {
    if (matrix->packed && shape.count <= FEW_ROWS) {
        multiply_packed(matrix, (const float *)x, (float *)y, shape, adds);
        return;
    }
    const long inputs = matrix->inputs, outputs = matrix->outputs;
    float room[BLOCK * inputs] __attribute__((aligned(64)));
    for (long tile = 0, thread = omp_get_thread_num(); tile < shape.tiles; tile += PANEL) {
        const long tiles = stride_of(shape, tile), stop = share_from(thread + 1, shape, tile, outputs);
        for (long first = share_from(thread, shape, tile, outputs); first < stop; first += BLOCK) {
            const long count = least(outputs - first, BLOCK);
            const float *block = (const float *)matrix->weight + first * inputs;
            if (matrix->size == 2) widen(matrix, first * inputs, count * inputs, room), block = room;
            for (long t = 0; t < tiles; t += SPAN) {
                const Vector *from = x + tile * inputs + t;
                Vector *to = y + tile * outputs + t;
                if (tiles - t >= SPAN) multiply_block(matrix, block, first, count, from, to, tiles, SPAN, adds);
                else if (tiles - t == 2) multiply_block(matrix, block, first, count, from, to, tiles, 2, adds);
                else multiply_block(matrix, block, first, count, from, to, tiles, 1, adds);
            }
        }
    }
#pragma omp barrier
}

// `narrow` has room for the adapter's middle.
static void project(const Linear *linear, const Vector *x, Vector *y, Vector *narrow, Shape shape, int adds) {
    multiply(&linear->base, x, y, shape, adds);
    if (!linear->down.weight) return;
    multiply(&linear->down, x, narrow, shape, 0);
    multiply(&linear->up, narrow, y, shape, 1);
}

// The weights of `depth` outputs for a block of inputs. Those of one output lie `apart` floats before the next's.
typedef struct { const float *weights; long depth, apart; const char *next; } Block;

// The gradient of the first `count` inputs of a block.
INLINED void multiply_block_back(const Matrix *matrix, Block block, int count, const Vector *of_y, Vector *of_x,
                                 long tiles, int span, int adds) {
    const long step = BLOCK * matrix->size;
    Vector sums[BLOCK][SPAN] = {0};
    for (long k = 0; k < block.depth; k++) {
        __builtin_prefetch(block.next + k * step, 0, 2);
        for (int i = 0; i < BLOCK; i++)
            for (int t = 0; t < span; t++)
                sums[i][t] += block.weights[k * block.apart + (i < count ? i : 0)] * of_y[k * tiles + t];
    }
    const float scale = matrix->scale;
#pragma GCC unroll 8
    for (int i = 0; i < BLOCK; i++)
        for (int t = 0; t < span; t++) {
            Vector *to = of_x + i * tiles + t;
            if (i < count) *to = sums[i][t] * scale + (adds ? *to : (Vector){0});
        }
}

// For the outputs from `start` on and the inputs from `first` on, which is `within` a strip. The strip's first block
// widens all of it.
INLINED Block block_at(const Matrix *matrix, long start, long first, long within, float *strip) {
    const long inputs = matrix->inputs, depth = least(matrix->outputs - start, DEPTH), at = start * inputs + first;
    const char *next = matrix->weight + ((start + DEPTH) * inputs + first * DEPTH) * matrix->size;
    if (matrix->size == 4) return (Block){(const float *)matrix->weight + at, depth, inputs, next};
    for (long k = 0; !within && k < depth; k++)
        if (first + STRIP <= inputs) widen(matrix, at + k * inputs, STRIP, strip + k * STRIP);
        else widen(matrix, at + k * inputs, inputs - first, strip + k * STRIP);
    return (Block){strip + within, depth, STRIP, next};
}

static void multiply_back(const Matrix *matrix, const Vector *of_y, Vector *of_x, Shape shape, int adds) {
    const long inputs = matrix->inputs, outputs = matrix->outputs;
    float strip[DEPTH * STRIP] __attribute__((aligned(64)));
    for (long tile = 0, thread = omp_get_thread_num(); tile < shape.tiles; tile += PANEL) {
        const long tiles = stride_of(shape, tile);
        const long begin = share_from(thread, shape, tile, inputs), stop = share_from(thread + 1, shape, tile, inputs);
        for (long start = 0, goes_on = adds; start < outputs; start += DEPTH, goes_on = 1)
            for (long first = begin; first < stop; first += BLOCK) {
                const Block block = block_at(matrix, start, first, (first - begin) % STRIP, strip);
                const Vector *from = of_y + tile * outputs + start * tiles;
                Vector *to = of_x + tile * inputs + first * tiles;
                for (long t = 0, left = inputs - first, span; t < tiles; t += span, from += span, to += span) {
                    span = left < BLOCK ? 1 : least(tiles - t, SPAN);
                    if (span == SPAN) multiply_block_back(matrix, block, BLOCK, from, to, tiles, SPAN, goes_on);
                    else if (span == 2) multiply_block_back(matrix, block, BLOCK, from, to, tiles, 2, goes_on);
                    else if (left >= BLOCK) multiply_block_back(matrix, block, BLOCK, from, to, tiles, 1, goes_on);
                    else multiply_block_back(matrix, block, left, from, to, tiles, 1, goes_on);
                }
            }
    }
#pragma omp barrier
}

// A weight's gradient is the sum over rows of its input times its output's gradient. One of the two has few features.
static void find_gradient(const Matrix *matrix, const Vector *x, const Vector *of_y, Shape shape) {
    const int is_down = matrix->outputs < matrix->inputs;
    const Vector *wide = is_down ? x : of_y, *narrow = is_down ? of_y : x;
    const long width = is_down ? matrix->inputs : matrix->outputs, rank = is_down ? matrix->outputs : matrix->inputs;
#pragma omp for schedule(static)
    for (long k = 0; k < width; k++)
        for (long first = 0; first < rank; first += 4) {
            Vector sums[4] = {0};
            for (long tile = 0; tile < shape.tiles; tile += PANEL)
                for (long t = 0, tiles = stride_of(shape, tile); t < tiles; t++)
                    for (int i = 0; i < 4; i++)
                        sums[i] += wide[tile * width + k * tiles + t] *
                                   narrow[tile * rank + (first + i < rank ? first + i : first) * tiles + t];
            for (long i = 0, j = first; i < 4 && j < rank; i++, j++)
                matrix->gradient[is_down ? j * width + k : k * rank + j] = sum_of_lanes(sums[i]) * matrix->scale;
        }
}

// From the gradient of the layer's output: that of its input `x`, and of its adapter's weights.
static void project_back(const Linear *linear, const Vector *x, const Vector *of_y, Vector *of_x, Vector *narrow,
                         Shape shape, int adds) {
    multiply_back(&linear->base, of_y, of_x, shape, adds);
    if (!linear->down.weight) return;
    multiply(&linear->down, x, narrow, shape, 0);
    find_gradient(&linear->up, narrow, of_y, shape);
    multiply_back(&linear->up, of_y, narrow, shape, 0);
    find_gradient(&linear->down, x, narrow, shape);
    multiply_back(&linear->down, narrow, of_x, shape, 1);
}
