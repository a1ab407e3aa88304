// Transforms and finishes spectra whose length is a power of two: from (ROWS, POINTS) filtered points to as many
// voltages. See pfb.cuh for the operands.
//
// The FFT's result never reaches memory, which saves the larger part of the filter bank's traffic. A team of
// POINTS / 16 threads holds a row in registers and runs Stockham passes of radix 16 on it, while its next row is in
// flight. Rows are stored as rows: a block holds too few to fill a line of each channel, and scattering them costs more
// than a transpose afterwards.
#include "pfb.cuh"

constexpr int TEAM = POINTS / 16, TEAMS = THREADS / TEAM;
constexpr int BLOCKS = ceil_div(ROWS, TEAMS * RUN);

// The radix that passes of 16 leave over. It goes first, where it needs no twiddle factors.
DEVICE constexpr int first_radix(int points) { return points > 16 ? first_radix(points / 16) : points; }
constexpr int FIRST_RADIX = first_radix(POINTS);

// One spare element in 17 keeps every pass free of bank conflicts. Indices with no bit in common add up.
DEVICE constexpr int padded(int index) { return index + index / 16; }

// root_of_unity(k, 32) for k < 16, known to the compiler.
DEVICE float2 root32(int k) {
  constexpr float COSINES[9] = {1.0f,        0.98078528f, 0.92387953f, 0.83146961f, 0.70710678f,
                                0.55557023f, 0.38268343f, 0.19509032f, 0.0f};
  return k <= 8 ? float2{COSINES[k], -COSINES[8 - k]} : float2{-COSINES[16 - k], -COSINES[k - 8]};
}

// The DFT of v[0], v[STRIDE], ... in place, from and to natural order.
template <int RADIX, int STRIDE>
DEVICE void dft(float2* v) {
  if constexpr (RADIX > 1) {
    dft<RADIX / 2, 2 * STRIDE>(v);
    dft<RADIX / 2, 2 * STRIDE>(v + STRIDE);
    float2 result[RADIX];
#pragma unroll
    for (int k = 0; k < RADIX / 2; ++k) {
      const float2 even = v[2 * k * STRIDE], odd = v[(2 * k + 1) * STRIDE], root = root32(32 / RADIX * k);
      if (k == 0 || 4 * k == RADIX) {
        const float2 turned = k ? float2{odd.y, -odd.x} : odd;
        result[k] = even + turned, result[k + RADIX / 2] = even - turned;
      } else {  // Six fused operations instead of eight.
        result[k] = {even.x + root.x * odd.x - root.y * odd.y, even.y + root.x * odd.y + root.y * odd.x};
        result[k + RADIX / 2] = {2 * even.x - result[k].x, 2 * even.y - result[k].y};
      }
    }
#pragma unroll
    for (int k = 0; k < RADIX; ++k) v[k * STRIDE] = result[k];
  }
}

// Hides a value from the compiler, which would otherwise keep all that derives from it in registers across rows.
DEVICE float2 opaque(float2 value) {
  pin(value.x), pin(value.y);
  return value;
}

DEVICE void synchronize_team() { TEAM <= 32 ? __syncwarp() : __syncthreads(); }

// The passes that follow when sub-transforms of length DONE lie in the team's buffer. They leave bin
// `member + j TEAM` in v[j].
template <int DONE>
struct Passes {
  float2 root, fourth;  // The thread's twiddle factor, and its fourth power.
  Passes<16 * DONE> rest;

  DEVICE Passes(int member)
      : root(root_of_unity(member % DONE, 16 * DONE)), fourth(root_of_unity(member % DONE, 4 * DONE)), rest(member) {}

  DEVICE void run(float2 (&v)[16], float2* buffer, int member) const {
    synchronize_team();
#pragma unroll
    for (int j = 0; j < 16; ++j) v[j] = buffer[padded(member) + padded(j * TEAM)];
    float2 powers[16];
    powers[1] = opaque(root), powers[4] = opaque(fourth);
#pragma unroll
    for (int j = 1; j < 16; ++j) {
      if (j != 1 && j != 4) powers[j] = j % 4 ? powers[j - 1] * powers[1] : powers[j - 4] * powers[4];
      v[j] = v[j] * powers[j];
    }
    dft<16, 1>(v);
    synchronize_team();
    if constexpr (16 * DONE < POINTS) {
#pragma unroll
      for (int j = 0; j < 16; ++j) buffer[padded(member / DONE * 16 * DONE + member % DONE) + padded(j * DONE)] = v[j];
      rest.run(v, buffer, member);
    }
  }
};

