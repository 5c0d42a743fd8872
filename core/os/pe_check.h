/* Reads a Windows DLL from a buffer, on any system. LoadLibrary answers a bad file, a missing DLL
 * and a missing function with a bare number, so the loader finds the reason here. */
#ifndef KBIT_CORE_PE_CHECK_H
#define KBIT_CORE_PE_CHECK_H

#include "kbit/base.h"

/* It borrows the path and the bytes. */
typedef struct {
    const char *path; /* for messages */
    const unsigned char *bytes;
    size_t size;
    const unsigned char *sections;
    unsigned section_count;
    uint32_t imports; /* the address of the import table; 0 if there is none */
} pe_image;

/* Refuses anything but a whole DLL for x86-64. */
kbit_status pe_check(const char *path, const void *bytes, size_t size, pe_image *image);

typedef struct {
    const char *library;
    const char *symbol; /* NULL if it is imported by its ordinal */
    uint16_t ordinal;
} pe_import;

typedef kbit_status pe_import_visitor(void *user, const pe_import *import);

/* Visits the imports, library by library, until one fails. Refuses a damaged table. */
kbit_status pe_each_import(const pe_image *image, pe_import_visitor *visit, void *user);

#endif
