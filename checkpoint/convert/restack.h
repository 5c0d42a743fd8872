/* Quantized experts are stored one by one. Where transformers loads dense ones only as stacks, a
 * dense view must stack them again. */
#ifndef KBIT_CHECKPOINT_RESTACK_H
#define KBIT_CHECKPOINT_RESTACK_H

#include "checkpoint/convert/dense_view.h"

/* The view's tensors are sorted before and after. A missing or misshapen expert is named. */
kbit_status restack_experts(dense_view *view);

#endif
