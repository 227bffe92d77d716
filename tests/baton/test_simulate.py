import dataclasses
import json
import statistics

import pytest

from baton.simulation import command
from baton.simulation.config import SimulateSettings
from baton.simulation.costs import costs_by_role
from baton.simulation.load import Arrival, at_rate, synthetic_load
from baton.simulation.search import attainment, find_capacity, find_pools, highest_rate, serves
from baton.simulation.setup import Setup
from baton.simulation.sources import read_load
from baton.simulation.step_cost import FITTED_EFFICIENCY as FITTED
from baton.simulation.traces import read_trace
from baton.simulation.world import simulate
from common_engine.checkpoint.files import Checkpoint
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.support.errors import StartupError
from router.slo import Slo
from tests.support.cluster import run_baton

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
EXPECTED = [(0, 1200, 44), (4.5, 396, 109), (12, 7, 1)]
BURSTGPT = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
MOONCAKE = [
    {"timestamp": 1000 * seconds, "input_length": prompt, "output_length": output}
    for seconds, prompt, output in EXPECTED
]


@pytest.fixture
def model(pytestconfig):
    return str(pytestconfig.rootpath / "benchmarks/llama-8b")


@pytest.fixture
def setup(model):
    costs = costs_by_role(SimulateSettings(model=model, gpu="H100", block_size=128))
    return Setup(costs=costs, slo=Slo(1, 0, 0.02), prefill=1, decode=1)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(tmp_path / "trace")

    return read


