#include "check/codebooks.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "check/numbers.h"

static const float fp4_steps[] = {0.00260417F, 0.0859375F, 0.20833333F, 0.29166667F,
                                  0.4166667F,  0.583333F,  0.8333333F};

static float custom_value(book_id id, int i) {
    enum { DENSE_FIRST = 160, DENSE_COUNT = 32, SHUFFLE = 37 };
    const float linear = (float)(2 * i - 255) / 255.0F;
    switch (id) {
    case BOOK_SHUFFLED4:
        return (float)(i * SHUFFLE % BOOK4_SIZE - 7) / 8.3F;
    case BOOK_SHUFFLED8:
        return (float)(i * SHUFFLE % BOOK8_SIZE - 127) / 128.3F;
    case BOOK_DENSE:
        if (i >= DENSE_FIRST && i < DENSE_FIRST + DENSE_COUNT)
            return 0.375F + (float)(i - DENSE_FIRST) * 3.0F * 0x1p-25F;
        return linear;
    case BOOK_REPEATS:
        return (roundf(linear * 40.0F) + 0.0F) / 40.0F;
    default:
        return linear;
    }
}

const book *book_get(book_id id) {
    static book books[BOOK_COUNT] = {[BOOK_NF4].standard = KBIT_CODEBOOK_NF4,
                                     [BOOK_FP4].standard = KBIT_CODEBOOK_FP4,
                                     [BOOK_SIGNED].standard = KBIT_CODEBOOK_DYNAMIC_SIGNED,
                                     [BOOK_UNSIGNED].standard = KBIT_CODEBOOK_DYNAMIC_UNSIGNED};
    book *b = &books[id];
    if (b->size)
        return b;
    b->size = id < BOOK_SIGNED ? BOOK4_SIZE : BOOK8_SIZE;
    const float *standard = b->standard ? kbit_codebook_values(b->standard, NULL) : NULL;
    for (int i = 0; i < b->size; i++)
        b->values[i] = standard ? standard[i] : custom_value(id, i);
    return b;
}

const char *book_name(book_id id) {
    static const char *const names[BOOK_COUNT] = {"nf4",    "fp4",      "shuffled16",
                                                  "signed", "unsigned", "linear",
                                                  "dense",  "repeats",  "shuffled256"};
    return names[id];
}

static float midpoint_after(const book *b, int code) {
    return (b->values[code] + b->values[code + 1]) * 0.5F;
}

float book_boundary(book_id id, int choice) {
    const book *b = book_get(id);
    if (id == BOOK_FP4)
        return fp4_steps[choice / 2 % COUNT_OF(fp4_steps)] * (choice % 2 ? -1.0F : 1.0F);
    return midpoint_after(b, choice % (b->size - 1));
}

static int encode_fp4(float value) {
    static const int codes[] = {0, 1, 6, 7, 4, 5, 2, 3};
    int rank = 0;
    for (int i = 0; i < COUNT_OF(fp4_steps); i++)
        rank += fabsf(value) > fp4_steps[i];
    return codes[rank] + (value < 0.0F ? 8 : 0);
}

int book_encode(book_id id, float value) {
    if (id == BOOK_FP4)
        return encode_fp4(value);
    const book *b = book_get(id);
    int below = 0;
    for (int step = b->size / 2; step; step /= 2)
        below += midpoint_after(b, below + step - 1) < value ? step : 0;
    /* On a midpoint, an odd 8-bit code gives way to the even one above it. Repeated values make
     * several midpoints equal, and each counts. */
    int code = below;
    for (int i = below; b->size == BOOK8_SIZE && i + 1 < b->size && midpoint_after(b, i) == value;
         i++)
        code += i % 2;
    return code;
}

float block_absmax(const float *values, int64_t count) {
    float largest = 0.0F;
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(values[i]))
            return NAN;
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    }
    return largest;
}

float normalized(float value, float absmax, float range) {
    if (isnan(absmax) || absmax == 0.0F)
        return 0.0F;
    if (absmax < 0x1p-100F) {
        value *= 0x1p64F;
        absmax *= 0x1p64F;
    }
    return value * (range / absmax);
}

void encode_blocks(book_id id, const float *values, int64_t count, int64_t block_size,
                   uint8_t *codes, float *absmax) {
    for (int64_t block = 0; block < blocks_of(count, block_size); block++) {
        const int64_t first = block * block_size;
        const int64_t length = smaller(block_size, count - first);
        absmax[block] = block_absmax(values + first, length);
        for (int64_t i = first; i < first + length; i++)
            codes[i] = (uint8_t)book_encode(id, normalized(values[i], absmax[block], 1.0F));
    }
}
