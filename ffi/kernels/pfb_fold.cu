// The filter bank's FIR (see pfb_fir.cuh) and the first pass of its FFT.
//
// A filtered frame is read as a matrix of HEIGHT by WIDTH points, and each column gets a DFT: of HEIGHT complex
// samples, or of twice as many real ones. The latter has HEIGHT + 1 distinct bins, of which the first and the last are
// real and share a place. out is (HEIGHT bins, SPECTRA, COLUMNS) of float2, where a frame's COLUMNS are in the order of
// the samples: (WIDTH, INPUTS) or, if BY_INPUT, (INPUTS, WIDTH). So loads and stores are contiguous for any number of
// inputs, with no transpose, and what is left of the FFT is short enough for a block to hold many inputs at once.
//
// A block is LANES columns by their HEIGHT points. After a step's turn in shared memory, two threads share each DFT.
#include "pfb_fft.cuh"
#include "pfb_fir.cuh"

constexpr i64 COLUMNS = i64(WIDTH) * INPUTS;
constexpr int BLOCKS = ceil_div(RUNS * COLUMNS, LANES);
static_assert(2 * STEP == HEIGHT);

// Stores the even bins or the odd ones. The compiler drops the half of the DFT that they do not need.
template <int PARITY>
DEVICE void store_bins(const float2* column, float2* out) {
  float2 v[HEIGHT];
#pragma unroll
  for (int j = 0; j < HEIGHT; ++j) v[j] = column[j * LANES];
  dft<HEIGHT>(v);
  if constexpr (REAL) {
    constexpr Roots<2 * HEIGHT> ROOTS;
    v[0] = {v[0].x + v[0].y, v[0].x - v[0].y}, v[HEIGHT / 2] = conjugate(v[HEIGHT / 2]);
#pragma unroll
    for (int k = 1; k < HEIGHT / 2; ++k) untangle(v[k], v[HEIGHT - k], ROOTS.values[k]);
  }
#pragma unroll
  for (int k = PARITY; k < HEIGHT; k += 2) out[k * COLUMNS * SPECTRA] = v[k];
}

extern "C" __global__ __launch_bounds__(HEIGHT * LANES, RESIDENT) void kernel(
    const Sample* __restrict__ head, const Sample* __restrict__ samples, const int* __restrict__ offsets,
    const float* __restrict__ taps, float2* __restrict__ out, const __grid_constant__ Batch batch) {
  extern __shared__ float2 turns[][STEP][HEIGHT][LANES];
  const int item = blockIdx.x / BLOCKS, lane = threadIdx.x % LANES, point = threadIdx.x / LANES;
  const i64 index = i64(blockIdx.x % BLOCKS) * LANES + lane, column = index % COLUMNS;
  const int input = BY_INPUT ? column / WIDTH : column % INPUTS, place = BY_INPUT ? column % WIDTH : column / INPUTS;
  const int spectrum = first_spectrum(index / COLUMNS), own = point % STEP;
  Fir fir(head, samples, offsets, taps, batch, item, input, point * (FRAME / HEIGHT) + place, spectrum);
  out += (i64(item) * HEIGHT * SPECTRA + spectrum + own) * COLUMNS + column;
  int unstored = min(RUN, SPECTRA - spectrum) - own;

#pragma unroll 1
  for (int step = 0; step < RUN / STEP; ++step, unstored -= STEP, out += STEP * COLUMNS) {
    float2 sums[STEP] = {};
    fir.step(sums);
    auto& turn = turns[step % 2];
#pragma unroll
    for (int s = 0; s < STEP; ++s) turn[s][point][lane] = sums[s];
    __syncthreads();
    if (unstored > 0) point < STEP ? store_bins<0>(&turn[own][0][lane], out) : store_bins<1>(&turn[own][0][lane], out);
  }
}
