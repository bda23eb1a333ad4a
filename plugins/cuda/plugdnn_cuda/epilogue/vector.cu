// An epilogue by itself, at the speed of memory.
//
// Work    A thread finishes RUN outputs that are adjacent in memory. It reads all of its inputs
//         before it writes, so z may be the output.
// Axes    Those of the output, innermost first, merged wherever every operand allows it. The first
//         counts runs. `channel` is walked like an operand, and gives the index of the scales.
// Settings  AXES. X_ACCESS, BIAS_ACCESS, Z_ACCESS: how each is read along a run.
enum Access { vector, broadcast, gather };
#include "common/epilogue.cuh"

constexpr int MOST_AXES = 8;

struct Walk {
  char* base;
  i64 strides[MOST_AXES];
};

struct VectorEpilogueArguments {
  Walk x, bias, z, out, channel, operands[MOST_POST_OPS];
  EpilogueArguments epilogue;
  Divisor extents[MOST_AXES];
  u32 count;
};

using Coordinates = u32[AXES];

inline i64 offset_in(const Walk& walk, const Coordinates& at) {
  i64 offset = 0;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) offset += at[axis] * walk.strides[axis];
  return offset;
}

template <Type T, Access ACCESS> inline auto load_run(const Walk& walk, const Coordinates& at) {
  Bytes<RUN * size_of(T)> run = {};
  if constexpr (T != none) {
    const char* const first = walk.base + offset_in(walk, at);
    if constexpr (ACCESS == vector) run.load(first);
    else {
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        run.template put<T>(i, load_bits<T>(first, ACCESS == gather ? i * walk.strides[0] : 0));
    }
  }
  return run;
}

extern "C" __global__ __launch_bounds__(256) void vector_epilogue(
    const __grid_constant__ VectorEpilogueArguments a) {
  u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  const bool idle = index >= a.count;
  Coordinates at;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis)
    at[axis] = fast_divmod(index, a.extents[axis]) * (axis ? 1 : RUN);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (idle) return;

  const auto sums = load_run<SRC, X_ACCESS>(a.x, at);
  const auto biases = load_run<BIAS, BIAS_ACCESS>(a.bias, at);
  const auto residuals = load_run<RESIDUAL, Z_ACCESS>(a.z, at);
  const i64 channel = offset_in(a.channel, at);
  Bytes<RUN * size_of(DST)> outputs;
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    Sum sum = INTEGER_SUMS ? Sum(int(sums.word[i])) : Sum(__uint_as_float(sums.word[i]));
    if constexpr (INTEGER_BIAS) sum += as_integer<BIAS>(biases.get<BIAS>(i));
    const float bias = FLOAT_BIAS ? scaled_bias(a.epilogue, biases.get<BIAS>(i)) : 0;
    const float z = centred<RESIDUAL>(residuals.get<RESIDUAL>(i), a.epilogue.z_zero);
    const float multiplier =
        SCALED ? multiplier_of(a.epilogue, channel + i * a.channel.strides[0]) : 1;
    outputs.put<DST>(i, apply_epilogue(sum, multiplier, bias, z, a.epilogue, [&](int step) {
                       const Walk& operand = a.operands[step];
                       return Place{operand.base, offset_in(operand, at) + i * operand.strides[0]};
                     }));
  }
  outputs.store(a.out.base + offset_in(a.out, at));
}
