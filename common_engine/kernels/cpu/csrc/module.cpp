// The Python bindings. Buffers arrive as plain addresses, so that one build works with any torch version. The Python
// files in the parent folder check their shapes and keep them alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <limits>
#include <mutex>
#include <stdexcept>
#include <type_traits>

#include "core_share.h"
#include "dispatch.h"
#include "w4a8.h"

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

// These own the arrays that their plain structs point to.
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

  OwnedMoE(std::vector<Matrix> gate_up_weights, std::vector<Matrix> down_weights, long first, const Routing& routing)
      : gate_ups(std::move(gate_up_weights)),
        downs(std::move(down_weights)),
        moe{gate_ups.data(), downs.data(), first, long(downs.size()), routing} {}
};

struct MatrixList {
  std::vector<Matrix> matrices;
};

// The kernels for one instruction set, and the threads that run them.
class Device {
 public:
  Device(const std::string& name, int threads) : variant(variant_named(name)), threads_(threads) {}
  Device(const std::string& name, const CoreShare& share) : variant(variant_named(name)), threads_(share) {}

  int active_threads() {
    int threads;
    run([&] { threads = threads_.active_threads(); });
    return threads;
  }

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

// Python passes a pointer as an address.
template <class Field>
using FromPython = std::conditional_t<std::is_pointer_v<Field>, Address, Field>;

// Binds a plain struct, which Python constructs from all its fields in order.
template <class Struct, class... Fields>
void bind_struct(nb::module_& module, const char* name) {
  nb::class_<Struct>(module, name).def("__init__", [](Struct* self, FromPython<Fields>... values) {
    new (self) Struct{Fields(values)...};
  });
}

void bind_types(nb::module_& module) {
  nb::enum_<Dtype>(module, "Dtype")
      .value("bfloat16", Dtype::bfloat16)
      .value("float16", Dtype::float16)
      .value("float32", Dtype::float32)
      .value("float8", Dtype::float8)
      .value("int8", Dtype::int8)
      .value("int4", Dtype::int4)
      .value("nvfp4", Dtype::nvfp4)
      .value("mxfp4", Dtype::mxfp4)
      .value("w4a8", Dtype::w4a8);
  nb::class_<Recording>(module, "Recording").def(nb::init<>());
  nb::enum_<ActivationFunction>(module, "ActivationFunction")
      .value("none", ActivationFunction::none)
      .value("silu", ActivationFunction::silu)
      .value("gelu", ActivationFunction::gelu)
      .value("gelu_tanh", ActivationFunction::gelu_tanh)
      .value("sigmoid", ActivationFunction::sigmoid)
      .value("relu", ActivationFunction::relu)
      .value("relu2", ActivationFunction::relu2)
      .value("swiglu_oai", ActivationFunction::swiglu_oai)
      .value("clamped_silu", ActivationFunction::clamped_silu)
      .value("soft_cap", ActivationFunction::soft_cap)
      .value("scale", ActivationFunction::scale);
  nb::enum_<Scoring>(module, "Scoring")
      .value("softmax", Scoring::softmax)
      .value("sigmoid", Scoring::sigmoid)
      .value("sqrtsoftplus", Scoring::sqrtsoftplus);
  bind_struct<CoreShare, CoreTable*, int, int, int>(module, "CoreShare");
  bind_struct<Activation, ActivationFunction, float, float>(module, "Activation");
  bind_struct<View, float*, long, long, long>(module, "View");
  bind_struct<Matrix, void*, float*, Dtype, long, long, bool, Activation, long, long, int32_t*, float*>(module,
                                                                                                        "Matrix");
  bind_struct<MatrixList, std::vector<Matrix>>(module, "MatrixList");
  bind_struct<Routing, long, long, bool, Scoring, float*, long, long, float*, bool, int32_t*>(module, "Routing");
  bind_struct<KVCache, void*, Dtype, long, long, long, long, long, long>(module, "KVCache");
  bind_struct<LatentCache, void*, Dtype, long, long, long, long, long, long, long>(module, "LatentCache");
  bind_struct<StateCache, float*, long, long, long, long, long, long, long, long, long>(module, "StateCache");
  bind_struct<Batch, long, Span*, long, int32_t*>(module, "Batch");
  bind_struct<MergeOptions, long, View, View, float*>(module, "MergeOptions");
  bind_struct<ScanParams, float*, float*, float*, float, float>(module, "ScanParams");
  nb::class_<OwnedLoRASlots>(module, "LoRASlots")
      .def(nb::init<long, Dtype, std::vector<long>>())
      .def("fill", [](OwnedLoRASlots& self, long slot, const Matrix& lora_a,
                      const Matrix& lora_b) { self.slots.at(slot) = {lora_a, lora_b}; })
      .def("clear", [](OwnedLoRASlots& self, long slot) { self.slots.at(slot) = {}; });
  nb::class_<OwnedMoE>(module, "MoE").def(nb::init<std::vector<Matrix>, std::vector<Matrix>, long, Routing>());
}

// Binds the kernels that use a cache, or the positions of a batch.
void bind_cache_kernels(nb::class_<Device>& device) {
  device
      .def("rotate",
           [](Device& self, View x, long head_dim, Batch batch, Address cos_sin, long rotary_dim, long position_step,
              bool inverse) {
             const RopeTable rope{at<float>(cos_sin), rotary_dim, inverse};
             self.launch(&Variant::rotate, x, head_dim, batch, rope, position_step);
           })
      .def("rotate_and_store",
           [](Device& self, const KVCache& kv_cache, View qkv, Batch batch, Address cos_sin, long rotary_dim,
              Address norm, float eps, float query_scale, Address position_scales, float key_factor, float value_factor,
              Address mrope_positions, Address mrope_axes) {
             const QKOptions options{at<float>(norm), eps,         query_scale, at<float>(position_scales),
                                     key_factor,      value_factor};
             const RopeTable rope{at<float>(cos_sin), rotary_dim, false, at<int32_t>(mrope_positions),
                                  at<int32_t>(mrope_axes)};
             self.launch(&Variant::rotate_and_store, kv_cache, qkv, batch, rope, options);
           })
      .def("attend",
           [](Device& self, const KVCache& kv_cache, View qkv, Batch batch, long sliding_window, float soft_cap,
              bool is_chunked, Address sinks, Address context_lens, Address relative_bias, long max_distance,
              Address out) {
             const AttentionOptions options{
                 sliding_window,           soft_cap,    is_chunked, at<float>(sinks), at<int32_t>(context_lens),
                 at<float>(relative_bias), max_distance};
             self.launch(&Variant::attend, kv_cache, qkv, batch, options, at<float>(out));
           })
      .def("store_latent",
           [](Device& self, const LatentCache& cache, View entries, Batch batch, long first_column) {
             self.launch(&Variant::store_latent, cache, entries, batch, first_column);
           })
      .def(
          "select_positions",
          [](Device& self, const LatentCache& cache, View queries, View weights, Batch batch, Address out, long top_k) {
            self.launch(&Variant::select_positions, cache, queries, weights, batch, Selection{at<int32_t>(out), top_k});
          })
      .def("attend_latent",
           [](Device& self, const LatentCache& cache, View q_latent, View q_rope, Batch batch, float scale,
              Address positions, long top_k, MergeOptions merge, Address out) {
             const Selection selection{at<int32_t>(positions), top_k};
             self.launch(&Variant::attend_latent, cache, q_latent, q_rope, batch, scale, selection, merge,
                         at<float>(out));
           })
      .def("conv",
           [](Device& self, const StateCache& cache, View x, Address weight, Address bias, Batch batch, Address out) {
             self.launch(&Variant::conv, cache, x, at<float>(weight), at<float>(bias), batch, at<float>(out));
           })
      .def("scan",
           [](Device& self, const StateCache& cache, View qkv, View dt, View beta, ScanParams params, Batch batch,
              Address out) { self.launch(&Variant::scan, cache, qkv, dt, beta, params, batch, at<float>(out)); })
      .def("selective_scan",
           [](Device& self, const StateCache& cache, View x, View dt, View bc, Address A, Address D, Batch batch,
              Address out) {
             self.launch(&Variant::selective_scan, cache, x, dt, bc, at<float>(A), at<float>(D), batch, at<float>(out));
           })
      .def("compress", [](Device& self, View kv_gate, View position_bias, View states, Batch batch, View out) {
        self.launch(&Variant::compress, kv_gate, position_bias, states, batch, out);
      });
}

void bind_moe_kernels(nb::class_<Device>& device) {
  device
      .def("fused_moe",
           [](Device& self, const OwnedMoE& owned, Address x, Address out, long rows, Address norm, float eps, bool add,
              Address logits, Address input_ids) {
             const LinearArgs args{at<float>(x), at<float>(out), rows, at<float>(norm), eps, add};
             self.launch(&Variant::fused_moe, owned.moe, args, at<float>(logits), at<int32_t>(input_ids));
           })
      .def("moe_route",
           [](Device& self, const OwnedMoE& owned, View logits, Address input_ids, Address weights, Address experts) {
             self.launch(&Variant::moe_route, owned.moe, logits, at<int32_t>(input_ids), at<float>(weights),
                         at<int32_t>(experts));
           })
      .def("moe_linear",
           [](Device& self, const MatrixList& list, View x, Address experts, Address row_scales, Address out) {
             self.launch(&Variant::moe_linear, list.matrices.data(), long(list.matrices.size()), x,
                         at<int32_t>(experts), at<float>(row_scales), at<float>(out));
           })
      .def("moe_combine", [](Device& self, const OwnedMoE& owned, View expert_outputs, Address sorted_rows,
                             Address weights, View out, bool add) {
        self.launch(&Variant::moe_combine, owned.moe, expert_outputs, at<int32_t>(sorted_rows), at<float>(weights), out,
                    add);
      });
}

void bind_device(nb::module_& module) {
  nb::class_<Device> device(module, "Device");
  bind_cache_kernels(device);
  bind_moe_kernels(device);
  device.def(nb::init<const std::string&, int>())
      .def(nb::init<const std::string&, const CoreShare&>())
      .def("active_threads", &Device::active_threads)
      .def(
          "record_into", [](Device& self, Recording* recording) { self.recording = recording; }, nb::arg().none())
      .def("replay", &Device::replay)
      .def("packed_bytes", [](Device& self, const Matrix& matrix) { return self.variant.packed_bytes(matrix); })
      .def("pack", [](Device& self, const Matrix& matrix, Address rows,
                      Address scales) { self.launch(&Variant::pack, matrix, at<void*>(rows), at<void>(scales)); })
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
      .def("batched_linear",
           [](Device& self, const MatrixList& list, View x, Address out) {
             self.launch(&Variant::batched_linear, list.matrices.data(), long(list.matrices.size()), x, at<float>(out));
           })
      .def("normalize",
           [](Device& self, View x, Address weight, Address bias, float eps, long group_size, View out, bool add) {
             self.launch(&Variant::normalize, x, NormArgs{at<float>(weight), at<float>(bias), eps, group_size, add},
                         out);
           })
      .def("activate", [](Device& self, View x, Activation activation, View up, View out,
                          bool add) { self.launch(&Variant::activate, x, activation, up, out, add); })
      .def("hyper_connection_weights",
           [](Device& self, View logits, long num_streams, long num_iterations, float eps, Address out) {
             self.launch(&Variant::hyper_connection_weights, logits, num_streams, num_iterations, eps, at<float>(out));
           })
      .def("mix_streams", [](Device& self, View x, View weights, long hidden_size, View out,
                             bool add) { self.launch(&Variant::mix_streams, x, weights, hidden_size, out, add); })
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
  module.def("round_to_w4a8", [](baton::Address weights, long rows, long columns, baton::Address nibbles,
                                 baton::Address scales, int num_threads) {
    using baton::at;
    nb::gil_scoped_release release;
    baton::ThreadPool threads(num_threads);
    return baton::round_to_w4a8(threads, at<float>(weights), rows, columns, at<uint8_t>(nibbles), at<uint32_t>(scales));
  });
  module.attr("CORE_TABLE_BYTES") = sizeof(baton::CoreTable);
  module.attr("CORE_TABLE_SLOTS") = baton::CoreTable::kMaxSlots;
  baton::bind_types(module);
  baton::bind_device(module);
}
