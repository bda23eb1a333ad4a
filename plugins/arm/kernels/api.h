// What Python tells the ARM kernels. cffi reads this file after jobs.h, so it has no #include.

// What multiplies. Integer data under ARM_FLOAT is converted, and its sums are converted back.
enum arithmetic { ARM_NEON, ARM_DOTPROD, ARM_I8MM, ARM_FLOAT };

// Of x and out, which are dense. NHWC stands for channels-last in any number of dimensions.
enum layout { NHWC, NCHW, NCHW44 };

// Output o and tap k read input o * stride - before + k * dilation.
struct axis {
    ptrdiff_t in, out, kernel, stride, dilation, before;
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
    const ptrdiff_t *matrix_offsets;  // NULL if all images share one filter and x is dense
    const ptrdiff_t *image_matrices, *image_offsets;
};

// The epilogues that neon_epilogue.c keeps in registers. All others go to the shared epilogue.h.
enum epilogue_kind {
    EPILOGUE_GENERAL,
    EPILOGUE_SATURATE,  // scale and round to 8 bits
    EPILOGUE_CLAMP,     // the same within narrower bounds, with or without an 8-bit z
    EPILOGUE_FLEXIBLE,  // also a float bias, hardswish, and float32 or int32 outputs
    EPILOGUE_FLOAT,     // float32 sums, bias, z and out, within bounds
};

struct job {
    const struct family *family;
    enum arithmetic arithmetic;
    enum layout layout;
    int threads;
    int variant;  // Its meaning is the family's.
    ptrdiff_t images, groups;
    ptrdiff_t in_channels, out_channels;  // of one group
    struct axis depth, height, width;

    int x_slot, x_element, x_zero_point;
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

extern const struct family *const IGEMM;
extern const struct family *const DEPTHWISE;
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
extern const job_runner RUN_RELAYOUT;
extern const job_runner RUN_EPILOGUE;
extern const struct operator_kernels OPERATOR_KERNELS;

bool has_dotprod(void);
bool has_i8mm(void);
