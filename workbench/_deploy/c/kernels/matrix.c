typedef struct {
    int32_t rows, columns, wide;
} Matrix;


/* A live weight, `gap` columns after the one before it in its row. A longer gap takes fillers of weight 0. */
typedef struct {
    uint8_t gap;
    int8_t weight;
} Entry;


/* Each row of a sparse layer begins with the number of its entries. */
#define ROW(count) {(count) % 256, (count) / 256}


INLINE int32_t count_of(const Entry *row) { return row->gap + 256 * row->weight; }


/* A matrix times a vector, in either form. */
typedef void Product(const Matrix *size, const void *weights, const Rescale *by, const int8_t *x, void *y);


KERNEL void sparse_product(const Matrix *size, const void *weights, const Rescale *by, const int8_t *x, void *y) {
    const Entry *entry = (const Entry *)weights;
    for (int32_t row = 0; row < size->rows; row++, by++) {
        const int32_t count = count_of(entry++);
        const int8_t *at = x;
        int32_t sum = by->bias;
        for (int32_t fours = count >> 2; fours; fours--, entry += 4) {
            sum += entry[0].weight * *(at += entry[0].gap);
            sum += entry[1].weight * *(at += entry[1].gap);
            sum += entry[2].weight * *(at += entry[2].gap);
            sum += entry[3].weight * *(at += entry[3].gap);
        }
        for (int32_t left = count & 3; left; left--, entry++) sum += entry->weight * *(at += entry->gap);
        put(y, row, rescaled(sum, by->multiplier), size->wide);
    }
}


#if HAS_DSP
/* Four bytes as two words of two int16, for SMLAD, which multiplies and adds both halves at once. */
typedef struct {
    int32_t even, odd;
} Four;

INLINE Four four_at(const int8_t *bytes) {
    Four four;
    int32_t word;
    __builtin_memcpy(&word, bytes, 4);
    __asm__("sxtb16 %0, %1" : "=r"(four.even) : "r"(word));
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(four.odd) : "r"(word));
    return four;
}

INLINE int32_t plus_products(int32_t sum, Four a, Four b) {
    __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(a.even), "r"(b.even));
    __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(a.odd), "r"(b.odd));
    return sum;
}
#endif


/* Two rows at a time share each load of x. A last odd row is worked out twice. */
KERNEL void dense_product(const Matrix *size, const void *weights, const Rescale *by, const int8_t *x, void *y) {
    for (int32_t row = 0; row < size->rows; row += 2) {
        const int32_t next = smaller(row + 1, size->rows - 1);
        const int8_t *upper = (const int8_t *)weights + row * size->columns;
        const int8_t *lower = (const int8_t *)weights + next * size->columns;
        const int8_t *at = x;
        int32_t upper_sum = by[row].bias, lower_sum = by[next].bias;
#if HAS_DSP
        for (const int8_t *end = x + (size->columns & ~7); at != end; at += 8, upper += 8, lower += 8) {
            Four values = four_at(at);
            upper_sum = plus_products(upper_sum, four_at(upper), values);
            lower_sum = plus_products(lower_sum, four_at(lower), values);
            values = four_at(at + 4);
            upper_sum = plus_products(upper_sum, four_at(upper + 4), values);
            lower_sum = plus_products(lower_sum, four_at(lower + 4), values);
        }
#endif
        for (const int8_t *end = x + size->columns; at != end; at++) {
            upper_sum += *upper++ * *at;
            lower_sum += *lower++ * *at;
        }
        put(y, row, rescaled(upper_sum, by[row].multiplier), size->wide);
        put(y, next, rescaled(lower_sum, by[next].multiplier), size->wide);
    }
}
