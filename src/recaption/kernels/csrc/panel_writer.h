// The GEMMs' epilogue: scales, bias, the gate and the residual sum.
#pragma once

namespace recaption {
namespace {

constexpr int kPanelWidth = kTileVectors * kLanes;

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

}  // namespace
}  // namespace recaption
