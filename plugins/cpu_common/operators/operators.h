// The operators between the layers. A plugin includes this in a translation unit of its own for
// each vector width, after its own versions of any functions that lie under an #ifndef.
#pragma once

#include "attention.h"
#include "elementwise.h"
#include "gather.h"
#include "grouped_product.h"
#include "normalize.h"
#include "pool.h"
#include "reduce.h"
#include "resize.h"
#include "softmax.h"

const struct operator_kernels OPERATOR_KERNELS = {
    .elementwise = run_elementwise,
    .reduce = run_reduce,
    .pool = run_pool,
    .resize = run_resize,
    .normalize = run_normalize,
    .softmax = run_softmax,
    .attention = run_attention,
    .gather = run_gather,
    .grouped = GROUPED_KERNEL,
};
