// The Python face of the kernels. It checks what they are given, and releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "arguments.h"
#include "kernels.h"
#include "thread_pool.h"

using namespace nb::literals;

namespace recaption {
namespace {

const KernelSet& find_kernel_set(const std::string& name) {
  for (auto set = supported_kernel_sets(); *set; set++) {
    if (name == (*set)->name) return **set;
  }
  throw std::invalid_argument("this CPU cannot run the " + name + " kernels");
}

class Kernels {
 public:
  Kernels(const std::string& name, int threads) : set(find_kernel_set(name)), pool_(std::max(threads, 1)) {}

  void quantize(Array<const float, 2> input, OptionalFloats gain, float epsilon, bool rotated,
                std::optional<Indices> order, Array<int8_t, 2> codes, Array<float, 2> scales,
                Array<int32_t, 2> sums) {
    const size_t rows = input.shape(0), width = input.shape(1), groups = scales.shape(1);
    const size_t depth = (width + kRotation - 1) / kRotation * kRotation;
    require(codes.shape(0) == rows && codes.shape(1) == depth && scales.shape(0) == rows &&
                sums.size() == scales.size() && groups > 0 && depth % (32 * groups) == 0,
            "the outputs do not match the input");
    const auto inside = [=](int32_t column) { return size_t(column) < width; };
    require(!order || (!rotated && order->size() == width &&
                       std::all_of(order->data(), order->data() + width, inside)),
            "an order must hold columns of an unrotated input");
    run(set.quantize, {input.data(), floats_or_null(gain, width, "the gain and the input differ in width"),
                       order ? order->data() : nullptr, epsilon, rotated, int64_t(rows), int64_t(width),
                       int64_t(depth), int64_t(groups), codes.data(), scales.data(), sums.data()});
  }

  PackedMatrix packed(Format format, Array<const int8_t, 2> panels, size_t depth, size_t group_size,
                      OptionalFloats scales, OptionalFloats offsets, OptionalFloats bias) const {
    return {set, format, panels, depth, group_size, scales, offsets, bias};
  }

  void matmul(Array<const int8_t, 2> codes, Array<const float, 2> scales, Array<const int32_t, 2> sums,
              const PackedMatrix& matrix, Epilogue epilogue, Array<float, 2> output) {
    const size_t rows = codes.shape(0), depth = codes.shape(1), groups = scales.shape(1),
                 columns = output.shape(1);
    const size_t panel_columns = epilogue == Epilogue::kGate ? set.panel_width / 2 : set.panel_width;
    matrix.check_rows(set, depth, groups);
    require(scales.shape(0) == rows && sums.size() == scales.size() && output.shape(0) == rows,
            "row counts differ");
    require((columns + panel_columns - 1) / panel_columns == matrix.panels.shape(0), "channel counts differ");
    run(set.matmul, {codes.data(), scales.data(), sums.data(), int64_t(rows), int64_t(depth), int64_t(groups),
                     int64_t(columns), matrix.weights, epilogue, output.data()});
  }

  void write_kv(const CacheLayer& layer, Array<const float, 2> qkv, const Batch& batch) {
    run(set.write_kv, layer.with_rows(qkv, batch));
  }

  void attend(const CacheLayer& layer, Array<const float, 2> qkv, const Batch& batch,
              Array<float, 2> output) {
    Attention job = layer.with_rows(qkv, batch);
    require(output.shape(0) == qkv.shape(0) && output.shape(1) == size_t(job.query_heads * job.head_size),
            "the output does not match the queries");
    job.output = output.data();
    run(set.attend, job);
  }

  double int8_ceiling() {
    constexpr double kReadingSeconds = 0.1;
    constexpr int kTasksPerThread = 128;  // So many that threads hardly wait for the last one.
    double operations = 0, seconds = 0;
    while (seconds < kReadingSeconds) {
      seconds +=
          timed([&] { operations += set.multiply_registers(pool_, kTasksPerThread * pool_.threads()); });
    }
    return operations / seconds;
  }

