// An interpreter whose registers are tiles in the L1 cache, so that decoding costs little.
//
// A register of float32 rows is not copied: it points into its operand, and the last instruction
// writes straight to out. Other tiles are dense, so that rows of three channels fill vectors too.
// A broadcast input is loaded again only when its address moves.
// A function of one 8-bit input is first evaluated for all 256 values, and then looked up.
// A quantised result of a factor and a term for each column (a gate, or a batch norm that
// stands by itself) takes one pass, with each operation rounded as the interpreter would.
#pragma once

#include "tiles.h"

enum { REGISTER_FILE_BYTES = 64 << 10, MOST_REGISTERS = 512, TASK_TILES = 16 };

struct frame {
    char homes[REGISTER_FILE_BYTES] ALIGNED;
    struct float_rows registers[MOST_REGISTERS];
    struct block loaded[MAX_INPUTS];  // what each input's real register holds
};

INLINE vfloat floored(vfloat x) {
    const vfloat near = round_even(x);
    return choose(near > x, near - 1, near);
}

INLINE vfloat rounded_to(int element, vfloat x) {
    char narrow[sizeof x];
    store_narrow(narrow, element, (vint)x);
    return (vfloat)load_wide(narrow, element);
}

OUTLINE vfloat from_libm(int op, vfloat x, vfloat y) {
    EACH_LANE(i) {
        if (op == POWER) x[i] = powf(x[i], y[i]);
        else x[i] = op == SIN ? sinf(x[i]) : op == COS ? cosf(x[i]) : erff(x[i]);
    }
    return x;
}

// Doubles are exact while the quotient has at most 24 bits, and far quicker than the C library.
OUTLINE vfloat exact_remainder(vfloat x, vfloat y) {
    EACH_LANE(i) {
        const double quotient = (double)x[i] / y[i];
        if (fabs(quotient) < 0x1p24 && fabsf(y[i]) < INFINITY)
            x[i] = copysignf(x[i] - (double)(int)quotient * y[i], x[i]);
        else x[i] = fmodf(x[i], y[i]);
    }
    return x;
}

INLINE void run_on_reals(const struct instruction *step, const struct float_rows *registers,
                         struct float_rows to, ptrdiff_t rows, ptrdiff_t columns) {
    const int op = step->op, *args = step->args;
    const struct float_rows from[] = {registers[args[0]], registers[args[1]], registers[args[2]]};
    const vfloat low = splat(step->alpha), high = splat(step->beta);
    switch (op) {
    case OP_ADD: CHEAP_MAP(clamp(X(0) + X(1), low, high)); break;
    case OP_MUL: CHEAP_MAP(clamp(X(0) * X(1), low, high)); break;
    case MUL_ADD: CHEAP_MAP(clamp(X(0) * X(1) + X(2), low, high)); break;
    case OP_SUB: MAP(X(0) - X(1)); break;
    case OP_DIV: MAP(X(0) / X(1)); break;
    case OP_MIN ... OP_NE: MAP(binary(op, X(0), X(1))); break;
    case COPY: CHEAP_MAP(X(0)); break;
    case WHERE: MAP(choose(X(0) != 0, X(1), X(2))); break;
    case NEG: MAP(-X(0)); break;
    case FLOOR: MAP(floored(X(0))); break;
    case CEIL: MAP(-floored(-X(0))); break;
    case TO_FLOAT16: MAP(rounded_to(F16, X(0))); break;
    case TO_BFLOAT16: MAP(rounded_to(BF16, X(0))); break;
    case FMOD: MAP(exact_remainder(X(0), X(1))); break;
    case SIN ... POWER: MAP(from_libm(op, X(0), X(1))); break;
    default: map_activation(op, step->alpha, step->beta, to, from[0], rows, columns);
    }
}

INLINE int64_t truncated(float x) {
    return fabsf(x) < 0x1p63f ? (int64_t)x : x > 0 ? INT64_MAX : x < 0 ? INT64_MIN : 0;
}

