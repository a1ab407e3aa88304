// Visibilities on Hopper's wgmma, in tiles of up to 128 x 128. Layouts and the complex product: correlate.cuh.
//
// One warp group copies and transposes panels. Two multiply, 64 rows each, and take turns on the tensor cores. Their
// rows pass through registers, where rotating them costs nothing. On the diagonal, the square below it mirrors the one
// above: one warp group computes its real part and the other its imaginary part, which saves a quarter of the work.
#include "correlate_panel.cuh"
#include "hopper.cuh"

constexpr int PANEL_BYTES = 128 * 128, MULTIPLIERS = 256, THREADS = MULTIPLIERS + 128;
enum { ALL_MULTIPLIED = 1, TILE_COMPLETE };

// A stage holds a panel of rows and, off the diagonal, one of columns.
template <bool DIAGONAL>
struct Ring {
  static constexpr int PANELS = DIAGONAL ? 1 : 2, BYTES = PANELS * PANEL_BYTES;
  static constexpr int RAW = RAW_PANELS / PANELS, READY = READY_PANELS / PANELS;
};

struct Shared {
  u64 full[READY_PANELS], empty[READY_PANELS];
  int column_sums[WIDTH];
};

template <bool DIAGONAL>
DEVICE void prepare(const char* voltages, const Work& work, u32 ready, Shared& shared) {
  using R = Ring<DIAGONAL>;
  const u32 raw = ready + READY_PANELS * PANEL_BYTES, panels = count_panels(work);
  PanelLoader<4, false> rows(voltages, work, work.first_row, warp_index() % 4);
  PanelLoader<4, true> columns(voltages, work, work.first_column, warp_index() % 4);
  auto fetch = [&](u32 panel) {
    if (panel < panels) {
      rows.fetch(panel, raw + panel % R::RAW * R::BYTES);
      if (!DIAGONAL) columns.fetch(panel, raw + panel % R::RAW * R::BYTES + PANEL_BYTES);
    }
    copy_commit();
  };
#pragma unroll 1
  for (int panel = -R::RAW; panel < int(panels); ++panel) {
    if (panel >= 0) {
      const u32 slot = u32(panel) % R::READY, from = raw + u32(panel) % R::RAW * R::BYTES, to = ready + slot * R::BYTES;
      copy_wait<R::RAW - 1>();
      barrier_wait(shared.empty + slot, (u32(panel) / R::READY & 1) ^ 1);
      __syncwarp();
      rows.transpose(from, to);
      if (!DIAGONAL) columns.transpose(from + PANEL_BYTES, to + PANEL_BYTES);
      fence_async_proxy();
      __syncwarp();
      if (threadIdx.x % 32 == 0) barrier_arrive(shared.full + slot);
    }
    fetch(panel + R::RAW);
  }
  if (!DIAGONAL) columns.add_sums(shared.column_sums);
}

template <bool DIAGONAL>
DEVICE void multiply(const Work& work, u32 ready, Shared& shared) {
  using R = Ring<DIAGONAL>;
  const int warp = warp_index(), lane = threadIdx.x % 32;
  // `wide` spans all columns. On the diagonal `other` spans the group's own 64, and the lower group swaps the two roles.
  const bool swapped = DIAGONAL && warp >= 4;
  int wide[COLUMNS / 2] = {}, other[DIAGONAL ? 32 : COLUMNS / 2] = {};
  const u32 panels = count_panels(work);
  pin(wide), pin(other);
#pragma unroll 1
  for (u32 panel = 0; panel < panels; ++panel) {
    const u32 slot = panel % R::READY, rows = ready + slot * R::BYTES;
    const u64 columns = descriptor(rows + R::BYTES - PANEL_BYTES);
    barrier_wait(shared.full + slot, panel / R::READY & 1);
    u32 for_wide[4][4], for_other[4][4];
#pragma unroll
    for (int step = 0; step < 4; ++step) load_rows(for_wide[step], rows, 16 * warp, step);
#pragma unroll
    for (int e = 0; e < 16; ++e) {
      const u32 plain = for_wide[e / 4][e % 4], turned = rotated(plain);
      for_wide[e / 4][e % 4] = swapped ? turned : plain, for_other[e / 4][e % 4] = swapped ? plain : turned;
    }
    pin(for_wide), pin(for_other), pin(wide), pin(other);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      multiply_wide(wide, for_wide[step], columns + 2 * step);
      if constexpr (DIAGONAL) multiply_narrow(other, for_other[step], columns + warp / 4 * (64 * 128 / 16) + 2 * step);
      else multiply_wide(other, for_other[step], columns + 2 * step);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(wide), pin(other);
    if (lane == 0) barrier_arrive(shared.empty + slot);
  }

  sync_threads<MULTIPLIERS>(ALL_MULTIPLIED);
  Visibilities& tile = *shared_pointer<Visibilities>(ready);
  auto spill = [&]<int COUNT>(const int(&sums)[COUNT], bool real, int first_column) {
    // The upper group's real parts belong below the diagonal, and real parts are symmetric.
    const int row_pitch = DIAGONAL && real ? 1 : WIDTH | 1, column_pitch = DIAGONAL && real ? WIDTH | 1 : 1;
    int* plane = real ? tile.re[0] : tile.im[0];
#pragma unroll
    for (int e = 0; e < COUNT; ++e) {
      const int i = 16 * warp + e / 2 % 2 * 8 + lane / 4, j = first_column + e / 4 * 8 + lane % 4 * 2 + e % 2;
      if (WIDTH == 128 || (i < WIDTH && j < WIDTH)) plane[i * row_pitch + j * column_pitch] = sums[e];
    }
  };
  spill(wide, !swapped, 0);
  spill(other, swapped, swapped ? 64 : 0);
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void kernel(
    const char* __restrict__ voltages, int2* __restrict__ result, const __grid_constant__ Batch) {
  extern __shared__ char memory[];
  __shared__ Shared shared;
  const u32 ready = (shared_address(memory) + 1023) & ~1023;
  const Work work;
  if (threadIdx.x < READY_PANELS) barrier_init(shared.full + threadIdx.x, 4), barrier_init(shared.empty + threadIdx.x, 8);
  if (threadIdx.x < WIDTH) shared.column_sums[threadIdx.x] = 0;
  __syncthreads();

  if (warp_index() >= MULTIPLIERS / 32) {
    if (SIDE > 1) release_registers<120>();
    if (work.diagonal()) prepare<true>(voltages, work, ready, shared);
    else prepare<false>(voltages, work, ready, shared);
    arrive_threads<THREADS>(TILE_COMPLETE);
  } else {
    if (SIDE > 1) claim_registers<192>();
    if (work.diagonal()) multiply<true>(work, ready, shared);
    else multiply<false>(work, ready, shared);
    sync_threads<THREADS>(TILE_COMPLETE);
    shared_pointer<Visibilities>(ready)->store<MULTIPLIERS>(work, shared.column_sums, result);
  }
}
