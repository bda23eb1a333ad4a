// The instructions that every GPU from compute capability 8.0 has: cp.async and ldmatrix.
#pragma once
#include "common/common.cuh"

// Starts copying `bytes` bytes, and fills the rest of 16 with zeros.
inline void copy_chunk(u32 to, const char* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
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
