// The filter bank's FIR ahead of a library's FFT. pfb_tile.cuh has the layouts.
#include "pfb_tile.cuh"

extern "C" __global__ __launch_bounds__(LANES * COLUMNS, RESIDENT) void kernel(
    const Sample* __restrict__ head, const Sample* __restrict__ samples, const int* __restrict__ offsets,
    const float* __restrict__ taps, float2* __restrict__ out, const __grid_constant__ Batch batch) {
  __shared__ Turn turns[2];
  const int item = blockIdx.x / BLOCKS;
  const Place own = Place::for_samples(), stored = Place::for_fft();
  Fir fir(head, samples, offsets, taps, batch, item, min(own.input, INPUTS - 1), own.phase(), own.spectrum);
  out += stored.offset(item);
  int unstored = stored.spectra();

#pragma unroll 1
  for (int step = 0; step < RUN / STEP; ++step, unstored -= STEP, out += STEP * SPECTRUM_STRIDE) {
    float2 sums[STEP] = {};
    fir.step(sums);
    if constexpr (LANES > 1) {
#pragma unroll
      for (int s = 0; s < STEP; ++s) turns[step % 2][s][own.lane][own.column] = sums[s];
      __syncthreads();
#pragma unroll
      for (int s = 0; s < STEP; ++s) sums[s] = turns[step % 2][s][stored.lane][stored.column];
    }
#pragma unroll
    for (int s = 0; s < STEP; ++s) {
      if (s < unstored) out[s * SPECTRUM_STRIDE] = sums[s];
    }
  }
}
