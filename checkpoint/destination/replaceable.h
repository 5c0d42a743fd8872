/* Tells an earlier model, which a conversion may replace, from anything else of the user's. */
#ifndef KBIT_CHECKPOINT_REPLACEABLE_H
#define KBIT_CHECKPOINT_REPLACEABLE_H

#include "checkpoint/model/model.h"

/* Refuses the file or folder at `path`, saying what it holds, unless it is empty or one model. It
 * goes by names, so that a damaged model can be replaced too. */
kbit_status check_replaceable(const char *path, const kbit_checkpoint *source);

#endif
