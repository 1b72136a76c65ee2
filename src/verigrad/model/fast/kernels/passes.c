// The forward and backward passes of a Llama-like model in float32, which `compiled.py` builds and calls.
//
// Every thread runs every function, does its share of the work, and waits for all of it. No sum crosses threads, so
// their number changes no result. `of_x` is the loss's gradient in x. Scratch memory starts as zeros.

#include "vectors.h"
#include "products.h"
#include "attention.h"

// `compiled.py` has the same structures. What a model lacks is null.
typedef struct { const float *weight; float epsilon; } Norm;
typedef struct {
    Norm before_attention, of_query, of_key, before_mlp;
    Linear query, key, value, output, gate, up, down;
    Store store;
    float *store_gradient;
} Layer;
typedef struct { const Layer *layers; long depth, hidden, widest; Heads heads; Norm norm; Linear head; } Model;
// [row][hidden] states, which a pass overwrites, and the [row][width] cosines and sines of the rows' positions.
typedef struct { float *states, *cosines, *sines; Vector *kept, *scratch; } Buffers;
// What the backward pass needs of a layer. The query and the key are yet to be normalised and rotated.
typedef struct { Vector *input, *query, *key, *attended, *log_masses, *middle, *gate, *up; } Kept;

// The scratch memory of a pass is so many of the widest activation.
enum { FORWARD_ROOMS = 7, BACKWARD_ROOMS = 11 };

long lanes(void) { return LANES; }
long few_rows(void) { return FEW_ROWS; }
long parts(void) { return PARTS; }
const char *compiler(void) { return __VERSION__; }
long scratch_features(const Model *model, long back) { return model->widest * (back ? BACKWARD_ROOMS : FORWARD_ROOMS); }

long kept_features(const Model *model) {
    const Heads heads = model->heads;
    const long of_heads = (2 * heads.heads + heads.key_heads) * heads.width + heads.heads;
    return 2 * model->hidden + of_heads + 2 * model->layers->gate.base.outputs;
}

static Kept kept_at(const Model *model, Vector *memory, long tiles) {
    const Heads heads = model->heads;
    Kept kept = {memory};
    kept.query = kept.input + model->hidden * tiles;
    kept.key = kept.query + heads.heads * heads.width * tiles;
    kept.attended = kept.key + heads.key_heads * heads.width * tiles;
    kept.log_masses = kept.attended + heads.heads * heads.width * tiles;
    kept.middle = kept.log_masses + heads.heads * tiles;
    kept.gate = kept.middle + model->hidden * tiles;
    kept.up = kept.gate + model->layers->gate.base.outputs * tiles;
    return kept;
}

static inline Vector inverse_size(const Norm *norm, const Vector *x, long width, long stride) {
    Vector squares = {0}, inverse;
    for (long k = 0; k < width; k++) squares += x[k * stride] * x[k * stride];
    for (int lane = 0; lane < LANES; lane++) inverse[lane] = 1 / sqrtf(squares[lane] / width + norm->epsilon);
    return inverse;
}

// Each of `parts` stretches of `width` features by its own size.
static void normalise(const Norm *norm, const Vector *x, Vector *y, long parts, long width, Shape shape) {
#pragma omp for collapse(2) schedule(static)
    for (long tile = 0; tile < shape.tiles; tile++)
        for (long part = 0; part < parts; part++) {
            const long stride = stride_of(shape, tile), start = tile_at(tile, parts * width) + part * width * stride;
            const Vector inverse = inverse_size(norm, x + start, width, stride);
            for (long k = 0; k < width; k++) y[start + k * stride] = x[start + k * stride] * inverse * norm->weight[k];
        }
}

// Adds to `of_x`, unless that is `of_y` itself.
static void normalise_back(const Norm *norm, const Vector *x, const Vector *of_y, Vector *of_x, long parts, long width,
                           Shape shape) {
#pragma omp for collapse(2) schedule(static)
    for (long tile = 0; tile < shape.tiles; tile++)
        for (long part = 0; part < parts; part++) {
            const long stride = stride_of(shape, tile), start = tile_at(tile, parts * width) + part * width * stride;
            const Vector inverse = inverse_size(norm, x + start, width, stride);
            Vector along = {0};
            for (long k = 0, at = start; k < width; k++, at += stride) along += of_y[at] * norm->weight[k] * x[at];
            along *= inverse * inverse / (float)width;
            for (long k = 0, at = start; k < width; k++, at += stride) {
                const Vector own = (of_y[at] * norm->weight[k] - x[at] * along) * inverse;
                of_x[at] = own + (of_x == of_y ? (Vector){0} : of_x[at]);
            }
        }
}

