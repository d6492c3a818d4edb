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
#ifdef __clang__
            __asm__("" : "+r"(entry)); /* Or Clang works the address out from a counter, and runs out of registers. */
#endif
            sum += entry[0].weight * *(at += entry[0].gap);
            sum += entry[1].weight * *(at += entry[1].gap);
            sum += entry[2].weight * *(at += entry[2].gap);
            sum += entry[3].weight * *(at += entry[3].gap);
        }
        for (int32_t left = count & 3; left; left--, entry++) sum += entry->weight * *(at += entry->gap);
        put(y, row, rescaled(sum, by->multiplier), size->wide);
    }
}


/* Words that have to be put together from bytes would gain nothing. */
#if HAS_DSP && defined(__ARM_FEATURE_UNALIGNED)
#define READS_WORDS 1
#endif


#ifdef READS_WORDS
/* Four bytes at any address. */
typedef struct __attribute__((packed, may_alias)) {
    int32_t word;
} Four;

/* Two of a word's bytes as two int16, for SMLAD, which multiplies and adds both halves at once. */
INLINE int32_t even_bytes(int32_t word) {
    __asm__("sxtb16 %0, %1" : "=r"(word) : "r"(word));
    return word;
}

INLINE int32_t odd_bytes(int32_t word) {
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(word) : "r"(word));
    return word;
}

INLINE int32_t plus_products(int32_t sum, int32_t weights, int32_t even, int32_t odd) {
    __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(even_bytes(weights)), "r"(even));
    __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(odd_bytes(weights)), "r"(odd));
    return sum;
}

INLINE void add_to_both(int32_t *upper_sum, int32_t *lower_sum, const int8_t *upper, const int8_t *lower,
                        const int8_t *x) {
    const int32_t word = ((const Four *)x)->word, even = even_bytes(word), odd = odd_bytes(word);
    *upper_sum = plus_products(*upper_sum, ((const Four *)upper)->word, even, odd);
    *lower_sum = plus_products(*lower_sum, ((const Four *)lower)->word, even, odd);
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
#ifdef READS_WORDS
        for (const int8_t *end = x + (size->columns & ~7); at != end; at += 8, upper += 8, lower += 8) {
            add_to_both(&upper_sum, &lower_sum, upper, lower, at);
            add_to_both(&upper_sum, &lower_sum, upper + 4, lower + 4, at + 4);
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


/* For short rows this is as quick as taking two at a time, in a third of the code. */
static SMALL void short_product(const Matrix *size, const void *weights, const Rescale *by, const int8_t *x, void *y) {
    const int8_t *weight = (const int8_t *)weights;
    int32_t row = 0;
    do {
        const int8_t *at = x;
        int32_t sum = by->bias, left = size->columns;
#ifdef READS_WORDS
        /* Four weights at a time, and then the rest. Compilers make these loops either slower or larger. */
        int32_t a, b, c, d;
        __asm__("   b 2f\n"
                "1: ldr %[a], [%[at]], #4\n"
                "   ldr %[b], [%[weight]], #4\n"
                "   sxtb16 %[c], %[a]\n"
                "   sxtb16 %[d], %[b]\n"
                "   smlad %[sum], %[c], %[d], %[sum]\n"
                "   sxtb16 %[c], %[a], ror #8\n"
                "   sxtb16 %[d], %[b], ror #8\n"
                "   smlad %[sum], %[c], %[d], %[sum]\n"
                "2: subs %[left], #4\n"
                "   bpl 1b\n"
                "   adds %[left], #4\n"
                "   beq 4f\n"
                "3: ldrsb %[a], [%[at]], #1\n"
                "   ldrsb %[b], [%[weight]], #1\n"
                "   smlabb %[sum], %[a], %[b], %[sum]\n"
                "   subs %[left], #1\n"
                "   bne 3b\n"
                "4:"
                : [sum] "+r"(sum), [at] "+r"(at), [weight] "+r"(weight), [left] "+r"(left),
                  [a] "=r"(a), [b] "=r"(b), [c] "=r"(c), [d] "=r"(d)
                :
                : "cc", "memory");
#else
        do sum += *weight++ * *at++;
        while (--left);
#endif
        put(y, row, rescaled(sum, by++->multiplier), size->wide);
    } while (++row != size->rows);
}
