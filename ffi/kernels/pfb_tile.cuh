// The blocks that pair the FIR (see pfb_fir.cuh) with a library's FFT, whose side is (SPECTRA, INPUTS, POINTS) of float2.
// Consecutive real samples pair up, which makes that FFT half as long.
//
// A block is LANES inputs by COLUMNS points. It has inputs across the lanes for the samples, and points across them for
// the FFT's side, with a turn in shared memory between.
#pragma once
#include "pfb_fir.cuh"

constexpr int INPUT_TILES = ceil_div(INPUTS, LANES);
constexpr int BLOCKS = INPUT_TILES * ceil_div(i64(RUNS) * POINTS, COLUMNS);
constexpr i64 SPECTRUM_STRIDE = i64(INPUTS) * POINTS;

using Turn = float2[STEP][LANES][COLUMNS + 1];

struct Place {
  int lane, column, input, point, spectrum;  // The first spectrum of the run.

  DEVICE Place(int lane, int column) : lane(lane), column(column) {
    const int block = blockIdx.x % BLOCKS;
    const i64 index = i64(block / INPUT_TILES) * COLUMNS + column;
    input = block % INPUT_TILES * LANES + lane, point = index % POINTS;
    spectrum = first_spectrum(index / POINTS);
  }

  static DEVICE Place for_samples() { return Place(threadIdx.x % LANES, threadIdx.x / LANES); }
  static DEVICE Place for_fft() { return Place(threadIdx.x / COLUMNS, threadIdx.x % COLUMNS); }

  DEVICE int phase() const { return REAL ? 2 * point : point; }
  DEVICE int spectra() const { return input < INPUTS ? min(RUN, SPECTRA - spectrum) : 0; }
  DEVICE i64 offset(i64 item) const { return ((item * SPECTRA + spectrum) * INPUTS + input) * POINTS + point; }
};
