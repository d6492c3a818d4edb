/* Any activation, as its answers to the inputs -128 to 127. */
KERNEL void look_up(const int8_t *table, const int8_t *x, int8_t *y, int32_t count) {
    const int8_t *end = x + count;
    do *y++ = table[*x++ + 128];
    while (x != end);
}


KERNEL void look_up_wide(const int16_t *table, const int8_t *x, int16_t *y, int32_t count) {
    const int8_t *end = x + count;
    do *y++ = table[*x++ + 128];
    while (x != end);
}


/* The sum of e^(x - top) over a pixel's channels, where `top` is the largest. `powers` has 2^15 e^-n for n steps. */
INLINE uint32_t sum_of_powers(const uint16_t *powers, const int8_t *x, int32_t channels, int32_t *top) {
    uint32_t total = 0;
    *top = -128;
    for (int32_t n = 0; n < channels; n++) *top = larger(*top, x[n]);
    for (int32_t n = 0; n < channels; n++) total += powers[*top - x[n]];
    return total;
}


KERNEL void softmax(const uint16_t *powers, const int8_t *x, int16_t *y, int32_t channels, int32_t pixels) {
    do {
        int32_t top;
        const uint32_t total = sum_of_powers(powers, x, channels, &top);
        for (int32_t n = 0; n < channels; n++) *y++ = (int16_t)((powers[top - *x++] * 32767u + total / 2) / total);
    } while (--pixels);
}


/* `step` is that of x, in the units of a binary logarithm with 16 binary places. */
KERNEL void log_softmax(const uint16_t *powers, const int8_t *x, int16_t *y, int32_t channels, int32_t pixels,
                        int32_t step, int32_t multiplier) {
    do {
        int32_t top, logarithm = 0;
        uint32_t total = sum_of_powers(powers, x, channels, &top);
        for (; total >> 16; total >>= 1) logarithm++;
        for (int32_t places = 0; places < 12; places++) {
            total = total * total >> 15;
            logarithm = 2 * logarithm + (int32_t)(total >> 16);
            total >>= total >> 16;
        }
        for (int32_t n = 0; n < channels; n++) {
            *y++ = (int16_t)-smaller(rescaled((top - *x++) * step + 16 * logarithm, multiplier), 32768);
        }
    } while (--pixels);
}


KERNEL void scale_channels(const Gain *gains, const int8_t *x, int8_t *y, int32_t channels, int32_t pixels) {
    do {
        const Gain *gain = gains;
        do *y++ = (int8_t)to_int8(rescaled(*x++ * gain->weight + gain->by.bias, gain->by.multiplier));
        while (++gain != gains + channels);
    } while (--pixels);
}


typedef struct {
    int32_t below, above;
    Rescale by;
} Slopes;


KERNEL void leak(const Slopes *slopes, const int8_t *x, int8_t *y, int32_t channels, int32_t pixels, int32_t zero) {
    do {
        const Slopes *own = slopes;
        do {
            const int32_t value = *x++ - zero, sum = smaller(value, 0) * own->below + larger(value, 0) * own->above;
            *y++ = (int8_t)to_int8(rescaled(sum + own->by.bias, own->by.multiplier));
        } while (++own != slopes + channels);
    } while (--pixels);
}


/* One input of a concatenation, into its channels of each output pixel. */
KERNEL void join(const Gain *gain, const int8_t *x, int8_t *y, int32_t channels, int32_t pixels, int32_t stride) {
    const int32_t weight = gain->weight, bias = gain->by.bias, multiplier = gain->by.multiplier;
    for (int32_t pixel = 0; pixel < pixels; pixel++) {
        int8_t *to = y + pixel * stride;
        const int8_t *end = x + channels;
        do *to++ = (int8_t)to_int8(rescaled(*x++ * weight + bias, multiplier));
        while (x != end);
    }
}


/* An axis of the output, and how far each of two inputs moves along it: not at all, if it is repeated there. */
typedef struct {
    int32_t count, first, second;
} Span;


/* `spans` lists the axes from the innermost, which is one line. */
typedef struct {
    int32_t lines, axes, first, second; /* the inputs' weights in a sum, or their zero points in a product */
    Rescale by;
} Merge;


INLINE void find_line(const Merge *merge, const Span *spans, int32_t line, const int8_t **a, const int8_t **b) {
    for (const Span *span = spans + 1; span != spans + merge->axes; line /= span++->count) {
        *a += line % span->count * span->first;
        *b += line % span->count * span->second;
    }
}


KERNEL void add(const Merge *merge, const Span *spans, const int8_t *first, const int8_t *second, int8_t *y) {
    const int32_t of_a = merge->first, of_b = merge->second, bias = merge->by.bias, multiplier = merge->by.multiplier;
    const int32_t lines = merge->lines, count = spans->count, a_step = spans->first, b_step = spans->second;
    for (int32_t line = 0; line < lines; line++) {
        const int8_t *a = first, *b = second, *end = y + count;
        find_line(merge, spans, line, &a, &b);
        for (; y != end; a += a_step, b += b_step) {
            *y++ = (int8_t)to_int8(rescaled(*a * of_a + (*b * of_b + bias), multiplier));
        }
    }
}


KERNEL void multiply(const Merge *merge, const Span *spans, const int8_t *first, const int8_t *second, int8_t *y,
                     int32_t weight) {
    const int32_t of_a = merge->first, of_b = merge->second, bias = merge->by.bias, multiplier = merge->by.multiplier;
    const int32_t lines = merge->lines, count = spans->count, a_step = spans->first, b_step = spans->second;
    for (int32_t line = 0; line < lines; line++) {
        const int8_t *a = first, *b = second, *end = y + count;
        find_line(merge, spans, line, &a, &b);
        for (; y != end; a += a_step, b += b_step) {
            const int32_t product = (*a - of_a) * (*b - of_b);
            *y++ = (int8_t)to_int8(rescaled(product * weight + bias, multiplier));
        }
    }
}


/* In a list of offsets: the values here are zeros. */
#define ZEROS INT32_MIN


/* Nested loops write the output in order, `run` values at a time, from where their offsets add up to. `lists` has
   each loop's length and then its offsets, from the innermost loop. */
typedef struct {
    int32_t lines, loops, run;
} Move;


KERNEL void rearrange(const Move *move, const int32_t *lists, const int8_t *x, int8_t *y, int32_t zero) {
    const int32_t run = move->run, *inner_end = lists + 1 + lists[0];
    for (int32_t line = 0; line < move->lines; line++) {
        const int32_t *list = inner_end;
        int32_t start = 0, is_zero = 0;
        for (int32_t loop = 1, rest = line; loop < move->loops; loop++, rest /= list[0], list += 1 + list[0]) {
            const int32_t offset = list[1 + rest % list[0]];
            is_zero |= offset == ZEROS;
            start += offset == ZEROS ? 0 : offset;
        }
        for (const int32_t *offset = lists + 1; offset != inner_end; offset++, y += run) {
            if (is_zero || *offset == ZEROS) fill(y, zero, run);
            else copy(y, x + (start + *offset), run);
        }
    }
}
