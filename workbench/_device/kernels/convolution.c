/* `pool` is the width of a max pool that follows, and `outputs` counts what that leaves. */
typedef struct {
    int32_t size, outputs, kernel, stride, dilation, before, pool;
} Axis;


/* A pixel is the channels at one position, and a tap is a position in the kernel. The matrix has a column for each
   channel of each tap. Output pixels are counted before the pool, window by window. Unused axes come first. */
typedef struct {
    Matrix matrix;
    int32_t channels, taps, pixels, window;
    Axis axes[3];
} Convolution;


/* What a convolution works with. All but the first two lie in its scratch memory. */
typedef struct {
    const Convolution *layer;
    const int8_t *x;
    const int8_t **under; /* for each tap, what lies under it for four output pixels */
    int32_t *offsets;     /* of each tap from the first, away from the border */
    int8_t *padding;      /* a pixel of the input's zero point */
} Reader;


/* Returns the scratch memory that is left. */
KERNEL void *start_reading(Reader *reader, int32_t zero, void *scratch) {
    const Convolution *layer = reader->layer;
    reader->under = (const int8_t **)scratch;
    reader->offsets = (int32_t *)scratch + 8 * layer->taps; /* A pointer may take 8 bytes. */
    reader->padding = (int8_t *)(reader->offsets + layer->taps);
    for (int32_t tap = 0; tap < layer->taps; tap++) {
        uint32_t offset = 0, step = (uint32_t)layer->channels;
        for (int32_t n = 2, rest = tap; n >= 0; rest /= layer->axes[n--].kernel) {
            offset += (uint32_t)(rest % layer->axes[n].kernel * layer->axes[n].dilation) * step;
            step *= (uint32_t)layer->axes[n].size;
        }
        reader->offsets[tap] = (int32_t)offset;
    }
    fill(reader->padding, zero, layer->channels);
    return reader->padding + (layer->channels + 3) / 4 * 4;
}


INLINE int32_t is_inside(int32_t at, const Axis *axis) { return (uint32_t)at < (uint32_t)axis->size; }


/* Takes the position along one axis off an output pixel's place and its place in the pool's window. */
INLINE int32_t take_position(const Axis *axis, uint32_t *place, uint32_t *member) {
    const uint32_t outputs = (uint32_t)axis->outputs, pool = (uint32_t)axis->pool;
    const uint32_t position = *place % outputs * pool + *member % pool;
    *place /= outputs;
    *member /= pool;
    return (int32_t)position;
}


/* A transposed convolution reads an input only with the taps that its stride lands on. */
KERNEL void locate_transposed(const Reader *reader, int32_t pixel, const int8_t **under) {
    const Convolution *layer = reader->layer;
    for (int32_t tap = 0; tap < layer->taps; tap++, under += 4) {
        int32_t place = pixel, rest = tap, offset = 0, step = layer->channels, inside = 1;
        for (const Axis *axis = layer->axes + 3; inside && axis != layer->axes;) {
            axis--;
            const int32_t at = place % axis->outputs + axis->before - rest % axis->kernel * axis->dilation;
            inside = at % axis->stride == 0 && is_inside(at / axis->stride, axis);
            offset += inside ? at / axis->stride * step : 0;
            step *= axis->size;
            place /= axis->outputs;
            rest /= axis->kernel;
        }
        *under = inside ? reader->x + offset : reader->padding;
    }
}


/* Whether a window that begins there reads no padding along the axis. */
INLINE int32_t fits(int32_t first, const Axis *axis) {
    return first >= 0 && first + (axis->kernel - 1) * axis->dilation < axis->size;
}


KERNEL void locate_at_border(const Reader *reader, int32_t plane, int32_t top, int32_t left, const int8_t **under) {
    const Axis *deep = reader->layer->axes, *high = deep + 1, *wide = deep + 2;
    const int32_t channels = reader->layer->channels, gap = wide->dilation, right = left + wide->kernel * gap;
    const int8_t *padding = reader->padding;
    for (int32_t planes = deep->kernel; planes; planes--, plane += deep->dilation) {
        for (int32_t lines = high->kernel, line = top; lines; lines--, line += high->dilation) {
            const uint32_t width = is_inside(plane, deep) && is_inside(line, high) ? (uint32_t)wide->size : 0;
            const int8_t *start = width ? reader->x + (plane * high->size + line) * wide->size * channels : padding;
            int32_t at = left;
            do {
                *under = (uint32_t)at < width ? start + at * channels : padding;
                under += 4;
            } while ((at += gap) != right);
        }
    }
}


