// Hopper's instructions: mbarriers, the tensor memory accelerator (TMA), clusters and wgmma.
// Addresses in shared memory are 32-bit.
#pragma once
#include "common/ampere.cuh"

inline void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
inline void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}
// For what other blocks of the cluster have sent.
inline void barrier_wait_for_others(u32 barrier) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, "
      "[%0], 0;"
      "@!done bra again; }" ::"r"(barrier)
      : "memory");
}
inline void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// Without a branch, which would end a run of wgmmas.
inline void barrier_arrive_if(u32 barrier, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          barrier),
      "r"(int(wanted))
      : "memory");
}
// Starts a cp.async of 4 or 8 bytes, or leaves them as they are. It has no branch.
template <int BYTES> inline void copy_piece_if(u32 to, const char* from, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], %3; }" ::"r"(
          to),
      "l"(from), "r"(int(wanted)), "n"(BYTES)
      : "memory");
}
// The thread's arrival comes when all its cp.async copies so far have.
inline void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
inline void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// The same place in another block of the cluster.
inline u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
inline void barrier_arrive_in(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank))
               : "memory");
}
inline void send(u32 to, u32 barrier, u32 a, u32 b, u32 c, u32 d) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, "
      "[%1];" ::"r"(to),
      "r"(barrier), "r"(a), "r"(b), "r"(c), "r"(d)
      : "memory");
}

// Makes initialised barriers, and ordinary stores to shared memory, visible to TMA and wgmma.
inline void publish_shared_memory() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
inline void publish_barriers_to_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Named barriers, at which THREADS meet. Those that only arrive go on at once.
template <int NAME, int THREADS> inline void meet() {
  asm volatile("bar.sync %0, %1;" ::"n"(NAME), "n"(THREADS) : "memory");
}
template <int NAME, int THREADS> inline void arrive() {
  asm volatile("bar.arrive %0, %1;" ::"n"(NAME), "n"(THREADS) : "memory");
}
inline void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
inline void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

inline bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

inline void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

template <int BLOCKS> inline void load_bytes(u32 to, const char* from, u32 bytes, u32 barrier) {
  if (BLOCKS == 1)
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
  else
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1], %2, [%3], %4;" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier), "h"(u16((1 << BLOCKS) - 1))
        : "memory");
}

// A K tile of each filter, from this span of output channels on.
inline void load_filters(u32 to, const void* map, u32 barrier, int first_term, int span) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %5, %5, %5, %4}], [%2];" ::"r"(to),
      "l"(map), "r"(barrier), "r"(first_term), "r"(span), "r"(0)
      : "memory");
}

#define LOAD(rank, mode)                                        \
  "cp.async.bulk.tensor." #rank "d.shared::cluster.global" mode \
  ".mbarrier::complete_tx::bytes [%0], "
#define COMMON "r"(to), "l"(map), "r"(barrier), "r"(channel), "r"(image)

// A run of pixels from `at` (innermost axis first) in `image`, each displaced by `by`.
template <int DIMS>
inline void load_pixels(u32 to, const void* map, u32 barrier, int channel, const int* at, int image,
                        const int* by) {
  if constexpr (DIMS == 0) asm volatile(LOAD(2, "") "[%1, {%3, %4}], [%2];" ::COMMON : "memory");
  if constexpr (DIMS == 1)
    asm volatile(LOAD(3, ".im2col") "[%1, {%3, %5, %4}], [%2], {%6};" ::COMMON, "r"(at[0]),
                 "h"(u16(by[0]))
                 : "memory");
  if constexpr (DIMS == 2)
    asm volatile(LOAD(4, ".im2col") "[%1, {%3, %5, %6, %4}], [%2], {%7, %8};" ::COMMON, "r"(at[0]),
                 "r"(at[1]), "h"(u16(by[0])), "h"(u16(by[1]))
                 : "memory");
  if constexpr (DIMS == 3)
    asm volatile(LOAD(5, ".im2col") "[%1, {%3, %5, %6, %7, %4}], [%2], {%8, %9, %10};" ::COMMON,
                 "r"(at[0]), "r"(at[1]), "r"(at[2]), "h"(u16(by[0])), "h"(u16(by[1])),
                 "h"(u16(by[2]))
                 : "memory");
}

// A box of pixels whose first corner is `at`.
template <int DIMS>
inline void load_box(u32 to, const void* map, u32 barrier, int channel, const int* at, int image) {
  if constexpr (DIMS == 2)
    asm volatile(LOAD(4, "") "[%1, {%3, %5, %6, %4}], [%2];" ::COMMON, "r"(at[0]), "r"(at[1])
                 : "memory");
  else
    asm volatile(LOAD(5, "") "[%1, {%3, %5, %6, %7, %4}], [%2];" ::COMMON, "r"(at[0]), "r"(at[1]),
                 "r"(at[2])
                 : "memory");
}
#undef LOAD
#undef COMMON

// A wgmma operand with the reduction along its rows, which are swizzled as wide as they are.
// The swizzle is a function of the address, so an operand may start at any row of a tile.
inline u32 matrix_start(u32 address) { return (address & 0x3FFFF) >> 4 | 1 << 16; }  // in 16 bytes
// Its groups of 8 rows are `group_step` apart, in the same unit.
template <int ROW_BYTES> inline u64 matrix(u32 start, u32 group_step = 8 * ROW_BYTES / 16) {
  constexpr u64 SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  return start | u64(group_step) << 32 | SWIZZLE << 62;
}

inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// An 8 x 8 matrix of words, of which each lane has two. movmatrix takes 16 bits of each at a time.
inline uint2 transposed(uint2 pair) {
  u32 low = __byte_perm(pair.x, pair.y, 0x5410), high = __byte_perm(pair.x, pair.y, 0x7632);
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(low));
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(high));
  return {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
}

// Keeps the compiler from moving the work on these values across this point.
inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
template <int N> inline void pin(int (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}
template <int N> inline void pin(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// A place in a ring of stages, each of which has a `full` and an `empty` barrier.
struct Cursor {
  u32 stage = 0, parity = 0;

  void advance(u32 stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
  void skip(const Cursor& distance, u32 stages) {
    stage += distance.stage, parity ^= distance.parity;
    if (stage >= stages) stage -= stages, parity ^= 1;
  }
  static Cursor after(u32 steps, u32 stages) { return {steps % stages, steps / stages & 1}; }
};
