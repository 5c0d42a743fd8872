#include "core/runtime/context.h"

#include <stdlib.h>

kbit_status kbit_context_create(const kbit_context_options *options, kbit_context **context) {
    REQUIRE(context);
    *context = NULL;
    kbit_context *made = calloc(1, sizeof *made);
    if (!made)
        return OUT_OF_MEMORY();
    pthread_mutex_init(&made->lock, NULL);
    kbit_status status = settings_resolve(made, options);
    if (status == KBIT_OK)
        status = discover_plugins(made);
    if (status == KBIT_OK)
        *context = made;
    else
        kbit_context_destroy(made);
    return status;
}

void kbit_context_destroy(kbit_context *context) {
    if (!context)
        return;
    for (int i = context->plugin_count - 1; i >= 0; i--) {
        plugin_stop(&context->plugins[i]);
        free(context->plugins[i].path);
    }
    free(context->plugins);
    settings_release(context);
    pthread_mutex_destroy(&context->lock);
    free(context);
}

kbit_status kbit_context_get_options(kbit_context *context, kbit_context_options *options) {
    REQUIRE(context);
    return struct_write(options, &context->options, sizeof *options, "options");
}