/* Points every fourth element of `under` at the input pixel under a tap of an output pixel's window. */
KERNEL void locate(const Reader *reader, int32_t pixel, const int8_t **under) {
    const Convolution *layer = reader->layer;
    const Axis *deep = layer->axes, *high = deep + 1, *wide = deep + 2;
    uint32_t place = (uint32_t)pixel / (uint32_t)layer->window, member = (uint32_t)pixel % (uint32_t)layer->window;
    const int32_t left = take_position(wide, &place, &member) * wide->stride - wide->before;
    const int32_t top = take_position(high, &place, &member) * high->stride - high->before;
    const int32_t plane = ((int32_t)place * deep->pool + (int32_t)member) * deep->stride - deep->before;
    if (fits(left, wide) && fits(top, high) && fits(plane, deep)) {
        const int8_t *corner = reader->x + ((plane * high->size + top) * wide->size + left) * layer->channels;
        const int32_t *offset = reader->offsets, *end = offset + layer->taps;
        do *under = corner + *offset++, under += 4;
        while (offset != end);
    } else {
        locate_at_border(reader, plane, top, left, under);
    }
}


/* For a 1 x 1 convolution with no stride and no pool. */
KERNEL void locate_pointwise(const Reader *reader, int32_t pixel, const int8_t **under) {
    *under = reader->x + pixel * reader->layer->channels;
}


/* Any of the ways to locate. */
typedef void Locator(const Reader *reader, int32_t pixel, const int8_t **under);


/* Past the end, the last pixel is repeated. */
INLINE void locate_four(const Reader *reader, int32_t first, Locator *find) {
    const int32_t last = reader->layer->pixels - 1;
    for (int32_t n = 0; n < 4; n++) find(reader, smaller(first + n, last), reader->under + n);
}


/* The plain way: gather each window, and multiply the matrix by it. */
KERNEL void convolve_by_pixel(const Convolution *layer, const void *weights, const Rescale *by, const int8_t *x,
                              void *y, int32_t zero, void *scratch, Locator *find, Product *product) {
    Reader reader;
    reader.layer = layer, reader.x = x;
    int8_t *window = (int8_t *)start_reading(&reader, zero, scratch);
    const int32_t pixel_bytes = layer->matrix.rows * (layer->matrix.wide ? 2 : 1);
    for (int32_t pixel = 0; pixel < layer->pixels; pixel++) {
        find(&reader, pixel, reader.under);
        for (int32_t tap = 0; tap < layer->taps; tap++) {
            copy(window + tap * layer->channels, reader.under[4 * tap], layer->channels);
        }
        product(&layer->matrix, weights, by, window, (int8_t *)y + pixel * pixel_bytes);
    }
}


KERNEL void filter_four(const Convolution *layer, const Entry *entry, const Rescale *by, const int8_t *const *under,
                        int8_t *y) {
    const uint32_t rows = (uint32_t)layer->matrix.rows, filters_a_channel = rows / (uint32_t)layer->channels;
    for (uint32_t row = 0; row != rows; row++, by++, y++) {
        const int8_t *const *tap = under;
        const uint32_t channel = row / filters_a_channel;
        int32_t a = by->bias, b = a, c = a, d = a;
        for (int32_t left = count_of(entry++); left; left--, entry++) {
            tap += 4 * entry->gap;
            a += entry->weight * tap[0][channel];
            b += entry->weight * tap[1][channel];
            c += entry->weight * tap[2][channel];
            d += entry->weight * tap[3][channel];
        }
        const int32_t multiplier = by->multiplier;
        y[0] = (int8_t)to_int8(rescaled(a, multiplier));
        y[rows] = (int8_t)to_int8(rescaled(b, multiplier));
        y[2 * rows] = (int8_t)to_int8(rescaled(c, multiplier));
        y[3 * rows] = (int8_t)to_int8(rescaled(d, multiplier));
    }
}


/* Each filter reads one channel, and its columns are the taps. y has room for a whole last four pixels. */
KERNEL void convolve_depthwise(const Convolution *layer, const Entry *weights, const Rescale *rescales, const int8_t *x,
                               int8_t *y, int32_t zero, void *scratch, Locator *find) {
    Reader reader;
    reader.layer = layer, reader.x = x;
    start_reading(&reader, zero, scratch);
    for (int32_t first = 0; first < layer->pixels; first += 4, y += 4 * layer->matrix.rows) {
        locate_four(&reader, first, find);
        filter_four(layer, weights, rescales, reader.under, y);
    }
}


/* The fast way takes eight pixels at a time. Two of them share a word, 23 bits apart, so that one 64-bit multiply-add
   serves both. That is exact while the magnitudes of a row's weights add up to less than 32,768.
   A column is the four words that one weight multiplies. */
enum { APART = 23 };


typedef struct {
    int64_t a, b, c, d;
} Sums;


/* Starting from half its range, the lower sum never borrows from the upper. */
INLINE void start_sums(Sums *sums) { sums->a = sums->b = sums->c = sums->d = (int64_t)1 << (APART - 1); }


INLINE void add_column(Sums *sums, const int32_t *column, int32_t weight) {
    sums->a += (int64_t)weight * column[0];
    sums->b += (int64_t)weight * column[1];
    sums->c += (int64_t)weight * column[2];
    sums->d += (int64_t)weight * column[3];
}