template <>
struct Passes<POINTS> {
  DEVICE Passes(int) {}
};

DEVICE void first_pass(float2 (&v)[16], float2* buffer, int member) {
  constexpr int EACH = 16 / FIRST_RADIX;
#pragma unroll
  for (int m = 0; m < EACH; ++m) {
    dft<FIRST_RADIX, EACH>(v + m);
#pragma unroll
    for (int r = 0; r < FIRST_RADIX; ++r) {
      buffer[padded(member * FIRST_RADIX) + padded(m * TEAM * FIRST_RADIX + r)] = v[m + r * EACH];
    }
  }
}

// A thread untangles its lower eight bins with their mirror images, which are the upper eight of another thread.
DEVICE void finish_real(float2 (&v)[16], float2* buffer, int member, float2 root, Row& row, Voltage* channels) {
#pragma unroll
  for (int j = 8; j < 16; ++j) buffer[member + j * TEAM] = v[j];
  synchronize_team();
  float2 mirrors[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) mirrors[j] = j || member ? buffer[POINTS - member - j * TEAM] : v[0];
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const int low = member + j * TEAM;
    int high = POINTS - low;
    untangle(v[j], mirrors[j], j ? root * root32(j) : root);
    // The middle bin is its own image, and takes the place of the Nyquist frequency.
    if (j == 0 && member == 0) high = POINTS / 2, mirrors[0] = conjugate(v[8]);
    row.finish(channels[low], v[j], low);
    row.finish(channels[high], mirrors[j], high);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void kernel(
    const float2* __restrict__ points, const float2* gains, const bool* valid, const u32* seeds,
    Voltage* __restrict__ out, int* clipped, const __grid_constant__ Batch batch) {
  extern __shared__ __align__(16) float2 buffers[];
  const int item = blockIdx.x / BLOCKS, team = threadIdx.x / TEAM, member = threadIdx.x % TEAM;
  const i64 first_row = i64(blockIdx.x % BLOCKS) * RUN * TEAMS + team;
  const RowOperands operands = RowOperands{gains, valid, seeds, clipped}.of(batch, item);
  float2* const buffer = buffers + team * padded(POINTS);
  Voltage* const staged = reinterpret_cast<Voltage*>(buffers + TEAMS * padded(POINTS)) + team * POINTS;
  points += batch.item(0, item) * i64(ROWS) * POINTS + member;
  out += i64(item) * ROWS * POINTS;

  float2 v[16], next[16];
  auto load = [&](int step) {
    const float2* row = points + i64(clamped_row(first_row + step * TEAMS)) * POINTS;
#pragma unroll
    for (int j = 0; j < 16; ++j) next[j] = __ldcs(row + j * TEAM);
  };
  load(0);
  const Passes<FIRST_RADIX> passes(member);
  const float2 untangling_root = root_of_unity(member, 2 * POINTS);

#pragma unroll 1
  for (int step = 0; step < RUN; ++step) {
    const int index = clamped_row(first_row + step * TEAMS);
    Row row(operands, index);
#pragma unroll
    for (int j = 0; j < 16; ++j) v[j] = next[j];
    first_pass(v, buffer, member);
    if (step + 1 < RUN) load(step + 1);
    passes.run(v, buffer, member);

    Voltage* const channels = out + i64(index) * POINTS;
    if constexpr (REAL) {
      // Mirror images straddle sectors, so pairs of bytes go by way of shared memory.
      finish_real(v, buffer, member, opaque(untangling_root), row, QUANTIZE ? staged : channels);
      synchronize_team();
#pragma unroll
      for (int j = 0; j < 2 * QUANTIZE; ++j) {
        reinterpret_cast<uint4*>(channels)[member + j * TEAM] = reinterpret_cast<uint4*>(staged)[member + j * TEAM];
      }
    } else {
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        const int channel = member + ascending(j * TEAM);
        row.finish(channels[channel], v[j], channel);
      }
    }
    row.count_clipping<(TEAM < 32 ? TEAM : 32)>(member / 32);
  }
}
