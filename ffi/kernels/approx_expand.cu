// Expands the weights of an approximate product into their terms, once for all the tiles of rows that will read them.
//
//   weights (DEPTH, GROUPS, WEIGHT_COLUMNS);   out [strip][step], each as in approx_weights.cuh
//
// A block makes one step of one strip. The last operand only keeps XLA from expanding before the launch ahead is done.
#include "approx_weights.cuh"

extern "C" __global__ __launch_bounds__(2 * TILE_COLUMNS, 1) void kernel(
    const Weight* __restrict__ weights, const u32* __restrict__ factors, const u32* start, const Sum*, u8* out,
    const __grid_constant__ Batch batch) {
  const u32 k = blockIdx.x % ALL_STEPS * 16, strip = first_strip(start) + blockIdx.x / ALL_STEPS % STRIPS;
  const u32 item = blockIdx.x / ALL_STEPS / STRIPS, column = strip % GROUP_TILES * TILE_COLUMNS;
  weights += (batch.item(0, item) * DEPTH + k) * WEIGHT_PITCH + strip / GROUP_TILES * WEIGHT_COLUMNS + column;
  auto weight = [&](u32 i, u32 j) {
    return k + i < DEPTH && column + j < COLUMNS ? weights[u64(i) * WEIGHT_PITCH + j] : Weight(0);
  };
  expand_part<1>(out + u64(blockIdx.x) * STEP_BYTES, threadIdx.x, k, weight, factors + FACTOR_WORDS);
}