@pytest.mark.parametrize(
    "content",
    [
        AZURE + "2023-11-01 23:59:50.5000000,1200,44\n2023-11-01 23:59:55,396,109\n2023-11-02 00:00:02.5,7,0\n",
        "\ufeffsep=;\r\nTrace\r\n\r\ntimestamp;Context Tokens;GeneratedTokens;\r\n01.11.2023 23:59:50,5;1.200;44;\r\n"
        ";;;\r\n01.11.2023 23:59:55;396;109;\r\n02.11.2023 00:00:02,5;7;1;\r\n",
        AZURE + '11/1/2023 11:59:50.5 PM,"1,200",44.0\n11/1/2023 11:59:55 PM,396,109\n11/2/2023 12:00:02.5 AM,7,1',
        (AZURE + "59:50.5,1200,44\n59:55.0,396,109\n00:02.5,7,1").replace(",", "\t").encode("utf-16"),
        AZURE + "45231.5,1200,44\n45231.5000520833,396,109\n45231.5001388889,7,1",
        "timestamp,input_length,output_length\n4500,396,109\n0,1200,44\n1.2E+04,7,1",
        json.dumps(MOONCAKE),
        json.dumps(MOONCAKE, indent=2).replace("\n", "\r\n").encode("utf-16"),
        "\n".join(json.dumps(row, indent=1) for row in MOONCAKE),
        BURSTGPT + "5,ChatGPT,1200,44,1244,API log\n6,GPT-4,0,0,0,API log\n9.5,GPT-4,396,109,505,API log\n"
        "11,GPT-4,52,0,52,API log\n17,ChatGPT,7,1,8,Conversation log\n",
        BURSTGPT + '995,a,"1,200",44,0,b\n999.5,a,396,109,0,b\n"1,007",a,7,1,0,b\n',
        BURSTGPT + "1.250,a,1200,44,0,b\n5.750,a,396,109,0,b\n13.250,a,7,1,0,b\n",
        BURSTGPT.replace(",", ";") + "1.995,0;a;1.200;44;0;b\n1.999,5;a;396;109;0;b\n2.007,0;a;7;1;0;b\n",
    ],
    ids=[
        "published",
        "german",
        "american",
        "minutes only",
        "day counts",
        "unsorted milliseconds",
        "json array",
        "indented json array",
        "indented json objects",
        "burstgpt with failures",
        "burstgpt with thousands",
        "burstgpt with fractions",
        "german burstgpt",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(read, content):
    assert [(round(a.seconds, 3), a.prompt_tokens, a.output_tokens) for a in read(content)] == EXPECTED


def test_mooncakes_prefixes_are_read_from_json_or_a_table(read):
    rows = [{"timestamp": 1000 * n, "input_length": 600, "output_length": 5, "hash_ids": [0, n]} for n in (1, 2)]
    table = 'timestamp,input_length,output_length,hash_ids\n1000,600,5,"[0, 1]"\n2000,600,5,"[0.0, 2.0]"'
    assert (
        read("\n".join(map(json.dumps, rows)))
        == read(table)
        == [Arrival(0, 600, 5, (0, 1)), Arrival(1, 600, 5, (0, 2))]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (AZURE + "2023-11-01 10:00:00,5,5\n2023-11-01 10:00:01,many,5", "line 3: the prompt length is 'many'"),
        (AZURE + "2023-11-01 10:00:00,5,5\n#####,5,5", "line 3: '#####' is not a time"),
        (AZURE + "2023-11-01 10:00:00,5,5\n2023-11-01 10:00:01,5", "line 3: it has no output field"),
        (AZURE + "2023-11-01 10:00:00,1,200,5\n", "line 2: it has more cells"),
        (AZURE + "11/1/2023 10:00,5,5\n" * 9, "have lost their seconds"),
        (
            '{"timestamp": 0, "input_length": 1, "output_length": 1}\n{"timestamp": 1, "inp',
            "line 2: this is not one JSON",
        ),
        (json.dumps(MOONCAKE)[:-1], "ends before its array does"),
        (json.dumps([*MOONCAKE, {"timestamp": 1}]), "line 1, item 4: it has no output field"),
        (json.dumps(MOONCAKE) * 2, "item 4: this is not one JSON"),
        ("[]", "fewer than two requests"),
        ("a,b,c\n1,2,3", "has no header"),
    ],
)
def test_a_bad_row_is_named(read, content, message):
    with pytest.raises(StartupError, match=message):
        read(content)


def test_a_lone_request_takes_what_the_data_sheet_implies(setup):
    (result,) = simulate(setup, [Arrival(0, 8192, 50)])
    arithmetic = (2 * 7e9 * 8192 + 2 * 32 * 4096 * 8192**2) / (FITTED.matmul_share * 989e12)
    assert result.ttft == pytest.approx(FITTED.request_seconds + arithmetic, rel=0.05)
    assert result.predicted_ttft == pytest.approx(result.ttft, rel=0.05)
    reading = (15e9 + 8192 * 131072) / (FITTED.memory_share * 3350e9)
    assert result.tpot == pytest.approx(32 * FITTED.layer_seconds + reading, rel=0.02)


@pytest.mark.parametrize("policy", ["auto", "remote", "local", "threshold", "round-robin"])
def test_under_any_policy_a_small_kv_cache_ends_every_request_and_prefixes_are_reused(model, setup, policy):
    small = costs_by_role(SimulateSettings(model=model, gpu="H100", block_size=128, kv_cache_size="1280MiB"))
    arrivals = at_rate(synthetic_load(150, 2000, 300, seed=0), 30)
    load = [arrival._replace(segments=(0, 1, index % 7 + 2)) for index, arrival in enumerate(arrivals)]
    results = simulate(dataclasses.replace(setup, costs=small, slo=Slo(), policy=policy, decode=2), load)
    assert all(result.met_slo for result in results)
    assert statistics.median(result.cached_tokens for result in results) >= 1024


def test_past_capacity_the_admitted_still_meet_their_slo(setup):
    load = synthetic_load(200, 8000, 50, 0)
    capacity = find_capacity(setup, load, 6, precision=0.2)
    results = simulate(setup, at_rate(load, 3 * capacity))
    admitted = [result for result in results if result.plan != "shed"]
    good = [result for result in admitted if result.met_slo]
    assert len(good) >= 0.9 * len(admitted)
    assert 3 * len(good) / len(results) > 0.8


@pytest.mark.parametrize("guess", [0.01, 30, 5000])
@pytest.mark.parametrize("falling", [lambda load: min(0.9 / load, 1), lambda load: float(load <= 1)])
def test_the_search_brackets_the_capacity_from_any_guess(guess, falling):
    assert 37 / 1.02 <= highest_rate(lambda rate: falling(rate / 37), guess, 0.02) <= 37
    assert highest_rate(lambda rate: 0.5, guess, 0.02) == 0


def test_the_pools_that_are_found_serve_the_load_and_fewer_do_not(setup):
    load = at_rate(synthetic_load(100, 8000, 50, 0), 12)
    found = find_pools(setup, load)
    num_nodes = found.prefill + found.decode
    assert serves(found, load)
    assert num_nodes > 2
    assert not any(
        serves(dataclasses.replace(setup, prefill=n, decode=num_nodes - 1 - n), load) for n in range(num_nodes - 1)
    )


def test_auto_roles_keep_up_with_a_load_that_swings_where_their_first_ratio_does_not(setup):
    long_prompts = at_rate(synthetic_load(400, 6000, 60, seed=0), 16)
    long_answers = at_rate(synthetic_load(400, 200, 900, seed=1), 16)
    load = long_prompts + [each._replace(seconds=each.seconds + 25) for each in long_answers]
    costs = {role: each.with_limits(32, None) for role, each in setup.costs.items()}
    setup = dataclasses.replace(setup, costs=costs, slo=Slo(1, 0, 0.009), prefill=2, decode=2)
    assert attainment(setup, load) < 0.8
    assert attainment(dataclasses.replace(setup, role="auto"), load) > 0.9


def test_below_capacity_several_routers_keep_the_slo_as_one_does(setup):
    setup = dataclasses.replace(setup, prefill=2, decode=2)
    load = at_rate(synthetic_load(500, 2000, 100, seed=0), 35)
    assert attainment(dataclasses.replace(setup, num_routers=4), load) > attainment(setup, load) - 0.01 > 0.95


def test_synthetic_lengths_vary_within_their_range(model):
    settings = SimulateSettings(model=model, gpu="H100", random_range_ratio=0.25)
    load = read_load(settings, num_requests=2000, num_prompt_tokens=100, num_output_tokens=20)
    assert {each.prompt_tokens for each in load} == set(range(75, 126))
    assert {each.output_tokens for each in load} == set(range(15, 26))


def test_the_command_prints_its_result_and_saves_a_plot(model, tmp_path):
    flags = ["--gpu", "H100", "--num-prompts", 100, "--slo-ttft-ms", 500, "--find", "pools"]
    result = run_baton("simulate", model, *flags, "--plot", tmp_path / "a.png")
    assert result.stdout.startswith("You need 0 prefill and 1 decode"), result.stderr
    assert "100.0% met the SLO" in result.stdout
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "Give one source of costs" in run_baton("simulate", model).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num-prompts", 20, "--find", "capacity"], "Even if all 20 arrive at once"),
        (["--num-prompts", 20, "--request-rate", 100, "--find", "pools"], "The load lasts only"),
        (["--num-prompts", 5, "--input-len", 200_000, "--find", "pools"], "exceed the 131,072 tokens"),
        (["--threshold-tokens", 5], "needs --placement threshold"),
    ],
)
def test_a_result_that_would_mislead_is_flagged(model, flags, message):
    result = run_baton("simulate", model, "--gpu", "H100", "--block-size", 128, "--slo-ttft-ms", 3000, *flags)
    assert message in result.stdout + result.stderr


