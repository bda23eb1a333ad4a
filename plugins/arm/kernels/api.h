// What Python tells the ARM kernels. cffi reads this file after jobs.h, so it has no #include.

// What multiplies. Integer data under ARM_FLOAT is converted, and its sums are converted back.
enum arithmetic { ARM_NEON, ARM_DOTPROD, ARM_I8MM, ARM_FLOAT };

// Of x and out. NHWC stands for channels-last in any number of dimensions, where pixels may lie
// further apart than their channels need. The others are dense.
enum layout { NHWC, NCHW, NCHW44 };

// Output o and tap k read input o * stride - before + k * dilation.
struct axis {
    ptrdiff_t in, out, kernel, stride, dilation, before;
};

// The outputs of a phase along an axis of `size` in out: first, first + step and so on.
struct spread {
    ptrdiff_t size, first, step;
};

// The outputs of a transposed convolution that meet the same taps. They are a forward convolution.
struct phase {
    struct axis depth, height, width;
    struct spread spreads[3];
    ptrdiff_t first_tap;  // among the filter's `taps`, which lists those of each phase in turn
};

// Weight (o, i, tap) lies outs[o] + ins[i] + taps[tap] bytes into its matrix: any layout is such
// a sum, and a flipped filter is only another order of taps.
struct filter {
    int slot;
    int element;
    const ptrdiff_t *outs, *ins, *taps;
    bool outs_adjoin, ins_adjoin;  // The offsets are those of consecutive elements.
    const int32_t *zero_points;    // one for each output channel
    bool is_centred;               // All zero points are 0 (signed) or 128 (unsigned).
    int reach;                     // the most that |weight - zero point| can be
};

// For a matmul with many right-hand matrices, each image has its own x and filter.
struct batch {
    ptrdiff_t matrices;
    const ptrdiff_t *matrix_offsets;  // NULL if all images share one filter
    const ptrdiff_t *image_matrices, *image_offsets;
};

// The epilogues that neon_epilogue.c keeps in registers. All others go to the shared epilogue.h.
enum epilogue_kind {
    EPILOGUE_GENERAL,
    EPILOGUE_REQUANTISE,  // scale, add any float bias and 8-bit z, and round to 8 bits in bounds
    EPILOGUE_FLEXIBLE,    // also hardswish, NaN, and float32 or int32 outputs
    EPILOGUE_FLOAT,       // float32 sums, bias, z and out, within bounds
};

struct job {
    const struct family *family;
    enum arithmetic arithmetic;
    enum layout layout;
    int threads;
    int variant;  // Its meaning is the family's.
    ptrdiff_t images, groups;
    ptrdiff_t in_channels, out_channels;  // of one group
    struct axis depth, height, width;     // unless it has phases
    ptrdiff_t phase_count;
    const struct phase *phases;
    const struct spread *spreads;  // of a phase that leaves gaps in out; set by family.c

    int x_slot, x_element, x_zero_point;
    ptrdiff_t x_pitch;  // in NHWC, the bytes from one pixel to the next
    struct filter filter;
    struct batch batch;
    const char *packed;  // NULL if the weights come with each run

    struct view bias;  // an int32 for each channel, where sums start; the epilogue leaves it out
    struct epilogue epilogue;
    enum epilogue_kind epilogue_kind;
    bool hardswish;
    float lowest, highest;  // bounds of t, for all but EPILOGUE_GENERAL

    // The epilogue sees an NCHW44 operand as 4 channels. Each later block is this much further on.
    int slots;
    const ptrdiff_t *block_skips;
};

// A float32 tensor in any strides. `outer` steps through images, or a filter's output channels.
struct strided {
    int slot;  // -1 if it is absent
    ptrdiff_t offset, outer, channel, depth, height, width;
};

// The gradient for the weights and the bias of the forward convolution that the axes describe.
struct gradient_job {
    int threads;
    ptrdiff_t images, groups;
    ptrdiff_t in_channels, out_channels;  // of one group
    struct axis depth, height, width;
    struct strided x, dy, dw, dbias;
};

extern const struct family *const IGEMM;
extern const struct family *const DEPTHWISE;
extern const struct family *const DEPTHWISE_3X3;
extern const struct family *const CHANWISE;
extern const struct family *const DIRECT;    // variant: 1 for a task per group, else 0
extern const struct family *const WINOGRAD;  // variant: tiles in a task, a multiple of 4 up to 32

// These two need only the fields before `x_slot`, and `x_element` and `batch.matrices`.
ptrdiff_t packed_bytes(const struct job *job);
ptrdiff_t scratch_bytes(const struct job *job);

// Writes the packed weights to its workspace.
extern const job_runner RUN_PACKING;

// The workspace holds the packed weights, unless the job has them, and then the scratch.
extern const job_runner RUN_CONVOLUTION;
extern const job_runner RUN_WEIGHT_GRADIENT;
extern const job_runner RUN_DEPTHWISE_GRADIENT;
extern const job_runner RUN_RELAYOUT;
extern const job_runner RUN_EPILOGUE;
extern const struct operator_kernels OPERATOR_KERNELS;

bool has_dotprod(void);
bool has_i8mm(void);
