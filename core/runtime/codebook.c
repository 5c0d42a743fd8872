#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/runtime/device.h"

const float *kbit_codebook_values(kbit_codebook_id id, int *size) {
    const standard_codebook *standard =
        &standard_codebooks[(size_t)id <= STANDARD_CODEBOOKS ? id : 0];
    if (size)
        *size = standard->size;
    return standard->values;
}

static bool is_shown_to_plugin(const codebook_record *record) {
    return record->abi_minor <= record->device->table->understood_minor;
}

static kbit_status create(kbit_device *device, const float *values, int size,
                          kbit_codebook_id standard_id, const kbit_codebook **codebook) {
    codebook_record *record = calloc(1, sizeof *record);
    if (!record)
        return OUT_OF_MEMORY();
    record->device = device;
    record->standard_id = standard_id;
    record->abi_minor = standard_codebooks[standard_id].abi_minor;
    memcpy(record->values, values, (size_t)size * sizeof *values);
    kbit_codebook *shown = &record->shown.value;
    *shown = (kbit_codebook){sizeof *shown, record->values, size, .sorted = true};
    for (int i = 1; i < size; i++)
        shown->sorted = shown->sorted && values[i] >= values[i - 1];
    const kbit_plugin *table = device->table;
    const kbit_status status = table->codebook_create && is_shown_to_plugin(record)
                                   ? table->codebook_create(device->state, shown, &shown->state)
                                   : KBIT_OK;
    if (status == KBIT_OK)
        *codebook = shown;
    else
        free(record);
    return status;
}

static void destroy(const kbit_codebook *codebook) {
    const kbit_device *device = codebook_record_of(codebook)->device;
    if (device->table->codebook_destroy && is_shown_to_plugin(codebook_record_of(codebook)))
        device->table->codebook_destroy(device->state, codebook->state);
    free((void *)codebook);
}

kbit_status codebooks_create_standard(kbit_device *device) {
    for (int id = 1; id <= STANDARD_CODEBOOKS; id++) {
        int size;
        const float *values = kbit_codebook_values(id, &size);
        if (!device->standard[id])
            TRY(create(device, values, size, id, &device->standard[id]));
    }
    return KBIT_OK;
}

void codebooks_destroy_standard(kbit_device *device) {
    for (int id = 1; id <= STANDARD_CODEBOOKS; id++)
        if (device->standard[id])
            destroy(device->standard[id]);
}

kbit_status kbit_codebook_standard(kbit_device *device, kbit_codebook_id id,
                                   const kbit_codebook **codebook) {
    REQUIRE(codebook);
    *codebook = NULL;
    if (!kbit_codebook_values(id, NULL))
        return REFUSE("kbit_codebook_standard: id is %d; use a KBIT_CODEBOOK_ constant", (int)id);
    TRY(kbit_device_prepare(device));
    *codebook = device->standard[id];
    return KBIT_OK;
}

kbit_status kbit_codebook_create(kbit_device *device, const float *values, int size,
                                 const kbit_codebook **codebook) {
    REQUIRE(codebook);
    *codebook = NULL;
    REQUIRE(values);
    if (size != CODEBOOK4_SIZE && size != CODEBOOK8_SIZE)
        return REFUSE("kbit_codebook_create: size is %d; use 16 or 256", size);
    for (int i = 0; i < size; i++)
        if (!isfinite(values[i]))
            return REFUSE("kbit_codebook_create: values[%d] is %g; use finite values", i,
                          values[i]);
    TRY(kbit_device_prepare(device));
    return create(device, values, size, 0, codebook);
}

void kbit_codebook_destroy(const kbit_codebook *codebook) {
    if (codebook && !codebook_record_of(codebook)->standard_id)
        destroy(codebook);
}
