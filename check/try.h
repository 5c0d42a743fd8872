#ifndef KBIT_CHECK_TRY_H
#define KBIT_CHECK_TRY_H

#include "kbit/base.h"

/* Returns the status of a call that fails. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        const kbit_status tried_ = (call);                                                         \
        if (tried_)                                                                                \
            return tried_;                                                                         \
    } while (0)

#endif
