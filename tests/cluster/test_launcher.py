"""`baton up` starts, restarts and stops its processes, and downloads only what they need."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from baton.config import UpSettings
from baton.launcher.cores import plan_cores
from baton.launcher.nodes import plan_nodes
from common_engine.config import DEFAULT_MODEL
from tests.support.batches import as_jsonl, row
from tests.support.cluster import BATON, baton_up, router_processes, wait_until
from tests.support.hub import serve_hub


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def mapped_weights(pid):
    return [each for each in psutil.Process(pid).memory_maps() if each.path.endswith(".weights")]


@pytest.fixture
def short_tmp():
    """Under a folder as deep as `tmp_path`, the fork server's socket may not fit, and nodes would not be forked."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_a_launcher_takes_no_node_id_that_its_directory_lists():
    nodes = plan_nodes(UpSettings(device="cpu", decode=2), [], plan_cores(3, 3, []), {"prefill-0", "decode-1"})
    assert [node.name for node in nodes] == ["prefill-1", "decode-0", "decode-2"]


def test_the_printed_question_is_answered_through_both_pools(real_model, tmp_path):
    with baton_up(tmp_path, DEFAULT_MODEL, kv_cache_size="12MiB") as (launcher, api):
        command = shlex.split(re.search(r"^curl .*", launcher.log, re.MULTILINE)[0])
        with api.counting() as rise:
            chunks = api.events(command[2], headers=dict([command[-3].split(": ")]), **json.loads(command[-1]))[:-1]
        assert "blue" in "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        assert rise["decode-0"]["kv_bytes_received"] > 0
        # This prompt fills the KV cache and takes a step of the largest size, so memory use is at its peak.
        api.complete([5] * 540, max_tokens=1, placement="local")
        weights = (real_model / "model.safetensors").stat().st_size
        for node in api.nodes().values():
            assert node["kernels"] != "reference"
            assert psutil.Process(node["pid"]).memory_info().rss < weights + (12 << 20) + 500e6
        [first], [second] = (mapped_weights(node["pid"]) for node in api.nodes().values())
        assert first.path == second.path
        assert first.rss >= weights * 0.99
        assert first.pss + second.pss <= weights * 1.01


def test_dead_children_are_restarted_and_ctrl_c_leaves_nothing(tiny_model, tmp_path, short_tmp):
    with baton_up(tmp_path, tiny_model, {"TMPDIR": str(short_tmp)}) as (launcher, api):
        before = api.generate([5] * 50, seed=1)
        [weights] = mapped_weights(api.nodes()["decode-0"]["pid"])
        for child in [
            *router_processes(launcher, api),
            *(psutil.Process(node["pid"]) for node in api.nodes().values()),
        ]:
            child.kill()
        wait_until(lambda: launcher.log.count("Restarting") == 3)
        api.wait_for_nodes("decode-0", "prefill-0")
        assert api.generate([5] * 50, seed=1) == before
        # A node that starts afresh parses the checkpoint itself, and must arrive at the same entry of the cache.
        assert {each.path for node in api.nodes().values() for each in mapped_weights(node["pid"])} == {weights.path}
        children = psutil.Process(launcher.pid).children(recursive=True)
        launcher.signal(signal.SIGINT)
        assert launcher.wait() == 0
        wait_until(lambda: all(map(has_exited, children)), 10)
        assert not list(short_tmp.iterdir())


def test_children_do_not_outlive_a_killed_launcher(tiny_model, tmp_path, short_tmp):
    with baton_up(tmp_path, tiny_model, {"TMPDIR": str(short_tmp)}, prefill=0) as (launcher, _):
        children = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
        wait_until(lambda: all(map(has_exited, children)), 10)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the fork server")
def test_nodes_share_cores_and_libraries_and_outlive_their_fork_server(tiny_model, tmp_path):
    with baton_up(tmp_path, tiny_model) as (launcher, api):
        nodes = [psutil.Process(node["pid"]) for node in api.nodes().values()]
        [core_table] = {each.path for node in nodes for each in node.memory_maps() if each.path.endswith("/cores")}
        assert all(core_table in {each.path for each in node.memory_maps()} for node in nodes)
        # transformers would have loaded this library.
        assert not any("/regex/" in each.path for node in nodes for each in node.memory_maps())
        [fork_server] = {node.parent() for node in nodes}
        fork_server.kill()
        assert (
            api.complete([5] * 50, max_tokens=3, ignore_eos=True, placement="remote")["usage"]["completion_tokens"] == 3
        )
        assert "Restarting" not in launcher.log
        launcher.signal(signal.SIGINT)
        assert launcher.wait() == 0
        wait_until(lambda: all(map(has_exited, nodes)), 10)


