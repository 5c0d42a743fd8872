#include "cli/support/output.h"

#include <math.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "cli/support/status_line.h"

enum { LINE_CAPACITY = 16384, JSON_DIGITS = 9, MINUTE = 60, HOUR = 3600 };

/* The length of the UTF-8 character at `text`; 0 if it is invalid. */
static int decode_character(const char *text, uint32_t *character) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    *character = bytes[0];
    if (bytes[0] < 0x80)
        return 1;
    if (bytes[0] < 0xc0 || bytes[0] > 0xf4)
        return 0;
    const int length = bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    *character &= 0x7fU >> length;
    for (int i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        *character = *character << 6 | (bytes[i] & 0x3fU);
    }
    const bool surrogate = *character >= 0xd800 && *character <= 0xdfff;
    return *character < smallest[length] || *character > 0x10ffff || surrogate ? 0 : length;
}

/* Controls, and the marks that reverse the direction of what follows. */
static bool steers_terminal(uint32_t character) {
    return character < 0x20 || (character >= 0x7f && character < 0xa0) ||
           (character >= 0x202a && character <= 0x202e) ||
           (character >= 0x2066 && character <= 0x2069);
}

void cli_put_escaped(FILE *stream, const char *text) {
    const char *plain = text;
    while (*text) {
        uint32_t character;
        const int length = decode_character(text, &character);
        if (length && !steers_terminal(character)) {
            text += length;
            continue;
        }
        fprintf(stream, "%.*s\\x%02x", (int)(text - plain), plain, (unsigned char)*text);
        plain = ++text;
    }
    fputs(plain, stream);
}

static void put_line(FILE *stream, const char *prefix, const char *format, va_list values) {
    char line[LINE_CAPACITY];
    vsnprintf(line, sizeof line, format, values);
    cli_progress_erase();
    if (stream != stdout)
        fflush(stdout);
    fputs(prefix, stream);
    cli_put_escaped(stream, line);
    fputc('\n', stream);
}

#define PUT_FORMATTED_LINE(stream, prefix, format)                                                 \
    do {                                                                                           \
        va_list values;                                                                            \
        va_start(values, format);                                                                  \
        put_line(stream, prefix, format, values);                                                  \
        va_end(values);                                                                            \
    } while (0)

void cli_line(FILE *stream, const char *format, ...) {
    PUT_FORMATTED_LINE(stream, "", format);
}

int cli_fail(const char *format, ...) {
    PUT_FORMATTED_LINE(stderr, "kbit: error: ", format);
    return EXIT_FAILURE;
}

int cli_fail_from_library(void) {
    return cli_fail("%s", kbit_last_error());
}

void cli_warn(const char *format, ...) {
    PUT_FORMATTED_LINE(stderr, "kbit: warning: ", format);
}

json_t *cli_json_text(const char *text) {
    static const char replacement[] = {'\xef', '\xbf', '\xbd'};
    if (!text)
        return json_null();
    char *valid = malloc(strlen(text) * sizeof replacement + 1);
    if (!valid)
        return NULL;
    size_t used = 0;
    while (*text) {
        uint32_t character;
        const size_t length = (size_t)decode_character(text, &character);
        memcpy(valid + used, length ? text : replacement, length ? length : sizeof replacement);
        used += length ? length : sizeof replacement;
        text += length ? length : 1;
    }
    json_t *string = json_stringn(valid, used);
    free(valid);
    return string;
}

json_t *cli_json_number(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

int cli_print_json(json_t *document) {
    cli_progress_erase();
    const size_t flags = JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(JSON_DIGITS);
    const bool written = document && json_dumpf(document, stdout, flags) == 0;
    json_decref(document);
    if (!written || putchar('\n') == EOF)
        return cli_fail("cannot write the JSON result");
    return EXIT_SUCCESS;
}

/* Three digits, in the first of `units` (each 1000 times the last) that needs no more. */
static cli_quantity scaled(double value, const char *const *units) {
    int unit = 0;
    for (; value >= 999.5 && units[unit + 1]; unit++)
        value /= 1000;
    const int decimals = unit == 0 || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
    cli_quantity quantity;
    snprintf(quantity.text, sizeof quantity.text, "%.*f %s", decimals, value, units[unit]);
    return quantity;
}

cli_quantity cli_size(double bytes) {
    return scaled(bytes, (const char *const[]){"B", "kB", "MB", "GB", "TB", "PB", NULL});
}

cli_quantity cli_duration(double seconds) {
    if (!(seconds >= MINUTE))
        return scaled(seconds * 1e9, (const char *const[]){"ns", "us", "ms", "s", NULL});
    cli_quantity quantity;
    if (seconds < HOUR)
        snprintf(quantity.text, sizeof quantity.text, "%.0f min %02.0f s", floor(seconds / MINUTE),
                 floor(fmod(seconds, MINUTE)));
    else
        snprintf(quantity.text, sizeof quantity.text, "%.0f h %02.0f min", floor(seconds / HOUR),
                 floor(fmod(seconds, HOUR) / MINUTE));
    return quantity;
}
