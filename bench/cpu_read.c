/* The bare read that bench/cpu.py times as the limit of a product with one row. */
#include <stdint.h>
#include <string.h>

#ifdef __AVX512F__
typedef uint64_t vector __attribute__((vector_size(64)));
#else
typedef uint64_t vector __attribute__((vector_size(32)));
#endif

enum { LINE = 64 };

uint64_t read_bytes(const char *bytes, int64_t count, int64_t prefetch_distance);

uint64_t read_bytes(const char *bytes, int64_t count, int64_t prefetch_distance) {
    uint64_t total = 0;
#pragma omp parallel reduction(^ : total)
    {
        vector seen = {0};
#pragma omp for
        for (int64_t at = 0; at <= count - LINE; at += LINE) {
            for (size_t part = 0; part < LINE; part += sizeof seen) {
                vector next;
                memcpy(&next, bytes + at + part, sizeof next);
                seen ^= next;
            }
            if (prefetch_distance && at + prefetch_distance < count)
                __builtin_prefetch(bytes + at + prefetch_distance, 0, 2);
        }
        for (size_t i = 0; i < sizeof seen / sizeof seen[0]; i++)
            total ^= seen[i];
    }
    return total;
}