@pytest.mark.parametrize("as_lines", [False, True])
def test_sharegpt_gives_each_conversations_first_message_that_has_a_reply(
    model, tiny_model, tmp_path, capsys, as_lines
):
    def conversation(*messages):
        return {"id": "a", "conversations": [{"from": role, "value": text} for role, text in messages]}

    conversations = [
        conversation(("human", "Où est la gare ?"), ("gpt", "Straight on, then left."), ("human", "Thanks")),
        conversation(),
        conversation(("human", "Nobody replies")),
        conversation(("gpt", "continued"), ("human", "Go on"), ("gpt", "The end.")),
    ]
    path = tmp_path / "sharegpt.json"
    path.write_text("\n".join(map(json.dumps, conversations)) if as_lines else json.dumps(conversations, indent=1))

    def lengths(**settings):
        load = read_load(SimulateSettings(gpu="H100", trace=str(path), request_rate=4, **settings), 10, 1, 1)
        assert [(arrival.seconds, arrival.text) for arrival in load] == [(0, "Où est la gare ?"), (0.25, "Go on")]
        return [(arrival.prompt_tokens, arrival.output_tokens) for arrival in load]

    tokenizer = Tokenizer(Checkpoint.open(SimulateSettings(model=str(tiny_model), gpu="H100")))
    assert lengths(model=str(tiny_model))[1] == (len(tokenizer.encode("Go on")), len(tokenizer.encode("The end.")))
    assert "No tokeniser" not in capsys.readouterr().err
    assert lengths(model=model) == [(5, 6), (2, 2)]
    assert "No tokeniser counted 4 of 4 texts" in capsys.readouterr().err
    assert lengths(model=model, output_len=9, seed=3) == [(5, 9), (2, 9)]


