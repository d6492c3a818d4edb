/* One spatial axis of a convolution.
   `pool` is the width of a max pool that follows, and `outputs` counts what that leaves. */
typedef struct {
    int32_t size, outputs, kernel, stride, dilation, pad_before, pool;
} Axis;


/* A pixel is the channels at one position, and a tap is a position in the kernel. The matrix has a column for each
   channel of each tap. Output pixels are counted before the pool, window by window. Unused axes come first. */
typedef struct {
    Matrix matrix;
    int32_t channels, taps, pixels, window;
    Axis axes[3];
} Convolution;


/* The state of a running convolution. All but the first two fields point into its scratch memory. */
typedef struct {
    const Convolution *layer;
    const int8_t *x;
    const int8_t **inputs; /* for each tap, the input pixels of four output pixels */
    int32_t *offsets;      /* of each tap from the first, away from the border */
    int8_t *padding;       /* a pixel of the input's zero point */
} ConvContext;


/* Sets up the context, and returns the scratch memory that is left. */
KERNEL void *init_context(ConvContext *context, int32_t zero_point, void *scratch) {
    const Convolution *layer = context->layer;
    context->inputs = (const int8_t **)scratch;
    context->offsets = (int32_t *)scratch + 8 * layer->taps; /* A pointer may take 8 bytes. */
    context->padding = (int8_t *)(context->offsets + layer->taps);
    for (int32_t tap = 0; tap < layer->taps; tap++) {
        uint32_t offset = 0, step = (uint32_t)layer->channels;
        for (int32_t n = 2, rest = tap; n >= 0; rest /= layer->axes[n--].kernel) {
            offset += (uint32_t)(rest % layer->axes[n].kernel * layer->axes[n].dilation) * step;
            step *= (uint32_t)layer->axes[n].size;
        }
        context->offsets[tap] = (int32_t)offset;
    }
    fill(context->padding, zero_point, layer->channels);
    return context->padding + (layer->channels + 3) / 4 * 4;
}


INLINE int32_t is_inside(int32_t at, const Axis *axis) { return (uint32_t)at < (uint32_t)axis->size; }


/* Returns an output pixel's position along one axis, and divides that axis out of the two flat indices: that of its
   pool window, and that of the pixel within the window. */
INLINE int32_t pop_position(const Axis *axis, uint32_t *index, uint32_t *in_window) {
    const uint32_t outputs = (uint32_t)axis->outputs, pool = (uint32_t)axis->pool;
    const uint32_t position = *index % outputs * pool + *in_window % pool;
    *index /= outputs;
    *in_window /= pool;
    return (int32_t)position;
}


/* A transposed convolution reads an input only with the taps that its stride lands on. */
KERNEL void find_taps_transposed(const ConvContext *context, int32_t pixel, const int8_t **inputs) {
    const Convolution *layer = context->layer;
    for (int32_t tap = 0; tap < layer->taps; tap++, inputs += 4) {
        int32_t index = pixel, rest = tap, offset = 0, step = layer->channels, inside = 1;
        for (const Axis *axis = layer->axes + 3; inside && axis != layer->axes;) {
            axis--;
            const int32_t at = index % axis->outputs + axis->pad_before - rest % axis->kernel * axis->dilation;
            inside = at % axis->stride == 0 && is_inside(at / axis->stride, axis);
            offset += inside ? at / axis->stride * step : 0;
            step *= axis->size;
            index /= axis->outputs;
            rest /= axis->kernel;
        }
        *inputs = inside ? context->x + offset : context->padding;
    }
}


/* Whether a window that begins there reads no padding along the axis. */
INLINE int32_t window_fits(int32_t first, const Axis *axis) {
    return first >= 0 && first + (axis->kernel - 1) * axis->dilation < axis->size;
}


