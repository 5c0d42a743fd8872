#include "checkpoint/lora/heads.h"

#include <ctype.h>
#include <stdio.h>

#include "checkpoint/lora/change.h"
#include "checkpoint/lora/settings.h"
#include "checkpoint/model/architecture.h"
#include "checkpoint/model/path_template.h"
#include "checkpoint/schemes/config.h"

enum { DEFAULT_LABELS = 2, MAX_LABELS = 1 << 15, COMPARED_BYTES = 1 << 14 };

static lora_change *change_of(const lora_merge *merge, const stored_tensor *tensor) {
    return &merge->changes[tensor - merge->model->tensors];
}

static kbit_status add_tensor(lora_merge *merge, const char *path, const char *suffix,
                              const stored_tensor *origin, lora_change change) {
    lora_addition *added;
    TRY(lora_add_tensor(merge, path, (int)strlen(path), suffix, &added));
    added->origin = origin;
    added->values = change.replacement ? change.replacement : origin;
    added->change = change;
    return KBIT_OK;
}

/* ---- The head of another task ---- */

/* The ending of its class's name, or NULL for a task that keeps the model's own head. */
static const char *class_ending(const lora_adapter *adapter) {
    static const char *const tasks[][2] = {{"SEQ_CLS", "ForSequenceClassification"},
                                           {"TOKEN_CLS", "ForTokenClassification"},
                                           {"QUESTION_ANS", "ForQuestionAnswering"}};
    for (size_t i = 0; i < COUNT_OF(tasks); i++)
        if (same_text(json_text_of(adapter->config, "task_type"), tasks[i][0]))
            return tasks[i][1];
    return NULL;
}

static bool is_in_task_head(const lora_adapter *adapter, const char *name) {
    return class_ending(adapter) &&
           (strstr(name, "classifier.") || strstr(name, "score.") || strstr(name, "qa_outputs."));
}

static kbit_status rename_class(const lora_merge *merge) {
    const char *name = model_class_name(merge->model);
    size_t stem = length_without(name, ends_with(name, "LMHeadModel") ? "LMHeadModel" : "Model");
    for (const char *at = name; (at = strstr(at, "For")); at++)
        if (isupper((unsigned char)at[strlen("For")]))
            stem = at - name;
    if (stem == 0)
        return KBIT_OK;
    json_t *classes = json_pack("[s#+]", name, (int)stem, class_ending(&merge->adapter));
    return json_object_set_new(merge->config_changes, "architectures", classes) ? OUT_OF_MEMORY()
                                                                                : KBIT_OK;
}

/* transformers counts the labels by their names. */
static kbit_status name_labels(const lora_merge *merge, int64_t count) {
    const json_t *old = json_object_get(merge->model->config, "id2label");
    if (count == (json_is_object(old) ? (int64_t)json_object_size(old) : DEFAULT_LABELS))
        return KBIT_OK;
    if (count > MAX_LABELS)
        return CANNOT_MERGE(merge->adapter.folder, "a head of more than %d labels", MAX_LABELS);
    json_t *names = json_object();
    json_t *numbers = json_object();
    int failed = json_object_set_new(merge->config_changes, "id2label", names);
    failed |= json_object_set_new(merge->config_changes, "label2id", numbers);
    failed |= json_object_set_new(merge->config_changes, "num_labels", json_null());
    for (int i = 0; !failed && i < count; i++) {
        char label[32];
        snprintf(label, sizeof label, "LABEL_%d", i);
        failed = json_object_set_new(names, label + strlen("LABEL_"), json_string(label)) ||
                 json_object_set_new(numbers, label, json_integer(i));
    }
    return failed ? OUT_OF_MEMORY() : KBIT_OK;
}

static kbit_status plan_task_head(lora_merge *merge) {
    const lora_adapter *adapter = &merge->adapter;
    int64_t labels = 0;
    for (size_t i = 0; i < adapter->entry_count; i++) {
        lora_entry *entry = &adapter->entries[i];
        const stored_tensor *saved = entry->replacement;
        if (!saved || !is_in_task_head(adapter, entry->name) || !saved->dtype)
            continue;
        /* The narrowest of a head's layers is its last. */
        const int64_t rows = saved->rank == 2 ? saved->shape[0] : 0;
        labels = rows && (!labels || rows < labels) ? rows : labels;
        if (!entry->replaces)
            TRY(add_tensor(merge, entry->name, "", NULL, (lora_change){.replacement = saved}));
        entry->replaces = true;
    }
    if (labels)
        TRY(name_labels(merge, labels));
    return labels ? rename_class(merge) : KBIT_OK;
}

