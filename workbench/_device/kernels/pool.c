/* With a stride of 0 the windows are adaptive: they divide the input evenly. */
typedef struct {
    int32_t size, outputs, extent, stride, dilation, pad_before;
} PoolAxis;


/* Unused axes come first. */
typedef struct {
    int32_t channels, pixels, counts_padding, is_int16;
    PoolAxis axes[3];
} Pool;


/* A window's inputs along each axis, and the number that its sum is divided by. */
typedef struct {
    int32_t first[3], end[3], volume;
} Window;


KERNEL void find_window(const Pool *pool, int32_t pixel, Window *window) {
    window->volume = 1;
    for (int32_t n = 2; n >= 0; n--) {
        const PoolAxis *axis = &pool->axes[n];
        const int32_t position = pixel % axis->outputs;
        int32_t first = position * axis->stride - axis->pad_before, end = first + axis->extent;
        if (axis->stride == 0) {
            first = position * axis->size / axis->outputs;
            end = ((position + 1) * axis->size + axis->outputs - 1) / axis->outputs;
        }
        const int32_t with_padding = min32(end, axis->size + axis->pad_before) - first;
        while (first < 0) first += axis->dilation;
        window->first[n] = first;
        window->end[n] = min32(end, axis->size);
        window->volume *= pool->counts_padding ? with_padding : window->end[n] - first;
        pixel /= axis->outputs;
    }
}


#define FOR_EACH_PIXEL(pixel, x, pool, window)                                                         \
    for (int32_t i = (window).first[0]; i < (window).end[0]; i += (pool)->axes[0].dilation)            \
        for (int32_t j = (window).first[1]; j < (window).end[1]; j += (pool)->axes[1].dilation)        \
            for (int32_t k = (window).first[2]; k < (window).end[2]; k += (pool)->axes[2].dilation)    \
                if ((pixel) = (x) + ((i * (pool)->axes[1].size + j) * (pool)->axes[2].size + k) * (pool)->channels, 1)


KERNEL void max_pool(const Pool *pool, const int8_t *x, int8_t *y) {
    const int32_t channels = pool->channels;
    for (int32_t position = 0; position < pool->pixels; position++, y += channels) {
        const int8_t *pixel;
        Window window;
        find_window(pool, position, &window);
        fill(y, -128, channels);
        FOR_EACH_PIXEL(pixel, x, pool, window) {
            int8_t *largest = y;
            do *largest = (int8_t)max32(*largest, *pixel++);
            while (++largest != y + channels);
        }
    }
}


/* A value's weight, and the requantization of the weighted sum. */
typedef struct {
    int32_t weight;
    Requant requant;
} Gain;


/* The weight is divided by the window's volume. `sums` has room for a pixel. */
KERNEL void average_pool(const Pool *pool, const Gain *gain, const int8_t *x, void *y, int32_t zero_point,
                         volatile int32_t *sums) {
    const int32_t channels = pool->channels;
    for (int32_t position = 0; position < pool->pixels; position++) {
        const int8_t *pixel;
        int32_t count = 0;
        Window window;
        find_window(pool, position, &window);
        for (int32_t channel = 0; channel < channels; channel++) sums[channel] = 0;
        FOR_EACH_PIXEL(pixel, x, pool, window) {
            volatile int32_t *sum = sums;
            do *sum += *pixel++;
            while (++sum != sums + channels);
            count++;
        }
        const int32_t weight = (gain->weight + window.volume / 2) / window.volume;
        for (int32_t channel = 0; channel < channels; channel++) {
            const int32_t sum = (sums[channel] - count * zero_point) * weight + gain->requant.bias;
            store_output(y, position * channels + channel, requantize(sum, gain->requant.multiplier), pool->is_int16);
        }
    }
}


/* Only the last `rank` axes count. */
typedef struct {
    int32_t channels, pixels, rank, bits, sizes[3], outputs[3];
} Interpolation;


/* Linear interpolation. `positions` has, axis after axis from the last, where each output lies among the inputs, with
   `bits` fraction bits. */
KERNEL void interpolate(const Interpolation *size, const int32_t *positions, const Requant *requant, const int8_t *x,
                        int8_t *y, volatile int32_t *sums) {
    const int32_t channels = size->channels, one = (int32_t)1 << size->bits;
    for (int32_t position = 0; position < size->pixels; position++) {
        for (int32_t channel = 0; channel < channels; channel++) sums[channel] = requant->bias;
        for (int32_t corner = 0; corner < 1 << size->rank; corner++) {
            const int32_t *along = positions;
            int32_t rest = position, offset = 0, step = channels, weight = 1;
            for (int32_t n = 0; n < size->rank; n++) {
                const int32_t source = along[rest % size->outputs[2 - n]], fraction = source & (one - 1);
                const int32_t is_far = corner >> n & 1;
                weight *= is_far ? fraction : one - fraction;
                offset += ((source >> size->bits) + is_far) * step;
                step *= size->sizes[2 - n];
                rest /= size->outputs[2 - n];
                along += size->outputs[2 - n];
            }
            if (weight == 0) continue;
            for (int32_t channel = 0; channel < channels; channel++) sums[channel] += weight * x[offset + channel];
        }
        for (int32_t channel = 0; channel < channels; channel++) {
            *y++ = (int8_t)saturate_int8(requantize(sums[channel], requant->multiplier));
        }
    }
}
