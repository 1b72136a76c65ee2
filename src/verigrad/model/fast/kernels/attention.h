// Attention along the paths of a prefix tree, forwards and backwards.
//
// A lane is a query here. A bundle is a few neighbouring rows, with the heads that share one head of keys. It goes once
// through the keys that any of its rows sees, so what they share is read once.

// Keys are taken in a stretch at a time, and so many side by side.
enum { STRETCH = 64, ABREAST = 8 };
// The backward pass cuts the bundles into so many parts, each with its own sums, whatever the number of threads.
enum { PARTS = 4 };

// A token's slot in the store, and a bit for each of a bundle's rows that sees it.
typedef struct { int slot, rows; } Key;
// A row's path has the slots of its tokens, up to its position. Bundle b's keys are those from `starts[b]` on.
typedef struct { Shape shape; const long **paths, *positions; long *starts; Key *keys; } Rows;
// Keys and values, or their gradients: [keys and values][head of keys][slot][width].
typedef struct { float *entries; long slots; } Store;
typedef struct { long heads, key_heads, width; float scale; } Heads;

typedef struct {
    const Key *keys;
    long key_count, query_count;
    // For each lane: its row's bit, its head's first float in the panels, the step to the next, and [row][head].
    Integers bits;
    long places[LANES], strides[LANES], numbers[LANES];
} Bundle;

static inline long group_of(Heads heads) { return heads.heads / heads.key_heads; }
static inline long rows_a_bundle(Heads heads) { return group_of(heads) < LANES ? LANES / group_of(heads) : 1; }
static inline long bundles_of(Heads heads, Shape shape) { return (shape.count - 1) / rows_a_bundle(heads) + 1; }

// Fill in `starts`, and `keys` if there is room for them. Returns how many there are.
long list_keys(const Heads *heads, const Rows *rows) {
    const long size = rows_a_bundle(*heads);
    long count = 0;
    for (long first = 0; first < rows->shape.count; first += size) {
        const long own = rows->shape.count - first < size ? rows->shape.count - first : size;
        long last = 0;
        for (long row = first; row < first + own; row++)
            last = rows->positions[row] > last ? rows->positions[row] : last;
        rows->starts[first / size] = count;
        for (long position = 0; position <= last; position++)
            for (long row = 0, before = -1; row < own; row++) {
                if (position > rows->positions[first + row]) continue;
                const long slot = rows->paths[first + row][position];
                count += slot != before, before = slot;
                if (rows->keys) rows->keys[count - 1].slot = slot, rows->keys[count - 1].rows |= 1 << row;
            }
    }
    return rows->starts[bundles_of(*heads, rows->shape)] = count;
}

// More heads than lanes take several turns, each from its `first_head` on. Idle lanes repeat the last query.
static Bundle bundle_at(Heads heads, const Rows *rows, long number, long key_head, long first_head) {
    const long group = group_of(heads), size = rows_a_bundle(heads), left = rows->shape.count - number * size;
    const long own_heads = group - first_head < LANES ? group - first_head : LANES, *start = rows->starts + number;
    Bundle bundle = {rows->keys + start[0], start[1] - start[0], (left < size ? left : size) * own_heads};
    for (int lane = 0; lane < LANES; lane++) {
        const long query = lane < bundle.query_count ? lane : bundle.query_count - 1;
        const long row = number * size + query / own_heads, head = key_head * group + first_head + query % own_heads;
        bundle.bits[lane] = 1 << query / own_heads, bundle.numbers[lane] = row * heads.heads + head;
        bundle.strides[lane] = stride_of(rows->shape, row / LANES) * LANES;
        bundle.places[lane] = row_at(row, heads.heads * heads.width) + head * heads.width * bundle.strides[lane];
    }
    return bundle;
}

static void gather(const Bundle *bundle, const Vector *panels, float scale, long width, Vector *lanes) {
    for (int lane = 0; lane < LANES; lane++) {
        const float *own = (const float *)panels + bundle->places[lane];
        for (long k = 0, stride = bundle->strides[lane]; k < width; k++)
            ((float *)lanes)[k * LANES + lane] = own[k * stride] * scale;
    }
}

static void scatter(const Bundle *bundle, const Vector *lanes, Vector scales, long width, Vector *panels) {
    for (int lane = 0; lane < bundle->query_count; lane++) {
        float *own = (float *)panels + bundle->places[lane], scale = scales[lane];
        for (long k = 0, stride = bundle->strides[lane]; k < width; k++)
            own[k * stride] = ((const float *)lanes)[k * LANES + lane] * scale;
    }
}

// Where the entries of a stretch of keys lie, and of the next few. Returns the stretch's length.
static long stretch_at(const Bundle *bundle, long start, long width, long *places) {
    const long left = bundle->key_count - start;
    for (long j = 0; j < STRETCH + ABREAST; j++)
        places[j] = bundle->keys[start + (j < left ? j : left - 1)].slot * width;
    return left < STRETCH ? left : STRETCH;
}