/* ---- Tied embeddings ---- */

static const stored_tensor *stored_head(const kbit_checkpoint *model) {
    for (size_t i = 0; i < model->tensor_count; i++)
        if (is_output_head(model, &model->tensors[i]))
            return &model->tensors[i];
    return NULL;
}

static kbit_status have_same_bytes(const kbit_checkpoint *owner, const stored_tensor *a,
                                   const stored_tensor *b, bool *same) {
    *same = a == b || (a && b && a->bytes == b->bytes && a->dtype && a->dtype == b->dtype);
    for (uint64_t done = 0; *same && a != b && done < a->bytes; done += COMPARED_BYTES) {
        char parts[2][COMPARED_BYTES];
        const size_t size = smaller(COMPARED_BYTES, a->bytes - done);
        TRY(model_read(owner, a, done, size, parts[0]));
        TRY(model_read(owner, b, done, size, parts[1]));
        *same = memcmp(parts[0], parts[1], size) == 0;
    }
    return KBIT_OK;
}

/* peft loads a saved layer into the weights that both share, unless it is in modules_to_save. */
static void share_replacement(const lora_adapter *adapter, const lora_change *from,
                              lora_change *to) {
    if (from->replacement && !to->replacement &&
        !lora_saves_module_of(adapter, from->replacement->name))
        to->replacement = from->replacement;
}

static kbit_status plan_tied_head(lora_merge *merge, const stored_tensor *embeddings) {
    const kbit_checkpoint *model = merge->model;
    const lora_adapter *adapter = &merge->adapter;
    const char *path = model->architecture->heads;
    const stored_tensor *stored = stored_head(model);
    if (stored && !json_is_true(model_config_value(model, "tie_word_embeddings")))
        return KBIT_OK;
    lora_change unstored = {0};
    lora_change *head = stored ? change_of(merge, stored) : &unstored;
    lora_change *input = change_of(merge, embeddings);
    TRY(lora_take_entry(adapter, lora_find(adapter, path, WEIGHT_SUFFIX), head));
    share_replacement(adapter, input, head);
    share_replacement(adapter, head, input);
    if (!head->replacement && lora_is_set(adapter, "ensure_weight_tying"))
        head->replacement = input->replacement;
    bool stay_tied = false;
    if (!head->factors && !input->factors)
        TRY(have_same_bytes(adapter->tensors, head->replacement, input->replacement, &stay_tied));
    if (stay_tied)
        return KBIT_OK;
    if (!stored)
        TRY(add_tensor(merge, path, WEIGHT_SUFFIX, embeddings, unstored));
    return config_change(model, merge->config_changes, "tie_word_embeddings", json_false());
}

/* ---- The vocabulary ---- */

static bool has_a_row_for_each_token(const kbit_checkpoint *model, const stored_tensor *tensor) {
    const int rank = tensor->rank;
    if (ends_with(tensor->name, "final_logits_bias"))
        return true;
    if (rank == 0 || tensor->shape[0] != model_config_size(model, "vocab_size"))
        return false;
    const char *suffix = rank == 1 ? BIAS_SUFFIX : WEIGHT_SUFFIX;
    const text_span path = {tensor->name, tensor->name + length_without(tensor->name, suffix)};
    return ending_fit(model_head_paths(model), path) ||
           (rank == 2 && default_choice(model, tensor) == KBIT_CHOICE_EMBEDDING);
}

