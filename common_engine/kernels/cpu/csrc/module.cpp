// The Python face of the kernels. Buffers arrive as plain addresses, so that one build serves any
// torch version; `backend.py` checks their shapes and keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <limits>
#include <mutex>
#include <stdexcept>

#include "dispatch.h"

namespace nb = nanobind;

namespace baton {
namespace {

using Address = uintptr_t;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

const Variant& variant_named(const std::string& name) {
  for (const Variant* variant : runnable_variants())
    if (name == variant->name) return *variant;
  throw std::invalid_argument("this CPU cannot run the kernel variant " + name);
}

// Kernel calls, with the addresses that they were given.
struct Recording {
  std::vector<std::function<void()>> calls;
};

// These two own the arrays that their descriptions point to.
struct OwnedBank {
  std::vector<LowRank> slots;
  Bank bank;

  OwnedBank(long count, Dtype dtype, std::vector<long> starts) : slots(count) {
    starts.resize(3, std::numeric_limits<long>::max());
    bank = {slots.data(), count, dtype, {starts[0], starts[1], starts[2]}};
  }
};

struct OwnedMixture {
  std::vector<Matrix> gate_ups, downs;
  Mixture mixture;

  OwnedMixture(std::vector<Matrix> spreading, std::vector<Matrix> joining, long first, long total, long active,
               bool renormalize)
      : gate_ups(std::move(spreading)),
        downs(std::move(joining)),
        mixture{gate_ups.data(), downs.data(), first, long(downs.size()), total, active, renormalize} {}
};

// One variant and its threads.
class Device {
 public:
  Device(const std::string& name, int threads) : variant(variant_named(name)), threads_(threads) {}

  template <class Kernel, class... Args>
  void launch(Kernel Variant::* kernel, const Args&... args) {
    const auto call = [this, kernel, args...] { (variant.*kernel)(threads_, args...); };
    if (recording) return recording->calls.push_back(call);
    run(call);
  }

  void replay(const Recording& recorded) {
    run([&] {
      for (const auto& call : recorded.calls) call();
    });
  }

  const Variant& variant;
  Recording* recording = nullptr;  // while it is set, calls go there and do not run

 private:
  template <class Calls>
  void run(const Calls& calls) {
    nb::gil_scoped_release release;
    std::lock_guard lock(mutex_);
    calls();
  }

  ThreadPool threads_;
  std::mutex mutex_;
};

void bind_descriptions(nb::module_& module) {
  nb::enum_<Dtype>(module, "Dtype")
      .value("bfloat16", Dtype::bfloat16)
      .value("float16", Dtype::float16)
      .value("float32", Dtype::float32)
      .value("float8", Dtype::float8)
      .value("int8", Dtype::int8)
      .value("int4", Dtype::int4);
  nb::class_<Recording>(module, "Recording").def(nb::init<>());
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", [](Matrix* self, Address data, Address bias, Dtype dtype, long outputs, long inputs, bool gated,
                          long columns, long group, Address order) {
        new (self)
            Matrix{at<void>(data), at<float>(bias), dtype, outputs, inputs, gated, columns, group, at<int32_t>(order)};
      });
  nb::class_<OwnedBank>(module, "Bank")
      .def(nb::init<long, Dtype, std::vector<long>>())
      .def("fill",
           [](OwnedBank& self, long slot, const Matrix& down, const Matrix& up) { self.slots.at(slot) = {down, up}; })
      .def("clear", [](OwnedBank& self, long slot) { self.slots.at(slot) = {}; });
  nb::class_<OwnedMixture>(module, "Mixture")
      .def(nb::init<std::vector<Matrix>, std::vector<Matrix>, long, long, long, bool>());
  nb::class_<Pool>(module, "Pool")
      .def("__init__", [](Pool* self, Address data, Dtype dtype, long layers, long heads, long kv_heads, long head_size,
                          long block_size) {
        new (self) Pool{at<void>(data), dtype, layers, heads, kv_heads, head_size, block_size};
      });
}

