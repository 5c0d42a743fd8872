/* Runs a tiled case on more values than 32-bit indices reach. The device repeats the tile itself,
 * and only the repeats at the ends and at the limits of 32-bit indices come back to be checked. */
#include <inttypes.h>
#include <string.h>

#include "check/suite.h"

enum { MAX_LARGE_BUFFERS = 16 };

#define USABLE_MEMORY_SHARE 0.8

typedef struct {
    const buffer *b;
    int64_t segments, repeats;
    size_t segment_bytes;
    uint8_t *memory; /* guard, data, guard */
} large_buffer;

typedef struct {
    check_case *c;
    target *t;
    int64_t boundary; /* 2^31 */
    int64_t repeats;
    large_buffer buffers[MAX_LARGE_BUFFERS];
    int count;
    kbit_exec exec;
    kbit_plan plan;
    char problem[CHECK_LINE_SIZE];
} large_run;

static size_t data_bytes(const large_buffer *large) {
    return large->b->bytes * (size_t)large->repeats;
}

static uint8_t *piece(const large_buffer *large, int64_t segment, int64_t repeat) {
    return large->memory + GUARD_BYTES +
           (size_t)(segment * large->repeats + repeat) * large->segment_bytes;
}

/* Returns the bytes that the operands need. */
static double size_buffers(large_run *r, int64_t values) {
    const tiling *tiles = &r->c->tiles;
    double total = 0.0;
    r->repeats = values / tiles->values + 2;
    for (int i = 0; i < r->count; i++) {
        const buffer *b = &r->c->buffers[i];
        large_buffer *large = &r->buffers[i];
        *large = (large_buffer){b, 1, 1, b->bytes, NULL};
        for (int part = 0; part < CASE_MAX_TILED; part++) {
            const int64_t segments = tiles->parts[part].segments;
            if (tiles->parts[part].name && strcmp(tiles->parts[part].name, b->name) == 0)
                *large = (large_buffer){b, segments, r->repeats, b->bytes / (size_t)segments, NULL};
        }
        total += (double)data_bytes(large);
    }
    return total;
}

static kbit_status allocate(large_run *r) {
    kbit_device *device = r->t->device;
    for (int i = 0; i < r->count; i++) {
        large_buffer *large = &r->buffers[i];
        void *memory = NULL;
        TRY(kbit_alloc(device, KBIT_MEMORY_DEVICE, data_bytes(large) + 2 * (size_t)GUARD_BYTES,
                       &memory));
        large->memory = memory;
        case_bind(r->c, large->b, piece(large, 0, 0));
    }
    target_bind_codebooks(r->t, r->c);
    TRY(kbit_query(device, r->c->op, &r->c->args, &r->exec, &r->plan));
    r->exec.workspace_bytes = r->plan.workspace_bytes;
    TRY(kbit_alloc(device, KBIT_MEMORY_DEVICE, r->exec.workspace_bytes, &r->exec.workspace));
    return kbit_query(device, r->c->op, &r->c->args, &r->exec, &r->plan);
}

static kbit_status repeat_tile(kbit_device *device, const large_buffer *large) {
    const buffer *b = large->b;
    TRY(kbit_upload(device, large->memory, b->data - GUARD_BYTES, GUARD_BYTES, NULL));
    TRY(kbit_upload(device, piece(large, large->segments, 0), b->data + b->bytes, GUARD_BYTES,
                    NULL));
    for (int64_t segment = 0; segment < large->segments; segment++) {
        uint8_t *first = piece(large, segment, 0);
        TRY(kbit_upload(device, first, b->data + (size_t)segment * large->segment_bytes,
                        large->segment_bytes, NULL));
        for (int64_t done = 1; done < large->repeats; done *= 2)
            TRY(kbit_copy(device, piece(large, segment, done), first,
                          (size_t)smaller(done, large->repeats - done) * large->segment_bytes,
                          NULL));
    }
    return KBIT_OK;
}

