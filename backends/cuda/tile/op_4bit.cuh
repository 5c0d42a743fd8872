/* Low-bit weights as operand A of a tile, in either direction. A step is 64 values of K. codes.cuh
 * gives a lane its values, in two operand rows that are neighbouring output columns.
 *
 * In f32 both operands are split into three bf16 terms, and the six products that reach f32's
 * precision are taken. */
#ifndef KBIT_CUDA_TILE_OP_4BIT_CUH
#define KBIT_CUDA_TILE_OP_4BIT_CUH

#include "backends/cuda/tile/codes.cuh"
#include "backends/cuda/tile/low_rank.cuh"
#include "backends/cuda/tile/scales.cuh"
#include "backends/cuda/tile/split_f32.cuh"

constexpr uint32_t USUAL_TRAITS = FLAT_TRAITS | TRAIT_HALF_SCALES;

/* A row of the weights may have two scales in a step, or else always has a run of four. */
template <uint32_t TRAITS_, int SPANS_> struct tile_format {
    static constexpr uint32_t TRAITS = TRAITS_;
    static constexpr int SPANS = SPANS_;
};

template <class Shape, int DTYPE, bool BACKWARD, class Format = tile_format<USUAL_TRAITS, 2>>
struct tile_4bit : Shape {
    using Shape::HEIGHT;
    using Shape::STEPS;
    using typename Shape::engine;
    static constexpr uint32_t TRAITS = Format::TRAITS;
    static constexpr bool F32 = DTYPE == GPU_F32;
    static constexpr bool HAS_ZEROS = TRAITS & TRAIT_ZERO_POINTS;
    static constexpr bool HAS_BYTES = TRAITS & TRAITS_OF_BYTE_CODES;
    static constexpr int SPANS = Format::SPANS;
    static constexpr int LEAST_SPAN_SHIFT = BACKWARD && TRAITS & TRAIT_ROW_BLOCKS ? 4 : 5;
    static constexpr bool TAKES_RUNS = SPANS == 4;
    static constexpr bool TAKES_TERM = engine::HAS_TMA && !F32;
    static constexpr int RELAY_REGISTERS = Shape::RESIDENT > 1 ? 64 : F32 ? 128 : 192;
    static_assert(!F32 || TRAITS == USUAL_TRAITS);

    using sum_type = float;
    using scales = scale_ring<DTYPE, BACKWARD, HAS_ZEROS ? 2 : engine::SCALE_WINDOWS, TRAITS,
                              SPANS == 4 ? 4 : 1>;
    using scale = typename scales::scale;
    using term = low_rank_term<engine, DTYPE, BACKWARD>;
    using pair = operand_pair<DTYPE>;

    static constexpr tile_op OP =
        (tile_op)((BACKWARD ? TILE_BACKWARD_F32 : TILE_FORWARD_F32) + DTYPE - GPU_F32);
    static constexpr bool GROUPED = true;
    static constexpr int COPY_WARPS = PRODUCER_WARPS - scales::WARPS;
    static constexpr int STAGE_K = STEPS * TILE_STEP_K;
    static constexpr int X_BOXES = STEPS * (F32 ? TILE_F32_TERMS : 1);
    static constexpr int W_BOX_ROWS = BACKWARD ? STAGE_K : TILE_WIDTH;
    static constexpr int CODES_PER_BYTE = HAS_BYTES ? 1 : 2;
    static constexpr int W_BOX_BYTES = (BACKWARD ? TILE_WIDTH : STAGE_K) / CODES_PER_BYTE;

    /* Beside zero points there is no room for the exchange. */
    static constexpr bool JOINS_COLUMNS =
        BACKWARD && !F32 && HEIGHT >= 192 && !HAS_ZEROS && !HAS_BYTES;

    struct shared {
        table_for<TRAITS> pairs;
        scales ring;
        uint4 exchange[JOINS_COLUMNS ? CONSUMERS : 1];
    };

