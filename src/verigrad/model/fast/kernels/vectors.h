// Vectors of floats, and how activations are laid out in them.
//
// A row is one token, and a vector's lanes are rows. Up to 48 rows make a panel, which is [feature][row], so that a
// product reads the weights once for all of them, as they are stored. The lanes past the last row hold finite numbers.

#include <math.h>
#include <omp.h>
#include <string.h>

// A product's sums, for BLOCK outputs and up to SPAN vectors of rows, must fit the registers.
#if defined(__AVX512F__)
enum { LANES = 16, BLOCK = 8, SPAN = 3 };
#elif defined(__AVX__)
enum { LANES = 8, BLOCK = 6, SPAN = 2 };
#else
enum { LANES = 4, BLOCK = 6, SPAN = 2 };
#endif
enum { PANEL = 48 / LANES };

// So that a constant argument unrolls the function's loops.
#define INLINED static inline __attribute__((always_inline))

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef unsigned Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef unsigned Word __attribute__((may_alias));
typedef float Quad __attribute__((vector_size(16)));

// `tiles` vectors hold one feature of all the rows.
typedef struct { long count, tiles; } Shape;

static inline long least(long x, long y) { return x < y ? x : y; }
static inline long panels_of(Shape shape) { return (shape.tiles + PANEL - 1) / PANEL; }

// How many vectors lie between one feature and the next, in the panel that has this tile.
static inline long stride_of(Shape shape, long tile) {
    const long left = shape.tiles - tile / PANEL * PANEL;
    return left < PANEL ? left : PANEL;
}

// The vector of a tile's first feature, and the float of a row's.
static inline long tile_at(long tile, long features) { return tile / PANEL * PANEL * features + tile % PANEL; }
static inline long row_at(long row, long features) { return tile_at(row / LANES, features) * LANES + row % LANES; }

static inline Vector choose(Integers mask, float chosen, Vector otherwise) {
    return (Vector)((mask & (Integers)((Vector){0} + chosen)) | (~mask & (Integers)otherwise));
}

static inline Vector greater(Vector x, Vector y) {
    const Integers mask = x > y;
    return (Vector)((mask & (Integers)x) | (~mask & (Integers)y));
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

// Between [row][feature] and panels, in stretches that stay in the cache.
static void transpose(float *by_row, Vector *panels, long features, Shape shape, int is_to_panels) {
#pragma omp for schedule(static)
    for (long first = 0; first < features; first += 64)
        for (long row = 0; row < shape.count; row++) {
            float *own = (float *)panels + row_at(row, features), *line = by_row + row * features;
            const long stride = stride_of(shape, row / LANES) * LANES;
            for (long k = first; k < first + 64 && k < features; k++)
                if (is_to_panels) own[k * stride] = line[k];
                else line[k] = own[k * stride];
        }
}

static void copy(const Vector *x, Vector *y, long size) {
#pragma omp for schedule(static)
    for (long i = 0; i < size; i++) y[i] = x[i];
}
