/* The LLM.int8 kernels that work on one matrix; int8_codec.h has their parts. */
#include "backends/gpu/kernels/int8_codec.h"

KB_KERNEL(int8_flag, int8_params, 2) {
    wait_for_inputs();
    const int64_t strips = divide_up(p.columns, INT8_STRIP);
    const bool sees_all_rows = p.band >= p.rows;
    const int64_t tiles = strips * (sees_all_rows ? 1 : divide_up(p.rows, p.band));
    for (int64_t tile = group_id(); tile < tiles; tile += group_count()) {
        const int64_t column = tile % strips * INT8_STRIP + 8 * thread_id();
        const int64_t row = tile / strips * p.band;
        const int valid = valid_part(p.columns - column, 8);
        const uint64_t flags =
            flag_columns(p.dtype, p.values, p.ld_values, row, min_i64(row + p.band, p.rows), column,
                         valid, p.threshold);
        if (sees_all_rows) {
            store_word(p.outliers + column, valid, flags);
        } else if (flags) {
            for (int i = 0; i < valid; i++)
                if (flags >> (8 * i) & 1U)
                    p.outliers[column + i] = 1;
        }
    }
}

/* Lists the flagged columns in rising order, by one group. */
KB_FN void list_outliers(const int8_params *p, KB_LOCAL uint32_t *counts) {
    const uint32_t thread = thread_id();
    const uint32_t team = thread / GPU_TEAM;
    int64_t total = 0;
    for (int64_t start = 0; start < p->columns; start += GPU_TILE) {
        const int64_t column = start + GPU_RUN * thread;
        const u32x4 flags = load_chunk(p->outliers + column, valid_part(p->columns - column, 16));
        uint32_t mask = 0;
        KB_UNROLL
        for (int i = 0; i < GPU_RUN; i++)
            mask |= chunk_byte(flags, i) << i;
        /* A butterfly gives both the team's count and that of the lanes before this one. */
        uint32_t count = (flags.x + flags.y + flags.z + flags.w) * 0x01010101U >> 24;
        uint32_t before = 0;
        KB_UNROLL
        for (uint32_t bit = 1; bit < GPU_TEAM; bit *= 2) {
            const uint32_t other = shuffle_xor(count, bit);
            before += thread & bit ? other : 0;
            count += other;
        }
        group_barrier();
        if (thread % GPU_TEAM == 0)
            counts[team] = count;
        group_barrier();
        int64_t at = total + before;
        for (uint32_t other = 0; other < GPU_TEAMS; other++) {
            at += other < team ? counts[other] : 0;
            total += counts[other];
        }
        for (int i = 0; p->indices && mask >> i; i++)
            if (mask >> i & 1U)
                p->indices[at++] = column + i;
    }
    if (thread == 0 && p->outlier_count)
        *p->outlier_count = total;
}

KB_KERNEL(int8_list, int8_params, 1) {
    KB_SHARED uint32_t scratch[GPU_TEAMS];
    wait_for_inputs();
    list_outliers(&p, scratch);
}

KB_FN void quantize_row(const int8_params *p, int64_t row, KB_LOCAL uint32_t *scratch) {
    const int64_t start = row * p->ld_values;
    const float absmax = row_absmax(p->dtype, p->values, start, p->columns, p->threshold, scratch);
    if (thread_id() == 0)
        p->absmax[row] = absmax;
    for (int64_t column = GPU_RUN * thread_id(); column < p->columns; column += GPU_TILE) {
        const int valid = valid_part(p->columns - column, GPU_RUN);
        const u32x4 flags = load_chunk(p->outliers + column, p->threshold > 0.0F ? valid : 0);
        float run[GPU_RUN];
        load16(p->dtype, p->values, start + column, valid, run);
        const uint64_t low = int8_codes(run, absmax, (uint64_t)flags.y << 32 | flags.x);
        const uint64_t high = int8_codes(run + 8, absmax, (uint64_t)flags.w << 32 | flags.z);
        store_chunk((KB_GLOBAL uint8_t *)p->codes + row * p->ld_codes + column, valid,
                    make_chunk((uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high,
                               (uint32_t)(high >> 32)));
    }
}

/* With `outlier_count`, one more group lists the outlier columns, which saves a launch. */
KB_KERNEL(int8_quantize_rows, int8_params, GPU_CODEC_RESIDENT) {
    KB_SHARED uint32_t scratch[GPU_TEAMS];
    wait_for_inputs();
    const int64_t first = p.outlier_count ? -1 : 0;
    for (int64_t row = first + group_id(); row < p.rows; row += group_count()) {
        if (row < 0)
            list_outliers(&p, scratch);
        else
            quantize_row(&p, row, scratch);
    }
}

KB_KERNEL(int8_quantize_columns, int8_params, GPU_CODEC_RESIDENT) {
    enum { BANDS = GPU_GROUP / INT8_COLUMN_STRIP };
    KB_SHARED uint32_t of_thread[BANDS][INT8_COLUMN_STRIP];
    wait_for_inputs();
    const uint32_t band = thread_id() / INT8_COLUMN_STRIP;
    const uint32_t lane = thread_id() % INT8_COLUMN_STRIP;
    for (int64_t start = (int64_t)group_id() * INT8_COLUMN_STRIP; start < p.columns;
         start += (int64_t)group_count() * INT8_COLUMN_STRIP) {
        const int64_t column = start + lane;
        const int64_t rows = column < p.columns ? p.rows : 0;
        uint32_t largest = 0;
        for (int64_t row = band; row < rows; row += BANDS) {
            const float value = load_value(p.dtype, p.values, row * p.ld_values + column);
            largest =
                max_u32(largest, is_outlier(value, p.threshold) ? 0 : f32_magnitude_bits(value));
        }
        group_barrier();
        of_thread[band][lane] = largest;
        group_barrier();
        for (int other = 0; other < BANDS; other++)
            largest = max_u32(largest, of_thread[other][lane]);
        const float absmax = absmax_from_bits(largest);
        if (band == 0 && column < p.columns)
            p.absmax[column] = absmax;
        const block_scaling scaling = block_scaling_for(absmax, INT8_RANGE);
        for (int64_t row = band; row < rows; row += BANDS) {
            const float value = load_value(p.dtype, p.values, row * p.ld_values + column);
            const bool kept = f32_is_finite(absmax) && !is_outlier(value, p.threshold);
            p.codes[row * p.ld_codes + column] = (int8_t)(kept ? int8_code(scaling, value) : 0);
        }
    }
}

KB_KERNEL(int8_dequantize, int8_params, GPU_CODEC_RESIDENT) {
    wait_for_inputs();
    const int64_t runs = divide_up(p.columns, 8);
    const int64_t stride = (int64_t)group_count() * GPU_GROUP;
    for (int64_t run = (int64_t)group_id() * GPU_GROUP + thread_id(); run < p.rows * runs;
         run += stride) {
        const int64_t row = run / runs;
        const int64_t column = (run - row * runs) * 8;
        const int valid = valid_part(p.columns - column, 8);
        const uint64_t word =
            load_word((KB_GLOBAL const uint8_t *)p.codes + row * p.ld_codes + column, valid, 8);
        float values[8];
        KB_UNROLL
        for (int i = 0; i < 8; i++) {
            const float absmax = p.absmax[p.per_column ? column + (i < valid ? i : 0) : row];
            values[i] = ((float)(int8_t)(word >> (8 * i)) * absmax) * INT8_INVERSE_RANGE;
        }
        store8(p.dtype, p.values, row * p.ld_values + column, valid, values);
    }
}
