// This file is compiled once for each instruction set, with BATON_VARIANT as its name. The headers below keep
// everything in unnamed namespaces and call no inline library code, so the linker never mixes the copies.
#include "attention.h"
#include "compress.h"
#include "elementwise.h"
#include "hyper_connections.h"
#include "indexer.h"
#include "kv_write.h"
#include "latent_attention.h"
#include "linear.h"
#include "lora.h"
#include "moe.h"
#include "packing.h"
#include "probes.h"
#include "recurrent.h"
#include "sampling.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace baton::variants {

extern const Variant BATON_VARIANT = {
    NAME_OF(BATON_VARIANT),
    packed_bytes,
    pack,
    embed,
    linear,
    lora_linear,
    batched_linear,
    fused_moe,
    moe_route,
    moe_linear,
    moe_combine,
    normalize,
    activate,
    rotate,
    rotate_and_store,
    attend,
    store_latent,
    select_positions,
    attend_latent,
    conv,
    scan,
    selective_scan,
    compress,
    hyper_connection_weights,
    mix_streams,
    log_softmax,
    sample,
    probe_bandwidth,
    probe_arithmetic,
};

}  // namespace baton::variants
