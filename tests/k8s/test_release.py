"""Tests that run in order on one Helm release. Each leaves it serving, with one node in each pool."""

import contextlib
import copy
import itertools
import json
import math
import os
import re
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chart import CHART, ROOT, ToolError, render, run
from tests.support.encoders import add_pooling, save_encoder
from tests.support.kube import INGRESS_URL, Release, eventually
from tests.support.models import save_adapter, save_tiny_model
from tests.support.vision import picture, save_vision_model, user_message

pytestmark = pytest.mark.timeout(1200)

TOPICS = ("rivers", "bread", "chess", "glass")
STREAM_SECONDS = 150


def story(topic, **fields):
    """Returns a request body. A new salt keeps its prompt out of every cache, so that KV has to move."""
    prompt = f"Here is a long and careful account of {topic}. " * 4
    fixed = {"seed": 7, "max_tokens": 32, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    return {"prompt": prompt, "cache_salt": secrets.token_hex(4)} | fixed | fields


def tokens_of(events):
    assert events[-1] == "[DONE]", events[-1]
    choices = [event["choices"][0] for event in events[:-1]]
    return [pair for c in choices for pair in zip(c["token_ids"], c["logprobs"]["token_logprobs"], strict=True)]


@pytest.fixture(scope="module")
def undisturbed(release):
    return {topic: tokens_of(release.api.events(**story(topic), placement="local")) for topic in TOPICS}


@pytest.fixture
def steady_load(release, undisturbed):
    """Four clients stream without a break, and every output must be the undisturbed one."""
    stop = threading.Event()
    num_completed = dict.fromkeys(TOPICS, 0)

    def client(topic):
        while not stop.is_set():
            assert tokens_of(release.api.events(**story(topic), placement="remote")) == undisturbed[topic]
            num_completed[topic] += 1

    def received():
        return sum(node["kv_bytes_received"] for node in release.nodes("decode").values())

    def one_more_round():
        before = num_completed.copy()
        eventually(
            lambda: any(c.done() for c in clients) or all(num_completed[t] > before[t] for t in TOPICS), "answers"
        )

    with ThreadPoolExecutor(len(TOPICS)) as pool:
        clients = [pool.submit(client, topic) for topic in TOPICS]
        try:
            one_more_round()
            yield one_more_round
            one_more_round()
            # Computing the prompts again would hide a connector that the disturbance broke.
            before = received()
            eventually(lambda: any(c.done() for c in clients) or received() > before, "KV moving")
        finally:
            stop.set()
    for each in clients:
        each.result()


def test_a_completion_streams_through_the_ingress_and_its_kv_moves_between_pods(release):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one short sentence."}]
    with release.api.stream(
        "/v1/chat/completions", messages=messages, temperature=0, max_tokens=20, placement="remote"
    ) as response:
        pieces = [event["choices"][0]["delta"].get("content") or "" for event in response.events if event != "[DONE]"]
    assert "Paris" in "".join(pieces)
    assert len(pieces) > 3
    assert {response.headers["x-baton-prefill-node"]} == release.pods("prefill").keys()
    (decode,) = release.nodes("decode").values()
    assert decode["kv_bytes_received"] > 0
    assert decode["kv_fetch_failures"] == 0
    assert decode["kernels"] != "reference"
    statuses = {path: release.api.http.get(path).status_code for path in ("/v1/models", "/metrics", "/cluster")}
    assert statuses == {"/v1/models": 200, "/metrics": 404, "/cluster": 404}


@pytest.fixture(scope="module")
def adapter_volume(namespace, tmp_path_factory):
    """A volume whose folder `red` has a random adapter for the default model's first layer."""
    shape = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 1}
    layer = save_tiny_model(tmp_path_factory.mktemp("layer"), **shape)
    folder = save_adapter(layer, tmp_path_factory.mktemp("red"), target_modules=["v_proj"], layers_to_transform=[0])
    namespace.kubectl("create", "configmap", "adapters", "--from-file", folder)
    items = [{"key": file.name, "path": f"red/{file.name}"} for file in folder.iterdir()]
    return {"configMap": {"name": "adapters", "items": items}}