void bind_device(nb::module_& module) {
  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int>())
      .def(
          "record_into", [](Device& self, Recording* recording) { self.recording = recording; }, nb::arg().none())
      .def("replay", &Device::replay)
      .def("packed_bytes", [](Device& self, const Matrix& matrix) { return self.variant.packed_bytes(matrix); })
      .def("pack", [](Device& self, const Matrix& matrix, Address weight,
                      Address scales) { self.launch(&Variant::pack, matrix, at<void>(weight), at<float>(scales)); })
      .def("embed",
           [](Device& self, const Matrix& matrix, Address tokens, long count, Address out) {
             self.launch(&Variant::embed, matrix, at<int32_t>(tokens), count, at<float>(out));
           })
      .def("linear",
           [](Device& self, const Matrix& matrix, Address x, Address out, long rows, Address norm, float epsilon,
              bool add) {
             self.launch(&Variant::linear, matrix,
                         LinearArgs{at<float>(x), at<float>(out), rows, at<float>(norm), epsilon, add});
           })
      .def("adapted_linear",
           [](Device& self, const Matrix& matrix, Address x, Address out, long rows, Address norm, float epsilon,
              bool add, const OwnedBank& owned, Address slots) {
             const LinearArgs args{at<float>(x), at<float>(out), rows, at<float>(norm), epsilon, add};
             self.launch(&Variant::adapted_linear, matrix, args, owned.bank, at<int32_t>(slots));
           })
      .def("mix",
           [](Device& self, const OwnedMixture& owned, Address x, Address out, long rows, Address norm, float epsilon,
              bool add, Address logits) {
             const LinearArgs args{at<float>(x), at<float>(out), rows, at<float>(norm), epsilon, add};
             self.launch(&Variant::mix, owned.mixture, args, at<float>(logits));
           })
      .def("rotate_and_store",
           [](Device& self, const Pool& pool, Address qkv, long layer, Address runs, long count, Address tables,
              Address rotary, Address norm, float epsilon) {
             const AttentionArgs args{at<float>(qkv), layer, at<Run>(runs), count, at<int32_t>(tables)};
             self.launch(&Variant::rotate_and_store, pool, args, at<float>(rotary), HeadNorm{at<float>(norm), epsilon});
           })
      .def("attend",
           [](Device& self, const Pool& pool, Address qkv, long layer, Address runs, long count, Address tables,
              long window, float softcap, Address out) {
             const AttentionArgs args{at<float>(qkv), layer, at<Run>(runs), count, at<int32_t>(tables)};
             self.launch(&Variant::attend, pool, args, Sight{window, softcap}, at<float>(out));
           })
      .def("probe_bandwidth",
           [](Device& self, Address data, long bytes) {
             self.launch(&Variant::probe_bandwidth, at<void>(data), bytes);
             return bytes;
           })
      .def("probe_arithmetic",
           [](Device& self, Dtype dtype, long rounds) {
             double operations = 0;
             self.launch(&Variant::probe_arithmetic, dtype, rounds, &operations);
             return operations;
           })
      .def("log_softmax",
           [](Device& self, Address logits, long rows, long vocab, Address out) {
             self.launch(&Variant::log_softmax, at<float>(logits), rows, vocab, at<float>(out));
           })
      .def("sample", [](Device& self, Address logits, long rows, long vocab, Address draws, Address tokens) {
        self.launch(&Variant::sample, at<float>(logits), rows, vocab, at<Draw>(draws), at<int32_t>(tokens));
      });
}

}  // namespace
}  // namespace baton

NB_MODULE(_native, module) {
  // A node exits with its engine thread still holding the kernels.
  nb::set_leak_warnings(false);
  module.def("variants", [] {
    std::vector<std::string> names;
    for (const baton::Variant* variant : baton::runnable_variants()) names.push_back(variant->name);
    return names;
  });
  baton::bind_descriptions(module);
  baton::bind_device(module);
}
