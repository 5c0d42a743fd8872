/* The machine code that the build embeds: one compressed ELF file for each target. */
#ifndef KBIT_HIP_CODE_OBJECT_H
#define KBIT_HIP_CODE_OBJECT_H

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    const char *target;
    const char *family; /* of a generic target: how its chips' names begin, separated by spaces */
    int wave_size;
    bool has_matrix_kernels;
    bool has_fast_int8; /* its matrix units multiply int8 at twice the rate of f16 */
    size_t bytes, packed_bytes;
    const char *packed;
} hip_code_object;

/* Both end with a NULL name. */
extern const char *const hip_targets[];
extern const hip_code_object hip_code_objects[];

/* The object for a chip such as "gfx1151", or else a generic one for its family, or NULL. */
const hip_code_object *hip_code_object_for(const char *chip);
bool hip_has_exact_code(const char *chip);

/* The ELF file, which the caller frees; NULL if memory runs out or the plugin is damaged. */
void *hip_code_object_unpack(const hip_code_object *object);

#endif
