"""How flags, variables and the config file become a command's settings."""

import math
import subprocess
import sys

import pytest

from baton.bench.config import LatencySettings, ServeSettings, TuneSettings
from baton.cli.main import KNOWN_SETTINGS, main
from baton.cli.sources import load_settings
from baton.config import ChatSettings, UpSettings
from baton.planning.config import PlanSettings
from baton.simulation.config import SimulateSettings
from baton.vllm_flags.translation import RawValue
from common_engine.config.fields import flag
from common_engine.support.errors import StartupError
from router.autoscaler.config import PlannerSettings
from router.config import RouterSettings


@pytest.fixture
def load(tmp_path):
    def load(file=b"", flags=None, kind=UpSettings, **environment):
        (tmp_path / "baton.yaml").write_bytes(file.encode() if isinstance(file, str) else file)
        typed = {name: RawValue(value, flag(name)) for name, value in (flags or {}).items()}
        return load_settings(kind, typed, environment, str(tmp_path / "baton.yaml"), KNOWN_SETTINGS)

    return load


@pytest.fixture
def parse_up(monkeypatch):
    """Returns the settings with which a command line would run `baton up`."""

    def parse(*arguments):
        received = []
        monkeypatch.setattr("baton.cli.up.up", received.append)
        monkeypatch.setattr(sys, "argv", ["baton", "up", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        if exit_info.value.code:
            raise StartupError(exit_info.value.code)
        return received[0]

    return parse


def test_a_flag_that_is_not_typed_does_not_override_a_variable(parse_up, monkeypatch):
    assert parse_up() == UpSettings()
    monkeypatch.setenv("BATON_MAX_NUM_SEQS", "7")
    monkeypatch.setenv("BATON_ENABLE_PREFIX_CACHING", "false\r")
    assert parse_up() == UpSettings(max_num_seqs=7, enable_prefix_caching=False)
    assert parse_up("--max-num-seqs=128", "--enable-prefix-caching") == UpSettings(max_num_seqs=128)


def test_switches_lists_and_the_model_argument(parse_up):
    command = "--lora-modules a=x b=y mine --no-enable-prefix-caching --api-key k1 --api-key k2"
    assert parse_up(*command.split()) == UpSettings(
        model="mine", lora_modules=["a=x", "b=y"], enable_prefix_caching=False, api_key=["k1", "k2"]
    )
    with pytest.raises(StartupError, match="The model is given twice"):
        parse_up("mine", "--model", "other")


def test_help_loads_no_heavy_package():
    block = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'fastapi', 'numpy']))"
    program = f"{block}; from baton.__main__ import main; main()"
    output = subprocess.check_output([sys.executable, "-c", program, "up", "--help"], text=True)
    assert "--max-model-len" in output


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_model_len": "5"}, "--max-model-len is '5'. It must be a whole number"),
        ({"max_model_len": True}, "--max-model-len is True. It must be a whole number"),
        ({"enforce_eager": 1}, "--enforce-eager is 1. It must be true or false"),
        ({"revision": 5}, "--revision is 5. It must be text"),
        ({"api_key": "key"}, "--api-key is 'key'. It must be a list"),
        ({"slo_ttft_ms": math.nan}, "--slo-ttft-ms must be at "),
        ({"speculative": "guess"}, "--speculative must be one of ngram, draft"),
    ],
)
def test_values_from_python_are_not_coerced(values, message):
    with pytest.raises(StartupError, match=message):
        UpSettings(**values)


def test_an_argument_with_bytes_that_are_not_utf8_is_kept(load):
    assert load(flags={"model": "caf\udce9"}).model == "caf\udce9"


def test_flags_beat_variables_which_beat_the_file(load):
    settings = load(b"port: 1\ndecode: 1\nprefill: 5", flags={"port": "3"}, BATON_PORT="2", BATON_DECODE="2")
    assert settings == UpSettings(port=3, decode=2, prefill=5)


def test_kubernetes_service_links_are_ignored(load):
    assert load(BATON_PORT="tcp://127.0.0.1:9000", BATON_ROUTER_SERVICE_HOST="127.0.0.1") == UpSettings()


