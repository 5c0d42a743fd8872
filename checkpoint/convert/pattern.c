#include "checkpoint/convert/pattern.h"

#include <errno.h>

#include "checkpoint/json/text_buffer.h"

#define OPERATORS "\\^$*+?()[]{}|"

/* regcomp copies whatever is repeated, and whatever follows an anchor in a group, so these would
 * multiply its memory. */
enum { MAX_PATTERN_BYTES = 512, MAX_EXPANSION = 256 };

typedef struct {
    const char *at;
    text_buffer text;
    bool in_set;
    int depth;
    unsigned long expansion;
} translation;

static bool translate_escape(translation *state) {
    const char c = state->at[1];
    if (c == 'd' || c == 'w') {
        text_add(&state->text, state->in_set ? "" : "[");
        text_add(&state->text, c == 'd' ? "0-9" : "0-9A-Za-z_");
        text_add(&state->text, state->in_set ? "" : "]");
    } else if (c == '.' || c == '_' || (c == '-' && !state->in_set)) {
        text_add(&state->text, c == '.' && !state->in_set ? "\\" : "");
        text_add_bytes(&state->text, &c, 1);
    } else {
        return false;
    }
    state->at += 2;
    return true;
}

/* The larger number in {m} or {m,n}. */
static unsigned long repeat_bound(const char *brace) {
    char *end;
    const unsigned long least = strtoul(brace + 1, &end, 10);
    const unsigned long most = *end == ',' ? strtoul(end + 1, NULL, 10) : 0;
    return smaller(most > least ? most : least, MAX_EXPANSION) + 1;
}

static bool translate_next(translation *state) {
    const char c = *state->at;
    if (c == '\\')
        return translate_escape(state);
    text_add_bytes(&state->text, state->at++, 1);
    if (state->in_set) {
        state->in_set = c != ']';
        return c != '[';
    }
    state->in_set = c == '[';
    state->depth += (c == '(') - (c == ')');
    if (c == '+' || c == '{')
        state->expansion *= c == '+' ? 2 : repeat_bound(state->at - 1);
    if ((c == '^' || c == '$') && state->depth > 0)
        state->expansion *= 2;
    if (c == '(' && starts_with(state->at, "?:"))
        state->at += strlen("?:");
    /* A lazy repeat finds the same whole matches. */
    if (strchr("*+?}", c) && *state->at == '?')
        state->at++;
    const bool repeats_nothing = strchr("(|^$*+?}", c) && *state->at && strchr("*+?{", *state->at);
    return state->depth >= 0 && state->expansion <= MAX_EXPANSION && !repeats_nothing;
}

static void skip_past(const char **at, const char *closing) {
    *at += strcspn(*at, closing);
    *at += **at != '\0';
}

/* Reads up to the end of a group, and says whether it can match no text. glibc takes exponential
 * time over repeats of such groups, as in (a*)*(a*)*, so they set *repeats_empty. */
static bool can_be_empty(const char **at, bool *repeats_empty) {
    bool empty = false;
    bool branch_empty = true;
    for (char c; (c = **at) && *(*at)++ != ')';) {
        if (c == '|') {
            empty = empty || branch_empty;
            branch_empty = true;
            continue;
        }
        const bool item_empty = c == '(' ? can_be_empty(at, repeats_empty) : c == '^' || c == '$';
        *at += c == '[' && **at == '^';
        *at += (c == '[' || c == '\\') && **at;
        if (c == '[')
            skip_past(at, "]");
        const char repeat = **at;
        const bool optional =
            repeat == '*' || repeat == '?' || (repeat == '{' && strtoul(*at + 1, NULL, 10) == 0);
        *repeats_empty |= item_empty && (repeat == '*' || repeat == '+' || repeat == '{');
        branch_empty = branch_empty && (item_empty || optional);
        if (repeat == '{')
            skip_past(at, "}");
        else
            *at += optional || repeat == '+';
    }
    return empty || branch_empty;
}

static bool repeats_empty_group(const char *expression) {
    bool found = false;
    while (*expression)
        can_be_empty(&expression, &found);
    return found;
}

kbit_status pattern_compile(module_pattern *pattern, const char *key, const char *label) {
    pattern->plain = strpbrk(key, OPERATORS) ? NULL : key;
    if (pattern->plain)
        return KBIT_OK;
    translation state = {.at = key, .expansion = 1};
    text_add(&state.text, "^(.*\\.)?(");
    bool valid = strlen(key) <= MAX_PATTERN_BYTES;
    while (valid && *state.at)
        valid = translate_next(&state);
    text_add_bytes(&state.text, ")$", sizeof ")$");
    int result = state.text.failed ? REG_ESPACE : REG_BADPAT;
    if (valid && !state.text.failed && !repeats_empty_group(state.text.bytes))
        result = regcomp(&pattern->compiled, state.text.bytes, REG_EXTENDED | REG_NOSUB);
    free(state.text.bytes);
    if (result == 0)
        return KBIT_OK;
    if (result == REG_ESPACE)
        return OUT_OF_MEMORY();
    return FAIL(KBIT_ERROR_UNSUPPORTED,
                "%s: cannot read the pattern '%s': kbit takes up to %d bytes of names, sets, "
                "groups, |, ^, $, \\d, \\w and short repeats of what cannot be empty",
                label, key, MAX_PATTERN_BYTES);
}

static bool ends_in_plain(const char *path, const char *plain) {
    const size_t length = strlen(plain);
    if (length > strlen(path))
        return false;
    const char *tail = path + strlen(path) - length;
    for (size_t i = 0; i < length; i++)
        if (plain[i] != '.' && plain[i] != tail[i])
            return false;
    return tail == path || tail[-1] == '.';
}

kbit_status pattern_match(const module_pattern *pattern, const char *path, bool *matches) {
    errno = 0;
    *matches = pattern->plain ? ends_in_plain(path, pattern->plain)
                              : regexec(&pattern->compiled, path, 0, NULL, 0) == 0;
    /* glibc answers "no match" when memory runs out. */
    return !*matches && errno == ENOMEM ? OUT_OF_MEMORY() : KBIT_OK;
}

void pattern_free(module_pattern *pattern) {
    if (!pattern->plain)
        regfree(&pattern->compiled);
}
