// Complex arithmetic, and small DFTs in registers.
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

// Turns bins k and n - k of the DFT of n pairs of real samples into the same two bins of the real DFT.
// `root` is root_of_unity(k, 2 n).
DEVICE void untangle(float2& low, float2& high, float2 root) {
  const float2 even = low + conjugate(high), odd = float2{low.y + high.y, high.x - low.x} * root;
  low = {0.5f * (even.x + odd.x), 0.5f * (even.y + odd.y)};
  high = {0.5f * (even.x - odd.x), 0.5f * (odd.y - even.y)};
}

// root_of_unity(k, N) for every k, known to the compiler.
template <int N>
struct Roots {
  float2 values[N] = {};

  DEVICE constexpr Roots() {
    for (int k = 0; k < N; ++k) {
      double parts[2] = {}, term = 1;  // Taylor's series of the exponential.
      for (int n = 0; n < 48; term *= -6.283185307179586 * k / N / ++n) parts[n % 2] += n % 4 < 2 ? term : -term;
      values[k] = {float(parts[0]), float(parts[1])};
    }
  }
};

// The DFT of v[0], v[STRIDE], ... in place, from and to natural order.
template <int RADIX, int STRIDE = 1>
DEVICE void dft(float2* v) {
  constexpr Roots<RADIX> ROOTS;
  constexpr int HALF = RADIX / 2;
  float2 result[RADIX];
  if constexpr (RADIX % 2 == 0) {
    dft<HALF, 2 * STRIDE>(v);
    dft<HALF, 2 * STRIDE>(v + STRIDE);
#pragma unroll
    for (int k = 0; k < HALF; ++k) {
      const float2 even = v[2 * k * STRIDE], odd = v[(2 * k + 1) * STRIDE], root = ROOTS.values[k];
      if (k == 0 || 4 * k == RADIX) {
        const float2 turned = k ? float2{odd.y, -odd.x} : odd;
        result[k] = even + turned, result[k + HALF] = even - turned;
      } else {  // Six fused operations instead of eight.
        result[k] = {even.x + root.x * odd.x - root.y * odd.y, even.y + root.x * odd.y + root.y * odd.x};
        result[k + HALF] = {2 * even.x - result[k].x, 2 * even.y - result[k].y};
      }
    }
  } else {  // By the definition, with points j and -j, and bins k and -k, taken together.
    result[0] = v[0];
#pragma unroll
    for (int k = 1; k <= HALF; ++k) {
      float2 cosines = v[0], sines = {};
#pragma unroll
      for (int j = 1; j <= HALF; ++j) {
        const float2 a = v[j * STRIDE], b = v[(RADIX - j) * STRIDE], root = ROOTS.values[j * k % RADIX];
        cosines = cosines + float2{root.x * (a.x + b.x), root.x * (a.y + b.y)};
        sines = sines + float2{root.y * (b.y - a.y), root.y * (a.x - b.x)};
      }
      result[0] = result[0] + (v[k * STRIDE] + v[(RADIX - k) * STRIDE]);
      result[k] = cosines + sines, result[RADIX - k] = cosines - sines;
    }
  }
#pragma unroll
  for (int k = 0; k < RADIX; ++k) v[k * STRIDE] = result[k];
}
