// Copies into shared memory, and ldmatrix. Before compute capability 8.0 there is no cp.async, so a
// copy passes through registers, and is done when its function returns.
#pragma once
#include "common/common.cuh"

constexpr bool ASYNC_COPIES = __CUDA_ARCH__ >= 800;

template <int N = 16> inline Bytes<N> load_shared(u32 address) {
  return in_shared<Bytes<N>>(address);
}
template <int N> inline void store_shared(u32 address, const Bytes<N>& bytes) {
  in_shared<Bytes<N>>(address) = bytes;
}

// Up to 16 bytes, then zeros. The address is aligned to PIECE bytes and, below 16, so is the end.
template <int PIECE = 16> inline Bytes<16> fetch_chunk(const char* from, int bytes) {
  Bytes<16> chunk = {};
  if constexpr (PIECE < 4) {
#pragma unroll
    for (int i = 0; i < 16; i += PIECE) {
      const u32 bits = i + PIECE <= bytes ? *reinterpret_cast<const Word<PIECE>*>(from + i) : 0;
      chunk.word[i / 4] |= bits << i % 4 * 8;
    }
  } else {
#pragma unroll
    for (int i = 0; i < 16; i += PIECE)
      if (i + PIECE <= bytes) chunk.part<PIECE>(i / PIECE).load(from + i);
  }
  if constexpr (PIECE == 16) {
#pragma unroll 1
    for (int i = bytes & 15; i--;) {  // A tail's bytes are shifted in, last first.
#pragma unroll
      for (int j = 3; j; --j) chunk.word[j] = __funnelshift_l(chunk.word[j - 1], chunk.word[j], 8);
      chunk.word[0] = chunk.word[0] << 8 | load_bits<u8>(from, i);
    }
  }
  return chunk;
}

// Starts copying `bytes` bytes, and fills the rest of 16 with zeros.
inline void copy_chunk(u32 to, const char* from, int bytes) {
  if constexpr (ASYNC_COPIES)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  else store_shared(to, fetch_chunk(from, bytes));
}
// The same from an address that is aligned to only PIECE bytes. Below 4 it waits for the copy.
template <int PIECE> inline void copy_ragged_chunk(u32 to, const char* from, int bytes) {
  if constexpr (PIECE == 16) copy_chunk(to, from, bytes);
  else if constexpr (PIECE >= 4 && ASYNC_COPIES) {
#pragma unroll
    for (int i = 0; i < 16; i += PIECE)
      asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to + i),
                   "l"(i < bytes ? from + i : from), "r"(min(max(bytes - i, 0), PIECE)), "n"(PIECE)
                   : "memory");
  } else store_shared(to, fetch_chunk<PIECE>(from, bytes));
}
// Starts a copy of 4, 8 or 16 bytes, through L1, or if it is not `wanted` writes zeros and reads
// nothing.
template <int BYTES> inline void copy_piece(u32 to, const char* from, bool wanted = true) {
  if constexpr (ASYNC_COPIES)
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from),
                 "r"(wanted ? BYTES : 0), "n"(BYTES)
                 : "memory");
  else {
    Bytes<BYTES> piece = {};
    if (wanted) piece.load(from);
    store_shared(to, piece);
  }
}
inline void commit_copies() {
  if constexpr (ASYNC_COPIES) asm volatile("cp.async.commit_group;" ::: "memory");
}
template <int PENDING> inline void wait_for_copies() {
  if constexpr (ASYNC_COPIES) asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// N copies that start before a step's products, and are finished after them. Without cp.async, the
// chunks wait in registers meanwhile.
template <int N> struct Prefetch {
  Bytes<16> chunks[ASYNC_COPIES ? 1 : N];

  template <int PIECE = 16> void start(int i, u32 to, const char* from, int bytes) {
    if constexpr (ASYNC_COPIES) copy_ragged_chunk<PIECE>(to, from, bytes);
    else chunks[i] = fetch_chunk<PIECE>(from, bytes);
  }
  void finish(int i, u32 to) const {
    if constexpr (!ASYNC_COPIES) store_shared(to, chunks[i]);
  }
};

// Four matrices of 8 rows by 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSED> inline Bytes<16> load_matrices(u32 address) {
  Bytes<16> m;
#define LOAD(how)                                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m.word[0]), "=r"(m.word[1]), "=r"(m.word[2]), "=r"(m.word[3])      \
               : "r"(address)                                                            \
               : "memory")
  if (TRANSPOSED) LOAD(".trans");
  else LOAD("");
#undef LOAD
  return m;
}
