/* One call of one op, described apart from any device. All its buffers lie in one host image with
 * guard bytes between them, so that a run costs one upload and one download.
 *
 * A builder calls case_begin, declares the buffers, and asks case_wanted. Only then does it fill
 * the inputs, state what it expects, and call case_run, which serves every tier and mode. */
#ifndef KBIT_CHECK_CASE_H
#define KBIT_CHECK_CASE_H

#include "check/check.h"
#include "check/codebooks.h"
#include "check/numbers.h"

enum {
    CASE_IMAGE_BYTES = 80 << 20,
    CASE_SCRATCH_BYTES = 400 << 20,
    CASE_MAX_BUFFERS = 1024,
    CASE_MAX_CODEBOOKS = 2 * KBIT_MOST_PRODUCTS,
    CASE_MAX_ALIASES = 2 * KBIT_MOST_PRODUCTS,
    CASE_MAX_TILED = 8,
    GUARD_BYTES = 256,
    FILL_NAN = 0xff,  /* reads as NaN in each float type */
    FILL_HUGE = 0x7b, /* reads as a huge finite value in each */
};

typedef enum {
    PLACE_ALIGNED, /* on 256 bytes, with no gaps between rows */
    PLACE_PADDED,  /* on 16 bytes, with gaps that keep that alignment */
    PLACE_MIXED,   /* each buffer either aligned or minimal */
    PLACE_MINIMAL, /* aligned only to the element, with odd gaps */
    PLACE_COUNT,
} placement;

typedef enum { EXPECT_UNCHANGED = 0, EXPECT_EXACT, EXPECT_NEAR, EXPECT_ANYTHING } expect_kind;

typedef struct {
    double value;
    double slack;
    expect_kind kind;
} expectation;

typedef struct {
    const char *name;
    int item; /* its tensor's place in a list, or -1 */
    element_type type;
    size_t element_bytes;
    int64_t rows, columns, ld;
    size_t start, offset, bytes, end; /* in the image: guard, data, guard */
    uint8_t *data;
    void *slot; /* the pointer in the arguments that receives its device address */
    bool is_output;
    expectation *expected; /* rows * columns, for outputs */
    double norm_tolerance; /* on |got - want| / |want| over the buffer; 0 is none */
} buffer;

/* How a case grows for CHECK_LARGE. The case is one tile. Each named buffer is cut into `segments`
 * equal parts, each part is repeated in place, and `size` is multiplied to match; every repeat must
 * then come out as the tile would. A tile's size has an odd factor, so a wrapped index shows. */
typedef struct {
    int64_t values; /* in the largest operand of one tile; 0 for an ordinary case */
    int64_t *size;
    struct {
        const char *name;
        int64_t segments;
    } parts[CASE_MAX_TILED];
} tiling;

/* Which targets run a case. The last two are for sizes that only a GPU gets through quickly. */
typedef enum {
    FOR_ALL = 0,
    FOR_NEW_GPU_KERNELS, /* those where it reaches a kernel that no case before it has */
    FOR_TUNED_GPU_TIERS, /* those, and every tier above the portable one */
} audience;

/* A kernel may have separate code for each of these under one name, so that each is looked for
 * anew. A row format is VARIETY_INT4 + type - KBIT_INT4, and VARIETY_TERM is added to any. */
enum { VARIETY_FLAT = 0, VARIETY_INT4, VARIETY_TERM = VARIETY_INT4 + 4 };

/* As `--format` takes them, from type 1 on. */
enum { FORMAT_COUNT = KBIT_INT8 };
extern const char *const format_names[FORMAT_COUNT];

typedef struct check_suite check_suite;

#define CASE_ARGS_MEMBER_(constant, name) kbit_##name##_args name;
typedef union {
    KBIT_OPS(CASE_ARGS_MEMBER_)
} op_args;
#undef CASE_ARGS_MEMBER_

typedef struct {
    check_suite *suite;
    kbit_op op;
    element_type type;
    placement place;
    int threads;           /* 0 is the context's setting */
    bool int8_activations; /* every run has that flag */
    random_stream random;
    char text[CHECK_LINE_SIZE * 3 / 4];
    op_args args;
    kbit_weight4 weights[KBIT_MOST_PRODUCTS];
    int weight_count;
    tiling tiles;
    audience audience;

    int64_t work;     /* values or multiplications, to rank cases by cost */
    int family;       /* cases of one kernel that likely take different paths differ in this */
    int variety;      /* see VARIETY_FLAT */
    bool inexact;     /* several results are right, so a second run must repeat the first */
    bool matches_cpu; /* every backend and tier must give the portable CPU kernel's bits */

    buffer buffers[CASE_MAX_BUFFERS];
    int buffer_count;
    struct {
        const kbit_codebook **slot;
        book_id id;
    } codebooks[CASE_MAX_CODEBOOKS];
    int codebook_count;
    struct {
        void *slot;
        const buffer *whole;
        int64_t column;
    } aliases[CASE_MAX_ALIASES];
    int alias_count;
    bool nan_guards, null_when_empty;
    uint8_t *image;
    size_t image_bytes;
    uint8_t *scratch;
    size_t scratch_bytes;
} check_case;

