// Lets two neighbouring blocks on Hopper share the loads of an operand that their tiles have in common.
//
// Large products are bound by the L2 cache as much as by the tensor cores. With PAIR = 2 each block fetches half of the
// common operand, and the copy engine writes it to both. A buffer is then free once both blocks have read it. Both must
// take equally many turns. With PAIR = 1 a block is on its own. The kernel is declared with __cluster_dims__(PAIR, 1, 1).
#pragma once
#include "hopper.cuh"

// Which share of the common operand this block fetches.
DEVICE u32 pair_rank() { return blockIdx.x % PAIR; }

// Waits for the pair's threads that have not left. A block's barriers must be there for as long as the other uses them.
DEVICE void pair_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// A warp arrives once at this barrier in each block.
DEVICE void pair_arrive(u64* barrier) {
  if (const u32 lane = threadIdx.x % 32; lane < PAIR) {
    if constexpr (PAIR == 1) barrier_arrive(barrier);
    else
      asm volatile("{.reg .u32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}"
                   ::"r"(shared_address(barrier)), "r"(lane) : "memory");
  }
}

// `load_bulk`, to the same place and barrier in each block.
DEVICE void pair_load_bulk(u32 to, u64* barrier, const void* from, int bytes) {
  if constexpr (PAIR == 1) load_bulk(to, barrier, from, bytes);
  else
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(shared_address(barrier)), "h"(u16(3)) : "memory");
}

// `load_box` of a matrix, likewise.
DEVICE void pair_load_box(u32 to, u64* barrier, const TensorMap& map, int column, int row, int item) {
  if constexpr (PAIR == 1) load_box(to, barrier, map, column, row, item);
  else
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%2, {%3, %4, %5}], [%1], %6;"
                 ::"r"(to), "r"(shared_address(barrier)), "l"(&map), "r"(column), "r"(row), "r"(item), "h"(u16(3))
                 : "memory");
}
