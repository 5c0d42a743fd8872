#ifndef KBIT_CORE_STRUCTS_H
#define KBIT_CORE_STRUCTS_H

#include "common/struct_size.h"
#include "kbit/plugin.h"

/* A struct as a plugin gets it: followed by zeros. */
#define PADDED(type)                                                                               \
    union {                                                                                        \
        unsigned char bytes[KBIT_STRUCT_CAPACITY];                                                 \
        type value;                                                                                \
    }

#endif
