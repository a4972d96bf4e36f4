// The int8 GEMM. A task is one weight panel against one block of rows, a register tile at a time.
// Sums stay in int32 for the whole depth, so no blocking or threading can change a result.
#pragma once

namespace recaption {
namespace {

constexpr int kPanelWidth = kTileVectors * kLanes;
constexpr int kDotDepth = 4 / sizeof(Activation);
constexpr int kStepBytes = kPanelWidth * kDotDepth;
constexpr int kStepsPerRound = 2;
constexpr int kCacheLine = 64;
constexpr int64_t kMaxBlockTiles = 32;

// Walks through the weights that are needed next, so that memory is read while the arithmetic runs.
struct Lookahead {
  const int8_t* next;
  int64_t stride;
};

template <int Rows>
INLINE void finish_tile(const Matmul& job, int64_t row, int64_t panel, const Ints (&sums)[Rows][kTileVectors]) {
  const bool gated = job.epilogue == Epilogue::kGate, added = job.epilogue == Epilogue::kAdd;
  const int64_t column = panel * (gated ? kPanelWidth / 2 : kPanelWidth), room = job.columns - column;
  const float* weight_scales = job.weight_scales + panel * kPanelWidth;
  const float* bias = job.bias ? job.bias + panel * kPanelWidth : nullptr;
  for (int r = 0; r < Rows; r++) {
    float* output = job.output + (row + r) * job.columns + column;
    Floats y[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; v++) {
      y[v] = to_floats(sums[r][v]) * (load<Floats>(weight_scales + v * kLanes) * job.scales[row + r]);
      if (bias) y[v] += load<Floats>(bias + v * kLanes);
    }
    if (gated) {
      UNROLL for (int v = 0; v < kTileVectors / 2; v++) {
        store_some(output + v * kLanes, silu(y[v]) * y[v + kTileVectors / 2], room - v * kLanes);
      }
      continue;
    }
    UNROLL for (int v = 0; v < kTileVectors; v++) {
      if (added) y[v] += load_some(output + v * kLanes, room - v * kLanes);
      store_some(output + v * kLanes, y[v], room - v * kLanes);
    }
  }
}

// Kept apart from its epilogue, so that the compiler gives this loop every register.
template <int Rows>
__attribute__((noinline)) void multiply_tile(const Activation* rows, const int32_t* row_sums, int64_t depth,
                                             const int8_t* weights, Lookahead ahead,
                                             Ints (&result)[Rows][kTileVectors]) {
  Ints sums[Rows][kTileVectors];
  UNROLL for (int r = 0; r < Rows; r++) {
    const Ints repaid = splat(int32_t(-kWeightOffset * uint32_t(row_sums[r])));
    UNROLL for (int v = 0; v < kTileVectors; v++) sums[r][v] = repaid;
  }
  for (const Activation* end = rows + depth; rows < end; ahead.next += ahead.stride) {
    UNROLL for (int line = 0; line < kStepsPerRound * kStepBytes; line += kCacheLine) {
      if (Rows < kTileRows || line < 2 * kCacheLine) __builtin_prefetch(ahead.next + line, 0, 2);
    }
    UNROLL for (int step = 0; step < kStepsPerRound; step++, rows += kDotDepth, weights += kStepBytes) {
      Ints w[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; v++) w[v] = load_weights(weights + v * kLanes * kDotDepth);
      UNROLL for (int r = 0; r < Rows; r++) {
        const Ints a = splat(load<int32_t>(rows + r * depth));
        UNROLL for (int v = 0; v < kTileVectors; v++) sums[r][v] = dot_weights(sums[r][v], w[v], a);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; r++) {
    UNROLL for (int v = 0; v < kTileVectors; v++) result[r][v] = sums[r][v];
  }
}

void multiply_panel(const Matmul& job, const Activation* rows, int64_t first, int64_t end, int64_t panel) {
  const int64_t panel_bytes = job.depth * kPanelWidth, rounds = panel_bytes / (kStepsPerRound * kStepBytes);
  const int8_t* weights = job.weights + panel * panel_bytes;
  const int64_t tiles = divide_up(end - first, kTileRows);
  // Several tiles share the fetching of the next panel. A lone tile fetches a little ahead of itself.
  Lookahead ahead{weights + (tiles > 1 ? panel_bytes : 2048), divide_up(panel_bytes, tiles * rounds)};
  const int64_t columns = job.epilogue == Epilogue::kGate ? kPanelWidth / 2 : kPanelWidth;
  for (int64_t row = first; row < end; row += kTileRows, ahead.next += rounds * ahead.stride) {
    with_tile_rows(end - row, [&](auto count) {
      constexpr int kRows = decltype(count)::value;
      for (int r = 0; r < kRows; r++) {
        const float* output = job.output + (row + r) * job.columns + panel * columns;
        for (int at = 0; at < columns; at += kCacheLine / sizeof(float)) __builtin_prefetch(output + at, 1);
      }
      Ints sums[kRows][kTileVectors];
      multiply_tile(rows + row * job.depth, job.sums + row, job.depth, weights, ahead, sums);
      finish_tile(job, row, panel, sums);
    });
  }
}

// The rows as the dot product reads them: in place, or widened to 16 bits.
const Activation* prepare_rows(ThreadPool& pool, const Matmul& job) {
  if constexpr (sizeof(Activation) == 1) return reinterpret_cast<const Activation*>(job.codes);
  auto* wide = reinterpret_cast<Activation*>(shared_scratch(pool, job.rows * job.depth * sizeof(Activation)));
  parallel_for(pool, divide_up(job.rows, kTileRows), 0, [&](int64_t tile, uint8_t*) {
    const int64_t end = smaller((tile + 1) * kTileRows, job.rows) * job.depth;
    for (int64_t at = tile * kTileRows * job.depth; at < end; at += 2 * kLanes) {
      store(wide + at, load_pairs(job.codes + at));
    }
  });
  return wide;
}

void matmul(ThreadPool& pool, const Matmul& job) {
  const Activation* rows = prepare_rows(pool, job);
  const int64_t tiles = divide_up(job.rows, kTileRows), blocks = divide_up(tiles, kMaxBlockTiles);
  parallel_for(pool, blocks * job.panels, 0, [&](int64_t task, uint8_t*) {
    const int64_t block = task / job.panels;
    const int64_t first = tiles * block / blocks * kTileRows, end = tiles * (block + 1) / blocks * kTileRows;
    multiply_panel(job, rows, first, smaller(end, job.rows), task % job.panels);
  });
}

}  // namespace
}  // namespace recaption