typedef struct { Vector *cosines, *sines; long width; } Angles;

// A `direction` of -1 turns a gradient back. The two features of a pair have the same angle.
static void rotate(Angles angles, const Vector *x, Vector *y, long heads, Shape shape, float direction) {
    const long width = angles.width;
#pragma omp for collapse(2) schedule(static)
    for (long tile = 0; tile < shape.tiles; tile += PANEL)
        for (long head = 0; head < heads; head++)
            for (long i = 0, half = width / 2 * stride_of(shape, tile); i < half; i++) {
                const long at = tile * heads * width + 2 * half * head + i;
                const Vector cosine = angles.cosines[tile * width + i], sine = angles.sines[tile * width + i];
                const Vector low = x[at], high = x[at + half];
                y[at] = low * cosine - high * sine * direction, y[at + half] = high * cosine + low * sine * direction;
            }
}

// What attention reads of a query or a key.
static void turn(const Norm *norm, Angles angles, const Vector *x, Vector *y, long heads, Shape shape) {
    if (norm->weight) normalise(norm, x, y, heads, angles.width, shape);
    rotate(angles, norm->weight ? y : x, y, heads, shape, 1);
}

static void turn_back(const Norm *norm, Angles angles, const Vector *x, Vector *gradient, long heads, Shape shape) {
    rotate(angles, gradient, gradient, heads, shape, -1);
    if (norm->weight) normalise_back(norm, x, gradient, gradient, heads, angles.width, shape);
}

static void apply_gate(Kept kept, Vector *gated, long size) {
#pragma omp for schedule(static)
    for (long i = 0; i < size; i++) gated[i] = kept.up[i] * kept.gate[i] / (1.0f + exponential(-kept.gate[i]));
}

// `of_up` comes in as the gradient of the gated product.
static void apply_gate_back(Kept kept, Vector *of_gate, Vector *of_up, long size) {
#pragma omp for schedule(static)
    for (long i = 0; i < size; i++) {
        const Vector gate = kept.gate[i], open = 1.0f / (1.0f + exponential(-gate));
        of_gate[i] = of_up[i] * kept.up[i] * open * (1.0f + gate * (1.0f - open));
        of_up[i] *= gate * open;
    }
}

// Into the first three rooms of the scratch memory: the states, and the angles.
static Angles take_inputs(const Model *model, const Buffers *buffers, Shape shape) {
    const long room = model->widest * shape.tiles;
    const Angles angles = {buffers->scratch + room, buffers->scratch + 2 * room, model->heads.width};
    transpose(buffers->states, buffers->scratch, model->hidden, shape, 1);
    transpose(buffers->cosines, angles.cosines, angles.width, shape, 1);
    transpose(buffers->sines, angles.sines, angles.width, shape, 1);
    return angles;
}

// From the embeddings to the last layer's output. `kept` has room for every layer if it `keeps`, and else for one.
void forward(const Model *model, const Rows *rows, const Buffers *buffers, long keeps, long threads) {
    const Shape shape = rows->shape;
    const Heads heads = model->heads;
    const long room = model->widest * shape.tiles, hidden = model->hidden;
    Vector *states = buffers->scratch, *normed = states + 3 * room, *narrow = normed + room, *key = narrow + room;
    Vector *value = key + room, *gated = key;
#pragma omp parallel num_threads(threads)
    {
        const Angles angles = take_inputs(model, buffers, shape);
        for (long number = 0; number < model->depth; number++) {
            const Layer *layer = model->layers + number;
            const long before = keeps ? number * kept_features(model) * shape.tiles : 0;
            const Kept kept = kept_at(model, buffers->kept + before, shape.tiles);
            if (keeps) copy(states, kept.input, hidden * shape.tiles);
            normalise(&layer->before_attention, states, normed, 1, hidden, shape);
            project(&layer->query, normed, kept.query, narrow, shape, 0);
            project(&layer->key, normed, kept.key, narrow, shape, 0);
            project(&layer->value, normed, value, narrow, shape, 0);
            // Attention overwrites the queries, which leaves finite numbers in the lanes past the last row.
            turn(&layer->of_query, angles, kept.query, kept.attended, heads.heads, shape);
            turn(&layer->of_key, angles, kept.key, key, heads.key_heads, shape);
            exchange(heads, rows, layer->store, key, value, 1);
            attend(heads, rows, layer->store, kept.attended, (float *)kept.log_masses);
            project(&layer->output, kept.attended, states, narrow, shape, 1);

            if (keeps) copy(states, kept.middle, hidden * shape.tiles);
            normalise(&layer->before_mlp, states, normed, 1, hidden, shape);
            project(&layer->gate, normed, kept.gate, narrow, shape, 0);
            project(&layer->up, normed, kept.up, narrow, shape, 0);
            apply_gate(kept, gated, layer->gate.base.outputs * shape.tiles);
            project(&layer->down, gated, states, narrow, shape, 1);
        }
        transpose(buffers->states, states, hidden, shape, 0);
    }
}

