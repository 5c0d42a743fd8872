#include "checkpoint/lora/pattern.h"

#include "checkpoint/json/text_buffer.h"

/* docs/checkpoints.md states these limits. */
enum { MAX_MATCH_STEPS = 1000000, MAX_MATCH_KIB = 8 << 10 };

static kbit_status refuse(const module_pattern *pattern, int error) {
    if (error == PCRE2_ERROR_NOMEMORY || error == PCRE2_ERROR_HEAP_FAILED)
        return OUT_OF_MEMORY();
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(error, reason, sizeof reason);
    return FAIL(KBIT_ERROR_UNSUPPORTED, "%s: cannot read the pattern '%.200s': %s", pattern->label,
                pattern->key, (const char *)reason);
}

kbit_status pattern_compile(module_pattern *pattern, const char *key, const char *label) {
    *pattern = (module_pattern){.key = key, .label = label};
    text_buffer text = {0};
    text_add(&text, "(.*\\.)?(");
    for (const char *at = key; *at; at++) {
        text_add_bytes(&text, at, 1);
        /* Before 10.43, PCRE2 takes Python's {,n} for plain text. */
        text_add(&text, starts_with(at, "{,") && (at == key || at[-1] != '\\') ? "0" : "");
    }
    text_add(&text, ")$");
    int error = PCRE2_ERROR_NOMEMORY;
    PCRE2_SIZE offset;
    if (!text.failed)
        pattern->code =
            pcre2_compile((PCRE2_SPTR)text.bytes, text.size, PCRE2_ANCHORED | PCRE2_UTF | PCRE2_UCP,
                          &error, &offset, NULL);
    free(text.bytes);
    if (!pattern->code)
        return refuse(pattern, error);
    pattern->limits = pcre2_match_context_create(NULL);
    pattern->scratch = pcre2_match_data_create(1, NULL);
    if (!pattern->limits || !pattern->scratch)
        return OUT_OF_MEMORY();
    pcre2_set_match_limit(pattern->limits, MAX_MATCH_STEPS);
    pcre2_set_heap_limit(pattern->limits, MAX_MATCH_KIB);
    return KBIT_OK;
}

kbit_status pattern_match(const module_pattern *pattern, const char *path, bool *matches) {
    const int result = pcre2_match(pattern->code, (PCRE2_SPTR)path, PCRE2_ZERO_TERMINATED, 0, 0,
                                   pattern->scratch, pattern->limits);
    *matches = result >= 0;
    return *matches || result == PCRE2_ERROR_NOMATCH ? KBIT_OK : refuse(pattern, result);
}

void pattern_free(module_pattern *pattern) {
    pcre2_match_data_free(pattern->scratch);
    pcre2_match_context_free(pattern->limits);
    pcre2_code_free(pattern->code);
}
