"""vLLM's command lines, files and `LLM` arguments."""

import argparse
import dataclasses
import json
import shlex
import sys

import pytest
import torch

from baton import LLM, EngineArgs
from baton.cli.main import KNOWN_SETTINGS, main
from baton.config import AggregatedSettings
from baton.vllm_flags.table import SHORT_FLAGS, VLLM_FLAGS
from common_engine.support.errors import StartupError
from scripts import vllm_flag_tables


@pytest.fixture
def parse(monkeypatch):
    """Returns the settings with which a command line would run."""

    def parse(line):
        received = []
        monkeypatch.setattr("baton.cli.up.up", received.append)
        monkeypatch.setattr("baton.launcher.processes.run_decode", received.append)
        monkeypatch.setattr(sys, "argv", ["baton", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        if exit_info.value.code:
            raise StartupError(exit_info.value.code)
        return received[0]

    return parse


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {}),
        ("--max_num_seqs=4 -tp 2 -pp=3", {"max_num_seqs": 4, "tensor_parallel_size": 2, "pipeline_parallel_size": 3}),
        ("--no-enable_prefix_caching --no-trust-remote-code", {"enable_prefix_caching": False}),
        ("--disable-prefix-caching --no-enable-log-requests --no-enable-dbo", {"enable_prefix_caching": False}),
        ("--dtype half --kv-cache-dtype fp8_e4m3", {"dtype": "float16", "kv_cache_dtype": "fp8"}),
        ("--max-model-len 32k --max-num-batched-tokens 32K", {"max_model_len": 32000, "max_num_batched_tokens": 32768}),
        ("--max-model-len 25.6k", {"max_model_len": 25600}),
        ("--max-model-len -1 --load-format fastsafetensors", {}),
        ("--served-model-name a b --api-key -k1 k2", {"served_model_name": ["a", "b"], "api_key": ["-k1", "k2"]}),
        ("--enable-auto-tool-choice --async-scheduling --mm-encoder-tp-mode data --disable-log-requests", {}),
        ("-q awq", {"require_quantized": True}),
        ("-dp 2", {"decode": 2}),
        ("-dp 2 -ep", {"data_parallel_size": 2, "enable_expert_parallel": True}),
        ("-tp 2 --kv-cache-memory-bytes 1G", {"tensor_parallel_size": 2, "kv_cache_size": 2 << 30}),
        ("--no-enable-chunked-prefill --max-model-len 4K", {"max_model_len": 4096, "max_num_batched_tokens": 4096}),
        ("--enable-prefix-caching False --enforce-eager true", {"enable_prefix_caching": False, "enforce_eager": True}),
        ("-O0", {"enforce_eager": True}),
        ("""-cc '{"mode": 3, "cudagraph_capture_sizes": [1, 64, 8]}'""", {"max_cudagraph_capture_size": 64}),
        ("--cuda-graph-sizes 8 128 16", {"max_cudagraph_capture_size": 128}),
        (
            """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""",
            {"speculative": "mtp", "num_speculative_tokens": 2},
        ),
        (
            "--speculative-config.model org/EAGLE3-head --speculative_config.num_speculative_tokens=3",
            {"speculative": "eagle3", "speculative_model": "org/EAGLE3-head", "num_speculative_tokens": 3},
        ),
        ("--limit-mm-per-prompt image=4,video=0", {"limit_mm_per_prompt": '{"image": 4, "video": 0}'}),
        ("--hf-overrides.a.b True --rope-theta 5", {"hf_overrides": '{"a": {"b": true}, "rope_theta": 5}'}),
        (
            """--enable-lora --max-lora-rank 64 --lora-modules a=x '{"name": "b", "path": "y"}'""",
            {"lora_modules": ["a=x", "b=y"], "max_lora_rank": 64},
        ),
        ("""--allowed-origins '["https://a.example", "*"]'""", {"allowed_origins": ["https://a.example", "*"]}),
        ("--task embed", {"runner": "pooling"}),
    ],
)
def test_a_line_means_what_it_does_in_vllm(parse, flags, expected):
    assert parse(f"serve org/model {flags}") == AggregatedSettings(model="org/model", **expected)


def test_serve_has_no_prefill_node_and_a_late_model_is_not_taken_for_a_value(parse):
    settings = parse("serve --api-key secret --served-model-name name org/model")
    assert (settings.model, settings.api_key, settings.num_nodes) == ("org/model", ["secret"], 1)
    assert parse("serve --served-model-name a b --model org/model").served_model_name == ["a", "b"]


