// The Python bindings. Buffers arrive as plain addresses, so that one build works with any torch version. The Python
// files in the parent folder check their shapes and keep them alive.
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

// A list of kernel calls with their addresses, which can be replayed like a CUDA graph.
struct Recording {
  std::vector<std::function<void()>> calls;
};

// These two own the arrays that their plain structs point to.
struct OwnedLoRASlots {
  std::vector<LoRAWeights> slots;
  LoRASlots lora;

  OwnedLoRASlots(long count, Dtype dtype, std::vector<long> starts) : slots(count) {
    starts.resize(3, std::numeric_limits<long>::max());
    lora = {slots.data(), count, dtype, {starts[0], starts[1], starts[2]}};
  }
};

struct OwnedMoE {
  std::vector<Matrix> gate_ups, downs;
  MoE moe;

  OwnedMoE(std::vector<Matrix> gate_up_weights, std::vector<Matrix> down_weights, long first, long num_experts,
           long top_k, bool renormalize)
      : gate_ups(std::move(gate_up_weights)),
        downs(std::move(down_weights)),
        moe{gate_ups.data(), downs.data(), first, long(downs.size()), num_experts, top_k, renormalize} {}
};

// The kernels for one instruction set, and the threads that run them.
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
  Recording* recording = nullptr;  // While this is set, calls are recorded and do not run.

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

void bind_types(nb::module_& module) {
  nb::enum_<Dtype>(module, "Dtype")
      .value("bfloat16", Dtype::bfloat16)
      .value("float16", Dtype::float16)
      .value("float32", Dtype::float32)
      .value("float8", Dtype::float8)
      .value("int8", Dtype::int8)
      .value("int4", Dtype::int4);
  nb::class_<Recording>(module, "Recording").def(nb::init<>());
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", [](Matrix* self, Address data, Address bias, Dtype dtype, long output_size, long input_size,
                          bool gated, long num_columns, long group_size, Address perm) {
        new (self) Matrix{at<void>(data), at<float>(bias), dtype,      output_size,      input_size,
                          gated,          num_columns,     group_size, at<int32_t>(perm)};
      });
  nb::class_<OwnedLoRASlots>(module, "LoRASlots")
      .def(nb::init<long, Dtype, std::vector<long>>())
      .def("fill", [](OwnedLoRASlots& self, long slot, const Matrix& lora_a,
                      const Matrix& lora_b) { self.slots.at(slot) = {lora_a, lora_b}; })
      .def("clear", [](OwnedLoRASlots& self, long slot) { self.slots.at(slot) = {}; });
  nb::class_<OwnedMoE>(module, "MoE")
      .def(nb::init<std::vector<Matrix>, std::vector<Matrix>, long, long, long, bool>());
  nb::class_<KVCache>(module, "KVCache")
      .def("__init__", [](KVCache* self, Address data, Dtype dtype, long num_layers, long num_heads, long num_kv_heads,
                          long head_dim, long block_size) {
        new (self) KVCache{at<void>(data), dtype, num_layers, num_heads, num_kv_heads, head_dim, block_size};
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
      .def(
          "linear",
          [](Device& self, const Matrix& matrix, Address x, Address out, long rows, Address norm, float eps, bool add) {
            self.launch(&Variant::linear, matrix,
                        LinearArgs{at<float>(x), at<float>(out), rows, at<float>(norm), eps, add});
          })
      .def("lora_linear",
           [](Device& self, const Matrix& matrix, Address x, Address out, long rows, Address norm, float eps, bool add,
              const OwnedLoRASlots& owned, Address slots) {
             const LinearArgs args{at<float>(x), at<float>(out), rows, at<float>(norm), eps, add};
             self.launch(&Variant::lora_linear, matrix, args, owned.lora, at<int32_t>(slots));
           })
      .def("fused_moe",
           [](Device& self, const OwnedMoE& owned, Address x, Address out, long rows, Address norm, float eps, bool add,
              Address logits) {
             const LinearArgs args{at<float>(x), at<float>(out), rows, at<float>(norm), eps, add};
             self.launch(&Variant::fused_moe, owned.moe, args, at<float>(logits));
           })
      .def("rotate_and_store",
           [](Device& self, const KVCache& kv_cache, Address qkv, long layer, Address spans, long count,
              Address block_tables, Address cos_sin_cache, Address norm, float eps) {
             const AttentionArgs args{at<float>(qkv), layer, at<Span>(spans), count, at<int32_t>(block_tables)};
             self.launch(&Variant::rotate_and_store, kv_cache, args, at<float>(cos_sin_cache),
                         QKNorm{at<float>(norm), eps});
           })
      .def("attend",
           [](Device& self, const KVCache& kv_cache, Address qkv, long layer, Address spans, long count,
              Address block_tables, long sliding_window, float soft_cap, Address out) {
             const AttentionArgs args{at<float>(qkv), layer, at<Span>(spans), count, at<int32_t>(block_tables)};
             self.launch(&Variant::attend, kv_cache, args, AttentionOptions{sliding_window, soft_cap}, at<float>(out));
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
           [](Device& self, Address logits, long rows, long vocab_size, Address out) {
             self.launch(&Variant::log_softmax, at<float>(logits), rows, vocab_size, at<float>(out));
           })
      .def("sample",
           [](Device& self, Address logits, long rows, long vocab_size, Address sampling_rows, Address tokens) {
             self.launch(&Variant::sample, at<float>(logits), rows, vocab_size, at<SamplingRow>(sampling_rows),
                         at<int32_t>(tokens));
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
  baton::bind_types(module);
  baton::bind_device(module);
}