/* Taps that fall outside the input read the padding pixel. */
KERNEL void find_taps_at_border(const ConvContext *context, int32_t plane, int32_t top, int32_t left,
                                const int8_t **inputs) {
    const Axis *depth = context->layer->axes, *height = depth + 1, *width = depth + 2;
    const int32_t channels = context->layer->channels, gap = width->dilation, right = left + width->kernel * gap;
    const int8_t *padding = context->padding;
    for (int32_t planes = depth->kernel; planes; planes--, plane += depth->dilation) {
        for (int32_t lines = height->kernel, line = top; lines; lines--, line += height->dilation) {
            const uint32_t valid = is_inside(plane, depth) && is_inside(line, height) ? (uint32_t)width->size : 0;
            const int8_t *start = valid ? context->x + (plane * height->size + line) * width->size * channels : padding;
            int32_t at = left;
            do {
                *inputs = (uint32_t)at < valid ? start + at * channels : padding;
                inputs += 4;
            } while ((at += gap) != right);
        }
    }
}


/* Points every fourth element of `inputs` at the input pixel under a tap of an output pixel's window. */
KERNEL void find_taps(const ConvContext *context, int32_t pixel, const int8_t **inputs) {
    const Convolution *layer = context->layer;
    const Axis *depth = layer->axes, *height = depth + 1, *width = depth + 2;
    uint32_t index = (uint32_t)pixel / (uint32_t)layer->window, in_window = (uint32_t)pixel % (uint32_t)layer->window;
    const int32_t left = pop_position(width, &index, &in_window) * width->stride - width->pad_before;
    const int32_t top = pop_position(height, &index, &in_window) * height->stride - height->pad_before;
    const int32_t plane = ((int32_t)index * depth->pool + (int32_t)in_window) * depth->stride - depth->pad_before;
    if (window_fits(left, width) && window_fits(top, height) && window_fits(plane, depth)) {
        const int8_t *corner = context->x + ((plane * height->size + top) * width->size + left) * layer->channels;
        const int32_t *offset = context->offsets, *end = offset + layer->taps;
        do *inputs = corner + *offset++, inputs += 4;
        while (offset != end);
    } else {
        find_taps_at_border(context, plane, top, left, inputs);
    }
}


/* For a 1 x 1 convolution with no stride and no pool. */
KERNEL void find_taps_pointwise(const ConvContext *context, int32_t pixel, const int8_t **inputs) {
    *inputs = context->x + pixel * context->layer->channels;
}


/* Any of the find_taps functions. */
typedef void TapFinder(const ConvContext *context, int32_t pixel, const int8_t **inputs);


/* Past the end, the last pixel is repeated. */
INLINE void find_taps_4_pixels(const ConvContext *context, int32_t first, TapFinder *finder) {
    const int32_t last = context->layer->pixels - 1;
    for (int32_t n = 0; n < 4; n++) finder(context, min32(first + n, last), context->inputs + n);
}


/* The general convolution: it gathers each pixel's window (im2col), and multiplies the matrix by it. */
KERNEL void conv_1_pixel(const Convolution *layer, const void *weights, const Requant *requant, const int8_t *x,
                         void *y, int32_t zero_point, void *scratch, TapFinder *finder, MatVec *product) {
    ConvContext context;
    context.layer = layer, context.x = x;
    int8_t *window = (int8_t *)init_context(&context, zero_point, scratch);
    const int32_t pixel_bytes = layer->matrix.rows * (layer->matrix.is_int16 ? 2 : 1);
    for (int32_t pixel = 0; pixel < layer->pixels; pixel++) {
        finder(&context, pixel, context.inputs);
        for (int32_t tap = 0; tap < layer->taps; tap++) {
            copy(window + tap * layer->channels, context.inputs[4 * tap], layer->channels);
        }
        product(&layer->matrix, weights, requant, window, (int8_t *)y + pixel * pixel_bytes);
    }
}


