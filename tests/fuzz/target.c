#include "tests/fuzz/target.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { WALK_DESCRIPTORS = 16 };

bool input_was_accepted;

static char folder[256];

void broken_promise(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: expected %s; the last error is: %s\n", file, line, condition,
            kbit_last_error());
    abort();
}

bool accepted(kbit_status status) {
    if (status == KBIT_OK)
        return true;
    EXPECT(status != KBIT_ERROR_MEMORY && status != KBIT_ERROR_DEVICE);
    EXPECT(*kbit_last_error());
    kbit_set_error(KBIT_OK, "%s", "");
    return false;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

void scratch_remove(const char *name) {
    nftw(in_scratch(name).text, remove_entry, WALK_DESCRIPTORS, FTW_DEPTH | FTW_PHYS);
}

static void remove_folder(void) {
    scratch_remove("");
}

scratch_path in_scratch(const char *name) {
    if (!*folder) {
        const char *temporary = getenv("TMPDIR");
        snprintf(folder, sizeof folder, "%s/kbit-fuzz-XXXXXX", temporary ? temporary : "/tmp");
        EXPECT(mkdtemp(folder));
        atexit(remove_folder);
    }
    scratch_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

static void make_parents(char *path) {
    for (char *slash = path + strlen(folder); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, S_IRWXU);
        *slash = '/';
    }
}

void scratch_write(const char *name, const void *data, size_t size) {
    scratch_path path = in_scratch(name);
    int file = open(path.text, O_WRONLY | O_TRUNC);
    if (file < 0) {
        make_parents(path.text);
        file = open(path.text, O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
    }
    EXPECT(file >= 0 && write(file, data, size) == (ssize_t)size);
    close(file);
}

char *take_text(const uint8_t **data, size_t *size, const char *separator) {
    const uint8_t *end = memmem(*data, *size, separator, strlen(separator));
    const size_t length = end ? (size_t)(end - *data) : *size;
    char *text = strndup((const char *)*data, length);
    EXPECT(text);
    const size_t taken = end ? length + strlen(separator) : length;
    *data += taken;
    *size -= taken;
    return text;
}