  double read_bandwidth(nb::ndarray<const uint8_t, nb::c_contig, nb::device::cpu> buffer) {
    require(buffer.size() > 0, "the buffer is empty");
    return buffer.size() / timed([&] { set.read_memory(pool_, buffer.data(), buffer.size()); });
  }

  const KernelSet& set;
  double native_seconds = 0;  // Guarded by the GIL.

 private:
  template <class Job>
  void run(void (*kernel)(ThreadPool&, const Job&), const Job& job) {
    native_seconds += timed([&] { kernel(pool_, job); });
  }

  template <class Work>
  double timed(const Work& work) {
    nb::gil_scoped_release released;
    std::lock_guard lock(one_caller_);
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  ThreadPool pool_;
  std::mutex one_caller_;
};

std::vector<std::string> supported() {
  std::vector<std::string> names;
  for (auto set = supported_kernel_sets(); *set; set++) names.push_back((*set)->name);
  return names;
}

}  // namespace
}  // namespace recaption

NB_MODULE(_native, module) {
  using namespace recaption;
  nb::set_leak_warnings(false);  // An engine may well be alive when its program ends.
  module.def("supported", supported);
  nb::enum_<Epilogue>(module, "Epilogue")
      .value("STORE", Epilogue::kStore)
      .value("ADD", Epilogue::kAdd)
      .value("GATE", Epilogue::kGate);
  nb::class_<Batch>(module, "Batch").def(nb::init<Indices, Indices, Array<const int32_t, 2>>());
  nb::enum_<Format>(module, "Format")
      .value("INT8", Format::kInt8)
      .value("INT4", Format::kInt4)
      .value("FLOAT_GROUPS", Format::kFloatGroups);
  nb::class_<PackedMatrix>(module, "PackedMatrix");
  nb::class_<CacheLayer>(module, "CacheLayer")
      .def(nb::init<LayerPages, Array<const float, 2>, int, int, float, OptionalFloats, OptionalFloats,
                    OptionalFloats, OptionalFloats>(),
           "pages"_a.noconvert(), "rotary"_a, "bits"_a, "window"_a, "epsilon"_a, "query_gain"_a.none(),
           "key_gain"_a.none(), "key_centre"_a.none(), "key_smoothing"_a.none());
  // Outputs are noconvert: a converted copy would take the results and be thrown away.
  nb::class_<Kernels>(module, "Kernels")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("panel_width", [](const Kernels& self) { return self.set.panel_width; })
      .def_prop_ro("dot_depth", [](const Kernels& self) { return self.set.dot_depth; })
      .def_prop_ro("weight_offset", [](const Kernels& self) { return self.set.weight_offset; })
      .def_ro("native_seconds", &Kernels::native_seconds)
      .def("int8_ceiling", &Kernels::int8_ceiling)
      .def("read_bandwidth", &Kernels::read_bandwidth, "buffer"_a.noconvert())
      .def("quantize", &Kernels::quantize, "input"_a, "gain"_a.none(), "epsilon"_a, "rotated"_a,
           "order"_a.none(), "codes"_a.noconvert(), "scales"_a.noconvert(), "sums"_a.noconvert())
      .def("packed", &Kernels::packed, "format"_a, "panels"_a, "depth"_a, "group_size"_a, "scales"_a.none(),
           "offsets"_a.none(), "bias"_a.none())
      .def("matmul", &Kernels::matmul, "codes"_a, "scales"_a, "sums"_a, "matrix"_a, "epilogue"_a,
           "output"_a.noconvert())
      .def("write_kv", &Kernels::write_kv, "layer"_a, "qkv"_a, "batch"_a)
      .def("attend", &Kernels::attend, "layer"_a, "qkv"_a, "batch"_a, "output"_a.noconvert());
}
