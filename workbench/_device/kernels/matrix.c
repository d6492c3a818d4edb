/* The size of a layer's weight matrix, and whether the layer writes int16. */
typedef struct {
    int32_t rows, columns, is_int16;
} Matrix;


/* A live weight, `gap` columns after the one before it in its row. A longer gap takes fillers of weight 0. */
typedef struct {
    uint8_t gap;
    int8_t weight;
} SparseEntry;


/* Each row of a sparse layer begins with the number of its entries. */
#define ROW(count) {(count) % 256, (count) / 256}


INLINE int32_t row_length(const SparseEntry *row) { return row->gap + 256 * row->weight; }


/* A matrix times a vector, with dense or sparse weights. */
typedef void MatVec(const Matrix *matrix, const void *weights, const Requant *requant, const int8_t *x, void *y);


KERNEL void matvec_sparse(const Matrix *matrix, const void *weights, const Requant *requant, const int8_t *x, void *y) {
    const SparseEntry *entry = (const SparseEntry *)weights;
    for (int32_t row = 0; row < matrix->rows; row++, requant++) {
        const int32_t count = row_length(entry++);
        const int8_t *input = x;
        int32_t sum = requant->bias;
        for (int32_t blocks = count >> 2; blocks; blocks--, entry += 4) {
#ifdef __clang__
            __asm__("" : "+r"(entry)); /* Or Clang works the address out from a counter, and runs out of registers. */
#endif
            sum += entry[0].weight * *(input += entry[0].gap);
            sum += entry[1].weight * *(input += entry[1].gap);
            sum += entry[2].weight * *(input += entry[2].gap);
            sum += entry[3].weight * *(input += entry[3].gap);
        }
        for (int32_t remaining = count & 3; remaining; remaining--, entry++) {
            sum += entry->weight * *(input += entry->gap);
        }
        store_output(y, row, requantize(sum, requant->multiplier), matrix->is_int16);
    }
}


/* Words that have to be put together from bytes would gain nothing. */
#if HAS_DSP && defined(__ARM_FEATURE_UNALIGNED)
#define HAS_WORD_LOADS 1
#endif


#ifdef HAS_WORD_LOADS
/* Four bytes at any address. */
typedef struct __attribute__((packed, may_alias)) {
    int32_t word;
} UnalignedWord;

/* Two of a word's bytes as two int16, for SMLAD, which multiplies and adds both halves at once. */
INLINE int32_t even_bytes(int32_t word) {
    __asm__("sxtb16 %0, %1" : "=r"(word) : "r"(word));
    return word;
}

INLINE int32_t odd_bytes(int32_t word) {
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(word) : "r"(word));
    return word;
}

INLINE int32_t dot4(int32_t sum, int32_t weights, int32_t even, int32_t odd) {
    __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(even_bytes(weights)), "r"(even));
    __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(odd_bytes(weights)), "r"(odd));
    return sum;
}

INLINE void dot4_two_rows(int32_t *sum0, int32_t *sum1, const int8_t *w0, const int8_t *w1, const int8_t *x) {
    const int32_t word = ((const UnalignedWord *)x)->word, even = even_bytes(word), odd = odd_bytes(word);
    *sum0 = dot4(*sum0, ((const UnalignedWord *)w0)->word, even, odd);
    *sum1 = dot4(*sum1, ((const UnalignedWord *)w1)->word, even, odd);
}
#endif


/* Two rows at a time share each load of x. A last odd row is worked out twice. */
KERNEL void matvec_dense(const Matrix *matrix, const void *weights, const Requant *requant, const int8_t *x, void *y) {
    for (int32_t row = 0; row < matrix->rows; row += 2) {
        const int32_t next = min32(row + 1, matrix->rows - 1);
        const int8_t *w0 = (const int8_t *)weights + row * matrix->columns;
        const int8_t *w1 = (const int8_t *)weights + next * matrix->columns;
        const int8_t *input = x;
        int32_t sum0 = requant[row].bias, sum1 = requant[next].bias;
#ifdef HAS_WORD_LOADS
        for (const int8_t *end = x + (matrix->columns & ~7); input != end; input += 8, w0 += 8, w1 += 8) {
            dot4_two_rows(&sum0, &sum1, w0, w1, input);
            dot4_two_rows(&sum0, &sum1, w0 + 4, w1 + 4, input + 4);
        }
#endif
        for (const int8_t *end = x + matrix->columns; input != end; input++) {
            sum0 += *w0++ * *input;
            sum1 += *w1++ * *input;
        }
        store_output(y, row, requantize(sum0, requant[row].multiplier), matrix->is_int16);
        store_output(y, next, requantize(sum1, requant[next].multiplier), matrix->is_int16);
    }
}


/* For short rows this is as quick as taking two at a time, in a third of the code. */
static SMALL void matvec_dense_small(const Matrix *matrix, const void *weights, const Requant *requant, const int8_t *x,
                                     void *y) {
    const int8_t *weight = (const int8_t *)weights;
    int32_t row = 0;
    do {
        const int8_t *input = x;
        int32_t sum = requant->bias, remaining = matrix->columns;
#ifdef HAS_WORD_LOADS
        /* Four weights at a time, and then the rest. Compilers make these loops either slower or larger. */
        int32_t a, b, c, d;
        __asm__("   b 2f\n"
                "1: ldr %[a], [%[input]], #4\n"
                "   ldr %[b], [%[weight]], #4\n"
                "   sxtb16 %[c], %[a]\n"
                "   sxtb16 %[d], %[b]\n"
                "   smlad %[sum], %[c], %[d], %[sum]\n"
                "   sxtb16 %[c], %[a], ror #8\n"
                "   sxtb16 %[d], %[b], ror #8\n"
                "   smlad %[sum], %[c], %[d], %[sum]\n"
                "2: subs %[remaining], #4\n"
                "   bpl 1b\n"
                "   adds %[remaining], #4\n"
                "   beq 4f\n"
                "3: ldrsb %[a], [%[input]], #1\n"
                "   ldrsb %[b], [%[weight]], #1\n"
                "   smlabb %[sum], %[a], %[b], %[sum]\n"
                "   subs %[remaining], #1\n"
                "   bne 3b\n"
                "4:"
                : [sum] "+r"(sum), [input] "+r"(input), [weight] "+r"(weight), [remaining] "+r"(remaining),
                  [a] "=r"(a), [b] "=r"(b), [c] "=r"(c), [d] "=r"(d)
                :
                : "cc", "memory");
#else
        do sum += *weight++ * *input++;
        while (--remaining);
#endif
        store_output(y, row, requantize(sum, requant++->multiplier), matrix->is_int16);
    } while (++row != matrix->rows);
}
