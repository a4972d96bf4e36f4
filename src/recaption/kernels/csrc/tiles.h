// What the GEMMs share: how rows and panels are divided into tiles, and how a tile is written out.
#pragma once

namespace recaption {
namespace {

constexpr int kPanelWidth = kTileVectors * kLanes;
constexpr int64_t kMaxBlockTiles = 32;
constexpr int64_t kFetchDistance = 2048;
// Whether a full tile takes so long over its weights that it can fetch as many as it uses.
constexpr bool kFullTilesFetchAll = kPanelWidth <= 16;

// A task: one weight panel against one block of rows.
struct Block {
  int64_t panel, first, end;
};

// Walks through the weights that are needed next, so that memory is read while the arithmetic runs.
struct Lookahead {
  const int8_t* next;
  int64_t stride;

  // Called once for each round of `Bytes` that a tile multiplies. A short tile may have no others to
  // share the fetching with, so it fetches as much as it uses.
  template <int Rows, int Bytes>
  INLINE void advance() {
    constexpr int kFetched = Rows < kTileRows || Bytes < 2 * kCacheLine ? Bytes : 2 * kCacheLine;
    for (int line = 0; line < kFetched; line += kCacheLine) __builtin_prefetch(next + line, 0, 2);
    next += stride;
  }
};

INLINE const int8_t* panel_start(const Matmul& job, int64_t panel) {
  return job.weights.panels + panel * job.weights.panel_bytes;
}

// Writes one panel's results out. It copies what it needs, since to the compiler any store may change the
// job.
class PanelWriter {
 public:
  INLINE PanelWriter(const Matmul& job, int64_t panel)
      : epilogue_(job.epilogue),
        width_(epilogue_ == Epilogue::kGate ? kPanelWidth / 2 : kPanelWidth),
        stride_(job.columns),
        room_(job.columns - panel * width_),
        output_(job.output + panel * width_),
        row_scales_(job.scales),
        row_sums_(job.sums),
        scales_(of_panel(job.weights.scales, panel)),
        offsets_(of_panel(job.weights.offsets, panel)),
        bias_(of_panel(job.weights.bias, panel)) {}

  INLINE void prefetch(int64_t row) const {
    for (int at = 0; at < kPanelWidth; at += kCacheLine / sizeof(float)) {
      if (at < width_) __builtin_prefetch(output_ + row * stride_ + at, 1);
    }
  }

  // Each step covers the whole tile, so it costs one branch, and the rows' long chains overlap.
  template <int Rows>
  INLINE void write(int64_t row, const Ints (&sums)[Rows][kTileVectors]) const {
    Floats y[Rows][kTileVectors];
    for_each<Rows>([&](int r, int v) {
      y[r][v] = to_floats(sums[r][v]) * (load<Floats>(scales_ + v * kLanes) * row_scales_[row + r]);
    });
    if (offsets_) {
      for_each<Rows>([&](int r, int v) {
        y[r][v] += load<Floats>(offsets_ + v * kLanes) * (row_sums_[row + r] * row_scales_[row + r]);
      });
    }
    write(row, y);
  }

  template <int Rows>
  INLINE void write(int64_t row, Floats (&y)[Rows][kTileVectors]) const {
    if (bias_) for_each<Rows>([&](int r, int v) { y[r][v] += load<Floats>(bias_ + v * kLanes); });
    constexpr int kHalf = kTileVectors / 2;
    if (epilogue_ == Epilogue::kGate) {
      for_each<Rows, kHalf>([&](int r, int v) { y[r][v] = silu(y[r][v]) * y[r][v + kHalf]; });
    }
    float* output = output_ + row * stride_;
    const auto place = [&](int r, int v) { return output + r * stride_ + v * kLanes; };
    if (room_ < width_) {
      Floats kept[Rows][kTileVectors];
      for_each<Rows>([&](int r, int v) { kept[r][v] = y[r][v]; });
      return write_last_panel(output, stride_, room_, epilogue_, kept, Rows);
    }
    if (epilogue_ == Epilogue::kAdd)
      for_each<Rows>([&](int r, int v) { y[r][v] += load<Floats>(place(r, v)); });
    if (epilogue_ == Epilogue::kGate)
      return for_each<Rows, kHalf>([&](int r, int v) { store(place(r, v), y[r][v]); });
    for_each<Rows>([&](int r, int v) { store(place(r, v), y[r][v]); });
  }

