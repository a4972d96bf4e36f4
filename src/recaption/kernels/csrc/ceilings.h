// The two loops that bound the kernels: byte dot products on registers alone, and reading memory.
#pragma once

namespace recaption {
namespace {

// Stores a result that nothing needs, so that the compiler must compute it.
INLINE void keep(Ints v) { [[maybe_unused]] volatile uint32_t kept = sum_of((Unsigned)v); }

int64_t multiply_registers(ThreadPool& pool, int64_t tasks) {
  constexpr int kSums = 12, kRounds = 1 << 14;  // Enough independent sums to hide any latency.
  parallel_for(pool, tasks, 0, [](int64_t task, uint8_t*) {
    const Ints operand = lane_numbers(LaneSequence{}) + int32_t(task);
    Ints sums[kSums];
    UNROLL for (int i = 0; i < kSums; i++)
      sums[i] = operand + i;
    ROLLED for (int round = 0; round < kRounds; round++) {
      UNROLL for (int i = 0; i < kSums; i++)
        sums[i] = dot_bytes(sums[i], sums[i], operand);
    }
    UNROLL for (int i = 0; i < kSums; i++)
      keep(sums[i]);
  });
  return tasks * kRounds * kSums * kLanes * 8;
}

void read_memory(ThreadPool& pool, const uint8_t* memory, int64_t bytes) {
  constexpr int64_t kTaskBytes = 1 << 20, kVectors = 4, kRoundBytes = kVectors * sizeof(Ints);
  parallel_for(pool, divide_up(bytes, kTaskBytes), 0, [=](int64_t task, uint8_t*) {
    const int64_t end = smaller((task + 1) * kTaskBytes, bytes);
    int64_t at = task * kTaskBytes;
    Ints seen{};
    for (; at + kRoundBytes <= end; at += kRoundBytes) {
      UNROLL for (int v = 0; v < kVectors; v++)
        seen ^= load<Ints>(memory + at + v * sizeof(Ints));
    }
    for (; at < end; at++) seen ^= memory[at];
    keep(seen);
  });
}

}  // namespace
}  // namespace recaption