@pytest.fixture(scope="module")
def neighbour(release, hub_cache, common_values, adapter_volume):
    """A second release in the namespace, on the first one's Redis, with all that the first does not have."""
    namespace = release.namespace
    values = copy.deepcopy(common_values)
    literals = ("--from-literal", "cluster-token=a/b+c", "--from-literal", "api-keys=first,second")
    namespace.kubectl("create", "secret", "generic", "mine", *literals)
    pods = {name: {"podSelector": {"matchLabels": {"app.kubernetes.io/instance": name}}} for name in ("main", "other")}
    opening = pods["main"] | {"ingress": [{"from": [pods["other"]], "ports": [{"port": 6379}]}]}
    namespace.apply(
        {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "mine"}, "spec": opening}
    )
    values |= {
        "clusterToken": {"existingSecret": "mine"},
        "apiKeys": {"existingSecret": "mine"},
        "redis": {"externalUrl": f"redis://{release.fullname}-redis", "password": {"existingSecret": release.fullname}},
        "model": {"cache": {"volume": hub_cache}},
        "lora": {"modules": {"red": "red"}, "volume": adapter_volume, "maxLoras": 1},
        "kvStore": {"volume": {"emptyDir": {}}, "size": "100MiB"},
        "prefill": {"replicas": 0},
        "decode": {
            "resources": {"requests": {"cpu": "50m", "memory": "768Mi"}, "limits": {"cpu": 1}},
            "flags": {"pipeline-parallel-size": 2, "speculative": "ngram"},
        },
    }
    neighbour = Release(namespace, "other", values, key="second")
    with neighbour.api.http:
        neighbour.install()
        yield neighbour
    neighbour.uninstall()


def test_a_second_release_keeps_to_itself_and_passes_helm_test_and_its_own_notes(release, neighbour, tmp_path):
    assert release.nodes("decode").keys() == release.pods("decode").keys()
    assert '"text":" Paris' in release.namespace.helm("test", neighbour.name, "--logs")
    (tmp_path / ".curlrc").write_text(f'connect-to = "::{INGRESS_URL.removeprefix("http://")}"\nnoproxy = "*"\n')
    commands = "\n".join(line for line in neighbour.notes.partition("NOTES:")[2].splitlines() if line.startswith("  "))
    assert '"role":"assistant"' in run("sh", "-ec", commands, env=os.environ | {"CURL_HOME": str(tmp_path)})
    (pod,) = neighbour.pods("decode")
    assert " 1 thread in each of 2 workers, drafts by ngram," in release.namespace.kubectl("logs", pod)
    assert ".kv" in release.namespace.kubectl("exec", pod, "--", "find", "/kv")


def test_a_pod_serves_an_adapter_from_a_volume(neighbour):
    assert [card["id"] for card in neighbour.api.http.get("/v1/models").json()["data"] if card["parent"]] == ["red"]
    base, adapted, again = (
        tokens_of(neighbour.api.events(**story(TOPICS[0], max_tokens=4, model=name))) for name in (None, "red", "red")
    )
    assert base != adapted == again


@pytest.fixture(scope="module")
def long_stream(neighbour):
    """A stream whose only decode pod is killed and comes back much later. The next tests run during that wait."""

    def listen():
        with neighbour.api.stream(**story(TOPICS[0], max_tokens=300)) as response:
            lines = []
            for line in filter(None, response.iter_lines()):
                started.set()
                lines.append((time.monotonic(), line))
            return lines

    def disturb():
        assert started.wait(120)
        neighbour.crash("decode")
        neighbour.scale("decode", 0)
        time.sleep(STREAM_SECONDS)
        neighbour.scale("decode", 1)

    started = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        yield pool.submit(listen), pool.submit(disturb)


def test_pools_scale_under_load(release, long_stream, steady_load):
    untouched = release.pods("router").keys()
    for role, count in (("decode", 2), ("decode", 1), ("prefill", 0), ("prefill", 1)):
        release.scale(role, count)
        release.wait_for(role, count)
        steady_load()
        eventually(lambda role=role: all(n["prompt_tokens_computed"] for n in release.nodes(role).values()), "work")
    assert release.pods("router").keys() == untouched


def test_a_rolling_upgrade_under_load_keeps_the_secrets(release, steady_load):
    components = ("router", "prefill", "decode")
    keys = ("cluster-token", "redis-password")
    old_pods = [release.pods(name).keys() for name in components]
    old_secrets = list(map(release.secret, keys))
    release.values["flags"] = release.values["flags"] | {"max-num-seqs": 64}
    release.upgrade()
    for name, old in zip(components, old_pods, strict=True):
        eventually(lambda name=name, old=old: not old & release.pods(name).keys(), f"the old {name} pods leaving")
    assert [node["capacity"]["max_num_seqs"] for node in release.nodes("decode").values()] == [64]
    assert list(map(release.secret, keys)) == old_secrets


