// The epilogue for a run of outputs that are stored together, with packed conversions.
//
// Settings  Those of epilogue.cuh, and OUT_ZERO: the output has a zero point.
#pragma once
#include "common/bytes.cuh"
#include "common/operands.cuh"

constexpr bool ends_in(int op) { return POST_OPS::size && POST_OPS::at(POST_OPS::size - 1) == op; }
constexpr bool ENDS_IN_RELU = ends_in(op_relu);
constexpr bool is_clamp(int op) { return op == op_relu || op == op_clip; }
constexpr bool only_clamps(int i = 0) {
  return i == POST_OPS::size || (is_clamp(POST_OPS::at(i)) && only_clamps(i + 1));
}
constexpr bool MAY_BE_NAN =
    !INTEGER_SUMS || FLOAT_BIAS || !holds_integers(RESIDUAL) || !only_clamps();
constexpr bool UNSIGNED_DST = DST == u8 || DST == u4;
// A last ReLU costs little or nothing when it is left to the conversion.
constexpr bool CONVERSION_RELU =
    ENDS_IN_RELU && (size_of(DST) == 2 || is_float8(DST) ||
                     (size_of(DST) == 1 && (!MAY_BE_NAN || (UNSIGNED_DST && !OUT_ZERO))));

// A last SiLU is left doubled for the addition that rounds it, which can halve it for nothing.
constexpr bool DOUBLED_SILU = ends_in(op_coarse_silu) && OUT_ZERO && !is_nibble(DST);

// Two 16-bit floats in a word.
inline u32 pack_halves(float low, float high) {
#if __CUDA_ARCH__ < 800
  if (CONVERSION_RELU) low = larger(low, 0), high = larger(high, 0);
  return from_float<DST>(low) | from_float<DST>(high) << 16;
#else
  u32 word;
  if (DST == f16 && CONVERSION_RELU)
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else if (DST == f16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else if (CONVERSION_RELU)
    asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#endif
}

// Four FP8 values in a word.
inline u32 pack_float8s(const float* t) {
  return to_float8s<DST == e4m3, CONVERSION_RELU>(t[0], t[1]) |
         to_float8s<DST == e4m3, CONVERSION_RELU>(t[2], t[3]) << 16;
}

// Four values, rounded and saturated to bytes. With 4 bits, only each byte's low half counts.
inline u32 pack_bytes(const float* t, const EpilogueArguments& epilogue) {
  const int zero = OUT_ZERO ? epilogue.out_zero : 0;
  float values[4];
  if constexpr (CONVERSION_RELU && (OUT_ZERO || is_nibble(DST))) {
    // Saturating at 0 is the ReLU. Capped beforehand, all four take their zero point in one
    // addition.
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = smaller(t[i], highest(DST) - zero);
    const u32 levels = round_to_bytes<true>(values), offset = -lowest(DST);
    return OUT_ZERO ? (levels + (zero + offset) * 0x01010101) ^ offset * 0x01010101 : levels;
  } else {
    // With a zero point, signed bytes are made as unsigned ones, for which NaN's 0 is the lowest
    // value.
    constexpr int OFFSET = DST == s8 && OUT_ZERO ? 128 : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float value = is_nibble(DST) ? smaller(t[i], highest(DST) - zero) : t[i];
      if (CONVERSION_RELU && DST == s8) value = fmaxf(value, 0);  // F2IP does this for nothing.
      else if (DST == s4) value = fmaxf(value, lowest(DST) - zero);
      else if (MAY_BE_NAN && DST == s8 && !OUT_ZERO) value = fmaxf(value, -512.0f);
      // The zero point is added after rounding, which adding and taking away 1.5 * 2^23 does.
      values[i] = OUT_ZERO ? __fadd_rn(DOUBLED_SILU ? fmaf(value, 0.5f, 0x1.8p23f)
                                                    : __fadd_rn(value, 0x1.8p23f),
                                       float(zero + OFFSET) - 0x1.8p23f)
                           : value;
    }
    return round_to_bytes < UNSIGNED_DST || OFFSET > (values) ^ OFFSET * 0x01010101u;
  }
}

