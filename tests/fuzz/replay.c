/* Runs a target on each file of a folder, whole and cut at seeded places. A whole file must be
 * refused if its name starts with "bad-", and accepted otherwise. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/target.h"
#include "tests/unit.h"

enum { LARGEST_FILE = 1 << 14, CUTS = 16 };

/* From a buffer of that very size, so that a sanitizer sees any read past it. */
static void run_target(const uint8_t *data, size_t size) {
    uint8_t *copy = malloc(size ? size : 1);
    assert_non_null(copy);
    LLVMFuzzerTestOneInput(memcpy(copy, data, size), size);
    free(copy);
}

static void replay_file(const char *folder, const char *name) {
    static uint8_t data[LARGEST_FILE];
    char path[FILENAME_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "rb");
    assert_non_null(file);
    const size_t size = fread(data, 1, sizeof data, file);
    fclose(file);
    assert_in_range(size, 1, sizeof data - 1);
    run_target(data, size);
    if (input_was_accepted == (strncmp(name, "bad-", strlen("bad-")) == 0))
        fail_msg("%s was %s", path, input_was_accepted ? "accepted" : "refused");
    uint64_t seed = size;
    for (int i = 0; size && i < CUTS; i++)
        run_target(data, test_random(&seed) % size);
}

static void replay_corpus(void **folder) {
    struct dirent **entries;
    const int count = scandir(*folder, &entries, NULL, alphasort);
    assert_true(count > 2);
    for (int i = 0; i < count; i++) {
        if (entries[i]->d_name[0] != '.')
            replay_file(*folder, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "Usage: %s FOLDER\n", argv[0]);
        return EXIT_FAILURE;
    }
    const struct CMUnitTest tests[] = {cmocka_unit_test_prestate(replay_corpus, argv[1])};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