/* Every depthwise filter, on four pixels. */
KERNEL void depthwise_4_pixels(const Convolution *layer, const SparseEntry *entry, const Requant *requant,
                               const int8_t *const *inputs, int8_t *y) {
    const uint32_t rows = (uint32_t)layer->matrix.rows, depth_multiplier = rows / (uint32_t)layer->channels;
    for (uint32_t row = 0; row != rows; row++, requant++, y++) {
        const int8_t *const *tap = inputs;
        const uint32_t channel = row / depth_multiplier;
        int32_t a = requant->bias, b = a, c = a, d = a;
        for (int32_t count = row_length(entry++); count; count--, entry++) {
            tap += 4 * entry->gap;
            a += entry->weight * tap[0][channel];
            b += entry->weight * tap[1][channel];
            c += entry->weight * tap[2][channel];
            d += entry->weight * tap[3][channel];
        }
        const int32_t multiplier = requant->multiplier;
        y[0] = (int8_t)saturate_int8(requantize(a, multiplier));
        y[rows] = (int8_t)saturate_int8(requantize(b, multiplier));
        y[2 * rows] = (int8_t)saturate_int8(requantize(c, multiplier));
        y[3 * rows] = (int8_t)saturate_int8(requantize(d, multiplier));
    }
}


/* Each filter reads one channel, and its columns are the taps. y has room for a whole last four pixels. */
KERNEL void conv_depthwise(const Convolution *layer, const SparseEntry *weights, const Requant *requant,
                           const int8_t *x, int8_t *y, int32_t zero_point, void *scratch, TapFinder *finder) {
    ConvContext context;
    context.layer = layer, context.x = x;
    init_context(&context, zero_point, scratch);
    for (int32_t first = 0; first < layer->pixels; first += 4, y += 4 * layer->matrix.rows) {
        find_taps_4_pixels(&context, first, finder);
        depthwise_4_pixels(layer, weights, requant, context.inputs, y);
    }
}


/* In conv_8_pixels, two pixels share a word, 23 bits apart, so that one 64-bit multiply-add serves both.
   That is exact while the magnitudes of a row's weights add up to less than 32,768.
   A column is the four words that one weight multiplies. */
enum { PAIR_SHIFT = 23 };


typedef struct {
    int64_t a, b, c, d;
} PairedSums;


/* Starting from half its range, the low sum never borrows from the high one. */
INLINE void init_sums(PairedSums *sums) { sums->a = sums->b = sums->c = sums->d = (int64_t)1 << (PAIR_SHIFT - 1); }


INLINE void accumulate(PairedSums *sums, const int32_t *column, int32_t weight) {
    sums->a += (int64_t)weight * column[0];
    sums->b += (int64_t)weight * column[1];
    sums->c += (int64_t)weight * column[2];
    sums->d += (int64_t)weight * column[3];
}


INLINE int32_t low_sum(int64_t pair) { return (int32_t)(pair & (((int64_t)1 << PAIR_SHIFT) - 1)); }


INLINE int32_t high_sum(int64_t pair) { return (int32_t)(pair >> PAIR_SHIFT); }


INLINE int32_t max_of_pair(int64_t pair) {
    return max32(low_sum(pair) - ((int32_t)1 << (PAIR_SHIFT - 1)), high_sum(pair));
}


/* Writes one channel of eight pixels, or of the maxima of their windows. */
INLINE void store_8_pixels(const PairedSums *sums, int32_t bias, int32_t multiplier, int32_t window, int8_t *y,
                           int32_t stride) {
#define STORE(biased_sum) (*y = (int8_t)saturate_int8(requantize(biased_sum, multiplier)))
#define STORE_NEXT(biased_sum) (y += stride, STORE(biased_sum))
    if (window == 1) {
        const int32_t low_bias = bias - ((int32_t)1 << (PAIR_SHIFT - 1));
        STORE(low_sum(sums->a) + low_bias), STORE_NEXT(high_sum(sums->a) + bias);
        STORE_NEXT(low_sum(sums->b) + low_bias), STORE_NEXT(high_sum(sums->b) + bias);
        STORE_NEXT(low_sum(sums->c) + low_bias), STORE_NEXT(high_sum(sums->c) + bias);
        STORE_NEXT(low_sum(sums->d) + low_bias), STORE_NEXT(high_sum(sums->d) + bias);
        return;
    }
    const int32_t a = max_of_pair(sums->a), b = max_of_pair(sums->b);
    const int32_t c = max_of_pair(sums->c), d = max_of_pair(sums->d);
    if (window == 2) STORE(a + bias), STORE_NEXT(b + bias), STORE_NEXT(c + bias), STORE_NEXT(d + bias);
    else if (window == 4) STORE(max32(a, b) + bias), STORE_NEXT(max32(c, d) + bias);
    else STORE(max32(max32(a, b), max32(c, d)) + bias);
#undef STORE_NEXT
#undef STORE
}


