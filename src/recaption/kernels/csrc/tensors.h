// Reads and makes torch's tensors through DLPack's C exchange API. That needs no link to libtorch, and takes
// a fraction of the time of going through numpy, which one request would pay for a thousand times a token.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdlib>
#include <new>
#include <string>
#include <type_traits>

namespace nb = nanobind;

namespace recaption {
namespace {

// A contiguous tensor in host memory, kept alive by `owner`.
template <class T, int Dimensions>
struct Tensor {
  nb::object owner;
  T* data = nullptr;
  int64_t shape[Dimensions] = {};
};

class Torch {
 public:
  Torch() : tensor_type_(nb::module_::import_("torch").attr("Tensor")) {
    const nb::object capsule = nb::getattr(tensor_type_, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName)) {
      api_ = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
    }
    while (api_ && api_->version.major != kVersion.major) api_ = api_->older;
    if (!api_ || !api_->view) throw nb::import_error("this torch lacks the C exchange API of DLPack 1");
  }

  // An input may be copied to make it contiguous. A copy of an output would take the results with it.
  template <class T, int Dimensions>
  Tensor<T, Dimensions> view(nb::handle object, const char* name) const {
    const auto refuse = [&](const char* problem) {
      throw nb::type_error((name + std::string(problem)).c_str());
    };
    if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
      refuse(" is not a tensor");
    }
    nb::dlpack::dltensor seen;
    if (api_->view(object.ptr(), &seen)) throw nb::python_error();
    if (seen.device.device_type != nb::device::cpu::value) refuse(" is not on the CPU");
    if (seen.dtype != nb::dtype<std::remove_const_t<T>>()) refuse(" has the wrong type");
    if (seen.ndim != Dimensions) refuse(" has the wrong number of dimensions");
    if (!is_contiguous(seen)) {
      if (!std::is_const_v<T>) refuse(" is not contiguous");
      return view<T, Dimensions>(object.attr("contiguous")(), name);
    }
    Tensor<T, Dimensions> tensor{nb::borrow(object),
                                 reinterpret_cast<T*>(static_cast<char*>(seen.data) + seen.byte_offset)};
    for (int axis = 0; axis < Dimensions; axis++) tensor.shape[axis] = seen.shape[axis];
    return tensor;
  }

  template <class T>
  Tensor<T, 2> empty(int64_t rows, int64_t columns) const {
    size_t bytes;
    if (__builtin_mul_overflow(rows, columns * sizeof(T), &bytes) || bytes > PTRDIFF_MAX)
      throw std::bad_alloc();
    void* memory = std::malloc(sizeof(Allocation) + kAlignment + bytes);
    if (!memory) throw std::bad_alloc();
    auto* made = new (memory) Allocation{
        {kVersion, nullptr, [](Managed* self) { std::free(self); }, 0, {}}, {rows, columns}, {columns, 1}};
    char* after = reinterpret_cast<char*>(made + 1);
    T* data = reinterpret_cast<T*>(after + -reinterpret_cast<uintptr_t>(after) % kAlignment);
    made->managed.tensor = {data, {nb::device::cpu::value, 0}, 2, nb::dtype<T>(), made->shape, made->strides,
                            0};
    void* object;
    if (api_->adopt(&made->managed, &object)) throw nb::python_error();
    return {nb::steal(static_cast<PyObject*>(object)), data, {rows, columns}};
  }

 private:
  // DLPackVersion, DLManagedTensorVersioned and the start of DLPackExchangeAPI, which nanobind does not
  // declare.
  struct Version {
    uint32_t major, minor;
  };
  struct Managed {
    Version version;
    void* context;
    void (*deleter)(Managed*);
    uint64_t flags;
    nb::dlpack::dltensor tensor;
  };
  struct ExchangeApi {
    Version version;
    const ExchangeApi* older;
    void (*unused[2])();
    int (*adopt)(Managed*, void** object);
    int (*view)(void* object, nb::dlpack::dltensor*);
  };

  struct Allocation {
    Managed managed;
    int64_t shape[2], strides[2];
  };

  static constexpr Version kVersion{1, 3};
  static constexpr const char* kCapsuleName = "dlpack_exchange_api";
  static constexpr size_t kAlignment = 64;

  static bool is_contiguous(const nb::dlpack::dltensor& tensor) {
    int64_t elements = 1;
    bool in_order = true;
    for (int axis = tensor.ndim - 1; axis >= 0; elements *= tensor.shape[axis--]) {
      in_order &= !tensor.strides || tensor.shape[axis] == 1 || tensor.strides[axis] == elements;
    }
    return in_order || elements == 0;
  }

  nb::object tensor_type_;
  const ExchangeApi* api_ = nullptr;
};

}  // namespace
}  // namespace recaption
