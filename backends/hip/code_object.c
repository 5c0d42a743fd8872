#include "backends/hip/code_object.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

static bool is_in_family(const char *chip, const char *family) {
    while (*family) {
        const size_t length = strcspn(family, " ");
        if (strncmp(chip, family, length) == 0)
            return true;
        family += length + strspn(family + length, " ");
    }
    return false;
}

const hip_code_object *hip_code_object_for(const char *chip) {
    const hip_code_object *generic = NULL;
    for (const hip_code_object *object = hip_code_objects; object->target; object++) {
        if (strcmp(object->target, chip) == 0)
            return object;
        if (is_in_family(chip, object->family))
            generic = object;
    }
    return generic;
}

bool hip_has_exact_code(const char *chip) {
    const hip_code_object *object = hip_code_object_for(chip);
    return object && !object->family[0];
}

void *hip_code_object_unpack(const hip_code_object *object) {
    uLongf bytes = object->bytes;
    void *image = malloc(bytes);
    if (image &&
        uncompress(image, &bytes, (const Bytef *)object->packed, object->packed_bytes) == Z_OK)
        return image;
    free(image);
    return NULL;
}
