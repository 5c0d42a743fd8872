/* Prepares a model for having its output head quantized. */
#ifndef KBIT_CHECKPOINT_HEAD_H
#define KBIT_CHECKPOINT_HEAD_H

#include "checkpoint/convert/dense_view.h"

/* Gives a tied head weights of its own in the view, and adds to `config_changes` what keeps the
 * loader from tying it again. Refuses a model without a head. */
kbit_status untie_head(dense_view *view, json_t *config_changes);

#endif