def costs_of(folder, **config):
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    return costs_by_role(SimulateSettings(model=str(folder), gpu="H200"))["decode"]


def test_past_its_window_a_layer_costs_no_more(tmp_path):
    def attention_seconds(step_time, context_len):
        return step_time.decode_seconds(8, context_len) - step_time.decode_seconds(8, 0)

    plain = costs_of(tmp_path, model_type="qwen2").step_time
    layers = {"use_sliding_window": True, "sliding_window": 1000, "max_window_layers": 8}
    mixed = costs_of(tmp_path, model_type="qwen2", **layers).step_time
    assert attention_seconds(mixed, 900) == pytest.approx(attention_seconds(plain, 900))
    assert attention_seconds(mixed, 9000) == pytest.approx(attention_seconds(plain, (8 * 9000 + 24 * 1000) / 32))
    seconds_saved = plain.prefill_seconds(3000, 3002, 512) - mixed.prefill_seconds(3000, 3002, 512)
    assert seconds_saved == pytest.approx(plain.per_pair * 2 * (3001 - 1000) * 24 / 32)


def test_a_model_without_attention_pays_for_its_state_and_not_for_its_context(tmp_path):
    costs = costs_of(tmp_path, model_type="mamba2")
    assert costs.step_time.decode_seconds(8, 100_000) == costs.step_time.decode_seconds(8, 1)
    assert costs.step_time.per_draw > 2 * 64 * (4 << 20) / 4800e9
    assert (costs.capacity.block_size, costs.capacity.state_blocks) == (1056, 5)


def test_costs_that_the_first_release_saved_are_read(setup, tmp_path):
    costs = setup.costs["decode"]
    first_fields = ("base", "per_token", "per_token_past_knee", "per_draw", "per_pair", "per_context", "knee")
    node = {"role": "decode", "state": "ready", "max_model_len": costs.max_model_len}
    node |= {"step_time": dataclasses.asdict(costs.step_time), "capacity": dataclasses.asdict(costs.capacity)}
    node["step_time"] = {name: value for name, value in node["step_time"].items() if name in first_fields}
    del node["capacity"]["state_blocks"]
    (tmp_path / "cluster.json").write_text(json.dumps({"nodes": [node]}))
    read = costs_by_role(SimulateSettings(costs=str(tmp_path / "cluster.json")))["decode"]
    assert (read.step_time, read.capacity, read.max_model_len) == (costs.step_time, costs.capacity, costs.max_model_len)


def test_the_engines_settings_change_the_simulated_node(model):
    def node_with(**settings):
        return costs_by_role(SimulateSettings(model=model, gpu="H100", **settings))["decode"]

    plain = node_with()
    assert node_with(kv_cache_dtype="fp8").capacity.blocks // 2 == plain.capacity.blocks
    assert node_with(quantization="int8").step_time.base < 0.7 * plain.step_time.base
    assert node_with(kv_cache_size="2GiB").capacity.blocks == 1024
    assert plain.capacity.blocks - node_with(gpu_memory_utilization=0.8).capacity.blocks == pytest.approx(3815, abs=1)
    assert node_with(max_model_len=4096).max_model_len == 4096
    with pytest.raises(StartupError, match=r"--kv-cache-size is 1 TiB\. Lower it to 52"):
        node_with(kv_cache_size="1TiB")
    with pytest.raises(StartupError, match="--quantization cannot change costs that were measured"):
        SimulateSettings(costs="cluster.json", quantization="int8")
    with pytest.raises(StartupError, match="--decode-tensor-parallel-size cannot change costs that were measured"):
        SimulateSettings(costs="cluster.json", decode_tensor_parallel_size=2)


@pytest.mark.parametrize("find", ["capacity", "pools"])
def test_by_default_the_load_lasts_until_queues_settle(model, monkeypatch, capsys, find):
    monkeypatch.setattr(command, "hide_torch", lambda: None)  # Other tests in this process need torch.
    monkeypatch.setattr(command, "find_capacity", lambda *_: 150)
    monkeypatch.setattr(command, "find_pools", lambda setup, _: setup)
    rate = 150 if find == "pools" else None
    load = {"input_len": 8, "output_len": 1, "request_rate": rate}
    command.run(SimulateSettings(model=model, gpu="H100", slo_ttft_ms=1000, find=find, **load))
    printed = capsys.readouterr().out
    assert "1,800 requests" in printed
    assert "lasts only" not in printed
