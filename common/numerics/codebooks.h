#ifndef KBIT_COMMON_CODEBOOKS_H
#define KBIT_COMMON_CODEBOOKS_H

extern const float nf4_values[16];
extern const float fp4_values[16];
extern const float dynamic_signed_values[256];
extern const float dynamic_unsigned_values[256];

#endif
