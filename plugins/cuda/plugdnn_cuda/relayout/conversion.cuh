// Converting one element from SRC to DST.
//
// Settings  MODE, and SRC_QUANTISED: the source has a scale.
#pragma once
#include "common/common.cuh"

enum Mode { move_bits, keep_levels, convert };

#include "settings.cuh"

struct QuantParams {
  float scale;
  int zero;
};

inline Bits<DST> converted(Bits<SRC> bits, QuantParams from, QuantParams to) {
  if constexpr (MODE == move_bits) return bits;
  else if constexpr (MODE == keep_levels)
    return saturate<DST>(i64(as_integer<SRC>(bits)) - from.zero + to.zero);
  else if constexpr (DST == f64 && SRC == s32 && !SRC_QUANTISED)
    return __double_as_longlong(int(bits));
  else {
    float real = centred<SRC>(bits, from.zero);
    if (SRC_QUANTISED) real = __fmul_rn(real, from.scale);
    if constexpr (is_float(DST)) return from_float<DST>(real);
    else return round_to<DST>(__fdiv_rn(real, to.scale), to.zero);
  }
}
