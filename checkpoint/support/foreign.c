#include "checkpoint/support/foreign.h"

typedef struct {
    const char *start;
    const char *verdict;
} signature;

#define PYTORCH_VERDICT                                                                            \
    "is a PyTorch pickle (.bin), not safetensors: load the model in transformers and write it "    \
    "again with save_pretrained"
#define WEB_PAGE_VERDICT "is a web page: its download failed"
#define UTF16_VERDICT "is UTF-16 text: save it as UTF-8"

static const signature downloads[] = {
    {"version https://git-lfs", "is a Git LFS pointer, not the file itself: run `git lfs pull`"},
    {"<!DOCTYPE", WEB_PAGE_VERDICT},
    {"<!doctype", WEB_PAGE_VERDICT},
    {"<html", WEB_PAGE_VERDICT},
};

static const signature encodings[] = {{"\xFF\xFE", UTF16_VERDICT}, {"\xFE\xFF", UTF16_VERDICT}};

static const signature containers[] = {
    {"GGUF", "is a GGUF file, not safetensors: use the model's safetensors release"},
    {"PK\x03\x04", PYTORCH_VERDICT},
    {"\x80\x02\x8A", PYTORCH_VERDICT},
    {"\x89HDF", "is an HDF5 file, not safetensors"},
    {"{", "is JSON, not safetensors: give the model's folder"},
};

static kbit_status refuse_listed(const signature *list, size_t count, const char *path,
                                 const char *start, size_t size) {
    for (size_t i = 0; i < count; i++) {
        const size_t length = strlen(list[i].start);
        if (size >= length && memcmp(start, list[i].start, length) == 0)
            return MALFORMED("%s %s", path, list[i].verdict);
    }
    return size ? KBIT_OK : MALFORMED("%s is empty", path);
}

kbit_status refuse_foreign_text(const char *path, const char *start, size_t size) {
    TRY(refuse_listed(downloads, COUNT_OF(downloads), path, start, size));
    return refuse_listed(encodings, COUNT_OF(encodings), path, start, size);
}

kbit_status refuse_foreign_weights(const char *path, const char *start, size_t size) {
    TRY(refuse_listed(downloads, COUNT_OF(downloads), path, start, size));
    return refuse_listed(containers, COUNT_OF(containers), path, start, size);
}

bool is_weights_name(const char *name) {
    static const char *const endings[] = {
        ".safetensors", ".index.json", ".bin", ".gguf", ".pt",        ".pth",    ".ckpt",
        ".h5",          ".msgpack",    ".ot",  ".onnx", ".onnx_data", ".tflite",
    };
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (ends_with(name, endings[i]))
            return true;
    return false;
}