def test_a_change_of_model_and_its_rollback_fail_no_request(release, undisturbed):
    """Random weights stand for the other model, as they have the same config and tokeniser."""
    stop = threading.Event()
    topics = TOPICS[:2]

    def complete(topic):
        return tokens_of(release.api.events(**story(topic)))

    def client(topic):
        outputs = []
        while not stop.is_set():
            outputs.append(complete(topic))
        return outputs

    def change_flags(flags):
        old_pods = set(release.serving_pods())
        release.values["flags"] = flags
        release.upgrade()
        eventually(lambda: not old_pods & set(release.serving_pods()), "the old model's pods leaving")
        release.wait_for("prefill", 1)
        release.wait_for("decode", 1)
        return {topic: complete(topic) for topic in topics}

    usual_flags = release.values["flags"]
    with ThreadPoolExecutor(len(topics)) as pool:
        clients = {topic: pool.submit(client, topic) for topic in topics}
        try:
            changed = change_flags(usual_flags | {"load-format": "dummy"})
        finally:
            try:
                restored = change_flags(usual_flags)
            finally:
                stop.set()
    for topic in topics:
        assert changed[topic] != undisturbed[topic] == restored[topic]
        outputs = clients[topic].result()
        assert [each for each in outputs if each not in (undisturbed[topic], changed[topic])] == []
        assert changed[topic] in outputs


def test_the_token_is_rotated_and_then_a_decode_pod_is_killed_under_load(release, steady_load):
    release.values["clusterToken"] = {"value": "rotated"}
    release.upgrade()
    release.wait_for_secret("token", "rotated")
    # The pod that replaces it has never known the old token.
    release.delete_pods("decode", "--force", "--grace-period=0")
    release.wait_for("decode", 1)
    steady_load()
    release.crash("decode")
    release.wait_for("decode", 1)


def test_a_long_stream_outlives_a_pause_behind_the_ingress(neighbour, long_stream):
    lines, _ = (future.result() for future in long_stream)
    data = [(at, line[6:]) for at, line in lines if line.startswith("data: ")]
    events = [line if line == "[DONE]" else json.loads(line) for _, line in data]
    assert tokens_of(events)[:100] == tokens_of(neighbour.api.events(**story(TOPICS[0], max_tokens=100)))
    assert len(tokens_of(events)) == 300
    assert data[-1][0] - data[0][0] > STREAM_SECONDS
    # Had the proxy buffered, they would have come in a few lumps.
    assert len({round(at) for at, line in lines if line.startswith(":")}) > STREAM_SECONDS / 3
    neighbour.uninstall()


def test_redis_is_deleted_and_gets_a_new_password_under_load_and_new_nodes_are_found_again(release, steady_load):
    release.delete_pods("redis")
    steady_load()
    pods = release.serving_pods()
    release.values["redis"] = release.values["redis"] | {"password": {"value": "a/b $(c) 'd'"}}
    release.upgrade()
    release.wait_for_secret("redis", "a/b $(c) 'd'")
    assert release.serving_pods() == pods
    release.delete_pods("prefill")
    release.wait_for("prefill", 1)


def test_a_scaled_pool_survives_an_upgrade(release):
    release.values["decode"] = release.values["decode"] | {"autoscaling": {"enabled": True}}
    release.upgrade()
    release.scale("decode", 3)
    eventually(lambda: len(release.pods("decode")) == 3, "three pods")
    pods = release.pods("decode").keys()
    release.upgrade(wait=False)
    assert release.replicas("decode") == 3
    assert release.pods("decode").keys() == pods
    del release.values["decode"]["autoscaling"]
    release.scale("decode", 1)
    release.upgrade()
    release.wait_for("decode", 1)


def test_the_planner_adds_a_pod_under_load_and_removes_it_afterwards(release):
    flags = {"window": 10, "startup-time": 5, "scale-down-delay": 10}
    release.values["planner"] = {"enabled": True, "prefill": {"max": 2}, "decode": {"max": 1}, "flags": flags}
    release.upgrade()
    # The load is twice what one prefill node can compute. A tight SLO sheds the excess, which still counts as load.
    (model,) = (node["step_time"] for node in release.nodes("prefill").values())
    interval = 200 * (model["per_token"] + model["per_token_past_knee"]) / 2
    stop = threading.Event()

    def offer():
        with ThreadPoolExecutor(16) as pool:
            for first in itertools.takewhile(lambda _: not stop.wait(interval), itertools.count(100)):
                headers = {"x-baton-slo-ttft-ms": str(5e3 * interval)}
                pool.submit(release.api.post, prompt=[first] * 200, max_tokens=2, placement="remote", headers=headers)

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as ending:
        ending.callback(stop.set)
        pool.submit(offer)
        release.wait_for("prefill", 2)
    release.wait_for("prefill", 1)
    events = release.namespace.get("events", "--field-selector", "source=baton-planner")["items"]
    events.sort(key=lambda event: event["firstTimestamp"])
    assert [event["reason"] for event in events] == ["ScaledUp", "ScaledDown"]
    assert re.fullmatch(r"Scaled main-baton-prefill from 1 to 2: .* prompts a second.*", events[0]["message"])


