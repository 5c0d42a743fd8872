#include "backends/gpu/kernels/codec4.h"
#include "backends/gpu/kernels/codec8.h"