@pytest.mark.parametrize(
    "file",
    [
        b"max_model_len: 99\nkv_cache_size: 1GiB\nenable_prefix_caching: false\nrevision: 1.10\n",
        b"\xef\xbb\xbfmax-model-len: '99'\r\nkv-cache-size: 1 gb\r\nenable-prefix-caching: No\r\nrevision: 1.10",
        "---\n# ours\nmax-model-len: 99\nkv-cache-size: 1Gi\nenable-prefix-caching: off\nrevision: 1.10\nhost:".encode(
            "utf-16"
        ),
        "max-model-len:\xa099\nkv-cache-size: 1\u202fGiB\xa0# ours\n\xa0\n"
        "enable-prefix-caching\xa0: no\nrevision: \xa01.10\u200b",
    ],
)
def test_files_read_the_same_however_they_were_saved(load, file):
    settings = load(file)
    assert settings.max_model_len == 99
    assert settings.kv_cache_bytes == 1 << 30
    assert settings.enable_prefix_caching is False
    assert settings.revision == "1.10"


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"port: 1\nmax_modle_len: 5", "line 2: 'max_modle_len' is not a setting. The nearest is 'max_model_len'"),
        (b"\nport: eighty", "line 2: port is 'eighty'"),
        (b"port: 80.5", "port is '80.5'. It must be a whole number"),
        (b"slo-ttft-ms: 2s", "slo_ttft_ms is '2s'. It must be a number"),
        (b"deterministic: maybe", "It must be true or false"),
        (b"port: 99999", "line 1: port must be at most 65535"),
        (b"dtype: int3", "line 1: dtype must be one of auto, bfloat16"),
        (b"kv-cache-size: lots", "line 1: kv_cache_size must be a size"),
        (b"port: 1\nport: 2", "line 2: port is set a second time"),
        (b"port: [1]", "line 1: port takes a single value"),
        (b"port: 1\n\tdecode: 2", "line 2: this is not valid YAML"),
        (b"api-key:", "line 1: api_key is empty"),
        (b"port:1\ndecode: 2", "line 1: write each setting as"),
        (b"port: 1\n\ndecode=2\n\nprefill: 1", "line 3: write each setting as"),
        ("port: 1\nserved-model-name: \u201cmine\u201d", "line 2: YAML does not take \u201c for a quotation mark"),
        ("port: 1\n# caf\xe9".encode("cp1252"), "line 2: this is not UTF-8 text"),
        (b"port: 1\n\x1a", "line 2: YAML forbids the character U.001A"),
        (b"port=1", "line 1: write each setting as"),
    ],
)
def test_a_bad_file_names_its_line(load, file, message):
    with pytest.raises(StartupError, match=message):
        load(file)


def test_several_keys_come_as_a_list_or_with_commas(load):
    assert load(b"api-key: [a, 007]").api_key == ["a", "007"]
    assert load(b"api-key:\n  - a\n  - 007").api_key == ["a", "007"]
    assert load(BATON_API_KEY="a, 007").api_key == ["a", "007"]
    with pytest.raises(StartupError, match="--api-key is empty"):
        load(flags={"api_key": [""]})
    with pytest.raises(StartupError, match="BATON_API_KEY is empty"):
        load(BATON_API_KEY="")
    assert load(flags={"api_key": ["ab,c"]}).api_key == ["ab,c"]


def test_a_bad_variable_is_named(load):
    with pytest.raises(StartupError, match="BATON_BLOCK_SIZE must be a multiple of 16"):
        load(BATON_BLOCK_SIZE="20")


@pytest.mark.parametrize("value", ["Bonjour\xa0!", '"Bonjour\xa0!"', "|-\n\xa0\xa0Bonjour\xa0!"])
def test_a_no_break_space_within_a_value_is_kept(load, value):
    assert load(f"system-prompt:\xa0{value}\nmax-tokens: 5", kind=ChatSettings).system_prompt == "Bonjour\xa0!"


@pytest.mark.parametrize("kind", [UpSettings, RouterSettings, PlannerSettings, ChatSettings, ServeSettings])
def test_vllms_variable_is_a_key_unless_baton_has_its_own(load, kind):
    assert load(kind=kind, VLLM_API_KEY="a,b").api_key == ["a,b"]
    assert load(kind=kind, VLLM_API_KEY="theirs", BATON_API_KEY="ours").api_key == ["ours"]
    assert load("api-key: ours", kind=kind, VLLM_API_KEY="theirs").api_key == ["ours"]
    with pytest.raises(StartupError, match="VLLM_API_KEY is empty"):
        load(kind=kind, VLLM_API_KEY="")


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        (PlanSettings, "tensor-parallel-size: 4"),
        (SimulateSettings, "eplb-step-interval: 4"),
        (SimulateSettings, "enable-prefix-caching: false"),
        (SimulateSettings, "speculative: ngram"),
        (SimulateSettings, "swap-space: 4"),
        (TuneSettings, "max-concurrency: 8"),
        (TuneSettings, "decode: 6"),
        (LatencySettings, "store: file:///kv"),
        (LatencySettings, "trace: monday.csv"),
        (ServeSettings, "batch-size: 8"),
        (UpSettings, "kv-port: 9000"),
    ],
)
def test_a_setting_that_would_change_the_result_is_not_dropped(load, kind, line):
    name, value = line.replace("-", "_").split(": ")
    with pytest.raises(StartupError, match=f"line 2: {name} would change the result"):
        load(f"gpu: H100\n{line}", kind=kind)
    with pytest.raises(StartupError, match=f"BATON_{name.upper()} would change the result"):
        load(kind=kind, **{f"BATON_{name.upper()}": value})


def test_commands_can_share_a_file(load):
    file = "gpu: H100\nhost: 0.0.0.0\nport: 9000\nlog-level: debug\n"
    file += "tensor-parallel-size: 1\nswap-space: 0\nmax-num-seqs: 7"
    for kind in (UpSettings, SimulateSettings, LatencySettings):
        assert load(file, kind=kind).max_num_seqs == 7
    assert load(file, kind=RouterSettings).port == 9000
    assert load(file, kind=ChatSettings).url == "http://127.0.0.1:9000"
    assert load(file, flags={"url": "elsewhere"}, kind=ChatSettings).url == "elsewhere"
