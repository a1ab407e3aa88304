// What the filter bank does to a row (one spectrum of one input) after its FFT: untangling, gains and requantisation.
//
// There are ROWS = spectra x INPUTS rows of POINTS channels. gains is (GAIN_INPUTS, GAIN_CHANNELS), where a size of 1
// broadcasts; valid and seeds hold one value a row. A `Voltage` is float2, or if QUANTIZE u16 with the real part in the
// low byte. Then `clipped` gets (ROWS, COUNTS) counts, to be summed along the last axis.
#pragma once

DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
DEVICE float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }
DEVICE float2 operator*(float2 a, float2 b) {
  return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x};
}
DEVICE float2 conjugate(float2 a) { return {a.x, -a.y}; }

// exp(-2 pi i k / n)
DEVICE float2 root_of_unity(int k, int n) {
  float2 root;
  sincospif(-2.0f * k / n, &root.y, &root.x);
  return root;
}

// Turns bins k and POINTS - k of the FFT of paired real samples into the same two bins of the real FFT.
// `root` is root_of_unity(k, 2 POINTS).
DEVICE void untangle(float2& low, float2& high, float2 root) {
  const float2 even = low + conjugate(high), odd = float2{low.y + high.y, high.x - low.x} * root;
  low = {0.5f * (even.x + odd.x), 0.5f * (even.y + odd.y)};
  high = {0.5f * (even.x - odd.x), 0.5f * (odd.y - even.y)};
}

// Where a bin of a complex FFT goes among channels of ascending frequency.
DEVICE int ascending(int bin) { return (bin + POINTS / 2) % POINTS; }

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
    return {gains + batch.item(1, item) * i64(GAIN_INPUTS) * GAIN_CHANNELS, valid + batch.item(2, item) * i64(ROWS),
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
      : gains(all.gains + (GAIN_INPUTS > 1 ? i64(row % INPUTS) * GAIN_CHANNELS : 0)),
        counts(all.clipped + i64(row) * COUNTS),
        valid(all.valid[row]),
        seed(DITHER ? all.seeds[row] : 0) {}

  DEVICE void finish(Voltage& result, float2 value, int channel) {
    store(result, value * __ldg(gains + (GAIN_CHANNELS > 1 ? channel : 0)), channel);
  }

  DEVICE void store(float2& result, float2 value, int) { result = valid ? value : float2{}; }

  DEVICE void store(u16& result, float2 value, int channel) {
    if constexpr (DITHER) value = value + dither(seed, channel);
    clipped += fmaxf(fabsf(value.x), fabsf(value.y)) >= 127.5f;
    const int limit = valid ? 127 : 0;
    auto rounded = [limit](float part) { return max(-limit, min(limit, __float2int_rn(part))); };  // NaN gives 0.
    result = __byte_perm(rounded(value.x), rounded(value.y), 0x40);
  }

  // Stores one of the row's counts. Each aligned group of SHARING lanes holds one row, and the whole warp calls.
  template <int SHARING>
  DEVICE void count_clipping(int index) {
    if constexpr (QUANTIZE) {
      if (__any_sync(~0u, clipped)) {
#pragma unroll
        for (int distance = SHARING / 2; distance; distance /= 2) clipped += __shfl_xor_sync(~0u, clipped, distance);
      }
      if (threadIdx.x % SHARING == 0) counts[index] = valid ? clipped : 0;
    }
  }
};
