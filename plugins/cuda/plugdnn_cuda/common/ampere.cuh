// The instructions that every GPU from compute capability 8.0 has: cp.async and ldmatrix.
#pragma once
#include "common/common.cuh"

// Starts copying `bytes` bytes, and fills the rest of 16 with zeros.
inline void copy_chunk(u32 to, const char* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}
// The same from an address that is aligned to only PIECE bytes. Below 4 it waits for the copy.
template <int PIECE> inline void copy_ragged_chunk(u32 to, const char* from, int bytes) {
  if constexpr (PIECE == 16) copy_chunk(to, from, bytes);
  else if constexpr (PIECE >= 4) {
#pragma unroll
    for (int i = 0; i < 16; i += PIECE)
      asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to + i),
                   "l"(i < bytes ? from + i : from), "r"(min(max(bytes - i, 0), PIECE)), "n"(PIECE)
                   : "memory");
  } else {
    Bytes<16> chunk = {};
#pragma unroll
    for (int i = 0; i < 16; i += PIECE) {
      const u32 bits = i + PIECE <= bytes ? *reinterpret_cast<const Word<PIECE>*>(from + i) : 0;
      chunk.word[i / 4] |= bits << i % 4 * 8;
    }
    *static_cast<Bytes<16>*>(__cvta_shared_to_generic(to)) = chunk;
  }
}
inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

inline Bytes<16> load_chunk(u32 address) {
  return *static_cast<const Bytes<16>*>(__cvta_shared_to_generic(address));
}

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
