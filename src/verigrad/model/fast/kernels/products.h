// Linear layers with their LoRA adapters, forwards and backwards.

// Up to so many rows use packed weights, which are fetched so many vectors before their turn.
enum { FEW_ROWS = 8, AHEAD = 64 };
// A backward product sums over so many outputs at a time, whose weights lie side by side.
enum { DEPTH = 64 };

// `gradient` has the weight's shape, and is null for a frozen one.
typedef struct {
    const float *weight, *bias;
    long inputs, outputs;
    float scale;
    const Bits *packed;
    float *gradient;
} Matrix;
typedef struct { Matrix base, down, up; } Linear;

INLINED void multiply_block(
    const Matrix *matrix, long first, const Vector *x, Vector *y, long tiles, int span, int adds) {
    const long inputs = matrix->inputs, last = matrix->outputs - 1;
    const float *weights[BLOCK], *next = matrix->weight + (first + BLOCK) * inputs;
    Vector sums[BLOCK][SPAN] = {0};
    for (int i = 0; i < BLOCK; i++) weights[i] = matrix->weight + (first + i < last ? first + i : last) * inputs;
    for (long k = 0; k < inputs; k++) {
        // The next block comes in from memory while this one is multiplied.
        __builtin_prefetch(next + k * BLOCK, 0, 2);
        for (int i = 0; i < BLOCK; i++)
            for (int t = 0; t < span; t++) sums[i][t] += weights[i][k] * x[k * tiles + t];
    }
#pragma GCC unroll 8
    for (int i = 0; i < BLOCK; i++)
        for (int t = 0; t < span; t++) {
            if (first + i > last) continue;
            Vector *to = y + (first + i) * tiles + t;
            const float bias = matrix->bias ? matrix->bias[first + i] : 0;
            *to = sums[i][t] * matrix->scale + bias + (adds ? *to : (Vector){0});
        }
}

// A few rows wait on memory and leave lanes idle. So weights that bfloat16 holds exactly, as those of most published
// models are, get a copy of half the size whose lanes are outputs: [outputs / 2 LANES][input][LANES], two in a lane.
// Returns whether the copy is exact.
long pack(const Matrix *matrix, unsigned *packed, long threads) {
    const long inputs = matrix->inputs;
    unsigned lost = 0;
#pragma omp parallel for schedule(static) reduction(| : lost) num_threads(threads)
    for (long first = 0; first < matrix->outputs; first += 2 * LANES)
        for (long k = 0; k < inputs; k++)
            for (int lane = 0; lane < LANES; lane++) {
                unsigned low, high;
                memcpy(&low, matrix->weight + (first + lane) * inputs + k, 4);
                memcpy(&high, matrix->weight + (first + LANES + lane) * inputs + k, 4);
                packed[first / 2 * inputs + k * LANES + lane] = low >> 16 | high, lost |= (low | high) << 16;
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
#pragma omp for collapse(2) schedule(static)
    for (long tile = 0; tile < shape.tiles; tile += PANEL)
        for (long first = 0; first < matrix->outputs; first += BLOCK) {
            const long tiles = stride_of(shape, tile);
            const Vector *from = x + tile * matrix->inputs;
            Vector *to = y + tile * matrix->outputs;
            for (long t = 0; t < tiles; t += SPAN) {
                if (tiles - t >= SPAN) multiply_block(matrix, first, from + t, to + t, tiles, SPAN, adds);
                else if (tiles - t == 2) multiply_block(matrix, first, from + t, to + t, tiles, 2, adds);
                else multiply_block(matrix, first, from + t, to + t, tiles, 1, adds);
            }
        }
}

// `narrow` has room for the adapter's middle.
static void project(const Linear *linear, const Vector *x, Vector *y, Vector *narrow, Shape shape, int adds) {
    multiply(&linear->base, x, y, shape, adds);
    if (!linear->down.weight) return;
    multiply(&linear->down, x, narrow, shape, 0);
    multiply(&linear->up, narrow, y, shape, 1);
}

// The gradient of `count` inputs from `first` on, through the outputs from `start` on.
INLINED void multiply_block_back(const Matrix *matrix, long first, int count, long start, const Vector *of_y,
                                 Vector *of_x, long tiles, int span, int adds) {
    const long inputs = matrix->inputs, depth = matrix->outputs - start < DEPTH ? matrix->outputs - start : DEPTH;
    const float *weights = matrix->weight + start * inputs + first;
    const float *next = matrix->weight + (start + DEPTH) * inputs + first * DEPTH;
    Vector sums[BLOCK][SPAN] = {0};
    for (long k = 0; k < depth; k++) {
        __builtin_prefetch(next + k * BLOCK, 0, 2);
        for (int i = 0; i < BLOCK; i++)
            for (int t = 0; t < span; t++)
                sums[i][t] += weights[k * inputs + (i < count ? i : 0)] * of_y[(start + k) * tiles + t];
    }
    const float scale = matrix->scale;
#pragma GCC unroll 8
    for (int i = 0; i < BLOCK; i++)
        for (int t = 0; t < span; t++) {
            Vector *to = of_x + (first + i) * tiles + t;
            if (i < count) *to = sums[i][t] * scale + (adds ? *to : (Vector){0});
        }
}

static void multiply_back(const Matrix *matrix, const Vector *of_y, Vector *of_x, Shape shape, int adds) {
    // A static schedule gives a thread the same blocks each time, so none need wait.
    for (long start = 0; start < matrix->outputs; start += DEPTH, adds = 1) {
#pragma omp for collapse(2) schedule(static) nowait
        for (long tile = 0; tile < shape.tiles; tile += PANEL)
            for (long first = 0; first < matrix->inputs; first += BLOCK) {
                const long tiles = stride_of(shape, tile), left = matrix->inputs - first;
                const Vector *from = of_y + tile * matrix->outputs;
                Vector *to = of_x + tile * matrix->inputs;
                for (long t = 0, span; t < tiles; t += span, from += span, to += span) {
                    span = left < BLOCK ? 1 : tiles - t < SPAN ? tiles - t : SPAN;
                    if (span == SPAN) multiply_block_back(matrix, first, BLOCK, start, from, to, tiles, SPAN, adds);
                    else if (span == 2) multiply_block_back(matrix, first, BLOCK, start, from, to, tiles, 2, adds);
                    else if (left >= BLOCK) multiply_block_back(matrix, first, BLOCK, start, from, to, tiles, 1, adds);
                    else multiply_block_back(matrix, first, left, start, from, to, tiles, 1, adds);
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
