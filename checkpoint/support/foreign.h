/* Names the files that people have in place of the one that is wanted. */
#ifndef KBIT_CHECKPOINT_FOREIGN_H
#define KBIT_CHECKPOINT_FOREIGN_H

#include "checkpoint/support/support.h"

/* Enough of a file's start to recognise it. */
enum { SIGNATURE_BYTES = 32 };

/* Each returns KBIT_OK if it does not recognise the file. */
kbit_status refuse_foreign_text(const char *path, const char *start, size_t size);
kbit_status refuse_foreign_weights(const char *path, const char *start, size_t size);

/* Whether a file of that name holds weights, or their index, in any format. */
bool is_weights_name(const char *name);

#endif
