/* Compares a downloaded image with what its case expects. */
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>

#include "check/case.h"

enum { PROBLEM_SIZE = CHECK_LINE_SIZE / 2 };

KBIT_PRINTF(3) static bool complain(char *problem, const buffer *b, const char *format, ...) {
    const int used = b->item < 0
                         ? snprintf(problem, PROBLEM_SIZE, "%s", b->name)
                         : snprintf(problem, PROBLEM_SIZE, "tensors[%d].%s", b->item, b->name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem + used, (size_t)(PROBLEM_SIZE - used), format, arguments);
    va_end(arguments);
    return false;
}

static bool complain_of_value(char *problem, const buffer *b, int64_t row, int64_t column,
                              double got, expectation want) {
    char place[64];
    char slack[32] = "";
    if (b->rows == 1)
        snprintf(place, sizeof place, "[%" PRId64 "]", column);
    else
        snprintf(place, sizeof place, "[%" PRId64 ",%" PRId64 "]", row, column);
    if (want.kind == EXPECT_UNCHANGED)
        return complain(problem, b, "%s got %.9g, want it unchanged", place, got);
    if (want.kind == EXPECT_NEAR)
        snprintf(slack, sizeof slack, " within %.2g", want.slack);
    return complain(problem, b, "%s got %.9g, want %.9g%s", place, got, want.value, slack);
}

static bool untouched(const check_case *c, const buffer *b, const uint8_t *got, size_t from,
                      size_t to, const char *what, char *problem) {
    if (memcmp(got + from, c->image + from, to - from) == 0)
        return true;
    while (got[from] == c->image[from])
        from++;
    return complain(problem, b, ": %s overwritten at byte %" PRId64 " of %zu with 0x%02x", what,
                    (int64_t)from - (int64_t)b->offset, b->bytes, got[from]);
}

static bool same_value(double got, double want) {
    return isnan(want) ? isnan(got) : got == want && !signbit(got) == !signbit(want);
}

static bool meets(expectation want, double got, const uint8_t *bytes, const uint8_t *initial,
                  size_t size) {
    switch (want.kind) {
    case EXPECT_UNCHANGED:
        return memcmp(bytes, initial, size) == 0;
    case EXPECT_EXACT:
        return same_value(got, want.value);
    case EXPECT_NEAR:
        return isfinite(want.value) ? fabs(got - want.value) <= want.slack : !isfinite(got);
    default:
        return true;
    }
}

static bool verify_output(const check_case *c, const buffer *b, const uint8_t *got, char *problem) {
    double error_squares = 0.0;
    double want_squares = 0.0;
    for (int64_t row = 0; b->bytes && row < b->rows; row++) {
        for (int64_t column = 0; column < b->columns; column++) {
            const size_t at = b->offset + buffer_position(b, row, column);
            const expectation want = b->expected[row * b->columns + column];
            const double value = element_load(b->type, got + at);
            if (!meets(want, value, got + at, c->image + at, b->element_bytes))
                return complain_of_value(problem, b, row, column, value, want);
            if (want.kind == EXPECT_NEAR && isfinite(want.value)) {
                error_squares += (value - want.value) * (value - want.value);
                want_squares += want.value * want.value;
            }
        }
        if (row + 1 < b->rows &&
            !untouched(c, b, got, b->offset + buffer_position(b, row, b->columns),
                       b->offset + buffer_position(b, row + 1, 0), "gap", problem))
            return false;
    }
    if (b->norm_tolerance > 0.0 && sqrt(error_squares) > b->norm_tolerance * sqrt(want_squares))
        return complain(problem, b, ": relative error %.3g, want at most %.3g",
                        sqrt(error_squares / want_squares), b->norm_tolerance);
    return true;
}

bool case_verify(const check_case *c, const uint8_t *got, char *problem) {
    for (int i = 0; i < c->buffer_count; i++) {
        const buffer *b = &c->buffers[i];
        const size_t data_end = b->offset + b->bytes;
        if (!untouched(c, b, got, b->start, b->offset, "guard", problem) ||
            !untouched(c, b, got, data_end, b->end, "guard", problem))
            return false;
        if (b->is_output ? !verify_output(c, b, got, problem)
                         : !untouched(c, b, got, b->offset, data_end, "input", problem))
            return false;
    }
    return true;
}

static bool same_output(const buffer *b, const uint8_t *got, const uint8_t *want, char *problem) {
    if (memcmp(got + b->offset, want + b->offset, b->bytes) == 0)
        return true;
    for (int64_t row = 0; row < b->rows; row++) {
        for (int64_t column = 0; column < b->columns; column++) {
            const size_t at = b->offset + buffer_position(b, row, column);
            const expectation other = {element_load(b->type, want + at), 0.0, EXPECT_EXACT};
            const double value = element_load(b->type, got + at);
            if (!same_value(value, other.value))
                return complain_of_value(problem, b, row, column, value, other);
        }
    }
    return true;
}

bool case_same_outputs(const check_case *c, const uint8_t *got, const uint8_t *want,
                       char *problem) {
    for (int i = 0; i < c->buffer_count; i++)
        if (c->buffers[i].is_output && !same_output(&c->buffers[i], got, want, problem))
            return false;
    return true;
}
