"""The data sheets of the GPUs whose step times can be derived."""

from typing import Literal, NamedTuple

from common_engine.config.quantization import FLOAT4_DTYPES, QuantizedDtype

GpuName = Literal["A100", "L40S", "H100", "H200", "B200"]


class GpuSpec(NamedTuple):
    name: str
    tflops: float  # dense, in 16 bits
    gb_per_s: float
    memory_gb: float
    narrowest_float_bits: int  # Its tensor cores double their speed each time that the bits are halved, down to this.
    # These two are in one direction, for one GPU: NVLink or PCIe, and the network card that its usual host gives it.
    host_link_gb_per_s: float
    network_gb_per_s: float
    gpus_per_host: int = 8

    def flops(self, dtype: QuantizedDtype | None = None) -> float:
        """The peak for weights of this type. Those that the tensor cores cannot take are widened to 16 bits first."""
        bits = 4 if dtype in FLOAT4_DTYPES else 8 if dtype == "float8" else 16
        return self.tflops * 1e12 * (16 / bits if bits >= self.narrowest_float_bits else 1)


# Where a GPU comes in several forms, these are the figures of the SXM one.
DATA_SHEETS = {
    gpu.name: gpu
    for gpu in (
        GpuSpec("A100", 312, 2039, 80, narrowest_float_bits=16, host_link_gb_per_s=300, network_gb_per_s=25),
        GpuSpec("L40S", 362, 864, 48, narrowest_float_bits=8, host_link_gb_per_s=32, network_gb_per_s=12.5),
        GpuSpec("H100", 989, 3350, 80, narrowest_float_bits=8, host_link_gb_per_s=450, network_gb_per_s=50),
        GpuSpec("H200", 989, 4800, 141, narrowest_float_bits=8, host_link_gb_per_s=450, network_gb_per_s=50),
        GpuSpec("B200", 2250, 7700, 180, narrowest_float_bits=4, host_link_gb_per_s=900, network_gb_per_s=50),
    )
}
