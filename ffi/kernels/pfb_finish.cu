// Finishes spectra of any length that a library has transformed: from (ROWS, POINTS) FFT bins to (POINTS, ROWS)
// voltages. See pfb.cuh for the operands.
//
// It is one pass over memory. A block takes 32 bins and their mirror images, which untangling needs together, from
// TILE_ROWS rows, and turns them in shared memory so that both its loads and its stores are whole lines.
#include "pfb.cuh"

constexpr int WARPS = 8;
constexpr int BIN_TILES = COUNTS;
constexpr int BLOCKS = BIN_TILES * ceil_div(ROWS, TILE_ROWS);

// The channel that a bin (side 0) or its mirror image (side 1) becomes, or -1 if another bin covers that.
DEVICE int channel_of(int bin, int side) {
  if (bin > POINTS / 2 || (side && (bin == 0 || 2 * bin == POINTS))) return -1;
  if (side) bin = POINTS - bin;
  return REAL ? bin : (bin + POINTS / 2) % POINTS;
}

extern "C" __global__ __launch_bounds__(32 * WARPS, 4) void kernel(
    const float2* __restrict__ bins, const float2* gains, const bool* valid, const u32* seeds,
    Voltage* __restrict__ out, int* clipped, const __grid_constant__ Batch batch) {
  __shared__ Voltage turn[2][32][TILE_ROWS + (QUANTIZE ? 2 : 1)];
  const int item = blockIdx.x / BLOCKS, block = blockIdx.x % BLOCKS, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_bin = block % BIN_TILES * 32, bin = min(first_bin + lane, POINTS / 2);
  const i64 first_row = i64(block / BIN_TILES) * TILE_ROWS;
  const RowOperands operands = RowOperands{gains, valid, seeds, clipped}.of(batch, item);
  bins += batch.item(0, item) * i64(ROWS) * POINTS;
  out += i64(item) * POINTS * ROWS;

  float2 values[TILE_ROWS / WARPS][2];
#pragma unroll
  for (int i = 0; i < TILE_ROWS / WARPS; ++i) {
    const float2* row = bins + i64(clamped_row(first_row + i * WARPS + warp)) * POINTS;
    values[i][0] = row[bin], values[i][1] = row[bin ? POINTS - bin : 0];
  }
  const float2 root = root_of_unity(bin, 2 * POINTS);
#pragma unroll
  for (int i = 0; i < TILE_ROWS / WARPS; ++i) {
    Row row(operands, clamped_row(first_row + i * WARPS + warp));
    if constexpr (REAL) untangle(values[i][0], values[i][1], root);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int channel = channel_of(first_bin + lane, side);
      if (channel >= 0) row.finish(turn[side][lane][i * WARPS + warp], values[i][side], channel);
    }
    if constexpr (QUANTIZE) {
      const int count = __popc(__ballot_sync(~0u, row.clipped > 0)) + __popc(__ballot_sync(~0u, row.clipped > 1));
      if (lane == 0) row.store_count(block % BIN_TILES, count);
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = warp; i < 64; i += WARPS) {
    const int channel = channel_of(first_bin + i % 32, i / 32);
#pragma unroll
    for (int r = lane; r < TILE_ROWS; r += 32) {
      if (channel >= 0 && first_row + r < ROWS) out[i64(channel) * ROWS + first_row + r] = turn[i / 32][i % 32][r];
    }
  }
}
