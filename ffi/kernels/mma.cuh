// Tensor-core products and asynchronous copies for one warp, on every GPU from Ampere on.
//
// With g = lane / 4 and q = lane % 4, a product's registers hold:
//   a[0], a[1]   rows g and g + 8, bytes 4q to 4q + 3 of K;   a[2], a[3]   the same rows, 16 bytes on
//   b0, b1       column g, bytes 4q to 4q + 3 of K, and 16 bytes on
//   d[0], d[1]   row g, columns 2q and 2q + 1;                d[2], d[3]   row g + 8
#pragma once
#include "common.cuh"

#define DEFINE_MMA(name, shape, Sum, constraint)                                                       \
  DEVICE void name(Sum (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {                                   \
    asm("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
        : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                               \
  }

DEFINE_MMA(mma_s8, "m16n8k32.row.col.s32.s8.s8.s32", int, "+r")
DEFINE_MMA(mma_and_popc, "m16n8k256.row.col.s32.b1.b1.s32.and.popc", int, "+r")
DEFINE_MMA(mma_bf16, "m16n8k16.row.col.f32.bf16.bf16.f32", float, "+f")
DEFINE_MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32.f32", float, "+f")

// Four matrices of 8 rows of 16 bytes, one in each register. Lane i names row i % 8 of matrix i / 8.
DEVICE void load_matrices(u32 (&r)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row_address) : "memory");
}

// The same, with each matrix of 16-bit elements transposed.
DEVICE void load_matrices_transposed(u32 (&r)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row_address) : "memory");
}

// The reverse of load_matrices. Only Hopper and later GPUs have it.
DEVICE void store_matrices(u32 row_address, const u32 (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row_address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// Starts a copy of BYTES (4, 8 or 16) aligned bytes to shared memory. The first `valid` are read, the rest are zeros.
template <int BYTES>
DEVICE void copy_async(u32 to, const void* from, int valid = BYTES) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(BYTES), "r"(valid) : "memory");
}

// The same for 16 bytes, in the lanes that are `active`, with no branch. PREFETCH also brings the 256 bytes around them
// into the L2 cache.
template <bool PREFETCH>
DEVICE void copy_async_if(bool active, u32 to, const void* from, int valid) {
#define COPY_IF(hint)                                                                                       \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global" hint " [%0], [%1], 16, %2;}" \
               ::"r"(to), "l"(from), "r"(valid), "r"(int(active)) : "memory")
  if constexpr (PREFETCH) COPY_IF(".L2::256B");
  else COPY_IF("");
}

DEVICE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups of copies are under way.
template <int PENDING>
DEVICE void copy_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// The offset of 16-byte chunk `chunk` of row `row`, in a tile of rows of ROW_BYTES (32, 64 or 128). Eight rows' copies
// of a chunk lie in different banks. It is the swizzle that TMA and wgmma use.
template <int ROW_BYTES = 128>
DEVICE u32 swizzled(u32 row, u32 chunk) {
  return row * ROW_BYTES + (chunk ^ (row * ROW_BYTES / 128 % (ROW_BYTES / 16))) * 16;
}