// Each entry's product with each lane. The next entries, and these ones' `others`, are fetched bit by bit meanwhile.
static void score(const float *entries, const float *others, const long *places, long count, long width,
                  const Vector *lanes, Vector *scores) {
    for (long j = 0; j < count; j += ABREAST) {
        Vector sums[ABREAST] = {0};
        const float *own[ABREAST];
        for (int i = 0; i < ABREAST; i++) own[i] = entries + places[j + i];
        for (long k = 0; k < width; k += 2) {
            const long which = k / 2 % ABREAST, line = k / (2 * ABREAST) * 16;
            __builtin_prefetch(entries + places[j + ABREAST + which] + line, 0, 3);
            __builtin_prefetch(others + places[j + which] + line, 0, 3);
            for (long at = k; at < k + 2; at++)
                for (int i = 0; i < ABREAST; i++) sums[i] += own[i][at] * lanes[at];
        }
        for (int i = 0; i < ABREAST; i++) scores[j + i] = sums[i];
    }
}

// Fade each lane's sums, and add the entries to them by their shares.
static void weigh(const float *entries, const long *places, long count, long width, const Vector *shares, Vector fade,
                  Vector *sums) {
    for (long k = 0; k < width; k += ABREAST) {
        Vector own[ABREAST];
        for (int i = 0; i < ABREAST; i++) own[i] = sums[k + i] * fade;
        for (long j = 0; j < count; j++) {
            const float *entry = entries + places[j] + k;
            for (int i = 0; i < ABREAST; i++) own[i] += entry[i] * shares[j];
        }
        for (int i = 0; i < ABREAST; i++) sums[k + i] = own[i];
    }
}

static inline Integers hidden_from(const Bundle *bundle, long key) {
    return (bundle->bits & bundle->keys[key].rows) == 0;
}

static void attend_bundle(const Bundle *bundle, Heads heads, const float *keys, const float *values, Vector *query,
                          float *log_masses) {
    const long width = heads.width;
    Vector queries[width], sums[width], scores[STRETCH], highest = (Vector){0} - INFINITY, masses = {0};
    long places[STRETCH + ABREAST];
    gather(bundle, query, heads.scale, width, queries);
    memset(sums, 0, sizeof sums);
    // Every row sees one of the first stretch's keys, so `highest` is finite from then on.
    for (long start = 0; start < bundle->key_count; start += STRETCH) {
        const long count = stretch_at(bundle, start, width, places);
        const Vector before = highest;
        score(keys, values, places, count, width, queries, scores);
        for (long j = 0; j < count; j++)
            highest = greater(scores[j] = choose(hidden_from(bundle, start + j), -INFINITY, scores[j]), highest);
        const Vector fade = exponential(before - highest);
        masses *= fade;
        for (long j = 0; j < count; j++)
            masses += scores[j] = choose(hidden_from(bundle, start + j), 0.0f, exponential(scores[j] - highest));
        weigh(values, places, count, width, scores, fade, sums);
    }
    scatter(bundle, sums, 1.0f / masses, width, query);
    for (int lane = 0; lane < bundle->query_count; lane++)
        log_masses[bundle->numbers[lane]] = highest[lane] + logf(masses[lane]);
}

// Between the rows' own slots in the store and the panels of their keys and values.
static void exchange(Heads heads, const Rows *rows, Store store, Vector *key, Vector *value, int is_to_store) {
    const long width = heads.width, features = heads.key_heads * width;
#pragma omp for collapse(2) schedule(static)
    for (long head = 0; head < 2 * heads.key_heads; head++)
        for (long row = 0; row < rows->shape.count; row++) {
            const long stride = stride_of(rows->shape, row / LANES) * LANES;
            float *entry = store.entries + (head * store.slots + rows->paths[row][rows->positions[row]]) * width;
            float *own = (float *)(head < heads.key_heads ? key : value) + row_at(row, features);
            own += head % heads.key_heads * width * stride;
            for (long k = 0; k < width; k++)
                if (is_to_store) entry[k] = own[k * stride];
                else own[k * stride] = entry[k];
        }
}

// The results overwrite the queries.
// Neighbouring bundles write to the same lines of the cache, so a thread takes several. The later have more keys.
static void attend(Heads heads, const Rows *rows, Store store, Vector *query, float *log_masses) {
    const long count = bundles_of(heads, rows->shape), room = store.slots * heads.width;
    const long size = count < 8 * PARTS ? (count - 1) / PARTS + 1 : 8;
#pragma omp for collapse(2) schedule(dynamic)
    for (long stop = count; stop > 0; stop -= size)
        for (long head = 0; head < heads.key_heads; head++)
            for (long number = stop > size ? stop - size : 0; number < stop; number++)
                for (long first = 0; first < group_of(heads); first += LANES) {
                    const Bundle bundle = bundle_at(heads, rows, number, head, first);
                    const float *keys = store.entries + head * room, *values = keys + heads.key_heads * room;
                    attend_bundle(&bundle, heads, keys, values, query, log_masses);
                }
}