/* The suite's one case, cleared and seeded. `args.struct_size` is set. */
check_case *case_begin(check_suite *suite, kbit_op op, kbit_dtype dtype, placement place);

/* False if this set leaves the case out. Otherwise it lays out the guards and the poison. */
bool case_wanted(check_case *c);
void case_run(check_case *c);

/* Adds to the parameters that a failure shows. */
void case_describe(check_case *c, const char *format, ...) KBIT_PRINTF(2);

/* A seeded choice in [0, count). */
int case_pick(check_case *c, int count);

/* Zeroed host memory that lasts until the next case. */
void *case_scratch(check_case *c, int64_t count, size_t element_bytes);

/* `ld` receives the leading dimension; NULL means that the operand has none. An output may also
 * be given initial values, and must keep whatever it has no expectation for. */
buffer *case_input(check_case *c, const char *name, void *slot, element_type type, int64_t rows,
                   int64_t columns, int64_t *ld);
buffer *case_output(check_case *c, const char *name, void *slot, element_type type, int64_t rows,
                    int64_t columns, int64_t *ld);

/* The same for a field of an argument struct, which also names the buffer. */
#define INPUT_VECTOR(c, args, field, type, count)                                                  \
    case_input(c, #field, (void *)&(args)->field, type, 1, count, NULL)
#define OUTPUT_VECTOR(c, args, field, type, count)                                                 \
    case_output(c, #field, (void *)&(args)->field, type, 1, count, NULL)
#define INPUT_MATRIX(c, args, field, type, rows, columns)                                          \
    case_input(c, #field, (void *)&(args)->field, type, rows, columns, &(args)->ld_##field)
#define OUTPUT_MATRIX(c, args, field, type, rows, columns)                                         \
    case_output(c, #field, (void *)&(args)->field, type, rows, columns, &(args)->ld_##field)

/* Has `slot` point at that column of a buffer, in its first row. */
void case_alias(check_case *c, void *slot, const buffer *whole, int64_t column);

/* The case's next weight, with only its type set. */
kbit_weight4 *case_weight(check_case *c, kbit_type4 type);

/* Points the arguments that name the buffer at `address`. */
void case_bind(const check_case *c, const buffer *b, const uint8_t *address);

/* Has `slot` set to each device's handle of that codebook. */
void case_use_codebook(check_case *c, const kbit_codebook **slot, book_id id);

/* Writes the guards and the poison. */
void case_lay_out(check_case *c);

static inline size_t buffer_position(const buffer *b, int64_t row, int64_t column) {
    return (size_t)(row * b->ld + column) * b->element_bytes;
}

static inline double buffer_get(const buffer *b, int64_t row, int64_t column) {
    return element_load(b->type, b->data + buffer_position(b, row, column));
}

static inline void buffer_set(buffer *b, int64_t row, int64_t column, double value) {
    element_store(b->type, b->data + buffer_position(b, row, column), value);
}

void fill_normal(check_case *c, buffer *b, double deviation);
void fill_between(check_case *c, buffer *b, double low, double high);
void fill_bytes(check_case *c, buffer *b);

/* The values without gaps, as scratch. */
float *buffer_floats(check_case *c, const buffer *b);

/* The bits of `value` rounded to the buffer's type; any NaN matches a NaN. */
static inline void expect_exact(buffer *b, int64_t row, int64_t column, double value) {
    b->expected[row * b->columns + column] =
        (expectation){element_round(b->type, value), 0.0, EXPECT_EXACT};
}

/* Within `slack` of `value`; anything that is not finite matches a value that is not. */
static inline void expect_near(buffer *b, int64_t row, int64_t column, double value, double slack) {
    b->expected[row * b->columns + column] = (expectation){value, slack, EXPECT_NEAR};
}

/* A value within `error` of `value`, then rounded to the buffer's type. */
static inline void expect_rounded(buffer *b, int64_t row, int64_t column, double value,
                                  double error) {
    const double reach = (value < 0.0 ? -value : value) + error;
    expect_near(b, row, column, value, error + element_spacing(b->type, reach) / 2);
}

/* These return false and say why in `problem`, of CHECK_LINE_SIZE / 2 bytes. */
bool case_verify(const check_case *c, const uint8_t *got, char *problem);
bool case_same_outputs(const check_case *c, const uint8_t *got, const uint8_t *want, char *problem);

/* The builders. Each runs all the cases of one op. */
void cases_codec4(check_suite *suite, kbit_op op);
void cases_codec8(check_suite *suite, kbit_op op);
void cases_product(check_suite *suite, kbit_op op);
void cases_multi(check_suite *suite, kbit_op op);
void cases_gather(check_suite *suite, kbit_op op);
void cases_int8_elementwise(check_suite *suite, kbit_op op);
void cases_optimizer(check_suite *suite, kbit_op op);

/* The same for CHECK_LARGE. */
void large_codec(check_suite *suite, kbit_op op);
void large_product(check_suite *suite, kbit_op op);
void large_multi(check_suite *suite, kbit_op op);
void large_gather(check_suite *suite, kbit_op op);
void large_int8_elementwise(check_suite *suite, kbit_op op);
void large_optimizer(check_suite *suite, kbit_op op);

#endif
