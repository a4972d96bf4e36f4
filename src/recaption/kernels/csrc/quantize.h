// RMSNorm, Hadamard rotation and int8 rounding, in one pass over each row.
#pragma once

namespace recaption {
namespace {

constexpr int kRotationVectors = kRotation / kLanes;
constexpr int kRowsPerQuantizeTask = 4;

template <int Distance = 1>
INLINE Floats hadamard_within(Floats v) {
  if constexpr (Distance == kLanes) {
    return v;
  } else {
    const Floats sign = (lane_numbers(LaneSequence{}) & Distance) != 0 ? splat(-1.0f) : splat(1.0f);
    return hadamard_within<Distance * 2>(multiply_add(v, sign, swap_lanes<Distance>(v, LaneSequence{})));
  }
}

// Sylvester's transform, without its factor of 1/8.
INLINE void hadamard(Floats (&block)[kRotationVectors]) {
  UNROLL for (int i = 0; i < kRotationVectors; i++) block[i] = hadamard_within(block[i]);
  UNROLL for (int distance = 1; distance < kRotationVectors; distance *= 2) {
    UNROLL for (int i = 0; i < kRotationVectors; i++) {
      if (i & distance) continue;
      const Floats a = block[i], b = block[i + distance];
      block[i] = a + b;
      block[i + distance] = a - b;
    }
  }
}

// The norm divides the whole row by one number, so it only changes the scale and needs no pass of its own.
void quantize_row(const Quantize& job, int64_t row, float* rotated) {
  const int64_t width = job.width, depth = job.depth;
  const float *input = job.input + row * width, *gain = job.gain;
  Floats squares{};
  Peak peak;
  const auto rotate = [&](int64_t start, auto read) __attribute__((always_inline)) {
    Floats block[kRotationVectors];
    UNROLL for (int i = 0; i < kRotationVectors; i++) {
      block[i] = read(input, start + i * kLanes);
      if (!gain) continue;
      squares = multiply_add(block[i], block[i], squares);
      block[i] *= read(gain, start + i * kLanes);
    }
    hadamard(block);
    UNROLL for (int i = 0; i < kRotationVectors; i++) {
      peak.see(block[i]);
      store(rotated + start + i * kLanes, block[i]);
    }
  };
  int64_t start = 0;
  for (; start + kRotation <= width; start += kRotation) {
    rotate(start, [](const float* from, int64_t at) { return load<Floats>(from + at); });
  }
  if (start < width) {
    rotate(start, [=](const float* from, int64_t at) { return load_some(from + at, width - at); });
  }

  const float largest = peak.value(), factor = stretch(largest, 127.0f);
  int8_t* codes = job.codes + row * depth;
  Unsigned sum{};
  for (int64_t at = 0; at < depth; at += kLanes) {
    const Ints rounded = round_to_ints(load<Floats>(rotated + at) * factor);
    sum += (Unsigned)rounded;
    store_narrow(codes + at, rounded);
  }
  const float rms = gain ? __builtin_sqrtf(sum_of(squares) / width + job.epsilon) : 1.0f;
  job.scales[row] = largest / (127.0f * 8.0f * rms);
  job.sums[row] = sum_of(sum);
}

void quantize(ThreadPool& pool, const Quantize& job) {
  const int64_t tasks = divide_up(job.rows, kRowsPerQuantizeTask);
  parallel_for(pool, tasks, job.depth * sizeof(float), [&](int64_t task, uint8_t* scratch) {
    const int64_t first = task * kRowsPerQuantizeTask, end = smaller(first + kRowsPerQuantizeTask, job.rows);
    for (int64_t row = first; row < end; row++) quantize_row(job, row, reinterpret_cast<float*>(scratch));
  });
}

}  // namespace
}  // namespace recaption