/* Where more than the head is tied, as in T5, parting them would change more than these weights. */
static kbit_status refuse_unknown_ties(const lora_merge *merge) {
    const kbit_checkpoint *model = merge->model;
    const architecture *known = model->architecture;
    if (json_is_false(model_config_value(model, "tie_word_embeddings")) ||
        (known && !*known->heads))
        return KBIT_OK;
    const stored_tensor *changed = NULL;
    int matrices = 0;
    for (size_t i = 0; i < model->tensor_count; i++) {
        const stored_tensor *tensor = &model->tensors[i];
        const lora_change *change = &merge->changes[i];
        if (tensor->rank != 2 || !has_a_row_for_each_token(model, tensor))
            continue;
        matrices++;
        if (change->factors || (change->replacement &&
                                lora_saves_module_of(&merge->adapter, change->replacement->name)))
            changed = tensor;
    }
    if (!changed ||
        (matrices > 1 && !json_is_true(model_config_value(model, "tie_word_embeddings"))))
        return KBIT_OK;
    return CANNOT_MERGE(
        merge->adapter.folder,
        "into '%s': the model ties it to other weights, and kbit does not know how to part them",
        changed->name);
}

/* Sets *rows if they differ, which only `may_resize` allows. */
static kbit_status check_replacement(const lora_merge *merge, const stored_tensor *tensor,
                                     const stored_tensor *saved, bool may_resize, int64_t *rows) {
    const kbit_checkpoint *adapter = merge->adapter.tensors;
    const int rank = tensor->rank;
    const int64_t *shape = tensor->shape;
    const int64_t *given = saved->shape;
    bool fits = rank == saved->rank && !saved->dtype == !tensor->dtype;
    for (int i = may_resize; fits && i < rank; i++)
        fits = given[i] == shape[i];
    if (!fits)
        return MALFORMED("%s: tensor '%s' differs from the model's '%s' in shape or type: is the "
                         "adapter for another model?",
                         adapter->path, saved->name, tensor->name);
    if (rank && given[0] != shape[0])
        *rows = given[0];
    return KBIT_OK;
}

static bool has_rows(const lora_change *change, int64_t rows) {
    return change->replacement && change->replacement->rank &&
           change->replacement->shape[0] == rows;
}

static kbit_status plan_vocabulary(lora_merge *merge) {
    const kbit_checkpoint *model = merge->model;
    int64_t tokens = 0;
    int64_t labels;
    for (size_t i = 0; i < model->tensor_count; i++) {
        const stored_tensor *tensor = &model->tensors[i];
        const stored_tensor *saved = merge->changes[i].replacement;
        const bool by_token = saved && has_a_row_for_each_token(model, tensor);
        merge->has_own_vocabulary |= by_token;
        if (saved)
            TRY(check_replacement(merge, tensor, saved,
                                  by_token || is_in_task_head(&merge->adapter, tensor->name),
                                  by_token ? &tokens : &labels));
    }
    const char *stale = NULL;
    for (size_t i = 0; i < merge->addition_count; i++) {
        const lora_addition *added = &merge->additions[i];
        if (added->origin && added->change.replacement)
            TRY(check_replacement(merge, added->origin, added->change.replacement, true, &tokens));
        if (added->origin && !has_rows(&added->change, tokens))
            stale = added->name;
    }
    if (tokens == 0)
        return KBIT_OK;
    for (size_t i = 0; i < model->tensor_count; i++) {
        const stored_tensor *tensor = &model->tensors[i];
        const bool is_unused =
            class_ending(&merge->adapter) && default_choice(model, tensor) != KBIT_CHOICE_EMBEDDING;
        if (has_a_row_for_each_token(model, tensor) && !is_unused &&
            !has_rows(&merge->changes[i], tokens))
            stale = tensor->name;
    }
    if (stale)
        return CANNOT_MERGE(merge->adapter.folder,
                            "a vocabulary of %lld tokens, since it has no '%s' of that size: save "
                            "it with save_embedding_layers=True",
                            (long long)tokens, stale);
    return config_change(model, merge->config_changes, "vocab_size", json_integer(tokens));
}

kbit_status lora_plan_heads(lora_merge *merge) {
    const stored_tensor *embeddings = tied_embeddings(merge->model);
    if (class_ending(&merge->adapter))
        TRY(plan_task_head(merge));
    else
        TRY(embeddings ? plan_tied_head(merge, embeddings) : refuse_unknown_ties(merge));
    return plan_vocabulary(merge);
}
