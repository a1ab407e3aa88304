// The filter bank's FIR (see pfb_fir.cuh) ahead of a library's FFT: out is (SPECTRA, INPUTS, POINTS) of float2.
// Consecutive real samples pair up, which makes that FFT half as long.
//
// A block is LANES inputs by COLUMNS points: it loads with inputs across the lanes and, after a turn in shared memory,
// stores with points across them.
#include "pfb_fir.cuh"

constexpr int INPUT_TILES = ceil_div(INPUTS, LANES);
constexpr int BLOCKS = INPUT_TILES * ceil_div(i64(RUNS) * POINTS, COLUMNS);

struct Place {
  int input, point, spectrum;  // The first spectrum of the run.

  DEVICE Place(int block, int lane, int column) {
    const i64 index = i64(block / INPUT_TILES) * COLUMNS + column;
    input = block % INPUT_TILES * LANES + lane, point = index % POINTS;
    spectrum = first_spectrum(index / POINTS);
  }
};

extern "C" __global__ __launch_bounds__(LANES * COLUMNS, RESIDENT) void kernel(
    const Sample* __restrict__ head, const Sample* __restrict__ samples, const float* __restrict__ taps,
    const int* __restrict__ offsets, float2* __restrict__ out, const __grid_constant__ Batch batch) {
  __shared__ float2 turn[2][STEP][LANES][COLUMNS + 1];
  const int item = blockIdx.x / BLOCKS, block = blockIdx.x % BLOCKS;
  const int lane = threadIdx.x % LANES, column = threadIdx.x / LANES;
  const int stored_lane = threadIdx.x / COLUMNS, stored_column = threadIdx.x % COLUMNS;
  const Place own(block, lane, column), stored(block, stored_lane, stored_column);
  const int phase = REAL ? 2 * own.point : own.point;
  Fir fir(head, samples, taps, offsets, batch, item, min(own.input, INPUTS - 1), phase, own.spectrum);
  out += ((i64(item) * SPECTRA + stored.spectrum) * INPUTS + stored.input) * POINTS + stored.point;
  int unstored = stored.input < INPUTS ? min(RUN, SPECTRA - stored.spectrum) : 0;

#pragma unroll 1
  for (int step = 0; step < RUN / STEP; ++step, unstored -= STEP, out += i64(STEP) * INPUTS * POINTS) {
    float2 sums[STEP];
    fir.step(sums);
    if constexpr (LANES > 1) {
#pragma unroll
      for (int s = 0; s < STEP; ++s) turn[step % 2][s][lane][column] = sums[s];
      __syncthreads();
#pragma unroll
      for (int s = 0; s < STEP; ++s) sums[s] = turn[step % 2][s][stored_lane][stored_column];
    }
#pragma unroll
    for (int s = 0; s < STEP; ++s) {
      if (s < unstored) out[i64(s) * INPUTS * POINTS] = sums[s];
    }
  }
}
