// What the filter bank does to a row (one spectrum of one input) after its FFT: gains and requantisation.
//
// There are ROWS = spectra x INPUTS rows of POINTS channels. The GAINS gains have the strides GAIN_INPUT_STRIDE and
// GAIN_CHANNEL_STRIDE; valid (if MASKED) and seeds (if DITHER) hold one value a row. A `Voltage` is float2, or if
// QUANTIZE u16 with the real part in the low byte. Then `clipped` gets (COUNTS, ROWS) counts, to be summed along the
// first axis.
#pragma once
#include "pfb_fft.cuh"

// Two numbers that are uniform in (-1/2, 1/2). The reference computes the same bits.
DEVICE float2 dither(u32 seed, int channel) {
  u32 bits = seed + channel * 0x9e3779b9u;
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  // Under this exponent the lowest bit counts 2^-16, which spares a conversion.
  auto centred = [](u32 half) { return __uint_as_float(0x43000000u | half) - 128.5f + 0x1p-17f; };
  return {centred(bits >> 16), centred((bits ^ bits >> 16) & 0xffff)};
}

struct RowOperands {
  const float2* gains;
  const bool* valid;
  const u32* seeds;
  int* clipped;

  // From the kernel's operands 1 to 3 and its second result, those of one item.
  DEVICE RowOperands of(const Batch& batch, int item) const {
    return {gains + batch.item(1, item) * i64(GAINS), valid + batch.item(2, item) * i64(ROWS),
            seeds + batch.item(3, item) * i64(ROWS), clipped + i64(item) * ROWS * COUNTS};
  }
};

// Blocks that reach past the last row do that one again, with the same results.
DEVICE int clamped_row(i64 row) { return min(row, i64(ROWS) - 1); }

// Finishes the channels of one row that a thread holds.
struct Row {
  const float2* gains;
  int* counts;
  bool valid;
  u32 seed;
  int clipped = 0;

  DEVICE Row(const RowOperands& all, int row)
      : gains(all.gains + i64(row % INPUTS) * GAIN_INPUT_STRIDE),
        counts(all.clipped + row),
        valid(!MASKED || all.valid[row]),
        seed(DITHER ? all.seeds[row] : 0) {}

  DEVICE void finish(Voltage& result, float2 value, int channel) {
    store(result, value * __ldg(gains + i64(channel) * GAIN_CHANNEL_STRIDE), channel);
  }

  DEVICE void store(float2& result, float2 value, int) { result = valid ? value : float2{}; }

  DEVICE void store(u16& result, float2 value, int channel) {
    if constexpr (DITHER) value = value + dither(seed, channel);
    clipped += fmaxf(fabsf(value.x), fabsf(value.y)) >= 127.5f;
    const int limit = valid ? 127 : 0;
    auto rounded = [limit](float part) { return max(-limit, min(limit, __float2int_rn(part))); };  // NaN gives 0.
    result = __byte_perm(rounded(value.x), rounded(value.y), 0x40);
  }

  DEVICE void store_count(int index, int count) { counts[i64(index) * ROWS] = valid ? count : 0; }
};
