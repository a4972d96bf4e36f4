#include "thread_pool.h"

#include <unistd.h>

#include <chrono>

namespace recaption {
namespace {

// Long enough to bridge the Python between two kernels, and between two steps.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kSpinsPerYield = 256;

// Returns true when it has yielded, which lets other processes on a crowded machine run.
bool spin(int& spins) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
  if (++spins < kSpinsPerYield) return false;
  spins = 0;
  std::this_thread::yield();
  return true;
}

}  // namespace

uint8_t* Scratch::reserve(int64_t bytes) {
  const size_t lines = (bytes + sizeof(Line) - 1) / sizeof(Line);
  if (lines > lines_.size()) lines_.resize(lines);
  return data();
}

ThreadPool::ThreadPool(int threads) : shares_(threads), workers_(new Workers), owner_(getpid()) {
  try {
    for (int thread = 1; thread < threads; thread++) {
      workers_->threads.emplace_back(&ThreadPool::serve, this, thread);
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (getpid() == owner_) {
    stop();
  } else {
    (void)workers_.release();  // A forked child has no threads to join.
  }
}

void ThreadPool::stop() {
  stopping_ = true;
  wake_sleepers();
  for (std::thread& thread : workers_->threads) thread.join();
}

void ThreadPool::run(int64_t count, int64_t scratch_bytes, Task task, const void* context) {
  if (count == 1) return task(context, 0, shares_[0].scratch.reserve(scratch_bytes));
  const int64_t threads = shares_.size();
  for (int64_t thread = 0; thread < threads; thread++) {
    shares_[thread].scratch.reserve(scratch_bytes);
    shares_[thread].next.store(count * thread / threads, std::memory_order_relaxed);
    shares_[thread].end = count * (thread + 1) / threads;
  }
  task_ = task;
  context_ = context;
  job_++;
  if (sleeping_ > 0 && getpid() == owner_) wake_sleepers();
  work(0);
  job_++;
  for (int spins = 0; working_ > 0;) spin(spins);
}

void ThreadPool::wake_sleepers() {
  std::lock_guard lock(workers_->mutex);
  workers_->wake.notify_all();
}

void ThreadPool::serve(int thread) {
  for (uint64_t job = await_job(0); !stopping_; job = await_job(job)) {
    working_++;
    if (job_ == job) work(thread);  // Otherwise it closed before the caller could see us join.
    working_--;
  }
}

uint64_t ThreadPool::await_job(uint64_t last) {
  for (;;) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    uint64_t job;
    for (int spins = 0;;) {
      job = job_;
      if (stopping_ || (job % 2 == 1 && job != last)) return job;
      if (spin(spins) && std::chrono::steady_clock::now() > deadline) break;
    }
    std::unique_lock lock(workers_->mutex);
    sleeping_++;
    workers_->wake.wait(lock, [&] { return stopping_ || job_ != job; });
    sleeping_--;
  }
}

void ThreadPool::work(int thread) {
  uint8_t* scratch = shares_[thread].scratch.data();
  for (size_t step = 0; step < shares_.size(); step++) {
    Share& share = shares_[(thread + step) % shares_.size()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const int64_t index = share.next.fetch_add(1, std::memory_order_relaxed);
      if (index < share.end) task_(context_, index, scratch);
    }
  }
}

void run_tasks(ThreadPool& pool, int64_t count, int64_t scratch_bytes, Task task, const void* context) {
  pool.run(count, scratch_bytes, task, context);
}

uint8_t* shared_scratch(ThreadPool& pool, int64_t bytes) { return pool.shared().reserve(bytes); }

}  // namespace recaption
