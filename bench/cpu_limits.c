/* The limits that bench/cpu.py times: a bare read for a product with one row, and bare
 * arithmetic for what more threads can give. */
#include <stdint.h>
#include <string.h>

#ifdef __AVX512F__
#define VECTOR_BYTES 64
#else
#define VECTOR_BYTES 32
#endif
typedef uint64_t vector __attribute__((vector_size(VECTOR_BYTES)));
typedef float reals __attribute__((vector_size(VECTOR_BYTES)));

enum { LINE = 64, CHAINS = 12, TASKS = 1024 };

uint64_t read_bytes(const char *bytes, int64_t count, int64_t prefetch_distance);
float multiply_add(int64_t count, int threads);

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

/* One thread fills a core's vector units, so a second one on that core adds nothing. */
float multiply_add(int64_t count, int threads) {
    float total = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(+ : total)
    for (int task = 0; task < TASKS; task++) {
        reals chains[CHAINS];
        for (int i = 0; i < CHAINS; i++)
            chains[i] = (reals){(float)(task + i)};
        for (int64_t step = 0; step < count / TASKS / CHAINS; step++)
            for (int i = 0; i < CHAINS; i++)
                chains[i] = chains[i] * 0.5F + 1.0F;
        for (int i = 1; i < CHAINS; i++)
            chains[0] += chains[i];
        for (size_t i = 0; i < sizeof(reals) / sizeof(float); i++)
            total += chains[0][i];
    }
    return total;
}