def test_every_query_of_every_panel_and_alert_has_data(release):
    namespace = release.namespace
    now = time.time()

    def has_data(query):
        for name, value in (
            ("$cluster", f"{namespace.name}.{release.fullname}"),
            ("$__rate_interval", "1m"),
            ("$model", ".*"),
        ):
            query = query.replace(name, value)
        reply = namespace.ask("prometheus", "/api/v1/query_range", query=query, start=now - 900, end=now, step=15)
        return any(
            math.isfinite(float(v)) for series in json.loads(reply)["data"]["result"] for _, v in series["values"]
        )

    installed = namespace.get(
        "configmaps", "--selector", f"grafana_dashboard=1,app.kubernetes.io/instance={release.name}"
    )
    boards = [json.loads(text) for item in installed["items"] for text in item["data"].values()]
    queries = [target["expr"] for board in boards for panel in board["panels"] for target in panel["targets"]]
    queries += set(re.findall(r"baton_\w+\{.*?\}", (CHART / "rules/alerts.yaml").read_text()))
    # This series exists only while a node is excluded.
    queries.remove('baton_node_excluded{baton_cluster!=""}')
    assert len(boards) == 2
    assert len(queries) > 40
    assert [query for query in queries if not has_data(query)] == []
    assert has_data('sum(baton_failovers_total{baton_cluster="$cluster", cause="loss"}) > 0')


def test_an_encode_pod_encodes_an_image_for_the_other_pools(namespace, common_values, tmp_path):
    # In bfloat16 the model is small enough for a ConfigMap.
    namespace.kubectl(
        "create", "configmap", "vision", "--from-file", save_vision_model(tmp_path, "Idefics3", "bfloat16")
    )
    values = common_values | {"model": {"folder": {"volume": {"configMap": {"name": "vision"}}}}}
    vision = Release(namespace, "vision", values | {"encode": common_values["decode"] | {"enabled": True}})
    with vision.api.http, contextlib.ExitStack() as cleanup:
        cleanup.callback(vision.uninstall)
        vision.install()
        for role in ("encode", "prefill"):
            vision.wait_for(role, 1)
        vision.api.chat([user_message(picture(48, 48), "What is this?")], max_tokens=4, placement="remote")
        [[encode], [prefill]] = (vision.nodes(role).values() for role in ("encode", "prefill"))
        assert (encode["media_encoded"], prefill["media_encoded"], prefill["media_from_peer"]) == (1, 0, 1)