 private:
  static const float* of_panel(const float* by_channel, int64_t panel) {
    return by_channel ? by_channel + panel * kPanelWidth : nullptr;
  }

  template <int Rows, int Vectors = kTileVectors, class Body>
  static INLINE void for_each(const Body& body) {
    UNROLL for (int r = 0; r < Rows; r++) {
      UNROLL for (int v = 0; v < Vectors; v++)
        body(r, v);
    }
  }

  __attribute__((noinline)) static void write_last_panel(float* output, int64_t stride, int64_t columns,
                                                         Epilogue epilogue, const Floats (*y)[kTileVectors],
                                                         int rows) {
    for (int r = 0; r < rows; r++, output += stride) {
      for (int at = 0; at < columns; at++) {
        const float value = y[r][at / kLanes][at % kLanes];
        output[at] = epilogue == Epilogue::kAdd ? value + output[at] : value;
      }
    }
  }

  Epilogue epilogue_;
  int64_t width_, stride_, room_;
  float* output_;
  const float* row_scales_;
  const int32_t* row_sums_;
  const float *scales_, *offsets_, *bias_;
};

// Calls multiply(row, ahead, sums) for each tile of the block, which takes `rounds` rounds, and writes it
// out.
template <class Sum, class Multiply>
__attribute__((flatten)) void for_each_tile(const Matmul& job, Block block, int64_t rounds,
                                            const Multiply& multiply,
                                            int64_t lone_distance = kFetchDistance) {
  const int64_t bytes = job.weights.panel_bytes, rows = block.end - block.first;
  // Several tiles share the fetching of the next panel. A lone tile fetches a little ahead of itself.
  const int64_t shares = kFullTilesFetchAll ? rows : divide_up(rows, kTileRows) * kTileRows;
  const int64_t distance = rows > kTileRows ? bytes : lone_distance;
  const int64_t full_stride = divide_up(bytes * smaller<int64_t>(kTileRows, shares), shares * rounds);
  Lookahead ahead{panel_start(job, block.panel) + distance, full_stride};
  const PanelWriter writer(job, block.panel);
  for (int64_t row = block.first; row < block.end; row += kTileRows, ahead.next += rounds * ahead.stride) {
    with_tile_rows(block.end - row, [&](auto count) {
      constexpr int kRows = decltype(count)::value;
      if (kFullTilesFetchAll && kRows < kTileRows) ahead.stride = divide_up(bytes * kRows, rows * rounds);
      for (int r = 0; r < kRows; r++) writer.prefetch(row + r);
      Sum sums[kRows][kTileVectors];
      multiply(row, ahead, sums);
      writer.write(row, sums);
    });
  }
}

template <class Body>
void for_each_block(ThreadPool& pool, const Matmul& job, int64_t scratch_bytes, const Body& body) {
  const int64_t tiles = divide_up(job.rows, kTileRows), blocks = divide_up(tiles, kMaxBlockTiles);
  const int64_t panels = job.weights.panel_count;
  parallel_for(pool, blocks * panels, scratch_bytes, [&](int64_t task, uint8_t* scratch) {
    const int64_t block = task / panels;
    const int64_t first = tiles * block / blocks * kTileRows, end = tiles * (block + 1) / blocks * kTileRows;
    body(Block{task % panels, first, smaller(end, job.rows)}, scratch);
  });
}

}  // namespace
}  // namespace recaption