    int warp;
    std::conditional_t<HAS_BYTES, tile_bytes<DTYPE, BACKWARD, W_BOX_BYTES>,
                       tile_nibbles<DTYPE, BACKWARD, W_BOX_BYTES>>
        codes;
    typename scales::reader reader;
    const scale *slice; /* this lane's first scale of a stage */

    /* Backward a lane has a pair of scales for each octet of K, and forward one for each span. */
    struct alignas(BACKWARD ? 16 : sizeof(pair)) step_scales {
        pair of[BACKWARD ? 8 : SPANS];
    } own_scales, own_shifts;

    KB_MEMBER tile_4bit(const tile_params &p, const shared &memory)
        : warp(warp_id()), codes(p.product.weight, memory.pairs, warp) {}

    static KB_MEMBER void start_barriers(shared &memory) {
        memory.ring.start_barriers();
    }

    static KB_MEMBER void make_tables(const tile_params &p, shared &memory) {
        memory.pairs.template build<DTYPE>(p.product.weight, CONSUMERS);
    }

    static KB_MEMBER void prefetch(const tile_params &p, const schedule<HEIGHT> &work) {
        tile_part first;
        if (!p.range.offsets && part_cursor(p.cut).next(p.cut, INT_MAX, p.stages, first))
            scales::prefetch(p, work.at(first), first.first_stage * STAGE_K);
    }

    static KB_MEMBER int2 weight_box(const tile_params &p, const tile &t, int stage) {
        const int k = stage * STAGE_K;
        return make_int2((BACKWARD ? t.column : k) / CODES_PER_BYTE,
                         t.group * scales::stored_rows(p) + (BACKWARD ? k : t.column));
    }

    static KB_MEMBER void assist(const tile_params &p, const schedule<HEIGHT> &work,
                                 shared &memory) {
        if (!p.constant_weights)
            wait_for_inputs();
        const typename scales::decoder_type decoder(p.product.weight, p.scales,
                                                    memory.pairs.nested_values);
        decltype(reader.ring) ring = {0, 1};
        work.for_each_tile([&](const tile &t) {
            memory.ring.fill_all(p, decoder, t, t.first_stage * STAGE_K, t.end_stage * STAGE_K,
                                 ring);
        });
    }

    /* Of the tile's columns, the first of this lane's two. */
    KB_MEMBER int own_column() const {
        return codes.own_column(warp);
    }

    KB_MEMBER void take_scales(const tile_params &p, shared &memory) {
        const int place = own_column() >> (scales::STEP_SHIFT - p.fine_scales);
        slice = reader.take(p, memory.ring, STEPS) +
                (BACKWARD ? place * scales::SLICE + 16 * lane_in_quad() : own_column());
    }

    static KB_MEMBER step_scales load_scales(const tile_params &p, const scale *at) {
        step_scales loaded;
        if constexpr (BACKWARD) {
            loaded = *(const step_scales *)at;
        } else {
            KB_UNROLL
            for (int i = 0; i < SPANS; i++)
                loaded.of[i] =
                    *(const pair *)(at + (SPANS == 4 ? i : i * p.fine_scales) * scales::SLICE);
        }
        return loaded;
    }

    KB_MEMBER void load_step(const tile_params &p, const uint8_t *w, int step) {
        codes.load(w, step);
        const scale *at = slice + step * scales::step_stride(p);
        own_scales = load_scales(p, at);
        if constexpr (HAS_ZEROS)
            own_shifts = load_scales(p, at + scales::PLANE);
    }

    static KB_MEMBER pair of_operand(const step_scales &step, int i) {
        return step.of[BACKWARD ? i / 2 : i / (16 / SPANS)];
    }

    KB_MEMBER void add_shifts(uint32_t (&values)[16]) const {
        KB_UNROLL
        for (int i = 0; i < 16; i++)
            values[i] = BACKWARD ? add_pairs<DTYPE>(values[i], of_operand(own_shifts, i))
                                 : add_half<DTYPE>(values[i], of_operand(own_shifts, i), i % 2);
    }

