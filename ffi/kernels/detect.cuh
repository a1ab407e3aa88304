// What a beamformer makes of its beam voltages. Every beamformer kernel gets the constants DETECTOR, INTEGRATE and
// AVERAGE. An item's result is (beam, time, pol) complex64 for VOLTAGE, and (beam, window, PRODUCTS) float32 otherwise.
#pragma once

constexpr int VOLTAGE = 0, POWER = 1, COHERENCY = 2;
constexpr int PRODUCTS = DETECTOR == COHERENCY ? 4 : 1;
constexpr int RESULT_FLOATS = DETECTOR == VOLTAGE ? 2 * POLS : PRODUCTS;  // For each beam and window.

// A window's running sums: the power, or XX, YY, Re XY* and Im XY*.
struct Detected {
  float sum[PRODUCTS] = {};

  // Adds one sample of a beam. Power takes any of its polarisations at a time, coherency both at once.
  template <int COUNT>
  DEVICE void add(const float2 (&y)[COUNT]) {
#pragma unroll
    for (int p = 0; p < COUNT; ++p) sum[p % PRODUCTS] = fmaf(y[p].y, y[p].y, fmaf(y[p].x, y[p].x, sum[p % PRODUCTS]));
    if constexpr (DETECTOR == COHERENCY) {
      static_assert(COUNT == 2);
      sum[2] = fmaf(y[0].y, y[1].y, fmaf(y[0].x, y[1].x, sum[2]));
      sum[3] = fmaf(-y[0].x, y[1].y, fmaf(y[0].y, y[1].x, sum[3]));
    }
  }

  // Totals the sums of the lanes whose numbers differ only in the bits FIRST, 2 FIRST, ... below END.
  template <int FIRST, int END>
  DEVICE void add_lanes() {
#pragma unroll
    for (int bit = FIRST; bit < END; bit *= 2)
#pragma unroll
      for (int i = 0; i < PRODUCTS; ++i) sum[i] += __shfl_xor_sync(~0u, sum[i], bit);
  }

  DEVICE float result(int i) const { return AVERAGE ? sum[i] * (1.0f / INTEGRATE) : sum[i]; }

  DEVICE void store(float* to) const {
    if constexpr (DETECTOR == COHERENCY) __stcs((float4*)to, {result(0), result(1), result(2), result(3)});
    else *to = result(0);
  }
};
