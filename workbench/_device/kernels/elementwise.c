/* Any activation, as a table of its outputs for the inputs -128 to 127. */
KERNEL void lookup_int8(const int8_t *table, const int8_t *x, int8_t *y, int32_t count) {
    const int8_t *end = x + count;
    do *y++ = table[*x++ + 128];
    while (x != end);
}


KERNEL void lookup_int16(const int16_t *table, const int8_t *x, int16_t *y, int32_t count) {
    const int8_t *end = x + count;
    do *y++ = table[*x++ + 128];
    while (x != end);
}


/* The sum of e^(x - top) over a pixel's channels, where `top` is the largest.
   `exp_table` has 2^15 e^-d for each distance d, in steps of x. */
INLINE uint32_t sum_exponentials(const uint16_t *exp_table, const int8_t *x, int32_t channels, int32_t *top) {
    uint32_t total = 0;
    *top = -128;
    for (int32_t n = 0; n < channels; n++) *top = max32(*top, x[n]);
    for (int32_t n = 0; n < channels; n++) total += exp_table[*top - x[n]];
    return total;
}


KERNEL void softmax(const uint16_t *exp_table, const int8_t *x, int16_t *y, int32_t channels, int32_t pixels) {
    do {
        int32_t top;
        const uint32_t total = sum_exponentials(exp_table, x, channels, &top);
        for (int32_t n = 0; n < channels; n++) *y++ = (int16_t)((exp_table[top - *x++] * 32767u + total / 2) / total);
    } while (--pixels);
}


/* `step` is the scale of x, in the units of a binary logarithm with 16 fraction bits. */
KERNEL void log_softmax(const uint16_t *exp_table, const int8_t *x, int16_t *y, int32_t channels, int32_t pixels,
                        int32_t step, int32_t multiplier) {
    do {
        int32_t top, logarithm = 0;
        uint32_t total = sum_exponentials(exp_table, x, channels, &top);
        for (; total >> 16; total >>= 1) logarithm++;
        for (int32_t bit = 0; bit < 12; bit++) {
            total = total * total >> 15;
            logarithm = 2 * logarithm + (int32_t)(total >> 16);
            total >>= total >> 16;
        }
        for (int32_t n = 0; n < channels; n++) {
            *y++ = (int16_t)-min32(requantize((top - *x++) * step + 16 * logarithm, multiplier), 32768);
        }
    } while (--pixels);
}


KERNEL void scale_channels(const Gain *gains, const int8_t *x, int8_t *y, int32_t channels, int32_t pixels) {
    do {
        const Gain *gain = gains;
        do *y++ = (int8_t)saturate_int8(requantize(*x++ * gain->weight + gain->requant.bias, gain->requant.multiplier));
        while (++gain != gains + channels);
    } while (--pixels);
}


/* A channel's weights for negative and for positive inputs. */
typedef struct {
    int32_t negative, positive;
    Requant requant;
} Slopes;


KERNEL void prelu(const Slopes *slopes, const int8_t *x, int8_t *y, int32_t channels, int32_t pixels,
                  int32_t zero_point) {
    do {
        const Slopes *slope = slopes;
        do {
            const int32_t value = *x++ - zero_point;
            const int32_t sum = min32(value, 0) * slope->negative + max32(value, 0) * slope->positive;
            *y++ = (int8_t)saturate_int8(requantize(sum + slope->requant.bias, slope->requant.multiplier));
        } while (++slope != slopes + channels);
    } while (--pixels);
}


/* One input of a concatenation, into its channels of each output pixel. */
KERNEL void concat(const Gain *gain, const int8_t *x, int8_t *y, int32_t channels, int32_t pixels, int32_t stride) {
    const int32_t weight = gain->weight, bias = gain->requant.bias, multiplier = gain->requant.multiplier;
    for (int32_t pixel = 0; pixel < pixels; pixel++) {
        int8_t *to = y + pixel * stride;
        const int8_t *end = x + channels;
        do *to++ = (int8_t)saturate_int8(requantize(*x++ * weight + bias, multiplier));
        while (x != end);
    }
}


/* An axis of the output, and how far each of two inputs moves along it: not at all, if it is repeated there. */
typedef struct {
    int32_t count, first, second;
} BroadcastAxis;


/* A sum or a product of two inputs. Its axes are listed from the innermost, which is one line. */
typedef struct {
    int32_t lines, rank, first, second; /* the inputs' weights in a sum, or their zero points in a product */
    Requant requant;
} Binary;


INLINE void find_line(const Binary *op, const BroadcastAxis *axes, int32_t line, const int8_t **a, const int8_t **b) {
    for (const BroadcastAxis *axis = axes + 1; axis != axes + op->rank; line /= axis++->count) {
        *a += line % axis->count * axis->first;
        *b += line % axis->count * axis->second;
    }
}


KERNEL void add(const Binary *op, const BroadcastAxis *axes, const int8_t *first, const int8_t *second, int8_t *y) {
    const int32_t a_weight = op->first, b_weight = op->second;
    const int32_t bias = op->requant.bias, multiplier = op->requant.multiplier;
    const int32_t lines = op->lines, count = axes->count, a_step = axes->first, b_step = axes->second;
    for (int32_t line = 0; line < lines; line++) {
        const int8_t *a = first, *b = second, *end = y + count;
        find_line(op, axes, line, &a, &b);
        for (; y != end; a += a_step, b += b_step) {
            *y++ = (int8_t)saturate_int8(requantize(*a * a_weight + (*b * b_weight + bias), multiplier));
        }
    }
}


KERNEL void multiply(const Binary *op, const BroadcastAxis *axes, const int8_t *first, const int8_t *second, int8_t *y,
                     int32_t weight) {
    const int32_t a_zero = op->first, b_zero = op->second;
    const int32_t bias = op->requant.bias, multiplier = op->requant.multiplier;
    const int32_t lines = op->lines, count = axes->count, a_step = axes->first, b_step = axes->second;
    for (int32_t line = 0; line < lines; line++) {
        const int8_t *a = first, *b = second, *end = y + count;
        find_line(op, axes, line, &a, &b);
        for (; y != end; a += a_step, b += b_step) {
            const int32_t product = (*a - a_zero) * (*b - b_zero);
            *y++ = (int8_t)saturate_int8(requantize(product * weight + bias, multiplier));
        }
    }
}


/* In a list of offsets: the values here are zeros. */
#define ZEROS INT32_MIN


/* Nested loops write the output in order, `run` values at a time, from where their offsets add up to. `offsets` has
   each loop's length and then its offsets, from the innermost loop. */
typedef struct {
    int32_t lines, loops, run;
} Gather;


KERNEL void rearrange(const Gather *gather, const int32_t *offsets, const int8_t *x, int8_t *y, int32_t zero_point) {
    const int32_t run = gather->run, *inner_end = offsets + 1 + offsets[0];
    for (int32_t line = 0; line < gather->lines; line++) {
        const int32_t *list = inner_end;
        int32_t start = 0, is_zero = 0;
        for (int32_t loop = 1, rest = line; loop < gather->loops; loop++, rest /= list[0], list += 1 + list[0]) {
            const int32_t offset = list[1 + rest % list[0]];
            is_zero |= offset == ZEROS;
            start += offset == ZEROS ? 0 : offset;
        }
        for (const int32_t *offset = offsets + 1; offset != inner_end; offset++, y += run) {
            if (is_zero || *offset == ZEROS) fill(y, zero_point, run);
            else copy(y, x + (start + *offset), run);
        }
    }
}