    KB_MEMBER pair scaled(const pair *values, int i) const {
        const pair both = of_operand(own_scales, i);
        if constexpr (F32) {
            const float2 factor = BACKWARD ? both : join_pairs(both, both, i % 2);
            return make_float2(values[i].x * factor.x, values[i].y * factor.y);
        } else {
            return BACKWARD ? multiply_pairs<DTYPE>(values[i], both)
                            : multiply_by_half<DTYPE>(values[i], both, i % 2);
        }
    }

    template <class Stage>
    KB_MEMBER void begin_tile(const tile_params &p, const Stage &first, shared &memory) {
        take_scales(p, memory);
        if (!F32)
            load_step(p, first.w, 0);
    }

    /* While wgmma reads x, every trip to shared memory takes long. So a step makes just one that
     * it must wait for, to the table, and that overlaps the multiplications of the step before. */
    template <class Cursor>
    KB_MEMBER void multiply_steps(const tile_params &p, Cursor &cursor, shared &memory,
                                  float (&sums)[HEIGHT / 2]) {
        const auto &stage = cursor.stage();
        KB_UNROLL
        for (int step = 0; step < STEPS; step++) {
            uint32_t values[16], a[16];
            codes.look_up(values);
            if (step + 1 == STEPS && cursor.advance())
                take_scales(p, memory);
            if constexpr (HAS_ZEROS)
                add_shifts(values);
            engine::free_operand(values);
            KB_UNROLL
            for (int i = 0; i < 16; i++)
                a[i] = scaled(values, i);
            load_step(p, cursor.stage().w, (step + 1) % STEPS);
            engine::template multiply<DTYPE>(sums, a, stage.x[step]);
            if (step == 0)
                cursor.release_earlier();
        }
    }

    /* Tensor cores truncate as they add, so each step starts from zero, with its smallest terms. */
    template <class Stage>
    KB_MEMBER void multiply_terms(const tile_params &p, const Stage &stage,
                                  float (&sums)[HEIGHT / 2]) {
        static_assert(STEPS == 1);
        float2 values[16];
        load_step(p, stage.w, 0);
        codes.look_up(values);
        uint32_t a[TILE_F32_TERMS][16];
        KB_UNROLL
        for (int i = 0; i < 16; i++) {
            float2 rest = scaled(values, i);
            KB_UNROLL
            for (int term = 0; term < TILE_F32_TERMS; term++)
                a[term][i] = take_terms(rest.x, rest.y);
        }
        float step_sums[HEIGHT / 2] = {};
        engine::fix_operands(a, step_sums);
        KB_UNROLL
        for (int order = TILE_F32_TERMS - 1; order >= 0; order--) {
            KB_UNROLL
            for (int term = 0; term <= order; term++)
                engine::template multiply<GPU_BF16>(step_sums, a[term], stage.x[order - term]);
        }
        engine::finish_multiplying(step_sums);
        KB_UNROLL
        for (int i = 0; i < HEIGHT / 2; i++)
            sums[i] += step_sums[i];
    }

    template <class Cursor>
    KB_MEMBER void multiply_stage(const tile_params &p, Cursor &cursor, shared &memory,
                                  float (&sums)[HEIGHT / 2]) {
        if constexpr (F32) {
            cursor.release_earlier();
            multiply_terms(p, cursor.stage(), sums);
            if (cursor.advance())
                take_scales(p, memory);
        } else {
            multiply_steps(p, cursor, memory, sums);
        }
    }

