/* Whether a product runs as dot products or in tiles. */
#include "backends/cpu/product/product.h"

cpu_product_plan cpu_product_plan_for(const cpu_run *run, const cpu_product *product) {
    if (product->m == 0 || product->n == 0)
        return (cpu_product_plan){run->kernels->tier, 0};
    const cpu_product_plan dots = cpu_dots_plan(run, product);
    return dots.kernel ? dots : cpu_tiles_plan(run, product);
}

void cpu_product_run(const cpu_run *run, const cpu_product *product, char *scratch) {
    if (product->m == 0 || product->n == 0)
        return;
    if (cpu_dots_plan(run, product).kernel)
        cpu_dots_run(run, product, scratch);
    else
        cpu_tiles_run(run, product, scratch);
}

kbit_status cpu_product_op(cpu_run *run, const cpu_product *product) {
    const cpu_product_plan plan = cpu_product_plan_for(run, product);
    run->call->kernel = plan.kernel;
    const kbit_status status = cpu_run_reserve(run, plan.scratch_bytes);
    if (status == KBIT_OK && !run->call->query)
        cpu_product_run(run, product, run->scratch);
    cpu_run_end(run);
    return status;
}