/* A matrix times eight columns of pixels, with dense or sparse weights. */
typedef void MatMul8Pixels(const Convolution *layer, const void *weights, const Requant *requant,
                           const int32_t *columns, int8_t *y);


KERNEL void matmul_8_pixels_sparse(const Convolution *layer, const void *weights, const Requant *requant,
                                   const int32_t *columns, int8_t *y) {
    const SparseEntry *entry = (const SparseEntry *)weights;
    for (int8_t *last = y + layer->matrix.rows; y != last; y++, requant++) {
        const int32_t *at = columns;
        PairedSums sums;
        init_sums(&sums);
        for (int32_t count = row_length(entry++); count; count--, entry++) {
            accumulate(&sums, at += 4 * entry->gap, entry->weight);
        }
        store_8_pixels(&sums, requant->bias, requant->multiplier, layer->window, y, layer->matrix.rows);
    }
}


KERNEL void matmul_8_pixels_dense(const Convolution *layer, const void *weights, const Requant *requant,
                                  const int32_t *columns, int8_t *y) {
    const int8_t *weight = (const int8_t *)weights;
    for (int8_t *last = y + layer->matrix.rows; y != last; y++, requant++) {
        const int32_t *next = columns, *end = columns + 4 * layer->matrix.columns;
        PairedSums sums;
        init_sums(&sums);
        UNROLL_4 do {
            const int32_t *column = next;
            next += 4;
            accumulate(&sums, column, *weight++);
        } while (next != end);
        store_8_pixels(&sums, requant->bias, requant->multiplier, layer->window, y, layer->matrix.rows);
    }
}


/* Gathers four pixels' windows into half of each column, two pixels to a word. */
KERNEL void im2col_4_pixels(const int8_t *const *inputs, int32_t taps, int32_t channels, int32_t *half) {
    do {
        const int8_t *a = inputs[0], *b = inputs[1], *c = inputs[2], *d = inputs[3], *end = a + channels;
        do {
            const int32_t first = *a++ + *b++ * ((int32_t)1 << PAIR_SHIFT);
            const int32_t second = *c++ + *d++ * ((int32_t)1 << PAIR_SHIFT);
            half[0] = first, half[1] = second;
            half += 4;
        } while (a != end);
        inputs += 4;
    } while (--taps);
}


/* A convolution, eight pixels at a time, with an optional max pool. y has room for a whole last eight pixels. */
KERNEL void conv_8_pixels(const Convolution *layer, const void *weights, const Requant *requant, const int8_t *x,
                          int8_t *y, int32_t zero_point, void *scratch, TapFinder *finder, MatMul8Pixels *product) {
    ConvContext context;
    context.layer = layer, context.x = x;
    int32_t *columns = (int32_t *)init_context(&context, zero_point, scratch);
    for (int32_t first = 0; first < layer->pixels; first += 8, y += 8 / layer->window * layer->matrix.rows) {
        for (int32_t half = 0; half < 2; half++) {
            find_taps_4_pixels(&context, first + 4 * half, finder);
            im2col_4_pixels(context.inputs, layer->taps, layer->channels, columns + 2 * half);
        }
        product(layer, weights, requant, columns, y);
    }
}
