// One step of decoding for a Llama-like model in float32, which `compiled.py` builds and calls.
//
// Activations are [feature][row], so a vector's lanes are rows and the weights are read once, as they are stored.
// No sum crosses rows or threads: a row's result depends neither on its neighbours nor on the number of threads.
// Every thread runs every function here, and `omp for` shares out the work and waits for all of it.

#include <math.h>
#include <string.h>

// A product's sums, for BLOCK outputs and up to SPAN vectors of rows, must fit the registers.
#if defined(__AVX512F__)
enum { LANES = 16, BLOCK = 8, SPAN = 3 };
#elif defined(__AVX__)
enum { LANES = 8, BLOCK = 6, SPAN = 2 };
#else
enum { LANES = 4, BLOCK = 6, SPAN = 2 };
#endif
// Up to so many rows use packed weights, which are fetched so many vectors before their turn.
enum { FEW_ROWS = 8, AHEAD = 64 };
// So many rows attend together.
enum { IN_STEP = 4 };

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef unsigned Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Quad __attribute__((vector_size(16)));

// `compiled.py` has the same structures. What a model lacks is null.
typedef struct { const float *weight, *bias; long inputs, outputs; float scale; const Bits *packed; } Matrix;
typedef struct { Matrix base, down, up; } Linear;
typedef struct { const float *weight; float epsilon; } Norm;
typedef struct {
    Norm before_attention, of_query, of_key, before_mlp;
    Linear query, key, value, output, gate, up, down;
    // [head of keys][capacity][head_width], with an entry for each slot.
    float *keys, *values;
    long capacity;
} Layer;
typedef struct { const Layer *layers; long depth, head_width, widest; float scale; Norm norm; Linear head; } Model;
// A row's path has the slots of its tokens, up to its position. `tiles` vectors hold one feature of all the rows.
typedef struct { const long **paths, *positions; long count, tiles; const Vector *cosines, *sines; } Rows;

static inline Vector choose(Integers mask, float chosen, Vector otherwise) {
    return (Vector)((mask & (Integers)((Vector){0} + chosen)) | (~mask & (Integers)otherwise));
}

// As 2^n e^r, with r within half of ln 2. The limits keep clear of subnormal numbers, which are slow. NaN stays NaN.
static inline Vector exponential(Vector x) {
    x = choose(x < -60.0f, -60.0f, choose(x > 60.0f, 60.0f, x));
    Integers n = __builtin_convertvector(choose(x != x, 0.0f, x) * 1.44269504f + 128.5f, Integers) - 128;
    Vector whole = __builtin_convertvector(n, Vector), series = (Vector){0} + 1.0f;
    Vector r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    for (int term = 7; term > 0; term--) series = 1.0f + series * (r * (1.0f / term));
    return series * (Vector)((n + 127) << 23);
}

