import subprocess
import sys

from tests.support.models import edit_json, save_tiny_model

READ_CONFIGS = """
import sys
from common_engine.checkpoint.files import Checkpoint, parse_source
from common_engine.loading.model_config import read_config
from common_engine.support.no_torch import hide_torch

hide_torch()
for folder in sys.argv[1:]:
    config = read_config(Checkpoint.open(parse_source(folder)))
    print(config.architecture, bool(config.transformers_backend), config.dtype, "torch._C" in sys.modules)
"""


def test_a_process_that_hides_torch_reads_the_config_of_either_backend(tiny_model, tmp_path):
    phi = save_tiny_model(tmp_path, family="Phi", dtype="float16")
    output = subprocess.check_output([sys.executable, "-c", READ_CONFIGS, tiny_model, phi], text=True)
    assert output.splitlines() == ["LlamaForCausalLM False bfloat16 False", "PhiForCausalLM True float16 False"]
    edit_json(phi / "config.json", alibi=True)
    refused = subprocess.run([sys.executable, "-c", READ_CONFIGS, phi], text=True, capture_output=True)
    assert f"StartupError: Cannot serve {phi}: it needs ALiBi" in refused.stderr
