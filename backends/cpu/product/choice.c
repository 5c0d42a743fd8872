/* Whether a product runs as dot products, in strips or in tiles, and which products run together.
 */
#include "backends/cpu/product/product.h"

static void run_nothing(const cpu_run *run, cpu_products products, char *scratch) {
    (void)run, (void)products, (void)scratch;
}

static cpu_product_plan plan_together(const cpu_run *run, cpu_products products) {
    if (products.each->m == 0 || products.each->n == 0)
        return (cpu_product_plan){.kernel = run->kernels->tier, .run = run_nothing};
    const cpu_product_plan few = products.each->weights.transposed ? cpu_strips_plan(run, products)
                                                                   : cpu_dots_plan(run, products);
    return few.kernel ? few : cpu_tiles_plan(run, products);
}

cpu_product_plan cpu_product_plan_for(const cpu_run *run, const cpu_product *product) {
    return plan_together(run, (cpu_products){product, 1});
}

void cpu_product_run(const cpu_run *run, const cpu_product *product, char *scratch) {
    cpu_product_plan_for(run, product).run(run, (cpu_products){product, 1}, scratch);
}

static bool is_same_form(cpu_input_form a, cpu_input_form b) {
    return a.kernel == b.kernel && a.swaps_pairs == b.swaps_pairs && a.has_halves == b.has_halves &&
           a.sums_shift == b.sums_shift;
}

/* Cuts the list wherever the input form changes, and returns the number of parts. */
static int64_t split_by_form(const cpu_run *run, cpu_products products, cpu_products *parts) {
    int64_t count = 0;
    cpu_input_form last = {0};
    for (int64_t i = 0; i < products.count; i++) {
        const cpu_input_form form =
            products.count > 1 ? cpu_product_plan_for(run, products.each + i).form : last;
        if (i == 0 || !is_same_form(form, last))
            parts[count++] = (cpu_products){products.each + i, 0};
        parts[count - 1].count++;
        last = form;
    }
    return count;
}

kbit_status cpu_products_op(cpu_run *run, cpu_products products) {
    cpu_products parts[KBIT_MOST_PRODUCTS];
    const int64_t count = split_by_form(run, products, parts);
    cpu_product_plan plans[KBIT_MOST_PRODUCTS];
    int64_t bytes = 0;
    for (int64_t i = 0; i < count; i++) {
        plans[i] = plan_together(run, parts[i]);
        if (i == 0)
            run->call->kernel = plans[i].kernel;
        bytes = max64(bytes, plans[i].scratch_bytes);
    }
    const kbit_status status = cpu_run_reserve(run, bytes);
    for (int64_t i = 0; status == KBIT_OK && !run->call->query && i < count; i++)
        plans[i].run(run, parts[i], run->scratch);
    cpu_run_end(run);
    return status;
}
