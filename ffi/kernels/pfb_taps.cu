// The cotangent of the filter bank's taps, from that of the filtered frames. pfb_tile.cuh has the layouts.
// out is (PARTS, TAPS, POINTS) of float2, with a part for each run of spectra and tile of inputs.
//
// It is one pass over both operands: a thread slides the FIR's window along its run, and keeps a sum for each tap.
#include "pfb_fft.cuh"
#include "pfb_tile.cuh"

extern "C" __global__ __launch_bounds__(LANES * COLUMNS, RESIDENT) void kernel(
    const Sample* __restrict__ head, const Sample* __restrict__ samples, const int* __restrict__ offsets,
    const float2* __restrict__ filtered, float2* __restrict__ out, const __grid_constant__ Batch batch) {
  __shared__ Turn turns[2];
  const int item = blockIdx.x / BLOCKS;
  const Place own = Place::for_samples(), loaded = Place::for_fft();
  Window window(head, samples, offsets, batch, item, min(own.input, INPUTS - 1), own.phase(), own.spectrum);
  filtered += loaded.offset(batch.item(3, item));
  int unloaded = loaded.spectra();
  float2 fresh[STEP], sums[TAPS] = {};
  auto load = [&] {
#pragma unroll
    for (int s = 0; s < STEP; ++s) fresh[s] = s < unloaded ? __ldg(filtered + s * SPECTRUM_STRIDE) : float2{};
    unloaded -= STEP, filtered += STEP * SPECTRUM_STRIDE;
  };

  load();
#pragma unroll 1
  for (int step = 0; step < RUN / STEP; ++step) {
    Turn& turn = turns[step % 2];
#pragma unroll
    for (int s = 0; s < STEP; ++s) turn[s][loaded.lane][loaded.column] = fresh[s];
    __syncthreads();
    load();
    window.step([&](int s, int i, float2 point) { add_product(sums[i], turn[s][own.lane][own.column], point); });
  }

  const int part = loaded.spectrum / RUN * INPUT_TILES + loaded.input / LANES;
  out += (i64(item) * PARTS + part) * TAPS * POINTS + loaded.point;
#pragma unroll
  for (int first = 0; first < TAPS; first += STEP) {
    const int count = min(STEP, TAPS - first);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < count; ++i) turns[0][i][own.lane][own.column] = sums[first + i];
    __syncthreads();
    for (int i = loaded.lane; i < count && loaded.spectrum < SPECTRA; i += LANES) {
      float2 total = {};
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) total = total + turns[0][i][lane][loaded.column];
      out[i64(first + i) * POINTS] = total;
    }
  }
}