/* Gathers one repeat of every buffer, between its real guards, into an image of the tile. */
static kbit_status verify_repeat(large_run *r, int64_t repeat) {
    kbit_device *device = r->t->device;
    uint8_t *got = r->c->suite->got;
    char problem[CHECK_LINE_SIZE / 2];
    if (r->problem[0])
        return KBIT_OK;
    memcpy(got, r->c->image, r->c->image_bytes);
    for (int i = 0; i < r->count; i++) {
        const large_buffer *large = &r->buffers[i];
        uint8_t *data = got + large->b->offset;
        TRY(kbit_download(device, data - GUARD_BYTES, large->memory, GUARD_BYTES, NULL));
        TRY(kbit_download(device, data + large->b->bytes, piece(large, large->segments, 0),
                          GUARD_BYTES, NULL));
        for (int64_t segment = 0; segment < large->segments; segment++)
            TRY(kbit_download(device, data + (size_t)segment * large->segment_bytes,
                              piece(large, segment, repeat % large->repeats), large->segment_bytes,
                              NULL));
    }
    if (!case_verify(r->c, got, problem))
        snprintf(r->problem, sizeof r->problem, "in repeat %" PRId64 ": %s", repeat, problem);
    return KBIT_OK;
}

/* The limits are counted in bytes: 2^31 packed 4-bit values end at half of 2^31, and 2^32 16-bit
 * values at four times it. */
static kbit_status verify_samples(large_run *r) {
    TRY(verify_repeat(r, 0));
    TRY(verify_repeat(r, r->repeats - 1));
    for (int i = 0; i < r->count; i++) {
        const large_buffer *large = &r->buffers[i];
        for (size_t limit = (size_t)r->boundary / 2;
             large->repeats > 1 && limit < data_bytes(large); limit *= 2) {
            const int64_t repeat = (int64_t)(limit / large->segment_bytes);
            TRY(verify_repeat(r, repeat % r->repeats));
            TRY(verify_repeat(r, (repeat + 1) % r->repeats));
        }
    }
    return KBIT_OK;
}

static kbit_status run_and_verify(large_run *r) {
    TRY(allocate(r));
    for (int i = 0; i < r->count; i++)
        TRY(repeat_tile(r->t->device, &r->buffers[i]));
    TRY(kbit_run(r->t->device, r->c->op, &r->c->args, &r->exec));
    return verify_samples(r);
}

/* Goes past 2^32 values where that fits and is quick, and else past 2^31. */
static bool fits(large_run *r) {
    kbit_device_usage usage = {.struct_size = sizeof usage};
    kbit_device_info info = {.struct_size = sizeof info};
    kbit_device_get_usage(r->t->device, &usage);
    kbit_device_get_info(r->t->device, &info);
    const double usable = USABLE_MEMORY_SHARE * (usage.memory_free < 0 ? (double)info.memory_total
                                                                       : (double)usage.memory_free);
    if (!r->t->is_cpu && size_buffers(r, 2 * r->boundary) <= usable)
        return true;
    const double needed = size_buffers(r, r->boundary);
    if (needed > usable)
        suite_skip(r->c->suite, "%s %s: needs %.1f GB, and %.1f GB can be spared",
                   kbit_op_name(r->c->op), r->c->text, needed / 1e9, usable / 1e9);
    return needed <= usable;
}

void run_large(check_case *c, target *t) {
    const int64_t chosen = c->suite->options->large_values;
    large_run r = {.c = c,
                   .t = t,
                   .boundary = chosen ? chosen : (int64_t)1 << 31,
                   .count = (int)smaller(c->buffer_count, MAX_LARGE_BUFFERS),
                   .exec = {.struct_size = sizeof r.exec, .flags = KBIT_EXEC_NO_VENDOR},
                   .plan = {.struct_size = sizeof r.plan}};
    if (c->suite->device_lost || !fits(&r))
        return;
    *c->tiles.size *= r.repeats;
    const kbit_status status = run_and_verify(&r);
    *c->tiles.size /= r.repeats;
    if (status == KBIT_ERROR_MEMORY) {
        suite_skip(c->suite, "%s %s: %s", kbit_op_name(c->op), c->text, kbit_last_error());
    } else {
        char parameters[CHECK_LINE_SIZE];
        if (status)
            suite_note_error(c->suite, t, status, r.problem);
        snprintf(parameters, sizeof parameters, "%s repeats=%" PRId64, c->text, r.repeats);
        suite_record(c->suite, t, c->op, r.plan.kernel ? r.plan.kernel : "(refused)", parameters,
                     r.problem[0] ? r.problem : NULL);
    }
    for (int i = 0; i < r.count; i++)
        kbit_free(t->device, r.buffers[i].memory);
    kbit_free(t->device, r.exec.workspace);
}