def test_a_group_of_two_pods_serves_scales_and_rolls_with_no_failed_request(namespace, common_values, tmp_path):
    namespace.kubectl("create", "configmap", "tiny", "--from-file", save_tiny_model(tmp_path))
    decode = common_values["decode"] | {"flags": {"nnodes": 2, "tensor-parallel-size": 2}}
    values = {
        "model": {"folder": {"volume": {"configMap": {"name": "tiny"}}}},
        "prefill": {"replicas": 0},
        "decode": decode | {"terminationGracePeriodSeconds": 20},
        "planner": {"enabled": True, "dryRun": True, "decode": {"min": 3}, "flags": {"window": 6}},
    }
    release = Release(namespace, "wide", common_values | values)
    leaders = "statefulset/wide-baton-decode"
    stop = threading.Event()

    def wait_for_groups(count):
        names = {f"wide-baton-decode-{index}" for index in range(count)}
        all_pods = names | {f"{name}-host-1" for name in names}
        eventually(
            lambda: (release.pods("decode").keys(), release.nodes("decode").keys()) == (all_pods, names), "groups"
        )

    def uids():
        return {pod["metadata"]["uid"] for pod in release.pods("decode").values()}

    def evict(pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{namespace.name}/pods/{pod}/eviction"
        namespace.kubectl("create", "--raw", path, "--filename", "-", stdin=json.dumps(eviction))

    def stream_until_stopped():
        outputs = []
        while not stop.is_set():
            outputs.append(tokens_of(release.api.events(**story("glass"))))
        return outputs

    with release.api.http, ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as cleanup:
        cleanup.callback(release.uninstall)
        release.install()
        wait_for_groups(1)
        client = pool.submit(stream_until_stopped)
        try:
            namespace.kubectl("scale", leaders, "--replicas=2")
            wait_for_groups(2)
            old_pods = uids()
            release.values["flags"] = release.values["flags"] | {"max-num-seqs": 64}
            release.upgrade()
            eventually(lambda: not old_pods & uids(), "the old pods leaving")
            wait_for_groups(2)
            budget = "poddisruptionbudget/wide-baton-decode"
            eventually(lambda: namespace.get(budget)["status"]["disruptionsAllowed"], "the budget allowing an eviction")
            evict("wide-baton-decode-1-host-1")
            with pytest.raises(ToolError, match="disruption budget"):
                evict("wide-baton-decode-0")
            namespace.kubectl("scale", leaders, "--replicas=1")
            wait_for_groups(1)
        finally:
            stop.set()
        outputs = client.result()
        assert len(outputs) > 10
        assert outputs == [outputs[0]] * len(outputs)
        assert [node["capacity"]["max_num_seqs"] for node in release.nodes("decode").values()] == [64]
        assert f"Would scale {leaders} from" in namespace.kubectl("logs", "deployment/wide-baton-planner")


def test_models_are_added_to_one_url_with_no_restart_and_no_disturbed_stream(namespace, common_values, tmp_path):
    folders = {
        "chat": save_tiny_model(tmp_path / "chat"),
        "other": save_tiny_model(tmp_path / "other", tokenizer="sentencepiece", seed=1),
        "embed": add_pooling(save_encoder(tmp_path / "embed", dtype="bfloat16"), "mean"),
    }
    models = {}
    for name, folder in folders.items():
        paths = {f"file-{n}": path for n, path in enumerate(each for each in folder.rglob("*") if each.is_file())}
        namespace.kubectl("create", "configmap", f"model-{name}", *(f"--from-file={k}={v}" for k, v in paths.items()))
        items = [{"key": key, "path": str(path.relative_to(folder))} for key, path in paths.items()]
        volume = {"configMap": {"name": f"model-{name}", "items": items}}
        models[name] = {"folder": {"volume": volume}, "prefill": {"replicas": 0}}
    keys = {"value": "team: {key: team-key, models: [chat]}"}
    values = {"models": {"chat": models["chat"]}, "apiKeys": {"value": "operator"}, "apiKeysFile": keys}
    release = Release(namespace, "many", common_values | values, key="operator")
    stop = threading.Event()

    def stream_until_stopped():
        outputs = []
        while not stop.is_set():
            outputs.append(tokens_of(release.api.events(**story("glass", model="chat", max_tokens=200))))
        return outputs

    def pod_states():
        pods = release.pods("router") | release.pods("chat-decode")
        return {name: pod["status"]["containerStatuses"][0]["restartCount"] for name, pod in pods.items()}

    with release.api.http, ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as cleanup:
        cleanup.callback(release.uninstall)
        release.install()
        before = pod_states()
        client = pool.submit(stream_until_stopped)
        try:
            release.values["models"] = models
            release.upgrade()
            assert namespace.helm("test", "many", "--logs").count('"usage"') == 3
        finally:
            stop.set()
        outputs = client.result()
        assert len(outputs) > 3
        assert outputs == [outputs[0]] * len(outputs)
        assert pod_states() == before
        assert release.api.chat("Hello", model="other", max_tokens=4)["model"] == "other"
        listed = release.api.http.get("/v1/models", headers={"authorization": "Bearer team-key"}).json()["data"]
        assert [card["id"] for card in listed] == ["chat"]


def test_the_cluster_accepts_the_examples_and_the_plain_manifests(namespace):
    def check(manifests):
        """Pod security only warns about a Deployment."""
        namespace.kubectl("create", "--dry-run=server", "--warnings-as-errors", "--filename", "-", stdin=manifests)

    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/warn=restricted")
    check(run("kubectl", "kustomize", ROOT / "k8s").replace("namespace: baton\n", f"namespace: {namespace.name}\n"))

    def example(*files):
        objects = render(*files, namespace=namespace.name)
        return "\n---\n".join(json.dumps(manifest) for (kind, _), manifest in objects.items() if kind != "Pod")

    check(example("cpu-trial"))
    check(example("gpu-tcp"))
    check(example("several-models"))
    check(example("deepseek-r1"))
    with pytest.raises(AssertionError, match="IPC_LOCK"):
        check(example("gpu-tcp", "gpu-rdma"))