// From the gradient of the last layer's output, and any in the stores, to those of the embeddings, adapters and stores.
// The lanes past the last row must have no gradient, so what is written row by row has a room to itself.
void backward(const Model *model, const Rows *rows, const Buffers *buffers, float *parts, long threads) {
    const Shape shape = rows->shape;
    const Heads heads = model->heads;
    const long room = model->widest * shape.tiles, hidden = model->hidden;
    Vector *of_states = buffers->scratch, *normed = of_states + 3 * room, *of_normed = normed + room;
    Vector *narrow = of_normed + room, *of_gate = narrow + room, *of_up = of_gate + room, *gated = of_gate;
    Vector *of_query = of_up + room, *of_key = of_query + room, *of_value = of_key + room;
    Vector *query = of_gate, *of_attended = of_up;
#pragma omp parallel num_threads(threads)
    {
        const Angles angles = take_inputs(model, buffers, shape);
        for (long number = model->depth - 1; number >= 0; number--) {
            const Layer *layer = model->layers + number;
            const Kept kept = kept_at(model, buffers->kept + number * kept_features(model) * shape.tiles, shape.tiles);
            const long inner = layer->gate.base.outputs * shape.tiles;
            if (layer->down.down.weight) apply_gate(kept, gated, inner);
            project_back(&layer->down, gated, of_states, of_up, narrow, shape, 0);
            apply_gate_back(kept, of_gate, of_up, inner);
            normalise(&layer->before_mlp, kept.middle, normed, 1, hidden, shape);
            project_back(&layer->gate, normed, of_gate, of_normed, narrow, shape, 0);
            project_back(&layer->up, normed, of_up, of_normed, narrow, shape, 1);
            normalise_back(&layer->before_mlp, kept.middle, of_normed, of_states, 1, hidden, shape);

            project_back(&layer->output, kept.attended, of_states, of_attended, narrow, shape, 0);
            turn(&layer->of_query, angles, kept.query, query, heads.heads, shape);
            const Attended given = {query, kept.attended, of_attended, (float *)kept.log_masses};
            attend_back(heads, rows, layer->store, given, of_query, layer->store_gradient, parts);
            exchange(heads, rows, (Store){layer->store_gradient, layer->store.slots}, of_key, of_value, 0);
            turn_back(&layer->of_query, angles, kept.query, of_query, heads.heads, shape);
            turn_back(&layer->of_key, angles, kept.key, of_key, heads.key_heads, shape);
            normalise(&layer->before_attention, kept.input, normed, 1, hidden, shape);
            project_back(&layer->query, normed, of_query, of_normed, narrow, shape, 0);
            project_back(&layer->key, normed, of_key, of_normed, narrow, shape, 1);
            project_back(&layer->value, normed, of_value, of_normed, narrow, shape, 1);
            normalise_back(&layer->before_attention, kept.input, of_normed, of_states, 1, hidden, shape);
        }
        transpose(buffers->states, of_states, hidden, shape, 0);
    }
}

// From [row][hidden] outputs of the last layer to [row][token] logits. `kept` has room for the logits in panels.
void predict(const Model *model, const Rows *rows, const Buffers *buffers, float *logits, long threads) {
    const Shape shape = rows->shape;
    Vector *states = buffers->scratch, *narrow = states + model->widest * shape.tiles;
#pragma omp parallel num_threads(threads)
    {
        transpose(buffers->states, states, model->hidden, shape, 1);
        normalise(&model->norm, states, states, 1, model->hidden, shape);
        project(&model->head, states, buffers->kept, narrow, shape, 0);
        transpose(logits, buffers->kept, model->head.base.outputs, shape, 0);
    }
}