// Add to each entry the queries' `lines`, by its shares of them. A vector's lanes are features here.
static void spread(const Vector *shares, const float *lines, long queries, const long *places, long count, long width,
                   float *entries) {
    for (long j = 0; j < count; j += ABREAST)
        for (long k = 0; k < width; k += LANES) {
            Vector sums[ABREAST] = {0};
            for (long lane = 0; lane < queries; lane++) {
                const Vector line = *(const Vector *)(lines + lane * width + k);
                for (int i = 0; i < ABREAST; i++) sums[i] += ((const float *)(shares + j + i))[lane] * line;
            }
            for (int i = 0; i < ABREAST; i++)
                if (j + i < count) *(Vector *)(entries + places[j + i] + k) += sums[i];
        }
}

// What a layer's attention read and gave, and the gradient of what it gave.
typedef struct { const Vector *query, *attended, *of_attended; const float *log_masses; } Attended;

// `apart` floats lie between a key and its value, and between their gradients.
static void attend_bundle_back(const Bundle *bundle, Heads heads, Attended given, const float *keys, float *of_keys,
                               long apart, Vector *of_query) {
    const long width = heads.width;
    Vector queries[width], of_outputs[width], sums[width], shares[STRETCH], slopes[STRETCH], mean = {0}, log_masses;
    float query_lines[LANES * width], of_output_lines[LANES * width];
    long places[STRETCH + ABREAST];
    gather(bundle, given.query, heads.scale, width, queries);
    gather(bundle, given.of_attended, 1.0f, width, of_outputs);
    gather(bundle, given.attended, 1.0f, width, sums);
    for (long k = 0; k < width; k++) mean += sums[k] * of_outputs[k], sums[k] = (Vector){0};
    for (int lane = 0; lane < LANES; lane++) {
        log_masses[lane] = given.log_masses[bundle->numbers[lane]];
        for (long k = 0; k < width; k++) {
            query_lines[lane * width + k] = ((float *)queries)[k * LANES + lane];
            of_output_lines[lane * width + k] = ((float *)of_outputs)[k * LANES + lane];
        }
    }
    for (long start = 0; start < bundle->key_count; start += STRETCH) {
        const long count = stretch_at(bundle, start, width, places);
        score(keys, of_keys, places, count, width, queries, shares);
        score(keys + apart, of_keys + apart, places, count, width, of_outputs, slopes);
        for (long j = 0; j < count; j++) {
            shares[j] = choose(hidden_from(bundle, start + j), 0.0f, exponential(shares[j] - log_masses));
            // A tiny share times a small gradient could be subnormal, which is slow.
            shares[j] = choose(shares[j] < 1e-15f, 0.0f, shares[j]);
            slopes[j] = shares[j] * (slopes[j] - mean);
        }
        weigh(keys, places, count, width, slopes, (Vector){0} + 1.0f, sums);
        spread(slopes, query_lines, bundle->query_count, places, count, width, of_keys);
        spread(shares, of_output_lines, bundle->query_count, places, count, width, of_keys + apart);
    }
    scatter(bundle, sums, (Vector){0} + heads.scale, width, of_query);
}

// Adds to `of_store`, which has the store's shape. `parts` is room for PARTS more of it, all zeros, and is left so.
static void attend_back(Heads heads, const Rows *rows, Store store, Attended given, Vector *of_query, float *of_store,
                        float *parts) {
    const long count = bundles_of(heads, rows->shape), room = store.slots * heads.width, apart = heads.key_heads * room;
#pragma omp for collapse(2) schedule(dynamic)
    for (long part = PARTS - 1; part >= 0; part--)
        for (long head = 0; head < heads.key_heads; head++)
            for (long number = count * part / PARTS; number < count * (part + 1) / PARTS; number++)
                for (long first = 0; first < group_of(heads); first += LANES) {
                    const Bundle bundle = bundle_at(heads, rows, number, head, first);
                    float *of_keys = parts + 2 * apart * part + head * room;
                    attend_bundle_back(&bundle, heads, given, store.entries + head * room, of_keys, apart, of_query);
                }
#pragma omp for schedule(static)
    for (long i = 0; i < 2 * apart; i += LANES)
        for (int part = 0; part < PARTS; part++) {
            Vector *own = (Vector *)(parts + 2 * apart * part + i);
            *(Vector *)(of_store + i) += *own, *own = (Vector){0};
        }
}
