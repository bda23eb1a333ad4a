// Every kernel, for one instruction set. The build compiles this file once for each, with
// KERNELS naming the table, LANES the vector's width, and VNNI 0 or 1.
#include "isa.h"

#include "depthwise/depthwise.h"
#include "depthwise/gradient.h"
#include "gemm/dots.h"
#include "epilogue_operator.h"
#include "gemm/gemm.h"
#include "gemm/gradient.h"
#include "relayout.h"
#include "winograd/winograd.h"
#include "word_attention.h"

extern const struct operator_kernels OPERATOR_KERNELS;  // operators.c

const struct kernels KERNELS = {
    .lanes = LANES,
    .tile_rows = WIDEST_TILE_ROWS,
    .tile_panels = TILE_PANELS,
    .vnni = VNNI,
    .screens = SCREENS,
    .operators = &OPERATOR_KERNELS,
    .relayout = run_relayout,
    .epilogue = run_epilogue,
    .gemm = run_gemm,
    .pack_gemm = pack_gemm,
    .winograd = run_winograd,
    .pack_winograd = pack_winograd,
    .depthwise = run_depthwise,
    .pack_depthwise = pack_depthwise,
    .dots = run_dots,
    .weight_gradient = run_weight_gradient,
    .depthwise_gradient = run_depthwise_gradient,
    .word_attention = run_word_attention,
};
