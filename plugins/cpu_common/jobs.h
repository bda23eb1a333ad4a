// What Python tells the shared CPU kernels. cffi reads this file, so it has no #include or #if.
//
// A job is built once and then only read. It holds no operand's address: each run brings an array
// of addresses, `pointers`, and the job says which slot of it is whose. Strides are in bytes.

#define MAX_AXES 8
#define MAX_LOOPS 32

typedef void (*job_runner)(const void *job, const uintptr_t *pointers, char *workspace);

// Runs a job in the default floating-point mode, and restores the caller's.
void run_job(job_runner runner, const void *job, const uintptr_t *pointers, uintptr_t workspace);

// A job with its workspace. Its slots start at `first_slot` of the queue's pointers.
struct queued_job {
    job_runner runner;
    const void *job;
    ptrdiff_t first_slot;
    uintptr_t workspace;
};

// Runs the jobs in turn, as `run_job` does.
void run_jobs(const struct queued_job *jobs, int count, const uintptr_t *pointers);

// Where worker threads may run, if the thread that starts them has fewer CPUs than it has threads.
void set_usable_cpus(const int *cpus, int count);

// Floats come first, and of them only FP8 has a scale. U16 is for moving 16-bit floats untouched.
enum element { F32, F16, BF16, E4M3, E5M2, F64, I32, I8, U8, U16, I4, U4 };

// Python looks these up by the names in the core's list. Those from OP_ADD on take an operand.
// clang-format off
enum post_op_kind {
    OP_CLIP, OP_LEAKY_RELU, OP_HARDSWISH, OP_SCALED_HARDSWISH, OP_HARDSIGMOID, OP_LINEAR, OP_ROUND,
    OP_ABS, OP_SQRT, OP_SQUARE, OP_ELU, OP_SIGMOID, OP_SILU, OP_GELU, OP_GELU_TANH, OP_SOFTPLUS,
    OP_MISH, OP_POW, OP_TANH, OP_EXP, OP_LOG,
    OP_COARSE_GELU, OP_COARSE_GELU_TANH, OP_COARSE_SILU, OP_MEDIUM_GELU, OP_MEDIUM_GELU_TANH,
    // Quicker or more accurate than the defined bits, for float outputs.
    OP_FLOAT_SIGMOID, OP_FLOAT_SILU, OP_FLOAT_GELU, OP_FLOAT_GELU_TANH, OP_FLOAT_POW,
    OP_ADD, OP_SUB, OP_MUL, OP_DIV, OP_MIN, OP_MAX, OP_PRELU, OP_GE, OP_GT, OP_LE, OP_LT, OP_EQ,
    OP_NE
};
// clang-format on

// An operand as a matrix: a row for each position of the output, a column for each channel.
struct view {
    int slot;  // -1 if the operand is absent
    int element;
    int zero_point;
    float scale;
    ptrdiff_t channel_stride;
    ptrdiff_t strides[MAX_AXES];  // along the epilogue's position axes
};

struct post_op {
    int kind;
    float alpha, beta;
    struct view operand;
};

struct epilogue {
    int integer;  // The sums are int32, not float.
    int rank;     // Positions count through `sizes`, the last axis fastest.
    ptrdiff_t sizes[MAX_AXES], channels;
    const float *scales;  // (sx * sw[o]) / sy, readable for 64 values past the last channel
    struct view bias, z, out;
    int post_op_count;
    const struct post_op *post_ops;

    // A dense epilogue takes one pass. Its rank is 1 and its channels are contiguous; out is F32,
    // I8 or U8, and so are z and the post-ops' operands, which may also be F32 for each position;
    // and the bias is F32 or I32, and per channel. Its first `dense_op_count` post-ops are followed
    // by a clamp of t to these bounds, which for I8 and U8 lie within out's range. A simple
    // epilogue is a dense one with only that clamp, and can be applied in registers.
    int dense, dense_op_count, simple;
    float lowest, highest;
};

struct epilogue_job {
    int threads;
    ptrdiff_t positions, channels;
    struct view sums;
    struct epilogue epilogue;
};

// One loop of a strided copy. Strides count nibbles for I4 and U4.
struct loop {
    ptrdiff_t count, from, to;
    ptrdiff_t from_channel, to_channel;  // steps through each side's scales and zero points
};

enum copy_kind { COPY_BITS, COPY_LEVELS, COPY_REAL, FILL_ZERO, FILL_ZERO_POINT };

// A nest of at least two loops, outermost first. The last two make the tiles.
struct box {
    int kind, loop_count;
    struct loop start;  // the first element's offsets
    struct loop loops[MAX_LOOPS];
};

struct relayout_side {
    int element;
    const float *scales;
    const int32_t *zero_points;
};

// x is in slot 0 and out in slot 1. Boxes run in order, and later ones overwrite earlier ones.
struct relayout_job {
    int threads, box_count;
    const struct box *boxes;
    struct relayout_side from, to;
};
