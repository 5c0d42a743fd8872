/* Copies a model folder's tokenizer and other side files, and leaves out other copies of its
 * weights. */
#ifndef KBIT_CHECKPOINT_SIDE_FILES_H
#define KBIT_CHECKPOINT_SIDE_FILES_H

#include "checkpoint/destination/output.h"

/* The tokenizer in `tokenizer_folder`, if that is given and has one, replaces the source's. `chunk`
 * is CHUNK_BYTES of scratch. */
kbit_status copy_side_files(const kbit_checkpoint *source, const char *tokenizer_folder,
                            staged_output *output, void *chunk);

/* Copies what the output does not have yet, with the weights of the pipeline's parts. */
kbit_status copy_rest_of_pipeline(const kbit_checkpoint *folder, staged_output *output,
                                  void *chunk);

#endif
