// One 4-bit element at a time, at an address that counts nibbles.
#pragma once
#include "common/common.cuh"

inline unsigned char* byte_of(const char* nibble) {
  return reinterpret_cast<unsigned char*>(reinterpret_cast<u64>(nibble) >> 1);
}
inline int shift_of(const char* nibble) { return reinterpret_cast<u64>(nibble) % 2 * 4; }

inline u32 load_nibble(const char* from) { return *byte_of(from) >> shift_of(from) & 15; }

constexpr int NIBBLE_LOCKS = 1 << 14;
template <Type T> __device__ u32 nibble_locks[NIBBLE_LOCKS];

// Any other thread may own the byte's other half. It is locked, because an atomic operation takes a
// whole word, which may reach outside the array.
template <Type T> inline void store_nibble(char* to, u32 bits) {
  volatile unsigned char* const byte = byte_of(to);
  u32* const lock = nibble_locks<T> + reinterpret_cast<u64>(byte) % NIBBLE_LOCKS;
  for (bool is_stored = false; !is_stored;)
    if (atomicExch(lock, 1) == 0) {
      __threadfence();
      *byte = (*byte & 0xF0 >> shift_of(to)) | (bits & 15) << shift_of(to);
      __threadfence();
      atomicExch(lock, 0);
      is_stored = true;
    }
}
