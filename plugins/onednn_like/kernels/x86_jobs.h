// What Python tells the x86 kernels. It follows jobs.h, and cffi reads it too.

#define MAX_DEPTH 2048    // K lanes in one block of the sum
#define MAX_REPEATS 6     // matmul's batch axes
#define COLUMN_STEP 1088  // 256 floats, in an odd number of cache lines
#define STACK_SCRATCH 65536
#define STRIP_TILES 4         // Winograd stages this many tiles at once,
#define STRIP_K_LANES 64      // this deep.
#define FRESH_K_LANES 32      // It transforms so much of a panel, if it packs as it goes.
#define LEAST_WORD_LENGTH 64  // So many queries and keys pay for rounding attention to int16.

// Products work on 32-bit K lanes: one float, two int16 less their zero points, or four bytes.
enum lane_type { FLOATS, WORDS, BYTES };

// Python lays out the scratch memory. After any weights that are packed on each run, every thread
// has `bytes` of the workspace, or of its own stack if that is at most STACK_SCRATCH.
struct scratch {
    int threads;
    ptrdiff_t shared, bytes;
    ptrdiff_t table, positions, staged, sums, panel, fresh;  // offsets within a thread's part
};

// Output o and tap k read input o * stride - before + k * dilation.
struct axis {
    ptrdiff_t inputs, outputs, taps, stride, dilation, before;
    ptrdiff_t x_stride, w_stride, position_stride;
};

// A forward convolution of one group, in three dimensions. A matmul is one with a single tap, and
// a transposed convolution is one for each phase of its stride.
struct convolution {
    ptrdiff_t batch, in_channels, out_channels;
    struct axis axes[3];
    ptrdiff_t x_batch_stride, x_channel_stride;
    ptrdiff_t w_offset, w_in_stride, w_out_stride;
    ptrdiff_t first_position, position_batch_stride;  // as the epilogue counts positions
};

// x is in slot 0. The weights are `packed` if constant, and otherwise in their slot.
struct factors {
    int lane_type, x_element, x_zero_point, w_element, w_slot;
    const int32_t *w_zero_points;  // by the epilogue's channel
    const char *packed;
};

// An outer loop, over groups or a matmul's batch. `matrix` counts packed weight matrices.
struct repeat {
    ptrdiff_t count, x, w, matrix, position, channel;
};

enum feed {
    FEED_DIRECT,  // Rows point into x itself.
    FEED_STAGED,  // Rows are gathered and converted into scratch.
    FEED_LINES    // Lines of x are staged, and a line of taps is one run of K lanes in them.
};

// A convolution as a GEMM. Its sum is a sequence of segments, one for each tap or line of taps.
// A block of the sum is several whole segments, or part of one.
struct product {
    struct convolution conv;
    int feed;
    ptrdiff_t segments, k_lanes;  // in all, and in each segment
    ptrdiff_t block_segments, block_k_lanes;
    int narrow;  // It runs gemm/narrow.h.
    ptrdiff_t block_rows, block_panels;
    ptrdiff_t step_bytes;  // of a panel, for one K lane of the sum
    ptrdiff_t packed_offset, matrix_bytes;
    ptrdiff_t packed_together;  // panels
    int fetches_x;    // x is one dense matrix, and any weights stay in cache: fetch x ahead.
    int fetches_out;  // Rather fetch the output ahead, if that is dense float32.
};

struct gemm_job {
    struct scratch scratch;
    struct factors factors;
    struct epilogue epilogue;
    int halves, repeat_count, product_count;
    struct repeat repeats[MAX_REPEATS];
    const struct product *products;
};

// dw = x^T dy. dy is in slot 1, dw is the weights' slot, and dy's strides are the position strides.
struct gradient_job {
    struct scratch scratch;
    struct factors factors;
    struct product product;
    struct repeat groups;
    ptrdiff_t dy_channel_stride;
    struct view dbias;
};

// Winograd's tiles: 2x2 outputs, the same at stride 2, and 4x4. Each is numbered by its points
// along an axis, which are as many as the inputs that it spans.
enum form { F2 = 4, F2_STRIDED = 5, F4 = 6 };

struct winograd_job {
    struct scratch scratch;
    struct factors factors;
    struct epilogue epilogue;
    struct convolution conv;
    int form;
    int keeps_taps;  // The packed weights end with an untransformed copy.
    ptrdiff_t k_lanes, block_tiles, block_panels;
    ptrdiff_t row_bytes, plane_bytes;  // of transformed inputs
};

// A task of depthwise/ring.h, and how many lines of sums wait for the epilogue.
struct ring_blocks {
    ptrdiff_t rows, columns, channels, waiting_rows;
};

// Groups have as many input as output channels: 1, 2, 4 or 8. There are `channels` in all.
struct depthwise_job {
    struct scratch scratch;
    struct factors factors;
    struct epilogue epilogue;
    int phase_count, staged;
    const struct convolution *phases;
    ptrdiff_t channels, w_channel_stride;
    ptrdiff_t block_rows, block_columns, block_channels, line_bytes;
    ptrdiff_t sliding_rows;  // in a task of the sliding kernels, or 0 if the filter does not suit
    ptrdiff_t large_bands;   // of an image in depthwise/sliding_large.h, or 0 if that does not suit
    int holds_band;          // The scratch has room for such a band's sums.
    int packs_ring;          // The filter suits depthwise/ring.h, whose integer weights differ.
    struct ring_blocks ring;  // empty unless x suits it too
    // As if out were channels last. It is empty unless nchw_transpose.h may run.
    struct epilogue nhwc_epilogue;
};

// A few rows of a, times weights whose columns or rows are contiguous, and `w_stride` apart.
struct dots_job {
    struct scratch scratch;
    struct factors factors;
    struct epilogue epilogue;
    int by_rows;
    ptrdiff_t rows, depth, columns, block_columns;
    ptrdiff_t x_row_stride, x_stride, w_stride, row_bytes;
};

// One instruction set's build of the template. A pack_ runner writes weights to its workspace.
struct kernels {
    int lanes, tile_rows, tile_panels, vnni, screens;
    const struct operator_kernels *operators;
    job_runner relayout, epilogue, gemm, pack_gemm, winograd, pack_winograd, depthwise,
        pack_depthwise, dots, weight_gradient, depthwise_gradient, word_attention;
};

enum isa { ISA_PORTABLE, ISA_AVX2, ISA_AVX_VNNI, ISA_AVX512_BW, ISA_AVX512_VNNI };

// NULL if this CPU lacks the instruction set.
const struct kernels *kernels_for(int isa);

// Whether this is an Intel CPU with AVX-512, whose cores are far from the L3 cache.
int is_xeon(void);