static inline float sum_of_lanes(Vector x) {
    union { Vector all; Quad quads[LANES / 4]; } parts = {x};
    Quad sum = parts.quads[0];
    for (int i = 1; i < LANES / 4; i++) sum += parts.quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Inlined with a constant `span`, so that its loops unroll.
static inline __attribute__((always_inline)) void multiply_block(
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
static void multiply_packed(const Matrix *matrix, const float *x, float *y, const Rows *rows, int adds) {
    const long inputs = matrix->inputs, stride = rows->tiles * LANES;
#pragma omp for schedule(static)
    for (long first = 0; first < matrix->outputs; first += 2 * LANES)
        for (long row = 0; row < rows->count; row += LANES / 2) {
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

static void multiply(const Matrix *matrix, const Vector *x, Vector *y, const Rows *rows, int adds) {
    const long tiles = rows->tiles;
    if (matrix->packed && rows->count <= FEW_ROWS) {
        multiply_packed(matrix, (const float *)x, (float *)y, rows, adds);
        return;
    }
#pragma omp for schedule(static)
    for (long first = 0; first < matrix->outputs; first += BLOCK)
        for (long t = 0; t < tiles; t += SPAN) {
            if (tiles - t >= SPAN) multiply_block(matrix, first, x + t, y + t, tiles, SPAN, adds);
            else if (tiles - t == 2) multiply_block(matrix, first, x + t, y + t, tiles, 2, adds);
            else multiply_block(matrix, first, x + t, y + t, tiles, 1, adds);
        }
}

static void project(const Linear *linear, const Vector *x, Vector *y, Vector *narrow, const Rows *rows, int adds) {
    multiply(&linear->base, x, y, rows, adds);
    if (!linear->down.weight) return;
    multiply(&linear->down, x, narrow, rows, 0);
    multiply(&linear->up, narrow, y, rows, 1);
}

// Each of `parts` stretches of `width` features by its own size.
static void normalise(const Norm *norm, const Vector *x, Vector *y, long parts, long width, long tiles) {
    if (!norm->weight) return;
#pragma omp for collapse(2) schedule(static)
    for (long part = 0; part < parts; part++)
        for (long t = 0; t < tiles; t++) {
            const long start = part * width * tiles + t;
            Vector squares = {0}, inverse;
            for (long k = 0; k < width; k++) squares += x[start + k * tiles] * x[start + k * tiles];
            for (int lane = 0; lane < LANES; lane++) inverse[lane] = 1 / sqrtf(squares[lane] / width + norm->epsilon);
            for (long k = 0; k < width; k++) y[start + k * tiles] = x[start + k * tiles] * inverse * norm->weight[k];
        }
}

static void rotate(Vector *x, long heads, long width, const Rows *rows) {
    const long half = width / 2 * rows->tiles;
#pragma omp for schedule(static)
    for (long head = 0; head < heads; head++)
        for (long i = 0; i < half; i++) {
            Vector *pair = x + 2 * half * head + i, low = pair[0], high = pair[half];
            pair[0] = low * rows->cosines[i] - high * rows->sines[i];
            pair[half] = high * rows->cosines[half + i] + low * rows->sines[half + i];
        }
}

// A softmax so far: its greatest score, and its masses relative to that.
typedef struct { Vector masses; float highest; } Softmax;

// Take in LANES tokens of a path, for `group` heads that share their keys. A head has `size` vectors.
// The next tokens' entries are fetched bit by bit meanwhile: all at once, they would hold up the arithmetic.
static inline __attribute__((always_inline)) void attend_stretch(
    const long *path, long start, long last, long group, long size, const Vector *queries, const Vector *keys,
    const Vector *values, Softmax *softmaxes, Vector *sums) {
    long places[2 * LANES];
    Vector is_real;
    // Past the last token it is repeated, with no weight.
    for (int j = 0; j < 2 * LANES; j++) places[j] = path[start + j <= last ? start + j : last] * size;
    for (int j = 0; j < LANES; j++) is_real[j] = start + j <= last;
    for (long head = 0; head < group; head++) {
        Vector products[LANES] = {0}, scores;
        for (long k = 0; k < size; k++) {
            for (int j = 0; j < LANES; j++) products[j] += queries[head * size + k] * keys[places[j] + k];
            for (long j = head; j < LANES; j += group) __builtin_prefetch(keys + places[LANES + j] + k, 0, 2);
        }
        Softmax *softmax = softmaxes + head;
        float top = softmax->highest;
        for (int j = 0; j < LANES; j++) {
            scores[j] = sum_of_lanes(products[j]);
            top = scores[j] > top ? scores[j] : top;
        }
        const float fade = top > softmax->highest ? expf(fmaxf(softmax->highest - top, -60.0f)) : 1.0f;
        const Vector shares = exponential(scores - top) * is_real;
        *softmax = (Softmax){softmax->masses * fade + shares, top};
        for (long k = 0; k < size; k++) {
            Vector sum = sums[head * size + k] * fade;
            for (int j = 0; j < LANES; j++) sum += shares[j] * values[places[j] + k];
            for (long j = head; j < LANES; j += group) __builtin_prefetch(values + places[LANES + j] + k, 0, 2);
            sums[head * size + k] = sum;
        }
    }
}

// Some rows' `group` heads, over their paths. The queries are overwritten.
// The rows keep in step, since their entries for one position are the same or lie side by side.
static inline __attribute__((always_inline)) void attend_rows(
    const Model *model, const Rows *rows, long first, long count, long group, long width, float *query,
    const Vector *keys, const Vector *values) {
    const long size = width / LANES, stride = rows->tiles * LANES, *positions = rows->positions + first;
    Vector queries[count][group * size], sums[count][group * size];
    Softmax softmaxes[count][group];
    memset(sums, 0, sizeof sums);
    long last = 0;
    for (long row = 0; row < count; row++) {
        last = positions[row] > last ? positions[row] : last;
        for (long head = 0; head < group; head++) softmaxes[row][head] = (Softmax){{0}, -INFINITY};
        for (long k = 0; k < group * width; k++)
            ((float *)queries[row])[k] = query[k * stride + first + row] * model->scale;
    }
    for (long start = 0; start <= last; start += LANES)
        for (long row = 0; row < count; row++)
            if (start <= positions[row])
                attend_stretch(rows->paths[first + row], start, positions[row], group, size, queries[row], keys,
                               values, softmaxes[row], sums[row]);
    for (long row = 0; row < count; row++)
        for (long head = 0; head < group; head++) {
            const float inverse = 1 / sum_of_lanes(softmaxes[row][head].masses);
            for (long k = head * width; k < (head + 1) * width; k++)
                query[k * stride + first + row] = ((float *)sums[row])[k] * inverse;
        }
}

static void attend(const Model *model, const Layer *layer, const Rows *rows, Vector *query, Vector *key,
                   Vector *value) {
    const long width = model->head_width, tiles = rows->tiles, stride = tiles * LANES;
    const long heads = layer->query.base.outputs / width, key_heads = layer->key.base.outputs / width;
    normalise(&layer->of_query, query, query, heads, width, tiles);
    normalise(&layer->of_key, key, key, key_heads, width, tiles);
    rotate(query, heads, width, rows);
    rotate(key, key_heads, width, rows);
    // No row is another's ancestor, so each needs only its own new entry.
#pragma omp for collapse(2) schedule(static)
    for (long head = 0; head < key_heads; head++)
        for (long first = 0; first < rows->count; first += IN_STEP) {
            const long count = rows->count - first < IN_STEP ? rows->count - first : IN_STEP;
            const long start = head * layer->capacity * width, group = heads / key_heads;
            float *keys = layer->keys + start, *values = layer->values + start;
            for (long row = first; row < first + count; row++) {
                const long slot = rows->paths[row][rows->positions[row]];
                for (long k = 0; k < width; k++) {
                    keys[slot * width + k] = ((float *)key)[(head * width + k) * stride + row];
                    values[slot * width + k] = ((float *)value)[(head * width + k) * stride + row];
                }
            }
            float *own = (float *)query + head * group * width * stride;
            // With the commonest width as a constant, its loops unroll.
            if (width == 64) attend_rows(model, rows, first, count, group, 64, own, (Vector *)keys, (Vector *)values);
            else attend_rows(model, rows, first, count, group, width, own, (Vector *)keys, (Vector *)values);
        }
}

long lanes(void) { return LANES; }
long few_rows(void) { return FEW_ROWS; }
const char *compiler(void) { return __VERSION__; }

// From [feature][row] to [row][feature], in stretches that stay in the cache.
static void transpose(const float *x, float *y, long features, const Rows *rows) {
    const long stride = rows->tiles * LANES, stretch = 64;
#pragma omp for schedule(static)
    for (long first = 0; first < features; first += stretch)
        for (long row = 0; row < rows->count; row++)
            for (long k = first; k < first + stretch && k < features; k++) y[row * features + k] = x[k * stride + row];
}

// `states` holds the embeddings, and is overwritten. `logits` is [row][token].
// `scratch` has room for five of the model's widest activation, and then for its logits.
void decode_step(const Model *model, const Rows *rows, Vector *states, Vector *scratch, float *logits, long threads) {
    const long tiles = rows->tiles, width = model->head.base.inputs, room = model->widest * tiles;
    Vector *normed = scratch, *narrow = scratch + room, *query = narrow + room;
    Vector *key = query + room, *value = key + room, *gate = query, *up = key, *by_token = value + room;
#pragma omp parallel num_threads(threads)
    {
        for (const Layer *layer = model->layers; layer < model->layers + model->depth; layer++) {
            normalise(&layer->before_attention, states, normed, 1, width, tiles);
            project(&layer->query, normed, query, narrow, rows, 0);
            project(&layer->key, normed, key, narrow, rows, 0);
            project(&layer->value, normed, value, narrow, rows, 0);
            attend(model, layer, rows, query, key, value);
            project(&layer->output, query, states, narrow, rows, 1);

            normalise(&layer->before_mlp, states, normed, 1, width, tiles);
            project(&layer->gate, normed, gate, narrow, rows, 0);
            project(&layer->up, normed, up, narrow, rows, 0);
#pragma omp for schedule(static)
            for (long i = 0; i < layer->gate.base.outputs * tiles; i++)
                up[i] *= gate[i] / (1.0f + exponential(-gate[i]));
            project(&layer->down, up, states, narrow, rows, 1);
        }
        normalise(&model->norm, states, normed, 1, width, tiles);
        project(&model->head, normed, by_token, narrow, rows, 0);
        transpose((float *)by_token, logits, model->head.base.outputs, rows);
    }
}