INLINE int64_t floor_quotient(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return (uint64_t)a * b;  // Both would trap.
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// A comparison gives a real.
OUTLINE void run_on_integers(const struct instruction *step, const struct float_rows *registers,
                             char *to, ptrdiff_t count) {
    const int64_t *a = (int64_t *)registers[step->args[0]].data;
    const int64_t *b = (int64_t *)registers[step->args[1]].data;
    const int64_t *c = (int64_t *)registers[step->args[2]].data;
#define EACH(type, result)                                   \
    for (ptrdiff_t i = 0; i < count; i++) {                  \
        const type value = result;                           \
        memcpy(to + i * sizeof value, &value, sizeof value); \
    }                                                        \
    break
    switch (step->op) {
    case TO_INTEGER: EACH(int64_t, truncated(float_at(a, i)));
    case TO_REAL: EACH(float, a[i]);
    case INTEGER_ADD: EACH(uint64_t, (uint64_t)a[i] + b[i]);
    case INTEGER_SUB: EACH(uint64_t, (uint64_t)a[i] - b[i]);
    case INTEGER_MUL: EACH(uint64_t, (uint64_t)a[i] * b[i]);
    case INTEGER_NEG: EACH(uint64_t, -(uint64_t)a[i]);
    case INTEGER_FLOOR_DIV: EACH(int64_t, floor_quotient(a[i], b[i]));
    case INTEGER_MIN: EACH(int64_t, MIN(a[i], b[i]));
    case INTEGER_MAX: EACH(int64_t, MAX(a[i], b[i]));
    case INTEGER_BIT_AND: EACH(int64_t, a[i] & b[i]);
    case INTEGER_BIT_OR: EACH(int64_t, a[i] | b[i]);
    case INTEGER_BIT_XOR: EACH(int64_t, a[i] ^ b[i]);
    case INTEGER_EQ: EACH(float, a[i] == b[i]);
    case INTEGER_NE: EACH(float, a[i] != b[i]);
    case INTEGER_LT: EACH(float, a[i] < b[i]);
    case INTEGER_LE: EACH(float, a[i] <= b[i]);
    case INTEGER_GT: EACH(float, a[i] > b[i]);
    case INTEGER_GE: EACH(float, a[i] >= b[i]);
    default: EACH(int64_t, a[i] ? b[i] : c[i]);
    }
#undef EACH
}

OUTLINE void move_integers(int64_t *tile, struct block b, int storing) {
    const int bytes = bytes_of(b.element);
    for (; b.rows; b.rows--, b.data += b.row_stride)
        for (ptrdiff_t c = 0; c < b.columns; c++, tile++) {
            if (storing) move_element(b.data + c * b.column_stride, tile, bytes);
            else *tile = load_integer(b.data + c * b.column_stride, b.element);
        }
}

// Fills the constants' registers for tiles of up to `count` values.
OUTLINE void open_frame(struct frame *frame, const struct elementwise_job *job, ptrdiff_t count) {
    const struct program *program = job->program;
    for (int i = 0; i < job->input_count; i++) frame->loaded[i].rows = 0;
    for (int i = 0; i < program->count; i++) {
        const struct instruction step = program->instructions[i];
        char *home = frame->homes + step.target * program->register_bytes;
        if (step.op == REAL_CONSTANT)
            for (ptrdiff_t c = 0; c < count; c += LANES)
                store_float(home + 4 * c, splat(step.alpha));
        if (step.op == INTEGER_CONSTANT)
            for (ptrdiff_t c = 0; c < count; c++) ((int64_t *)home)[c] = step.value;
    }
}

INLINE int is_same_block(const struct block *a, const struct block *b) {
    return a->data == b->data && a->rows == b->rows && a->columns == b->columns;
}

OUTLINE void evaluate_tile(struct frame *frame, const struct elementwise_job *job,
                           const struct block *inputs, const struct block *out) {
    const struct program *program = job->program;
    const ptrdiff_t pitch = out->columns, count = out->rows * pitch;
    // Rows of whole vectors may lie anywhere. Any others are run as one long row.
    const int by_rows = pitch % LANES == 0 && pitch >= 4 * LANES && !program->has_integers;
    const ptrdiff_t rows = by_rows ? out->rows : 1, columns = by_rows ? pitch : count;
#define IN_PLACE(b) (has_float_rows(b) && columns % LANES == 0 && (by_rows || is_one_run(b)))
    struct float_rows result = {0};
    for (int i = 0; i < program->count; i++) {
        const struct instruction *step = program->instructions + i;
        result =
            (struct float_rows){frame->homes + step->target * program->register_bytes, 4 * pitch};
        if (i == program->count - 1 && IN_PLACE(out))
            result = (struct float_rows){out->data, out->row_stride};
        if (step->op == LOAD_REAL) {
            const struct block *input = inputs + step->value;
            if (IN_PLACE(input)) {
                result = (struct float_rows){input->data, input->row_stride};
            } else if (!is_same_block(input, frame->loaded + step->value)) {
                load_operand((float *)result.data, pitch, *input, job->inputs + step->value);
                frame->loaded[step->value] = *input;
            }
        } else if (step->op == LOAD_INTEGER) {
            move_integers((int64_t *)result.data, inputs[step->value], 0);
        } else if (step->op > INTEGER_CONSTANT) {
            run_on_integers(step, frame->registers, result.data, count);
        } else if (step->op != REAL_CONSTANT && step->op != INTEGER_CONSTANT) {
            run_on_reals(step, frame->registers, result, rows, columns);
        }
        frame->registers[step->target] = result;
    }
    if (program->gives_integers) move_integers((int64_t *)result.data, *out, 1);
    else if (!IN_PLACE(out)) store_reals(*out, (float *)result.data, pitch, &job->out, EXACTLY);
#undef IN_PLACE
}

struct elementwise_launch {
    const struct elementwise_job *job;
    const uintptr_t *pointers;
    ptrdiff_t tiles;
    int is_identity;
    uint8_t table[256] ALIGNED;
};

static void elementwise_task(const void *context, ptrdiff_t task, int thread) {
    const struct elementwise_launch *launch = context;
    const struct elementwise_job *job = launch->job;
    struct frame frame;
    struct corner corner;
    struct block inputs[MAX_INPUTS];
    open_frame(&frame, job, job->walk.tile_rows * job->walk.tile_columns);
    for (ptrdiff_t i = task * TASK_TILES; i < MIN(launch->tiles, (task + 1) * TASK_TILES); i++) {
        find_tile(&corner, &job->walk, 0, i);
        for (int n = 0; n < job->input_count; n++)
            inputs[n] = block_at(job->inputs + n, launch->pointers, &corner);
        const struct block out = block_at(&job->out, launch->pointers, &corner);
        evaluate_tile(&frame, job, inputs, &out);
    }
}

// Looks up as many of the first bytes as suits its vectors, and returns their number.
#ifndef look_up_vectors
#define look_up_vectors(to, from, count, table) 0
#endif

static void table_task(const void *context, ptrdiff_t task, int thread) {
    const struct elementwise_launch *launch = context;
    const struct elementwise_job *job = launch->job;
    struct corner corner;
    for (ptrdiff_t i = task * TASK_TILES; i < MIN(launch->tiles, (task + 1) * TASK_TILES); i++) {
        find_tile(&corner, &job->walk, 0, i);
        const struct block x = block_at(job->inputs + job->table_input, launch->pointers, &corner);
        const struct block out = block_at(&job->out, launch->pointers, &corner);
        for (ptrdiff_t r = 0; r < out.rows; r++) {
            const uint8_t *from = (uint8_t *)x.data + r * x.row_stride, *table = launch->table;
            uint8_t *to = (uint8_t *)out.data + r * out.row_stride;
            if (launch->is_identity) memmove(to, from, out.columns);
            else
                for (ptrdiff_t c = look_up_vectors(to, from, out.columns, table); c < out.columns;
                     c++)
                    to[c] = table[from[c]];
        }
    }
}

struct affine {
    const char *factors, *terms;  // float32; there may be no terms
    float lowest, highest;
};

// Quantises clamp(x * factor + term), in rows of at least 2 * LANES values. out may be x itself.
// Dividing and clamping both keep order, so one clamp after the division does for two.
INLINE void affine_rows(struct block out, const struct operand *to, struct block x,
                        const struct operand *from, int element, struct affine a) {
    const float scale = to->scale, x_scale = from->scale;
    const int zero_point = to->zero_point, x_zero_point = from->zero_point;
    const vfloat least = splat(lowest_of(out.element) - zero_point), most = least + 255;
    const vfloat lowest = clamp(splat(a.lowest) / scale, least, most);
    const vfloat highest = clamp(splat(a.highest) / scale, least, most);
    const ptrdiff_t last = out.columns - 2 * LANES;
#define QUANTISE(levels, c)                                                                     \
    do {                                                                                        \
        vfloat t[2];                                                                            \
        EACH_OF(i, 2) {                                                                         \
            const ptrdiff_t at = c + i * LANES;                                                 \
            const vint stored = load_wide(x.data + at * size_of(element), element);             \
            t[i] = element == F32 ? (vfloat)stored : to_float(stored - x_zero_point) * x_scale; \
            t[i] *= load_float(a.factors + 4 * at);                                             \
            if (a.terms) t[i] += load_float(a.terms + 4 * at);                                  \
            t[i] = clamp(t[i] / scale, lowest, highest);                                        \
        }                                                                                       \
        store_quantised(levels, t[0], t[1], zero_point, out.element == I8);                     \
    } while (0)
    for (; out.rows; out.rows--, out.data += out.row_stride, x.data += x.row_stride) {
        char ending[2 * LANES];  // It may overlap the levels before it, and so is read first.
        QUANTISE(ending, last);
        for (ptrdiff_t c = 0; c < last; c += 2 * LANES) QUANTISE(out.data + c, c);
        memcpy(out.data + last, ending, sizeof ending);
    }
#undef QUANTISE
}

OUTLINE void quantise_affine(struct block out, const struct operand *to, struct block x,
                             const struct operand *from, struct affine a) {
    if (x.element == F32) affine_rows(out, to, x, from, F32, a);
    else if (x.element == I8) affine_rows(out, to, x, from, I8, a);
    else affine_rows(out, to, x, from, U8, a);
}

static void affine_task(const void *context, ptrdiff_t task, int thread) {
    const struct elementwise_launch *launch = context;
    const struct elementwise_job *job = launch->job;
    const struct instruction *step = job->program->instructions + job->program->count - 1;
    const struct operand *x = job->inputs + job->affine_inputs[0];
    struct corner corner;
    for (ptrdiff_t i = task * TASK_TILES; i < MIN(launch->tiles, (task + 1) * TASK_TILES); i++) {
        find_tile(&corner, &job->walk, 0, i);
#define BLOCK_OF(operand) block_at(operand, launch->pointers, &corner)
#define ROW_OF(n) BLOCK_OF(job->inputs + job->affine_inputs[n]).data
        const struct affine affine = {ROW_OF(1), step->op == MUL_ADD ? ROW_OF(2) : NULL,
                                      step->alpha, step->beta};
        quantise_affine(BLOCK_OF(&job->out), &job->out, BLOCK_OF(x), x, affine);
#undef ROW_OF
#undef BLOCK_OF
    }
}

OUTLINE void fill_table(struct elementwise_launch *launch) {
    const struct elementwise_job *job = launch->job;
    struct frame frame;
    struct block inputs[MAX_INPUTS];
    char bytes[256];
    for (int i = 0; i < 256; i++) bytes[i] = i;
    for (int n = 0; n < job->input_count; n++) {
        const int varies = n == job->table_input;
        char *data = varies ? bytes : origin_of(job->inputs + n, launch->pointers);
        inputs[n] = (struct block){data, job->inputs[n].element, 1, 256, 0, varies};
    }
    open_frame(&frame, job, 256);
    evaluate_tile(&frame, job, inputs,
                  &(struct block){(char *)launch->table, job->out.element, 1, 256, 0, 1});
    launch->is_identity = !memcmp(bytes, launch->table, 256);
}

static void run_elementwise(const void *elementwise, const uintptr_t *pointers, char *workspace) {
    const struct elementwise_job *job = elementwise;
    struct elementwise_launch launch = {job, pointers, tiles_in(&job->walk, 0)};
    if (job->table_input >= 0) fill_table(&launch);
    const task_function task = job->table_input >= 0        ? table_task
                               : job->affine_inputs[0] >= 0 ? affine_task
                                                            : elementwise_task;
    parallel_for(job->threads, ceil_div(launch.tiles, TASK_TILES), task, &launch);
}
