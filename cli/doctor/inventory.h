/* What `kbit doctor` and `kbit devices` share: which devices to show, and what to say of one. */
#ifndef KBIT_CLI_INVENTORY_H
#define KBIT_CLI_INVENTORY_H

#include <jansson.h>
#include <stdbool.h>

#include "kbit/kbit.h"

enum { ANY_DEVICE = -1 };

/* Whether the context's preference list names that backend and device index, or has `auto`. */
bool inventory_wants(kbit_context *context, const char *backend, int index);

/* Its facts, and those of its current figures that can be read. */
json_t *inventory_describe(kbit_device *device);

#define UNKNOWN_USAGE ((kbit_device_usage){sizeof(kbit_device_usage), -1, -1, -1, -1, -1})

/* Sets the figures that could be read. */
void inventory_set_usage(json_t *entry, const kbit_device_usage *usage);

/* What a program should allocate at most of a GPU's memory; -1 if that is unknown. */
int64_t advised_budget(int64_t memory_total, bool unified);

/* Members of an object, which may be NULL. One that is missing reads as "", -1, false or empty. */
const char *member_text(const json_t *object, const char *key);
int64_t member_number(const json_t *object, const char *key);
bool member_flag(const json_t *object, const char *key);
size_t member_count(const json_t *object, const char *key);
bool member_is(const json_t *object, const char *key, const char *text);
bool member_lists(const json_t *object, const char *key, const char *text);

void member_format(json_t *object, const char *key, const char *format, ...) KBIT_PRINTF(3);

/* A negative figure is unknown, and sets nothing. */
void member_set_figure(json_t *object, const char *key, int64_t figure);

#endif