def test_one_message_has_all_that_must_change(parse, tmp_path):
    (tmp_path / "vllm.yaml").write_text("port: 1\nstream-interval: 20\nswap_spice: 4")
    with pytest.raises(StartupError) as refusal:
        parse(
            "serve m --cpu-offload-gb 10 --hf-token hf_secret --no-async-scheduling --tensor-paralel-size 2 "
            "--distributed-executor-backend ray --max-model-len 1.5K --port x --nnodes 2 --tool-call-parser mine "
            f"--speculative-config.method suffix --config {tmp_path / 'vllm.yaml'}"
        )
    heading, *lines = str(refusal.value).splitlines()
    advice = [
        *(
            "--quantization",
            "HF_TOKEN",
            "always on",
            "Did you mean --tensor-parallel-size?",
            "--nnodes (",
        ),
        *("Write 1.5k", "whole number", "baton decode", "chat template", "Choose from", "line 2", "'swap_space'"),
    ]
    assert "12 settings" in heading
    assert [each for each in advice if not any(each in line for line in lines)] == []
    assert "hf_secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m --port", "--port needs a value"),
        ("serve m --speculative ngram -sc.method mtp", "and so does --speculative"),
        ("serve m --speculative-config {", "not valid JSON"),
        ("serve m -cc.pass_config.fuse true", "remove them: pass_config"),
        ("serve --api-key k1 k2 m", "unclear which words after --api-key"),
        ("serve m --headless", "for the node commands"),
        ("decode m --api-key k", "Give it to `baton router`"),
        ("decode m n", "'n' belongs to no flag"),
    ],
)
def test_a_mistake_is_named(parse, line, message):
    with pytest.raises(StartupError, match=message):
        parse(line)


def test_a_node_takes_the_line_of_a_further_host(parse):
    settings = parse("decode m -tp 2 -n 2 -r 1 --master-addr 127.0.0.1 --headless --enable-auto-tool-choice")
    assert (settings.nnodes, settings.node_rank) == (2, 1)


def test_a_file_is_read_like_the_line_and_a_flag_overrides_it(parse, tmp_path):
    (tmp_path / "vllm.yaml").write_text(
        "model: org/model\nmax-model-len: 8K\nno-enable-prefix-caching: true\nasync_scheduling: true\n"
        "speculative-config: {method: ngram, prompt_lookup_max: 4}\n"
        'compilation-config: \'{"cudagraph_mode": "NONE"}\'\noverride-generation-config: {temperature: 0.5}'
    )
    line = "--max-model-len 8192 --disable-prefix-caching --speculative ngram --enforce-eager"
    expected = parse(f"serve org/model {line} --override-generation-config.temperature 0.5")
    assert parse(f"serve --config {tmp_path / 'vllm.yaml'}") == expected
    assert parse(f"serve --config {tmp_path / 'vllm.yaml'} --served-model-name a b").served_model_name == ["a", "b"]
    overridden = parse(f"serve --config {tmp_path / 'vllm.yaml'} --max-model-len auto -sc.method mtp")
    assert (overridden.max_model_len, overridden.speculative) == (None, "mtp")


def test_llm_takes_vllms_arguments(tiny_model):
    keywords = {"dtype": torch.half, "enable_chunked_prefill": True, "task": "generate", "tokenizer": None}
    keywords |= {"speculative_config": {"method": "ngram"}, "rope_scaling": {"factor": 2}, "hf_overrides": {"a": 1}}
    overrides = json.dumps({"a": 1, "rope_scaling": {"factor": 2}})
    expected = EngineArgs(dtype="float16", runner="generate", speculative="ngram", hf_overrides=overrides)
    assert EngineArgs.from_keywords(keywords) == expected
    assert EngineArgs.from_keywords(dataclasses.asdict(expected)) == expected
    with pytest.raises(StartupError, match="Weights stay on the GPU"):
        LLM(tiny_model, cpu_offload_gb=4)
    with pytest.raises(StartupError, match="is not quantised"):
        LLM(tiny_model, quantization="awq")


def test_a_script_builds_its_llm_from_engine_arguments(tiny_model):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.set_defaults(model=str(tiny_model), enforce_eager=True)
    line = ["--max_model_len", "1k", "--gpu-memory-utilization", "0.9", "--seed", "3", "-tp", "1"]
    assert EngineArgs.from_cli_args(parser.parse_args(line)).max_model_len == 1000
    outputs = []
    for _ in range(2):
        llm = LLM(**vars(parser.parse_args(line)))
        params = llm.get_default_sampling_params()
        params.max_tokens = 9
        template = "{% for message in messages %}{{ message.content }}!{% endfor %}"
        results = llm.chat([[{"role": "user", "content": "Hi"}]] * 2, params, use_tqdm=False, chat_template=template)
        assert results[0].prompt == "Hi!"
        outputs.append([result.outputs[0].token_ids for result in results])
    assert outputs[0] == outputs[1]
    assert outputs[0][0] != outputs[0][1]


def test_each_short_flag_exists_and_the_manual_has_the_table():
    assert set(SHORT_FLAGS.values()) <= {*KNOWN_SETTINGS, *VLLM_FLAGS}
    assert vllm_flag_tables.PAGE.read_text() == vllm_flag_tables.current_page(), "run make docs"
