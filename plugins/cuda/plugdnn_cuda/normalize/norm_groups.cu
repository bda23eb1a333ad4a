// Group norm of large channels-last images, in two passes over x and three launches.
//
// Work      A block takes COLUMNS vectors of channels in a run of one image's pixels. The first
//           launch leaves each block's moments for each channel. The second adds them up for each
//           group, and leaves each channel's mean, factor and shift. The third applies those.
// Keeps     Sums have a fixed order. A thread sums differences from its own first value, and all
//           that is summed across threads is float64, so a large mean costs no accuracy.
// Settings  SRC, RESIDUAL, WEIGHT and BIAS: types, or none. VECTOR, COLUMNS.
#include "auxiliary/reduction.cuh"
#include "program.cuh"

constexpr int THREADS = 256, ROWS = THREADS / COLUMNS, UNROLL = 4;

struct Arguments {
  View<3> x, z, out;  // by vector of channels, pixel and image
  View<1> weight, bias;
  Divisor blocks[2];  // along the channels, and along the pixels
  i64 channels, group_channels, pixels, run_pixels;
  double inverse_count, epsilon;
  double2* moments;  // (images, runs, channels)
  float* affine;     // (images, 3, channels)
  i64 launch;
};

struct Tile {
  Index vector, run, image;
  bool exists;

  Tile(const Arguments& a, Index block) {
    const Position<3> at(block, a.blocks);
    vector = at.digit[0] * COLUMNS + threadIdx.x % COLUMNS, run = at.digit[1], image = at.digit[2];
    exists = i64(vector) * VECTOR < a.channels;
  }
  char* address(const View<3>& view, Index pixel) const {
    return view.base + i64(vector) * view.stride[0] + i64(pixel) * view.stride[1] +
           i64(image) * view.stride[2];
  }
  // Calls visit(x + z, pixel) for this thread's pixels.
  template <class Visit> void pass(const Arguments& a, Visit visit) const {
    const Index first = run * Index(a.run_pixels);
    const Index end = exists ? min(first + Index(a.run_pixels), Index(a.pixels)) : 0;
#pragma unroll 1
    for (Index pixel = first + threadIdx.x / COLUMNS; pixel < end; pixel += UNROLL * ROWS) {
      Vector<SRC, VECTOR, adjacent> x[UNROLL];
      Vector<RESIDUAL, VECTOR, adjacent> z[UNROLL];
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        const Index own = pixel + u * ROWS < end ? pixel + u * ROWS : pixel;
        x[u].load(address(a.x, own), 0);
        if (RESIDUAL != none) z[u].load(address(a.z, own), 0);
      }
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        float values[VECTOR];
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
          values[i] = x[u].real(i, a.x.scaling);
          if (RESIDUAL != none) values[i] += z[u].real(i, a.z.scaling);
        }
        visit(values, pixel + u * ROWS, u == 0 || pixel + u * ROWS < end);
      }
    }
  }
};

inline void take_moments(const Arguments& a) {
  const Tile tile(a, blockIdx.x);
  float pivot[VECTOR] = {}, sums[VECTOR] = {}, squares[VECTOR] = {};
  int count = 0;
  tile.pass(a, [&](const float* values, Index, bool is_inside) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      if (count == 0) pivot[i] = values[i];
      const float difference = values[i] - pivot[i];
      if (is_inside) sums[i] += difference, squares[i] += difference * difference;
    }
    count += is_inside;
  });
  double moments[2 * VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    moments[2 * i] = double(pivot[i]) * count + sums[i];
    moments[2 * i + 1] = squares[i] + pivot[i] * (moments[2 * i] + sums[i]);
  }
  const i64 run = tile.image * a.blocks[1].size + tile.run;
  combine_columns<THREADS>(moments, COLUMNS, Plus(), [&](int column, int i, double moment) {
    const i64 channel = i64(tile.vector - threadIdx.x % COLUMNS + column) * VECTOR;
    if (channel < a.channels)
      reinterpret_cast<double*>(a.moments + run * a.channels + channel)[i] = moment;
  });
}

// A block for each group of each image.
inline void find_affine(const Arguments& a) {
  const u32 width = a.group_channels, groups = u32(a.channels) / width, runs = a.blocks[1].size;
  const i64 image = blockIdx.x / groups, first = blockIdx.x % groups * width;
  double moments[2] = {};
  for (u32 i = threadIdx.x; i < runs * width; i += THREADS) {
    const double2 part = a.moments[(image * runs + i / width) * a.channels + first + i % width];
    moments[0] += part.x, moments[1] += part.y;
  }
  combine_threads<THREADS>(moments, 1, THREADS, Plus());
  const double mean = moments[0] * a.inverse_count;
  const float variance = larger(moments[1] * a.inverse_count - mean * mean, 0);
  const float pivot = mean, rest = mean - pivot, inverse = rsqrtf(variance + float(a.epsilon));
  for (i64 channel = first + threadIdx.x; channel < first + width; channel += THREADS) {
    float factor = inverse, shift = 0;
    if (WEIGHT != none)
      factor *= load_real<WEIGHT>(a.weight.base + channel * a.weight.stride[0], {});
    if (BIAS != none) shift = load_real<BIAS>(a.bias.base + channel * a.bias.stride[0], {});
    float* affine = a.affine + image * 3 * a.channels + channel;
    affine[0] = pivot, affine[a.channels] = factor, affine[2 * a.channels] = shift - rest * factor;
  }
}

// The last blocks go first, since their pixels may still be in the cache.
inline void apply_affine(const Arguments& a) {
  const Tile tile(a, gridDim.x - 1 - blockIdx.x);
  if (!tile.exists) return;
  Vector<f32, VECTOR, adjacent> affine[3];
#pragma unroll
  for (int i = 0; i < 3; ++i)
    affine[i].load(reinterpret_cast<char*>(a.affine + (i64(tile.image) * 3 + i) * a.channels +
                                           tile.vector * VECTOR),
                   0);
  tile.pass(a, [&](float* values, Index pixel, bool is_inside) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i)
      values[i] = activation(
          fmaf(values[i] - affine[0].real(i, {}), affine[1].real(i, {}), affine[2].real(i, {})));
    const auto encoded = encode<VECTOR, adjacent, false>(values, a.out.scaling);
    if (is_inside) encoded.store(tile.address(a.out, pixel), 0);
  });
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        4) void norm_groups(const __grid_constant__ Arguments a) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (a.launch == 0) take_moments(a);
  else if (a.launch == 1) find_affine(a);
  else apply_affine(a);
}
