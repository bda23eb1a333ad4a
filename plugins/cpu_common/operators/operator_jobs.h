// What Python tells the operators between the layers. cffi reads this file after jobs.h.
//
// Python sorts and merges a problem's axes, so a job's axes are not the tensors' own. The last two
// are the rows and columns of its tiles, unless the job says otherwise.

#define MAX_WALK 12
#define MAX_INPUTS 16

enum { I64 = 16 };  // One more `enum element`. A bool is a U8.

struct operand {
    int slot;  // -1 if it is absent. It then reads as `scale` everywhere.
    int element, zero_point;
    float scale;
    ptrdiff_t strides[MAX_WALK];
};

struct walk {
    int rank;
    ptrdiff_t sizes[MAX_WALK];
    ptrdiff_t tile_rows, tile_columns;  // the most that a tile has
};

// An instruction is one of these or an `enum post_op_kind`. Integers are int64, and reals float32.
enum opcode {
    LOAD_REAL = 128,
    REAL_CONSTANT,
    COPY,
    MUL_ADD,
    WHERE,
    NEG,
    FLOOR,
    CEIL,
    TO_FLOAT16,
    TO_BFLOAT16,
    FMOD,
    SIN,
    COS,
    ERF,
    POWER,
    LOAD_INTEGER,
    INTEGER_CONSTANT,
    TO_INTEGER,
    TO_REAL,
    INTEGER_ADD,
    INTEGER_SUB,
    INTEGER_MUL,
    INTEGER_NEG,
    INTEGER_FLOOR_DIV,
    INTEGER_MIN,
    INTEGER_MAX,
    INTEGER_BIT_AND,
    INTEGER_BIT_OR,
    INTEGER_BIT_XOR,
    INTEGER_EQ,
    INTEGER_NE,
    INTEGER_LT,
    INTEGER_LE,
    INTEGER_GT,
    INTEGER_GE,
    INTEGER_WHERE
};

struct instruction {
    int op, target, args[3];  // registers; the target is none of the arguments
    float alpha, beta;        // also a real constant, or the bounds of OP_ADD, OP_MUL and MUL_ADD
    int64_t value;            // an integer constant, or the input to load
};

// A load or a constant has its register to itself. The last instruction gives the result, and is
// neither if that is a real.
struct program {
    int count, registers, has_integers, gives_integers;
    ptrdiff_t register_bytes;
    const struct instruction *instructions;
};

struct elementwise_job {
    int threads, input_count;
    int table_input;       // the only input that varies, if it and out are rows of bytes; or -1
    int affine_inputs[3];  // x, its factors and any terms, if affine_rows can run it; or -1
    const struct program *program;
    struct walk walk;
    struct operand out;
    const struct operand *inputs;
};

enum fold_kind { FOLD_SUM, FOLD_MAX, FOLD_MIN, FOLD_MAX_ABS };

// The axes that are kept come first, and there is at least one of either kind.
struct reduce_job {
    int threads, kind, kept;
    int across;      // Vectors run along the last kept axis, and not along the last reduced one.
    int integers;    // x holds plain integers,
    int to_integer;  // and so does out.
    int to_bool;
    ptrdiff_t divisor;
    struct walk walk;  // A task has tile_columns outputs.
    struct operand x, out;
};

struct pool_axis {
    const int64_t *first, *taps, *counted;
    ptrdiff_t step;
};

// The axes of this job and the next are out's N, D, H, W and C.
struct pool_job {
    int threads, kind, keeps_levels;
    ptrdiff_t most_taps;
    struct walk walk;
    struct operand x, out;
    struct pool_axis axes[3];
};

struct resize_axis {
    const int64_t *lower, *upper;
    const float *weight;  // NULL if the axis is not interpolated
};

struct resize_job {
    int threads, keeps_bits;
    struct walk walk;
    struct operand x, out;
    struct resize_axis axes[3];
};

// SHORT_ROWS: each row has its own statistics and fits a tile, and all have the same weights.
// ANY_AXES: the first `outer` axes choose a set of statistics, and at least two more span it.
// CHANNELS_LAST: the axes are batch, space and channels, and a tile has whole groups.
enum normalize_method { SHORT_ROWS, ANY_AXES, CHANNELS_LAST };

struct normalize_job {
    int threads, method, outer, centres;
    ptrdiff_t group_channels;
    float epsilon;
    int activation;  // -1 for none
    float alpha, beta;
    struct walk walk;
    struct operand x, z, weight, bias, out;
};

// Along the columns.
struct softmax_job {
    int threads, log;
    struct walk walk;
    struct operand x, out;
};

// Strides are in logical order. Each thread has `thread_bytes` of the workspace.
struct attention_job {
    int threads, causal;
    float scale;
    ptrdiff_t batch, heads, groups, queries, keys, head_size, value_size;
    ptrdiff_t block_queries, tile_keys, thread_bytes;
    ptrdiff_t packed_offset;  // where, in those, a kernel may keep a head's k and v
    struct operand q, k, v, mask, out;
};

// Each row is a run of one entry. The workspace is an int64, which receives an invalid index.
struct gather_job {
    int threads, keeps_bits;
    ptrdiff_t entries, entry_stride;
    const float *scales;  // for each entry, or NULL
    const int32_t *zero_points;
    struct walk walk;
    struct operand indices, table, out;
};

#define GROUPED_STACK_BYTES 71680

// A thread's `thread_bytes` hold its sums, its rows of x, a tile of dequantised weights unless
// there are few rows, and a tile of words unless they are `packed`. They lie on the stack if they
// fit, and otherwise in the workspace.
struct grouped_job {
    int threads, bits, zero_points_vary, w_slot;
    uint32_t signs;  // Flipping these bits of a word makes its levels unsigned.
    ptrdiff_t rows, inputs, group_size;
    ptrdiff_t block_rows, block_panels, thread_bytes;
    const uint32_t *packed;  // NULL if the weights come with the call, dense, in `w_slot`
    const float *scales;
    const uint8_t *zero_points;  // of the unsigned levels; those of one group, unless they vary
    struct operand x;
    struct epilogue epilogue;
};

// The sizes are those of grouped_product.h.
struct grouped_kernel {
    job_runner run, pack;
    int panel, few_rows, few_rows_depth, tile_depth, x_padding;
};

struct operator_kernels {
    job_runner elementwise, reduce, pool, resize, normalize, softmax, attention, gather;
    struct grouped_kernel grouped;
};