// Eight values, likewise, as nibbles.
inline u32 pack_nibbles(const float* t, const EpilogueArguments& epilogue) {
  const float even[] = {t[0], t[2], t[4], t[6]}, odd[] = {t[1], t[3], t[5], t[7]};
  const u32 low = pack_bytes(even, epilogue), high = pack_bytes(odd, epilogue);
  return DST == u4 || CONVERSION_RELU ? low + 16 * high
                                      : (low & 0x0F0F0F0F) | (high << 4 & 0xF0F0F0F0);
}

template <Type T, int N> using Run = Bytes<bytes_of(T, N)>;

template <Type T, int BYTES> inline float centred_at(const Bytes<BYTES>& z, int i, int zero_point) {
  if constexpr (T == none) return 0;
  else if constexpr (is_float8(T))  // Neighbours share a conversion.
    return as_float<f16>(widen_float8s<T == e4m3>(z.word[i / 4] >> i % 4 / 2 * 16) >> i % 2 * 16);
  else if constexpr (size_of(T) > 1) return centred<T>(z.template get<T>(i), zero_point);
  else if constexpr (!is_nibble(T)) {
    // Added to the bits of 1.5 * 2^23, a byte makes it that much more, and needs no conversion.
    const u32 word = z.word[i / 4], pick = 1 << i % 4 * 8;
    const u32 bits = T == s8 ? __dp4a(int(word), int(pick), int(ROUNDING_BITS))
                             : __dp4a(word, pick, ROUNDING_BITS);
    return __fsub_rn(__uint_as_float(bits), 0x1.8p23f + float(zero_point));
  } else {  // Likewise a nibble in the mantissa of 2^23.
    constexpr int OFFSET = -lowest(T);
    const u32 bytes = z.word[i / 8] >> i % 2 * 4 & 0x0F0F0F0F;
    const u32 bits =
        __byte_perm(bytes ^ OFFSET * 0x01010101u, 0x4B000000, 0x7440 + bytes_of(T, i) % 4);
    return __fsub_rn(__uint_as_float(bits), 0x1p23f + float(zero_point + OFFSET));
  }
}

// Element i of a run of a BinaryOperand, dequantised.
template <class Operand, int BYTES>
inline float operand_at(const Bytes<BYTES>& run, int i, const EpilogueArguments& epilogue) {
  const float value =
      centred_at<Operand::TYPE>(run, i, __float_as_int(epilogue.beta[Operand::STEP]));
  return is_float(Operand::TYPE) ? value : __fmul_rn(value, epilogue.alpha[Operand::STEP]);
}

// `totals` include any integer bias.
template <int N>
inline Run<DST, N> apply_epilogue_vector(const Sum* totals, const float* multiplier,
                                         const float* bias, const Run<RESIDUAL, N>& z,
                                         const OperandValues<N>& operands,
                                         const EpilogueArguments& epilogue) {
  constexpr bool IN_WORDS = size_of(DST) < 4 && bytes_of(DST, N) % 4 == 0;
  Run<DST, N> outputs;
  float t[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float residual = centred_at<RESIDUAL>(z, i, epilogue.z_zero);
    auto operand_of = [&](auto step) {
      constexpr int K = operands_before(decltype(step)::VALUE);
      return operands.of[K][i];
    };
    if constexpr (!IN_WORDS)
      outputs.template put<DST>(
          i, apply_epilogue(totals[i], multiplier[i], bias[i], residual, epilogue, operand_of));
    else {
      t[i] = apply_post_ops<0, POST_OPS::size - (CONVERSION_RELU || DOUBLED_SILU)>(
          before_post_ops(totals[i], multiplier[i], bias[i], residual, epilogue), epilogue,
          operand_of);
      if constexpr (DOUBLED_SILU)
        t[i] = coarse_silu<true>(t[i], epilogue.alpha[POST_OPS::size - 1]);
    }
  }
  if constexpr (IN_WORDS) {
#pragma unroll
    for (int i = 0; i < bytes_of(DST, N) / 4; ++i) {
      if constexpr (is_nibble(DST)) outputs.word[i] = pack_nibbles(t + 8 * i, epilogue);
      else if constexpr (is_float8(DST)) outputs.word[i] = pack_float8s(t + 4 * i);
      else if constexpr (size_of(DST) == 1) outputs.word[i] = pack_bytes(t + 4 * i, epilogue);
      else outputs.word[i] = pack_halves(t[2 * i], t[2 * i + 1]);
    }
  }
  return outputs;
}
