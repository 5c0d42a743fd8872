#ifndef KBIT_CORE_ERROR_H
#define KBIT_CORE_ERROR_H

#include "kbit/base.h"

/* The most bytes of an error message or a log line; a longer one is cut. */
enum { MESSAGE_CAPACITY = 4096 };

/* The status is repeated so that a reader, and the analyzer, can see that these never succeed. */
#define FAIL(status, ...) (kbit_set_error(status, __VA_ARGS__), status)
#define REFUSE(...) FAIL(KBIT_ERROR_ARGUMENT, __VA_ARGS__)
#define OUT_OF_MEMORY() FAIL(KBIT_ERROR_MEMORY, "out of host memory")

/* Empties the thread's message, so that an older one is not taken for a plugin's reason. */
void error_clear(void);

#define TRY(expression)                                                                            \
    do {                                                                                           \
        const kbit_status tried = (expression);                                                    \
        if (tried != KBIT_OK)                                                                      \
            return tried;                                                                          \
    } while (0)

/* Refuses a NULL parameter of a public function. */
#define REQUIRE(parameter)                                                                         \
    do {                                                                                           \
        if (!(parameter))                                                                          \
            return REFUSE("%s: " #parameter " is NULL", __func__);                                 \
    } while (0)

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

#endif
