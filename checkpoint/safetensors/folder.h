/* Finds a model folder's config.json and its shards. */
#ifndef KBIT_CHECKPOINT_FOLDER_H
#define KBIT_CHECKPOINT_FOLDER_H

#include "checkpoint/model/model.h"

/* Adds the shards, and sorts the tensors. */
kbit_status model_read_folder(kbit_checkpoint *model);

#endif
