// The weight gradient's stages, and the two ways to fill them.
//
// Stage   PIXELS rows of dy and of x, each cut into swizzled panels 128 bytes wide. A panel of x
//         holds one tap's channels if TMA loads it; cp.async takes a tap for each 16 bytes.
#pragma once
#include "igemm/gradient/gradient.cuh"
#include "common/hopper.cuh"

constexpr int SIZE = size_of(SRC), UNIT = FMA == with_wgmma ? 128 : 32,
              THREADS = UNIT * UNITS_DOWN * UNITS_ACROSS;
constexpr int ROWS = UNIT_ROWS * UNITS_DOWN, COLUMNS = UNIT_COLUMNS * UNITS_ACROSS,
              PER_CHUNK = 16 / SIZE;
constexpr int DY_PANELS = ROWS * SIZE / 128, X_PANELS = COLUMNS * SIZE / 128,
              PANEL_BYTES = PIXELS * 128;
constexpr int STAGE_BYTES = (DY_PANELS + X_PANELS) * PANEL_BYTES, PIXELS_AT_ONCE = THREADS / 8;
constexpr int AHEAD = STAGES - (FMA == with_wgmma ? 2 : 1), SUMS = UNIT_ROWS * UNIT_COLUMNS / UNIT;

// The chunk that starts at this channel, counted through the panels.
inline u32 chunk_at(u32 panels, int pixel, int channel) {
  return panels + channel * SIZE / 128 * PANEL_BYTES +
         swizzled(pixel * 128 + channel * SIZE % 128, 128);
}

// A thread copies the same chunk of each panel, for a few pixels a step.
struct ThreadLoader {
  i64 offsets[X_PANELS];
  int by[X_PANELS][3], bytes[X_PANELS], first_output;

  ThreadLoader(const GradientArguments& a, const TensorMap*, int row_tile, int column_tile) {
    first_output = row_tile * ROWS + threadIdx.x % 8 * PER_CHUNK;
    const int first_input =
        first_input_of(row_tile * ROWS, a.group_outputs, a.group_inputs, PER_CHUNK);
#pragma unroll
    for (int panel = 0; panel < X_PANELS; ++panel) {
      u32 tap = column_tile * COLUMNS + (panel * 8 + threadIdx.x % 8) * PER_CHUNK;
      const int channel = first_input + fast_divmod(tap, a.width);
      bytes[panel] = tap < a.taps ? min(max(a.in_channels - channel, 0) * SIZE, 16) : 0;
      offsets[panel] = channel * SIZE;
#pragma unroll
      for (int i = 0; i < DIMS; tap /= a.axes[i++].taps) {
        by[panel][i] = tap % a.axes[i].taps * a.axes[i].dilation;
        offsets[panel] += by[panel][i] * a.x.strides[i];
      }
    }
  }

  void initialise(u32) const {}

  void load(const GradientArguments& a, u32 stage, int step, u32) const {
#pragma unroll
    for (int done = 0; done < PIXELS; done += PIXELS_AT_ONCE) {
      const int row = done + threadIdx.x / 8;
      if (PIXELS % PIXELS_AT_ONCE && row >= PIXELS) break;
      u32 pixel = step * PIXELS + row;
      const bool exists = pixel < a.pixels;
      const char *x = a.x.base, *dy = a.dy.base + first_output * SIZE;
      int corner[3];
#pragma unroll
      for (int i = 0; i < DIMS; ++i) {
        const int along = fast_divmod(pixel, a.grid[i]);
        corner[i] = input_of(a.axes[i], along, 0);
        x += corner[i] * a.x.strides[i], dy += along * a.dy.strides[i];
      }
      x += pixel * a.x.image_stride, dy += pixel * a.dy.image_stride;
      const u32 to = chunk_at(stage, row, threadIdx.x % 8 * PER_CHUNK);
#pragma unroll
      for (int panel = 0; panel < DY_PANELS; ++panel) {
        const int count =
            exists ? min(max((a.out_channels - first_output) * SIZE - panel * 128, 0), 16) : 0;
        copy_chunk(to + panel * PANEL_BYTES, count ? dy + panel * 128 : a.dy.base, count);
      }
#pragma unroll
      for (int panel = 0; panel < X_PANELS; ++panel) {
        bool inside = exists && bytes[panel];
#pragma unroll
        for (int i = 0; i < DIMS; ++i) inside &= u32(corner[i] + by[panel][i]) < a.axes[i].size;
        copy_chunk(to + (DY_PANELS + panel) * PANEL_BYTES, inside ? x + offsets[panel] : a.x.base,
                   inside ? bytes[panel] : 0);
      }
    }
  }
};

// The warps share the panels out, and one lane of each asks for its own.
struct TmaLoader {
  static constexpr int WARPS = THREADS / 32, PANELS = DY_PANELS + X_PANELS,
                       EACH = (PANELS + WARPS - 1) / WARPS;
  const TensorMap* maps;
  int warp, channels[EACH], by[EACH][3] = {};

  TmaLoader(const GradientArguments& a, const TensorMap* maps, int row_tile, int column_tile)
      : maps(maps), warp(__shfl_sync(~0u, threadIdx.x / 32, 0)) {
#pragma unroll
    for (int j = 0; j < EACH; ++j) {
      const int panel = warp + j * WARPS;
      channels[j] = row_tile * ROWS + panel * 128 / SIZE;
      if (panel < DY_PANELS) continue;
      u32 tap = column_tile * COLUMNS + (panel - DY_PANELS) * 128 / SIZE;
      channels[j] = first_input_of(row_tile * ROWS, a.group_outputs, a.group_inputs, PER_CHUNK) +
                    fast_divmod(tap, a.width);
#pragma unroll
      for (int i = 0; i < DIMS; ++i) by[j][i] = fast_divmod(tap, a.filter[i]) * a.axes[i].dilation;
    }
  }

  void initialise(u32 full) const {
    if (elect_one()) {
      if (warp < 2) prefetch_map(maps + warp);
#pragma unroll 1
      for (int i = warp; i < STAGES; i += WARPS) barrier_init(full + 8 * i, PANELS);
    }
    publish_shared_memory();
    __syncthreads();
  }

  void load(const GradientArguments& a, u32 stage, int step, u32 full) const {
    if (warp >= PANELS || !elect_one()) return;
    u32 image = step * PIXELS;
    int along[3], corner[3];
#pragma unroll
    for (int i = 0; i < DIMS; ++i) along[i] = fast_divmod(image, a.grid[i]);
#pragma unroll
    for (int j = 0; j < EACH; ++j) {
      const int panel = warp + j * WARPS, is_dy = panel < DY_PANELS;
      if (panel >= PANELS) break;
#pragma unroll
      for (int i = 0; i < DIMS; ++i)
        corner[i] = is_dy ? along[i] : input_of(a.axes[i], along[i], 0);
      barrier_expect(full, PANEL_BYTES);
      load_pixels<DIMS>(stage + panel * PANEL_BYTES, maps + is_dy, full, channels[j], corner, image,
                        by[j]);
    }
  }
};