    /* Backward, two warps hold alternate pairs of columns, and each would write half sectors. They
     * swap, so that each has all four columns of one of its two rows. */
    KB_MEMBER void store_joined(const tile_params &p, const tile &t, shared &memory,
                                const float (&sums)[HEIGHT / 2], uint32_t owned) const {
        const int side = warp % 2;
        const int column = t.column + own_column() - 2 * side;
        const int row = 2 * lane_in_quad() + side;
        const int rows = column < p.width ? t.rows - row : 0;
        uint16_t *at = (uint16_t *)p.product.y + (t.row + row) * p.product.ld_y + column;
        /* A thread writes where it has just read, so one barrier a round is enough. */
        int place = threadIdx.x;
        KB_UNROLL
        for (int first = 0; first < HEIGHT / 8; first += 4) {
            uint32_t kept[4], sent[4];
            KB_UNROLL
            for (int i = 0; i < 4; i++) {
                const float *s = &sums[4 * (first + i)];
                const uint32_t upper = narrow_pair(DTYPE, s[0], s[2]);
                const uint32_t lower = narrow_pair(DTYPE, s[1], s[3]);
                kept[i] = side ? lower : upper;
                sent[i] = side ? upper : lower;
            }
            memory.exchange[place] = make_uint4(sent[0], sent[1], sent[2], sent[3]);
            warp_pair_barrier(warp);
            place ^= WARP;
            const uint4 received = memory.exchange[place];
            KB_UNROLL
            for (int i = 0; i < 4; i++, at += 8 * p.product.ld_y) {
                const uint32_t other = chunk_word(received, i);
                if ((owned >> (first + i) & 1) && 8 * (first + i) < rows)
                    *(uint2 *)at = side ? make_uint2(other, kept[i]) : make_uint2(kept[i], other);
            }
        }
        static_assert(!JOINS_COLUMNS || HEIGHT / 32 % 2 == 0, "each thread ends at its own place");
    }

    KB_MEMBER void store(const tile_params &p, const tile &t, shared &memory,
                         float (&sums)[HEIGHT / 2], uint32_t owned) {
        reader.release(memory.ring);
        const matmul_params &product = p.product;
        if constexpr (JOINS_COLUMNS) {
            if (is_aligned(product.y, 8) && product.ld_y % 4 == 0) {
                store_joined(p, t, memory, sums, owned);
                return;
            }
        }
        const int column = t.column + own_column();
        float bias[2] = {0.0F, 0.0F};
        KB_UNROLL
        for (int i = 0; i < 2; i++)
            if (!BACKWARD && product.bias && column + i < p.width)
                bias[i] = load_value(DTYPE, product.bias, t.group * p.width + column + i);
        const auto pairs = [&](int octet, value_pair<scale> *out) {
            KB_UNROLL
            for (int row = 0; row < 2; row++) {
                const float first = sums[4 * octet + row] + bias[0];
                const float second = sums[4 * octet + row + 2] + bias[1];
                if constexpr (F32)
                    out[row] = {first, second};
                else
                    out[row] = as_halves(narrow_pair(DTYPE, first, second));
            }
        };
        store_pairs<HEIGHT>((scale *)product.y, product.ld_y, p.width, t, column, owned, pairs);
    }
};

/* The entries of one shape in a list of tile kernels. */
#define TILE_IN_16_BITS(name, backward, ...)                                                       \
    TILE_KERNEL(name, tile_4bit<__VA_ARGS__, GPU_F16, backward>),                                  \
        TILE_KERNEL(name, tile_4bit<__VA_ARGS__, GPU_BF16, backward>)
#define TILE_FORWARD_KERNELS(name, ...) TILE_IN_16_BITS(name, false, __VA_ARGS__)
#define TILE_BACKWARD_KERNELS(name, ...) TILE_IN_16_BITS(name, true, __VA_ARGS__)
#define TILE_4BIT_KERNELS(name, ...)                                                               \
    TILE_FORWARD_KERNELS(name, __VA_ARGS__), TILE_BACKWARD_KERNELS(name, __VA_ARGS__)
#define TILE_F32_KERNELS(name, ...)                                                                \
    TILE_KERNEL(name, tile_4bit<__VA_ARGS__, GPU_F32, false>),                                     \
        TILE_KERNEL(name, tile_4bit<__VA_ARGS__, GPU_F32, true>)

#endif
