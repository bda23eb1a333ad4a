// Max and average pooling, over windows that slide or that adapt to the output's size.
//
// Settings  Those of pixels.cuh. HOW and LONG: as for Reducer. KERNEL, STRIDE and DILATION: the
//           window, or empty lists if it adapts. UNROLLED: it is small, so all its loads are issued
//           together. COUNT_PADDING.
#include "auxiliary/pixels.cuh"
#include "auxiliary/reduction.cuh"

struct PoolAxis {
  i64 size, before, after;
};

struct Arguments {
  Images images;
  PoolAxis axes[DIMS];
};

// A window along one axis, cut to the input. An average divides by the product of `counted`.
struct Span {
  Coordinate first, taps, counted;
};

inline Span span_of(const Arguments& a, int d, Index output) {
  const Coordinate size = a.axes[d].size;
  if constexpr (KERNEL::size == 0) {
    const Divisor& outputs = a.images.extents[2 + d];
    Index first = output * size, end = first + size + Index(outputs.size) - 1;
    fast_divmod(first, outputs), fast_divmod(end, outputs);
    return {Coordinate(first), Coordinate(end - first), Coordinate(end - first)};
  }
  const Coordinate step = DILATION::at(d), kernel = KERNEL::at(d);
  const Coordinate start = Coordinate(output) * STRIDE::at(d) - Coordinate(a.axes[d].before);
  auto taps_before = [&](Coordinate end) {
    return min(max(end - start + step - 1, Coordinate(0)) / step, kernel);
  };
  const Coordinate skipped = taps_before(0), taps = taps_before(size) - skipped;
  return {start + skipped * step, taps,
          COUNT_PADDING ? taps_before(size + Coordinate(a.axes[d].after)) : taps};
}

// Calls take(pixel, counts) for each tap. An unrolled window repeats its last tap, which does not
// count, in place of those that were cut.
template <int D, class Take>
inline void visit(const View<AXES>& x, const char* from, const Span* spans, bool counts,
                  Take& take) {
  if constexpr (D == DIMS) {
    Pixel pixel;
    pixel.load(from, x.step);
    take(pixel, counts);
  } else {
    const i64 step = x.stride[2 + D] * (KERNEL::size ? DILATION::at(KERNEL::size ? D : 0) : 1);
    if constexpr (UNROLLED) {
#pragma unroll
      for (int k = 0; k < KERNEL::at(D); ++k) {
        const bool is_inside = k == 0 || k < spans[D].taps;
        if (k > 0 && is_inside) from += step;
        visit<D + 1>(x, from, spans, counts && is_inside, take);
      }
    } else {
#pragma unroll(D == DIMS - 1 ? 4 : 1)
      for (Coordinate k = 0; k < spans[D].taps; ++k)
        visit<D + 1>(x, from + k * step, spans, true, take);
    }
  }
}

// The maximum of narrow elements, two to an instruction. A 16-bit maximum has the right high byte,
// so bytes need two: one as they lie, and one shifted up.
struct PackedMaximum {
  static constexpr int WORDS = VECTOR * size_of(SRC) / 4;
  static constexpr u32 LOWEST = SRC == f16    ? 0xFC00FC00
                                : SRC == bf16 ? 0xFF80FF80
                                : SRC == s8   ? 0x80008000
                                              : 0;
  u32 high[WORDS + 1], low[WORDS + 1];

  PackedMaximum() {
#pragma unroll
    for (int i = 0; i < WORDS; ++i) high[i] = low[i] = LOWEST;
  }
  static u32 of(u32 a, u32 b) {
    if constexpr (SRC == f16) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else if constexpr (SRC == bf16) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else a = SRC == s8 ? __vmaxs2(a, b) : __vmaxu2(a, b);
    return a;
  }
  void operator()(const Pixel& pixel, bool) {
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      high[i] = of(high[i], pixel.packed.word[i]);
      if (size_of(SRC) == 1) low[i] = of(low[i], pixel.packed.word[i] << 8);
    }
  }
  Pixel result() const {
    Pixel pixel;
#pragma unroll
    for (int i = 0; i < WORDS; ++i)
      pixel.packed.word[i] = size_of(SRC) == 1 ? __byte_perm(low[i], high[i], 0x7351) : high[i];
    return pixel;
  }
};

extern "C" __global__ __launch_bounds__(256) void pool(const __grid_constant__ Arguments a) {
  const View<AXES>&x = a.images.x, &out = a.images.out;
  const Position<AXES> at = a.images.position();
  const char* from = a.images.origin(at);
  Span spans[DIMS];
  i64 taps = 1, counted = 1;
#pragma unroll
  for (int d = 0; d < DIMS; ++d) {
    spans[d] = span_of(a, d, at.digit[2 + d]);
    from += spans[d].first * x.stride[2 + d];
    taps *= spans[d].taps, counted *= spans[d].counted;
  }
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (global_thread() >= Index(a.images.threads)) return;

  if constexpr (HOW == by_max && FROM == adjacent && size_of(SRC) < 4 && !is_float8(SRC) &&
                PackedMaximum::WORDS && __CUDA_ARCH__ >= 800) {
    PackedMaximum maximum;
    visit<0>(x, from, spans, true, maximum);
    store_converted<MOVES, TO>(out, out.at(at), maximum.result(), x.scaling);
  } else {
    using R = Reducer<HOW, SRC, LONG>;
    R::Value values[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] = R::identity();
    auto take = [&](const Pixel& pixel, bool counts) {
      R::take(values, HOW == by_max || counts ? pixel : Pixel{}, x.scaling);
    };
    visit<0>(x, from, spans, true, take);
    const float scale = holds_integers(SRC) ? x.scaling.scale : 1;
    const float factor = HOW == by_max ? scale : __fdiv_rn(scale, counted);
    float reals[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i)
      reals[i] = __fmul_rn(R::centred(values[i], taps, x.scaling), factor);
    store_reals<VECTOR, TO>(out, out.at(at), reals);
  }
}