def test_a_long_tmpdir_only_slows_the_start(tiny_model, tmp_path):
    folder = tmp_path / ("x" * 110)
    folder.mkdir()
    with baton_up(tmp_path, tiny_model, {"TMPDIR": str(folder)}, prefill=0) as (_, api):
        assert api.complete([5], max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("num_children", [2, 3, 5])
def test_a_signal_during_the_start_is_quiet_and_leaves_nothing(tiny_model, short_tmp, num_children, signum):
    env = os.environ | {"TMPDIR": str(short_tmp)}
    command = [*BATON, "up", tiny_model, "--port", "0", "--kv-cache-size", "16MiB"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            launcher = psutil.Process(process.pid)
            wait_until(lambda: len(launcher.children(recursive=True)) >= num_children, interval=0.002)
            children = launcher.children(recursive=True)
            os.killpg(process.pid, signum)
            _, log = process.communicate(timeout=60)
        finally:
            process.kill()
    assert "Traceback" not in log
    assert not list(short_tmp.iterdir())
    wait_until(lambda: all(map(has_exited, children)), 10)


# Python reports and then ignores an exception in a finaliser, and every import runs finalisers.
SIGNAL_IN_A_FINALISER = """
import signal
from baton.__main__ import main
from baton.launcher import supervisor

class Interrupts:
    def __del__(self):
        signal.raise_signal({signum})

def start_and_interrupt(child, start=supervisor.Child.start):
    start(child)
    Interrupts()

supervisor.Child.start = start_and_interrupt
main()
"""


@pytest.mark.parametrize(
    ("command", "signum"), [("up", signal.SIGINT), ("router", signal.SIGTERM), ("run-batch", signal.SIGINT)]
)
def test_a_signal_that_comes_in_a_finaliser_still_stops_the_start(tiny_model, tmp_path, short_tmp, command, signum):
    (short_tmp / "in.jsonl").write_bytes(as_jsonl([row(0)]))
    flags = {
        "up": ["--port", "0", "--kv-cache-size", "16MiB"],
        "router": ["--port", "0", "--api-server-count", "2", "--directory", tmp_path.as_uri()],
        "run-batch": ["-i", short_tmp / "in.jsonl", "-o", short_tmp / "out.jsonl", "--kv-cache-size", "16MiB"],
    }
    script = SIGNAL_IN_A_FINALISER.format(signum=int(signum))
    result = subprocess.run(
        [sys.executable, "-c", script, command, tiny_model, *flags[command]],
        env=os.environ | {"TMPDIR": str(short_tmp)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 128 + signum
    assert "Traceback" not in result.stderr
    assert list(short_tmp.iterdir()) == [short_tmp / "in.jsonl"]


def test_a_signal_during_the_start_spares_the_jobs_of_the_shell_that_ran_baton(tiny_model):
    script = SIGNAL_IN_A_FINALISER.format(signum=int(signal.SIGTERM))
    command = shlex.join([sys.executable, "-c", script, "up", str(tiny_model), "--port=0", "--kv-cache-size=16MiB"])
    shell_line = f"sleep 120 >/dev/null & echo $!; exec {command}"
    result = subprocess.run(["sh", "-c", shell_line], stdout=subprocess.PIPE, timeout=100)
    job = psutil.Process(int(result.stdout))
    was_spared = not has_exited(job)
    job.kill()
    assert (result.returncode, was_spared) == (128 + signal.SIGTERM, True)


def test_sigterm_lets_a_stream_finish(tiny_model, tmp_path):
    with baton_up(tmp_path, tiny_model, prefill=0) as (launcher, api):
        with api.stream(prompt=[5], max_tokens=2000, ignore_eos=True) as response:
            next(response.events)
            launcher.signal(signal.SIGTERM)
            *chunks, done = response.events
        assert len(chunks) == 1999
        assert chunks[-1]["choices"][0]["finish_reason"] == "length"
        assert done == "[DONE]"
        assert launcher.wait() == 0


def test_only_what_is_needed_is_fetched_and_only_once(tiny_model, tmp_path, cluster):
    with serve_hub(tiny_model, tmp_path / "hub") as hub:
        cluster.router(model="open/tiny", revision="v1", env=hub.env)
        small = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
        assert hub.fetched == small
        # An interrupted download leaves a snapshot with a file missing.
        next(tmp_path.glob("hub/*/snapshots/*/tokenizer_config.json")).unlink()
        cluster.router("again", model="open/tiny", revision="v1", env=hub.env)
        assert list(tmp_path.glob("hub/*/snapshots/*/tokenizer_config.json"))
        cluster.start("decode", "first", model="open/tiny", revision="v1", env=hub.env).wait_for_log("is ready")
        assert hub.fetched == small | {"model.safetensors"}
        requests = hub.requests
        with baton_up(tmp_path, "open/tiny", hub.env, prefill=0, revision="v1"):
            assert hub.requests == requests


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has affinity masks")
def test_a_node_on_one_core_uses_one_thread(tiny_model, cluster):
    prefix = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
    links = {"BATON_PORT": "tcp://127.0.0.1:8000", "BATON_ROUTER_SERVICE_HOST": "127.0.0.1"}
    cluster.start("decode", "pinned", links, prefix, threads=[]).wait_for_log("kernels, 1 thread,")
