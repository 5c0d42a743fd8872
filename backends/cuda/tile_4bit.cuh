/* 4-bit weights as operand A of a tile, in either direction. A step is 64 values of depth.
 *
 * Forward, a stored byte is one operand register, and lane t of a quad needs byte t of each word of
 * its two rows. Backward, the depth runs down the stored rows: a transposing load gives a lane the
 * same byte of two rows, and their pairs are turned. Either way a lane's two operand rows are
 * neighbouring output columns.
 *
 * In f32 both operands are split into three bf16 terms, and the six products that reach f32's
 * precision are taken. */
#ifndef KBIT_CUDA_TILE_4BIT_CUH
#define KBIT_CUDA_TILE_4BIT_CUH

#include "backends/cuda/split_f32.cuh"
#include "backends/cuda/tile_scales.cuh"

template <class Shape, int DTYPE, bool BACKWARD> struct tile_4bit : Shape {
    using Shape::HEIGHT;
    using Shape::STEPS;
    using typename Shape::engine;
    using sum_type = float;
    using scales = scale_ring<DTYPE, BACKWARD, engine::SCALE_WINDOWS>;
    using scale = typename scales::scale;

    static constexpr bool F32 = DTYPE == GPU_F32;
    /* Two values that are neighbours along the depth. */
    using pair = std::conditional_t<F32, float2, uint32_t>;

    static constexpr tile_op OP =
        (tile_op)((BACKWARD ? TILE_BACKWARD_F32 : TILE_FORWARD_F32) + DTYPE - GPU_F32);
    static constexpr bool GROUPED = true;
    static constexpr int COPY_WARPS = PRODUCER_WARPS - scales::WARPS;
    static constexpr int STAGE_DEPTH = STEPS * TILE_STEP_DEPTH;
    static constexpr int X_BOXES = STEPS * (F32 ? TILE_F32_TERMS : 1);
    static constexpr int W_BOX_ROWS = BACKWARD ? STAGE_DEPTH : TILE_WIDTH;
    static constexpr int W_BOX_BYTES = (BACKWARD ? TILE_WIDTH : STAGE_DEPTH) / 2;

    static constexpr bool JOINS_COLUMNS = BACKWARD && !F32 && HEIGHT >= 192;

    struct shared {
        pair_table pairs;
        scales ring;
        uint4 exchange[JOINS_COLUMNS ? CONSUMERS : 1];
    };

    pair_lookup<DTYPE> lookup;
    typename scales::reader reader;
    int warp;
    /* Of this lane's first load from a box of weights, and of its byte in a word. */
    uint32_t box_offset, selector;

    KB_MEMBER tile_4bit(const tile_params &, const shared &memory)
        : lookup(memory.pairs), warp(warp_id()) {
        box_offset = swizzled<W_BOX_BYTES>(BACKWARD ? lane_id() * W_BOX_BYTES + warp / 2 * 16
                                                    : own_column() * W_BOX_BYTES);
        selector = byte_selector(BACKWARD ? warp % 2 : lane_in_quad());
        /* The assembler would work these out again in every step, but not across a shuffle. */
        box_offset = __shfl_sync(0xffffffffU, box_offset, lane_id());
        selector = __shfl_sync(0xffffffffU, selector, lane_id());
    }

    static KB_MEMBER void start(const tile_params &p, shared &memory) {
        memory.ring.start();
        memory.pairs.template build<DTYPE>(p.product.weight);
    }

    static KB_MEMBER int2 weight_box(const tile_params &p, const tile &t, int stage) {
        const int k = stage * STAGE_DEPTH;
        return make_int2((BACKWARD ? t.column : k) / 2,
                         t.group * scales::stored_rows(p) + (BACKWARD ? k : t.column));
    }

    static KB_MEMBER void assist(const tile_params &p, const schedule<HEIGHT> &work,
                                 shared &memory) {
        if (!p.constant_weights)
            wait_for_inputs();
        const float offset = weight_offset(&p.product.weight);
        ring_position<engine::SCALE_WINDOWS> ring = {0, 1};
        work.for_each_tile([&](const tile &t) {
            KB_NO_UNROLL
            for (int step = work.first_stage * STEPS; step < work.end_stage * STEPS;
                 step += scales::steps_per_window(p), ring.advance(1))
                memory.ring.fill(p, memory.pairs, t, step * TILE_STEP_DEPTH, offset, ring);
        });
    }

    /* Of the tile's columns, the first of this lane's two. */
    KB_MEMBER int own_column() const {
        return BACKWARD ? warp / 2 * 32 + 4 * quad_id() + warp % 2 * 2 : warp * 16 + 2 * quad_id();
    }

    /* The first, or the second, of both pairs. */
    static KB_MEMBER pair join(pair a, pair b, int which) {
        if constexpr (F32)
            return which ? make_float2(a.y, b.y) : make_float2(a.x, b.x);
        else
            return which ? high_halves(a, b) : low_halves(a, b);
    }

    /* These give the 16 operand pairs of a step, and what to multiply each by. */
    KB_MEMBER void look_up_forward(const tile_params &p, const uint8_t *w, const scale *slice,
                                   int step, pair *values, pair *factors) const {
        KB_UNROLL
        for (int half = 0; half < 2; half++) {
            const pair both =
                *(const pair *)(slice + half * p.fine_scales * scales::SLICE + own_column());
            KB_UNROLL
            for (int row = 0; row < 2; row++) {
                /* Both rows lie in one line of the swizzle. */
                const uint32_t at = box_offset ^ (row * W_BOX_BYTES + step * 32 + half * 16);
                const uint4 words = *(const uint4 *)(w + at);
                KB_UNROLL
                for (int i = 0; i < 4; i++) {
                    values[8 * half + 2 * i + row] = lookup(chunk_word(words, i), selector);
                    factors[8 * half + 2 * i + row] = join(both, both, row);
                }
            }
        }
    }

    KB_MEMBER void look_up_backward(const tile_params &p, const uint8_t *w, const scale *slice,
                                    int step, pair *values, pair *factors) const {
        struct alignas(16) row_scales {
            pair of_octet[8];
        };
        const int place = warp >> (2 - p.fine_scales);
        const row_scales mine =
            ((const row_scales *)(slice + place * scales::SLICE))[lane_in_quad()];
        KB_UNROLL
        for (int half = 0; half < 2; half++) {
            const int row = step * TILE_STEP_DEPTH + half * WARP;
            const uint4 words =
                load_matrices<true>(shared_address(w) + box_offset + row * W_BOX_BYTES);
            KB_UNROLL
            for (int i = 0; i < 4; i++) {
                const pair even = lookup(chunk_word(words, i), selector);
                const pair odd = lookup(chunk_word(words, i), selector << 16);
                KB_UNROLL
                for (int column = 0; column < 2; column++) {
                    values[8 * half + 2 * i + column] = join(even, odd, column);
                    factors[8 * half + 2 * i + column] = mine.of_octet[4 * half + i];
                }
            }
        }
    }

    /* The table loads of this step have overlapped the multiplications of the one before. */
    template <class Box>
    static KB_MEMBER void multiply_step(uint32_t (&values)[16], const uint32_t *factors,
                                        const Box *x, float (&sums)[HEIGHT / 2]) {
        engine::free_operand(values);
        uint32_t a[16];
        KB_UNROLL
        for (int i = 0; i < 16; i++)
            a[i] = multiply_pairs<DTYPE>(values[i], factors[i]);
        engine::template multiply<DTYPE>(sums, a, *x);
    }

    /* Tensor cores truncate as they add, so each step starts from zero, with its smallest terms. */
    template <class Box>
    static KB_MEMBER void multiply_step(float2 (&values)[16], const float2 *factors, const Box *x,
                                        float (&sums)[HEIGHT / 2]) {
        uint32_t a[TILE_F32_TERMS][16];
        KB_UNROLL
        for (int i = 0; i < 16; i++) {
            float low = values[i].x * factors[i].x;
            float high = values[i].y * factors[i].y;
            KB_UNROLL
            for (int term = 0; term < TILE_F32_TERMS; term++)
                a[term][i] = take_terms(low, high);
        }
        float step_sums[HEIGHT / 2] = {};
        engine::fix_operands(a, step_sums);
        KB_UNROLL
        for (int order = TILE_F32_TERMS - 1; order >= 0; order--) {
            KB_UNROLL
            for (int term = 0; term <= order; term++)
                engine::template multiply<GPU_BF16>(step_sums, a[term], x[order - term]);
        }
        engine::finish_multiplying(step_sums);
        KB_UNROLL
        for (int i = 0; i < HEIGHT / 2; i++)
            sums[i] += step_sums[i];
    }

    template <class Stage, class Release>
    KB_MEMBER void multiply_stage(const tile_params &p, const Stage &stage, shared &memory,
                                  float (&sums)[HEIGHT / 2], Release release) {
        const scale *slice = reader.take(p, memory.ring, STEPS);
        if (F32)
            release();
        KB_UNROLL
        for (int step = 0; step < STEPS; step++, slice += scales::step_stride(p)) {
            pair values[16], factors[16];
            if (BACKWARD)
                look_up_backward(p, stage.w, slice, step, values, factors);
            else
                look_up_forward(p, stage.w, slice, step, values, factors);
            multiply_step(values, factors, stage.x + step * X_BOXES / STEPS, sums);
            if (!F32 && step == 0)
                release();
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
#define TILE_BOTH_DIRECTIONS(name, dtype, ...)                                                     \
    TILE_KERNEL(name, tile_4bit<__VA_ARGS__, dtype, false>),                                       \
        TILE_KERNEL(name, tile_4bit<__VA_ARGS__, dtype, true>)
#define TILE_F32_KERNELS(name, ...) TILE_BOTH_DIRECTIONS(name, GPU_F32, __VA_ARGS__)
#define TILE_4BIT_KERNELS(name, ...)                                                               \
    TILE_BOTH_DIRECTIONS(name, GPU_F16, __VA_ARGS__),                                              \
        TILE_BOTH_DIRECTIONS(name, GPU_BF16, __VA_ARGS__)

#endif
