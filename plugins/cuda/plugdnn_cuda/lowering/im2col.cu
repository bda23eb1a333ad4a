// Unfolds an image into columns: out[n, c, ky, kx, y, x] is the input that tap (ky, kx) meets at
// output (y, x), or the zero point in the padding.
//
// Work    A thread writes RUN elements that are adjacent in the output, along its axis
//         ORDER::at(0).
// Settings  ORDER: the output's axes, fastest first. WHOLE_RUNS: a run is adjacent and aligned in x
//         too.
#include "common/image.cuh"
#include "settings.cuh"

enum { image_axis, channel_axis, tap_y_axis, tap_x_axis, y_axis, x_axis, AXES };

struct UnfoldedAxis {
  int stride, dilation, before;  // A flipped filter has a negative dilation.
};

struct Im2colArguments {
  Image x;
  char* out;
  UnfoldedAxis down, across;
  Divisor extents[6];  // in ORDER, the first in runs
  i64 out_strides[6];
  u32 count, padding;
};

extern "C" __global__ __launch_bounds__(256) void im2col(
    const __grid_constant__ Im2colArguments a) {
  u32 rest = blockIdx.x * blockDim.x + threadIdx.x, at[AXES];
  const bool idle = rest >= a.count;
  char* out = a.out;
#pragma unroll
  for (int i = 0; i < AXES; ++i)
    out += (at[ORDER::at(i)] = fast_divmod(rest, a.extents[i]) * (i ? 1 : RUN)) * a.out_strides[i];
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (idle) return;

  Bytes<RUN * size_of(SRC)> run;
  bool inside;
  const char* from;
#pragma unroll
  for (int i = 0; i < RUN; ++i, ++at[ORDER::at(0)]) {
    if (!WHOLE_RUNS || !i) {
      const int y = at[y_axis] * a.down.stride + at[tap_y_axis] * a.down.dilation - a.down.before;
      const int x =
          at[x_axis] * a.across.stride + at[tap_x_axis] * a.across.dilation - a.across.before;
      inside = (u32(y) < a.x.height) & (u32(x) < a.x.width);
      from = plane_of<SRC>(a.x, at[image_axis], at[channel_axis]) + pixel_offset(a.x, y, x);
    }
    run.put<SRC>(i, inside && !WHOLE_RUNS ? load_bits<SRC>(from, 0) : a.padding);
  }
  if (WHOLE_RUNS && inside) run.load(from);
  run.store(out);
}
