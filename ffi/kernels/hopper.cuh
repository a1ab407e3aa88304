// Hopper's barriers, copy engine (TMA) and warp-group products. `Kernel.wgmma` defines the products themselves.
// Shared memory is named by its 32-bit address, and swizzled tiles start on multiples of 1,024 bytes.
#pragma once
#include "mma.cuh"

struct alignas(64) TensorMap {
  char bytes[128];
};

DEVICE void barrier_init(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

DEVICE void barrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Arrives, and makes the phase wait for `bytes` from the copy engine as well.
DEVICE void barrier_expect(u64* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Arrives once all the copies that this thread has started with copy_async have landed.
DEVICE void barrier_arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Waits for the end of the phase of this parity. On a new barrier, parity 1 passes at once.
DEVICE void barrier_wait(u64* barrier, int parity) {
  asm volatile("{.reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra WAIT;}"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Makes this thread's writes to shared memory visible to wgmma and the copy engine. A barrier must follow.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Copies the box of `map` at these coordinates to shared memory. They go innermost first and end with the item.
template <typename... Index>
DEVICE void load_box(u32 to, u64* barrier, const TensorMap& map, Index... index) {
  const int c[5] = {int(index)...};
#define LOAD_BOX(rank, coordinates)                                                                                \
  if constexpr (sizeof...(index) == rank)                                                                          \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, " \
                 coordinates "], [%1];" ::"r"(to), "r"(shared_address(barrier)), "l"(&map), "r"(c[0]), "r"(c[1]),  \
                 "r"(c[2]), "r"(c[3]), "r"(c[4]) : "memory");
  LOAD_BOX(2, "{%3, %4}") LOAD_BOX(3, "{%3, %4, %5}") LOAD_BOX(4, "{%3, %4, %5, %6}") LOAD_BOX(5, "{%3, %4, %5, %6, %7}")
}

// Copies a box from shared memory, leaving out what lies outside the map.
template <typename... Index>
DEVICE void store_box(u32 from, const TensorMap& map, Index... index) {
  const int c[5] = {int(index)...};
#define STORE_BOX(rank, coordinates)                                                                            \
  if constexpr (sizeof...(index) == rank)                                                                       \
    asm volatile("cp.async.bulk.tensor." #rank "d.global.shared::cta.bulk_group [%1, " coordinates "], [%0];"   \
                 ::"r"(from), "l"(&map), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]) : "memory");
  STORE_BOX(2, "{%2, %3}") STORE_BOX(3, "{%2, %3, %4}") STORE_BOX(4, "{%2, %3, %4, %5}") STORE_BOX(5, "{%2, %3, %4, %5, %6}")
}

// Copies contiguous bytes to shared memory. Both addresses and the count are multiples of 16.
DEVICE void load_bulk(u32 to, u64* barrier, const void* from, int bytes) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}

DEVICE void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed stores still read shared memory.
template <int PENDING>
DEVICE void store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// A wgmma operand whose rows are ROW_BYTES (32, 64 or 128) of K, swizzled. Adding n to it moves on 16 n bytes.
template <int ROW_BYTES = 128>
DEVICE u64 descriptor(u32 address) {
  constexpr u64 MODE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3, EIGHT_ROWS = 8 * ROW_BYTES / 16;
  return (address & 0x3FFFF) >> 4 | 1ull << 16 | EIGHT_ROWS << 32 | MODE << 62;
}

// The same with no swizzle: dense blocks of 8 rows of 16 bytes, this many bytes apart along K and along the rows.
DEVICE u64 plain_descriptor(u32 address, u32 along_k, u32 along_rows) {
  return (address & 0x3FFFF) >> 4 | u64(along_k / 16) << 16 | u64(along_rows / 16) << 32;
}

// A descriptor this many bytes on. Nothing carries out of its low word, so a 32-bit sum does, at half the cost.
DEVICE u64 advanced(u64 descriptor, u32 bytes) { return descriptor >> 32 << 32 | u32(descriptor) + bytes / 16; }

// ptxas may not see that a product with `accumulate = false` gives its registers new values. Then it merges the same
// arithmetic on them from before and after. Test any kernel that reuses accumulators so, outside a loop, on a GPU.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// A warp group gives registers back, or claims them. The kernel needs __launch_bounds__(threads, blocks).
template <int COUNT>
DEVICE void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