INLINE int32_t lower_of(int64_t pair) { return (int32_t)(pair & (((int64_t)1 << APART) - 1)); }


INLINE int32_t upper_of(int64_t pair) { return (int32_t)(pair >> APART); }


INLINE int32_t larger_of(int64_t pair) { return larger(lower_of(pair) - ((int32_t)1 << (APART - 1)), upper_of(pair)); }


/* Writes one channel of eight pixels, or of the maxima of their windows. */
INLINE void put_eight(const Sums *sums, int32_t bias, int32_t multiplier, int32_t window, int8_t *y, int32_t stride) {
#define PUT(biased_sum) (*y = (int8_t)to_int8(rescaled(biased_sum, multiplier)))
#define THEN_PUT(biased_sum) (y += stride, PUT(biased_sum))
    if (window == 1) {
        const int32_t lower_bias = bias - ((int32_t)1 << (APART - 1));
        PUT(lower_of(sums->a) + lower_bias), THEN_PUT(upper_of(sums->a) + bias);
        THEN_PUT(lower_of(sums->b) + lower_bias), THEN_PUT(upper_of(sums->b) + bias);
        THEN_PUT(lower_of(sums->c) + lower_bias), THEN_PUT(upper_of(sums->c) + bias);
        THEN_PUT(lower_of(sums->d) + lower_bias), THEN_PUT(upper_of(sums->d) + bias);
        return;
    }
    const int32_t a = larger_of(sums->a), b = larger_of(sums->b), c = larger_of(sums->c), d = larger_of(sums->d);
    if (window == 2) PUT(a + bias), THEN_PUT(b + bias), THEN_PUT(c + bias), THEN_PUT(d + bias);
    else if (window == 4) PUT(larger(a, b) + bias), THEN_PUT(larger(c, d) + bias);
    else PUT(larger(larger(a, b), larger(c, d)) + bias);
#undef THEN_PUT
#undef PUT
}


/* A matrix times eight columns of pixels, in either form. */
typedef void Eightfold(const Convolution *layer, const void *weights, const Rescale *by, const int32_t *columns,
                       int8_t *y);


KERNEL void sparse_eightfold(const Convolution *layer, const void *weights, const Rescale *by, const int32_t *columns,
                             int8_t *y) {
    const Entry *entry = (const Entry *)weights;
    for (int8_t *last = y + layer->matrix.rows; y != last; y++, by++) {
        const int32_t *at = columns;
        Sums sums;
        start_sums(&sums);
        for (int32_t left = count_of(entry++); left; left--, entry++) {
            add_column(&sums, at += 4 * entry->gap, entry->weight);
        }
        put_eight(&sums, by->bias, by->multiplier, layer->window, y, layer->matrix.rows);
    }
}


KERNEL void dense_eightfold(const Convolution *layer, const void *weights, const Rescale *by, const int32_t *columns,
                            int8_t *y) {
    const int8_t *weight = (const int8_t *)weights;
    for (int8_t *last = y + layer->matrix.rows; y != last; y++, by++) {
        const int32_t *next = columns, *end = columns + 4 * layer->matrix.columns;
        Sums sums;
        start_sums(&sums);
        UNROLLED do {
            const int32_t *column = next;
            next += 4;
            add_column(&sums, column, *weight++);
        } while (next != end);
        put_eight(&sums, by->bias, by->multiplier, layer->window, y, layer->matrix.rows);
    }
}


/* Fills half of each column from four pixels' taps. */
KERNEL void pack_four(const int8_t *const *under, int32_t taps, int32_t channels, int32_t *half) {
    do {
        const int8_t *a = under[0], *b = under[1], *c = under[2], *d = under[3], *end = a + channels;
        do {
            const int32_t first = *a++ + *b++ * ((int32_t)1 << APART), second = *c++ + *d++ * ((int32_t)1 << APART);
            half[0] = first, half[1] = second;
            half += 4;
        } while (a != end);
        under += 4;
    } while (--taps);
}


/* y has room for a whole last eight pixels. */
KERNEL void convolve_by_eight(const Convolution *layer, const void *weights, const Rescale *by, const int8_t *x,
                              int8_t *y, int32_t zero, void *scratch, Locator *find, Eightfold *product) {
    Reader reader;
    reader.layer = layer, reader.x = x;
    int32_t *columns = (int32_t *)start_reading(&reader, zero, scratch);
    for (int32_t first = 0; first < layer->pixels; first += 8, y += 8 / layer->window * layer->matrix.rows) {
        for (int32_t half = 0; half < 2; half++) {
            locate_four(&reader, first + 4 * half, find);
            pack_four(reader.under, layer->taps, layer->channels, columns + 2 * half);
        }
        product(layer, weights, by, columns, y);
    }
}
