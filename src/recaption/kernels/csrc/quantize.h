// Norms, Hadamard rotation and int8 rounding of activations.
#pragma once

#include "hadamard.h"

namespace recaption {
namespace {

constexpr int kRowsPerQuantizeTask = 4;

// Returns the row after the job's prelude, which it writes to `scratch` unless there is none.
INLINE const float* apply_prelude(const Quantize& job, const float* input, float* scratch) {
  const auto [centred, linear, cubic] = job.prelude;
  const int64_t width = job.width;
  if (centred) {
    Floats sum{};
    for (int64_t at = 0; at < width; at += kLanes) sum += load_some(input + at, width - at);
    const float mean = sum_of(sum) / width;
    for (int64_t at = 0; at < width; at += kLanes)
      store(scratch + at, load_some(input + at, width - at) - mean);
  } else if (linear != 0) {
    for (int64_t at = 0; at < width; at += kLanes) {
      const Floats x = load_some(input + at, width - at);
      const Floats slope = multiply_add(x * x, splat(-kLog2E * cubic), splat(-kLog2E * linear));
      store(scratch + at, x / (1.0f + power_of_two(x * slope)));
    }
  }
  return centred || linear != 0 ? scratch : input;
}

// Fills `values` with the row as it is to be rounded, and returns what they must still be divided by:
// the norm and the rotation scale a whole row by one number, so they need no pass of their own.
INLINE float transform_row(const Quantize& job, const float* input, float* values) {
  const int64_t width = job.width;
  const float* gain = job.gain;
  const bool rotated = job.rotated;
  Floats squares{};
  const auto transform = [&](int64_t start, auto read) __attribute__((always_inline)) {
    Floats block[kRotation / kLanes];
    UNROLL for (int i = 0; i < kRotation / kLanes; i++) {
      block[i] = read(input, start + i * kLanes);
      if (!gain) continue;
      squares = multiply_add(block[i], block[i], squares);
      block[i] *= read(gain, start + i * kLanes);
    }
    if (rotated) hadamard(block);
    UNROLL for (int i = 0; i < kRotation / kLanes; i++)
      store(values + start + i * kLanes, block[i]);
  };
  int64_t start = 0;
  for (; start + kRotation <= width; start += kRotation) {
    transform(start, [](const float* from, int64_t at) { return load<Floats>(from + at); });
  }
  if (start < width) {
    transform(start, [=](const float* from, int64_t at) { return load_some(from + at, width - at); });
  }
  return (gain ? __builtin_sqrtf(sum_of(squares) / width + job.epsilon) : 1.0f) * (rotated ? 8.0f : 1.0f);
}

void quantize_row(const Quantize& job, int64_t row, float* values) {
  const float* input = apply_prelude(job, job.input + row * job.width, values + job.depth);
  const float divisor = 127.0f * transform_row(job, input, values);
  if (job.order) {
    float* reordered = values + job.depth;
    for (int64_t at = 0; at < job.depth; at++) reordered[at] = at < job.width ? values[job.order[at]] : 0.0f;
    values = reordered;
  }
  const int64_t size = job.depth / job.groups;
  for (int64_t group = row * job.groups; group < (row + 1) * job.groups; group++, values += size) {
    Peak peak;
    for (int64_t at = 0; at < size; at += kLanes) peak.see(load<Floats>(values + at));
    const float largest = peak.value(), factor = stretch(largest, 127.0f);
    int8_t* codes = job.codes + group * size;
    Unsigned sum{};
    for (int64_t at = 0; at < size; at += kLanes) {
      const Ints rounded = round_to_ints(load<Floats>(values + at) * factor);
      sum += (Unsigned)rounded;
      store_narrow(codes + at, rounded);
    }
    job.scales[group] = largest / divisor;
    job.sums[group] = sum_of(sum);
  }
}

void quantize(ThreadPool& pool, const Quantize& job) {
  const int64_t tasks = divide_up(job.rows, kRowsPerQuantizeTask);
  parallel_for(pool, tasks, 2 * job.depth * sizeof(float), [&](int64_t task, uint8_t* scratch) {
    const int64_t first = task * kRowsPerQuantizeTask, end = smaller(first + kRowsPerQuantizeTask, job.rows);
    for (int64_t row = first; row < end; row++) quantize_row(job, row, reinterpret_cast<float*>(scratch));
  });
}

}  // namespace
}  // namespace recaption
