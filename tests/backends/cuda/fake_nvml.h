/* Controls the stand-in for libnvidia-ml.so.1, which has one GPU. */
#ifndef KBIT_TESTS_FAKE_NVML_H
#define KBIT_TESTS_FAKE_NVML_H

#define FAKE_NVML_BUS_ID "0000:04:00.0"

enum { FAIL_MEMORY = 1, FAIL_LOAD = 2, FAIL_TEMPERATURE = 4, FAIL_POWER = 8, FAIL_INIT = 16 };

extern unsigned fake_nvml_failures;
extern int fake_nvml_sessions;

#endif
