import base64
import itertools
import json
import re
import shutil

import pytest
import yaml

from baton.cli.main import KNOWN_SETTINGS
from baton.cli.sources import load_settings
from baton.launcher.follower_pods import manifest_for
from baton.planning.config import PlanSettings
from baton.planning.deployments import Deployment, Pool
from baton.planning.layouts import find_layouts
from baton.planning.screening import Estimate
from baton.planning.values import helm_values
from baton.simulation.costs import read_model
from common_engine.config import NodeSettings
from helm.generate import dashboards, manifests, schema
from router.autoscaler.config import PlannerSettings
from router.config import OWN_MODEL_SETTINGS, RouterSettings
from router.console.paths import STATE_PATH, STATIC_FILES
from router.models.models_file import read_models_file
from tests.support.chart import CHART, ROOT, ToolError, render, render_text, run

EVERYTHING = {
    "apiKeys": {"existingSecret": "keys"},
    "planner": {"enabled": True},
    "encode": {"enabled": True, "autoscaling": {"enabled": True}},
    "router": {"autoscaling": {"enabled": True}},
    "ingress": {"enabled": True, "host": "llm.example.com", "tlsSecretName": "tls"},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "gateway"}]},
    "kvStore": {"claim": {"size": "20Gi"}},
    "monitoring": {"serviceMonitor": {"enabled": True}, "prometheusRule": {"enabled": True}},
    "networkPolicy": {"routerFrom": [{"namespaceSelector": {}}]},
}
TWO_HOSTS = {"nnodes": 2, "pipeline-parallel-size": 2}
SETTINGS_CLASSES = {
    "router": RouterSettings,
    "encode": NodeSettings,
    "prefill": NodeSettings,
    "decode": NodeSettings,
    "planner": PlannerSettings,
}


def deployment(objects, component):
    return objects["Deployment", f"demo-baton-{component}"]["spec"]


def pod(objects, component):
    return deployment(objects, component)["template"]["spec"]


def variables(objects, component):
    return {item["name"]: item for item in pod(objects, component)["containers"][0]["env"]}


@pytest.fixture
def settings(tmp_path):
    """Returns a component's settings, read from its ConfigMap as its process would read them."""

    def read(objects, component):
        (tmp_path / "baton.yaml").write_text(objects["ConfigMap", f"demo-baton-{component}"]["data"]["baton.yaml"])
        return load_settings(
            SETTINGS_CLASSES[component.rpartition("-")[2]], {}, {}, str(tmp_path / "baton.yaml"), KNOWN_SETTINGS
        )

    return read


@pytest.mark.parametrize("source", [schema, dashboards, manifests])
def test_generated_files_are_current(source, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert [str(path) for path, text in source.files().items() if path.read_text() != text] == [], "run make chart"


def test_the_plain_manifests_match_the_chart_and_hold_no_credentials():
    applied = [
        (m["kind"], m["metadata"]["name"]) for m in yaml.safe_load_all(run("kubectl", "kustomize", ROOT / "k8s"))
    ]
    rendered = render("existing-secrets", release="baton", namespace="baton").keys() - {("Pod", "baton-test")}
    assert set(applied) == rendered
    assert "Secret" not in dict(applied)


def test_the_chart_passes_lint_and_has_the_packages_version():
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART)
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert f'\nversion = "{version}"' in (ROOT / "pyproject.toml").read_text()
    assert yaml.safe_load((ROOT / "k8s/kustomization.yaml").read_text())["images"][0]["newTag"] == version


@pytest.mark.parametrize("files", [(), ("cpu-trial",), ("gpu-tcp",), ("gpu-tcp", "gpu-rdma")])
def test_every_process_accepts_what_the_examples_give_it(files, settings):
    objects = render(*files, planner={"enabled": True})
    names = {settings(objects, component).cluster_name for component in ("router", "prefill", "decode")}
    assert names == {"apps.demo-baton"}
    assert settings(objects, "planner").decode_deployment == "demo-baton-decode"


def test_a_pool_of_several_hosts_is_scaled_in_whole_groups(settings):
    objects = render("deepseek-r1", "gpu-rdma", planner={"enabled": True})
    assert ("Deployment", "demo-baton-decode") not in objects
    leader = objects["StatefulSet", "demo-baton-decode"]["spec"]["template"]
    followers = manifest_for(leader["metadata"]["annotations"]["baton/followers"], "demo-baton-decode-7", "uid")
    assert followers["metadata"]["name"] == "demo-baton-decode-7-host"
    assert (followers["spec"]["replicas"], followers["spec"]["ordinals"]) == (3, {"start": 1})
    follower = followers["spec"]["template"]
    assert {"name": "BATON_MASTER_ADDR", "value": "demo-baton-decode-7.demo-baton-decode"} in follower["spec"][
        "containers"
    ][0]["env"]
    budget = objects["PodDisruptionBudget", "demo-baton-decode"]["spec"]["selector"]["matchLabels"]
    for template in (leader, follower):
        assert template["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 8
        assert budget.items() <= template["metadata"]["labels"].items()
        assert not template["spec"]["automountServiceAccountToken"]
        assert "kubernetes-api" not in [mount["name"] for mount in template["spec"]["containers"][0]["volumeMounts"]]
    decode = settings(objects, "decode")
    assert (decode.local_world_size, decode.port, decode.kv_port) == (8, 8000, 8032)
    assert settings(objects, "planner").decode_deployment == "statefulset/demo-baton-decode"
    assert objects["Role", "demo-baton-planner"]["rules"][0]["resources"] == ["statefulsets/scale"]
    scaled = render("deepseek-r1", decode={"autoscaling": {"enabled": True}})
    assert scaled["HorizontalPodAutoscaler", "demo-baton-decode"]["spec"]["scaleTargetRef"]["kind"] == "StatefulSet"


def test_each_version_of_each_model_has_pools_of_its_own_and_the_router_discovers_them(settings, tmp_path):
    flags = {"max-model-len": 4096, "enable-prefix-caching": True, "reasoning-parser": "qwen3"}
    models = {"embed": {"flags": {"enable-prefix-caching": False}}, "chat": {"placement": "remote"}}
    objects = render("several-models", flags=flags, models=models, slo={"tpotMs": 50}, planner={"dryRun": True})
    decode_pools = {name for kind, name in objects if kind == "Deployment" and name.endswith("decode")}
    ids = ("chat-small", "chat-large", "huggingfacetb-smollm2-135m", "embed")
    assert decode_pools == {f"demo-baton-{each}-decode" for each in ids}
    large = settings(objects, "chat-large-decode")
    assert (large.model, large.served_names) == ("HuggingFaceTB/SmolLM2-360M-Instruct", ["chat"])
    assert (large.model_version, large.max_model_len, large.reasoning_parser) == ("large", 4096, "qwen3")
    base = settings(objects, "huggingfacetb-smollm2-135m-decode")
    assert (base.model, base.model_version, base.max_model_len) == ("HuggingFaceTB/SmolLM2-135M", None, 2048)
    assert not settings(objects, "embed-decode").enable_prefix_caching
    assert [deployment(objects, f"chat-{each}-prefill").get("replicas") for each in ("small", "large")] == [None, 0]
    router = settings(objects, "router")
    assert router.discover_models
    (tmp_path / "models.yaml").write_text(objects["ConfigMap", "demo-baton-router"]["data"]["models.yaml"])
    entries = read_models_file(tmp_path / "models.yaml", router)
    assert entries["chat"].traffic == {"small": 0.9, "large": 0.1}
    chat, embed = (entries[name].policy(router) for name in ("chat", "embed"))
    assert (chat.slo_tpot_ms, chat.placement, embed.slo_tpot_ms, embed.placement) == (200, "remote", 50, "auto")
    allowed = objects["NetworkPolicy", "demo-baton-internal"]["spec"]["podSelector"]["matchExpressions"][0]["values"]
    assert {f"{each}-decode" for each in ids} < set(allowed)


def test_adding_a_model_or_changing_shares_and_slos_restarts_no_other_pod():
    def pod_templates(*files, **values):
        objects = render("existing-secrets", *files, **values)
        return {name: each["spec"]["template"] for (kind, name), each in objects.items() if kind == "Deployment"}

    changes = {"new": {}, "chat": {"slo": {"tpotMs": 70}, "versions": {"large": {"share": 50}}}}
    assert pod_templates("several-models").items() < pod_templates("several-models", models=changes).items()
    single = pod_templates(model={"name": "org/first"})
    both = pod_templates(model={"name": "org/first"}, models={"org/second": {}})
    assert [name for name in single if single[name] != both[name]] == ["demo-baton-router"]


def test_each_model_has_its_own_scaling(settings):
    versions = {"v1": {"share": 1, "planner": {"enabled": True, "decode": {"max": 9}}, "decode": {"flags": TWO_HOSTS}}}
    objects = render(models={"a": {"versions": versions}, "b": {"decode": {"autoscaling": {"enabled": True}}}})
    planner = settings(objects, "a-v1-planner")
    assert (planner.model_name, planner.model_version, planner.max_decode) == ("a", "v1", 9)
    assert planner.decode_deployment == "statefulset/demo-baton-a-v1-decode"
    assert objects["Role", "demo-baton-a-v1-planner"]["rules"][0]["resourceNames"][1] == "demo-baton-a-v1-decode"
    assert pod(objects, "a-v1-planner")["serviceAccountName"] == "demo-baton-a-v1-planner"
    assert ("ServiceAccount", "demo-baton-leader") in objects
    assert ("Deployment", "demo-baton-b-planner") not in objects
    target = objects["HorizontalPodAutoscaler", "demo-baton-b-decode"]["spec"]["scaleTargetRef"]
    assert (target["kind"], target["name"]) in objects


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"models": {"a": {"versions": {"v1": {"share": 0}}}}}, "No version of a has a share"),
        ({"models": {"a/b": {}, "a-b": {}}}, "would have the same names"),
        ({"models": {"a": {"decode": {"flags": {"dtype": "float32"}}}}}, "In the values of a: The pools can exchange"),
        ({"models": {"a": {"sorce": "b"}}}, "sorce"),
        ({"models": {"a": {}}, "model": {"name": "a"}}, "both model.name and an entry"),
        ({"models": {"a": {}}, "lora": {"modules": {"b": "c/d"}}}, "Move them into an entry"),
        ({"models": {"a": {}}, "router": {"flags": {"chat-template": "b"}}}, "Move router.flags.chat-template"),
        ({"apiKeysFile": {"value": "{}"}, "planner": {"enabled": True}}, "needs an operator's key"),
        ({"state": {"redisUrl": "redis://:secret@host"}}, "Move it to state.password"),
    ],
)
def test_values_for_models_and_teams_that_cannot_work_are_refused(values, message):
    with pytest.raises(ToolError, match=message):
        render(**values)


def test_the_chart_keeps_from_a_discovering_router_the_flags_that_it_refuses():
    template = (CHART / "templates/_serving.tpl").read_text()
    listed = json.loads(re.search(r'"baton.ownModelFlags" -}}(.*?){{-', template, re.DOTALL)[1])
    assert {name.replace("-", "_") for name in listed} == OWN_MODEL_SETTINGS


def test_only_routers_get_the_keys_file_and_the_state(settings):
    objects = render(apiKeysFile={"value": "a: {key: b}"}, state={"claim": {"size": "5Gi"}}, ingress={"enabled": True})
    router = settings(objects, "router")
    assert (router.api_keys_file, router.state_store) == ("/etc/baton/secrets/api-keys", "file:///state")
    for component in ("router", "decode"):
        volumes = json.dumps(pod(objects, component)["volumes"])
        assert ("api-keys.yaml" in volumes, "demo-baton-state" in volumes) == (component == "router",) * 2
    assert objects["PersistentVolumeClaim", "demo-baton-state"]["metadata"]["annotations"] == {
        "helm.sh/resource-policy": "keep"
    }


def test_the_encode_pool_is_optional_and_takes_one_gpu_a_pod(settings):
    assert not [name for _, name in render() if "encode" in name]
    flags = {"device": "cuda", "tensor-parallel-size": 4}
    objects = render(encode={"enabled": True, "flags": {"encoder-cache-size": "1GiB"}}, flags=flags, image={"tag": "a"})
    gpus = [
        pod(objects, pool)["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] for pool in ("encode", "decode")
    ]
    assert gpus == [1, 4]
    assert pod(objects, "encode")["containers"][0]["args"][0] == "encode"
    assert settings(objects, "encode").encoder_cache_size == "1GiB"
    assert ("PodDisruptionBudget", "demo-baton-encode") in objects
    with pytest.raises(ToolError, match="only if they agree on dtype"):
        render(encode={"enabled": True, "flags": {"dtype": "float32"}})


def test_values_reach_the_processes(settings):
    objects = render(
        model={"name": "mine", "folder": {"volume": {"nfs": {"server": "nas", "path": "/"}}, "path": "a/b"}},
        slo={"ttftMs": 2_000_000, "tpotMs": 12.5},
        kvStore={"size": "5GiB", "claim": {"size": "6Gi"}},
        flags={"max-model-len": 2_097_152, "max-num-seqs": 7, "enable-prefix-caching": True},
        decode={"flags": {"max-num-seqs": 9, "enable-prefix-caching": False}},
        planner={"enabled": True, "prefill": {"min": 0}},
    )
    router = settings(objects, "router")
    prefill = settings(objects, "prefill")
    decode = settings(objects, "decode")
    planner = settings(objects, "planner")
    assert router.model == "/model/a/b"
    assert router.served_model_name == ["mine"]
    assert router.slo_ttft_ms == 2e6
    assert prefill.max_model_len == 2_097_152
    assert prefill.max_num_seqs == 7
    assert prefill.store_bytes == 5 << 30
    assert decode.max_num_seqs == 9
    assert decode.enable_prefix_caching is False
    assert prefill.enable_prefix_caching is True
    assert planner.slo_tpot_ms == 12.5
    assert planner.min_prefill == 0
    volumes = {volume["name"]: volume for volume in pod(objects, "decode")["volumes"]}
    assert ("PersistentVolumeClaim", volumes["kv-store"]["persistentVolumeClaim"]["claimName"]) in objects
    assert volumes["model"]["nfs"]["server"] == "nas"
    assert volumes["shared-memory"]["emptyDir"]["medium"] == "Memory"


@pytest.mark.parametrize("component", ["router", "prefill", "decode", "redis", "planner"])
def test_each_component_has_its_own_pod_settings(component):
    pod_values = {
        "nodeSelector": {"pool": "a"},
        "tolerations": [{"key": "a", "operator": "Exists"}],
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}],
        "env": [{"name": "HF_HOME", "value": "/elsewhere"}],
        "volumes": [{"name": "extra", "emptyDir": {}}],
        "volumeMounts": [{"name": "extra", "mountPath": "/extra"}],
        "podAnnotations": {"mine": "1"},
        "podSecurityContext": {"runAsUser": 1234},
        "resources": {"limits": {"memory": "9Gi"}},
    }
    values = {"planner": {"enabled": True}}
    values[component] = values.get(component, {}) | pod_values
    objects = render(**values)
    for other in ("router", "prefill", "decode", "redis", "planner"):
        text = json.dumps(deployment(objects, other))
        marks = ['"pool": "a"', "Exists", "zone", "/elsewhere", "/extra", '"mine"', "1234", "9Gi"]
        assert [mark in text for mark in marks] == [other == component] * len(marks)
    spec = deployment(objects, component)
    assert spec["template"]["spec"]["topologySpreadConstraints"][0]["labelSelector"] == spec["selector"]
    assert json.dumps(spec).count("HF_HOME") == 1


def test_no_pod_gets_service_links_and_only_the_autoscaler_has_permissions():
    objects = render(**EVERYTHING)
    pods = {
        name: manifest["spec"].get("template", manifest)["spec"]
        for (kind, name), manifest in objects.items()
        if kind in ("Deployment", "Pod")
    }
    assert len(pods) == 7
    assert {spec["enableServiceLinks"] for spec in pods.values()} == {False}
    assert [name for name, spec in pods.items() if spec["automountServiceAccountToken"]] == ["demo-baton-planner"]
    rules = objects["Role", "demo-baton-planner"]["rules"]
    assert [(r["resources"], r["verbs"]) for r in rules] == [
        (["deployments/scale"], ["get", "patch"]),
        (["events"], ["create"]),
    ]


def test_the_parallel_sizes_imply_the_gpus_and_the_shared_memory():
    def gpus_and_shared_memory(component, *files, **values):
        spec = pod(render(*files, **values), component)
        limits = spec["containers"][0]["resources"]["limits"]
        sizes = [volume["emptyDir"]["sizeLimit"] for volume in spec["volumes"] if volume["name"] == "shared-memory"]
        return {name: count for name, count in limits.items() if "/" in name}, sizes

    large = {"flags": {"tensor-parallel-size": 8, "pipeline-parallel-size": 2}}
    assert gpus_and_shared_memory("router", "gpu-tcp") == ({}, [])
    assert gpus_and_shared_memory("prefill", "gpu-tcp") == ({"nvidia.com/gpu": 1}, ["1024Mi"])
    assert gpus_and_shared_memory("decode", "gpu-tcp", "gpu-rdma") == ({"nvidia.com/gpu": 2, "rdma/ib": 1}, ["2048Mi"])
    assert gpus_and_shared_memory("decode", "gpu-tcp", decode=large) == ({"nvidia.com/gpu": 16}, ["16384Mi"])
    assert gpus_and_shared_memory("decode", decode=large | {"sharedMemory": "3Gi"}) == ({}, ["3Gi"])
    sliced = {"resources": {"limits": {"nvidia.com/mig-3g.40gb": 1}}}
    assert gpus_and_shared_memory("prefill", "gpu-tcp", prefill=sliced)[0] == {"nvidia.com/mig-3g.40gb": 1}
    with pytest.raises(ToolError, match="decode has 2 workers in a pod, but its limits name only 1 GPUs"):
        render("gpu-tcp", decode=sliced)
    for values, message in (
        ({"image": {"tag": "0.1.0"}}, "names the image for CPUs"),
        ({"decode": {"resources": {"limits": {"memory": "2Gi"}}}}, "need at least 5Gi"),
        ({"decode": {"resources": {"requests": {"memory": "9Gi"}, "limits": {"memory": "8Gi"}}}}, "above its limit"),
        ({"flags": {"kernels": "avx2"}}, "kernels are for a CPU"),
        ({"flags": {"device": "cpu"}}, "8B-Instruct on CPUs with 2Gi of memory"),
        ({"decode": {"resources": {"requests": {"nvidia.com/gpu": 1}}}}, "requests names GPUs"),
        ({"decode": {"sharedMemory": "lots"}}, "sharedMemory"),
    ):
        with pytest.raises(ToolError, match=message):
            render("gpu-tcp", **values)
    assert render("gpu-tcp", flags={"gpu-memory-utilization": "0.8"})


def test_a_pod_that_holds_a_gpu_never_falls_back_on_the_cpu():
    holds_gpu = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
    objects = render(decode=holds_gpu)
    assert variables(objects, "decode")["BATON_DEVICE"]["value"] == "cuda"
    assert "BATON_DEVICE" not in variables(objects, "prefill")
    assert "BATON_DEVICE" not in variables(render(decode=holds_gpu, flags={"device": "cpu"}), "decode")


def test_replicas_are_left_out_unless_pinned_and_gpu_pools_need_no_spare():
    objects = render("gpu-tcp", router={"replicas": 2})
    assert [deployment(objects, name).get("replicas") for name in ("router", "prefill", "decode")] == [2, None, None]
    assert deployment(render(prefill={"replicas": 0}), "prefill")["replicas"] == 0
    assert deployment(objects, "decode")["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert deployment(objects, "router")["strategy"]["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}
    # With no spare pod, the old decode pod must still be there when the routers of a new model start.
    assert pod(objects, "decode")["containers"][0]["lifecycle"] == {"preStop": {"sleep": {"seconds": 30}}}
    assert "lifecycle" not in pod(render(), "decode")["containers"][0]


def test_odd_but_plausible_values_make_valid_pods():
    scratch = {
        "volumes": [{"name": "scratch", "emptyDir": {}}],
        "volumeMounts": [{"name": "scratch", "mountPath": "/tmp"}],
    }
    objects = render("openshift", image={"tag": 20261225}, decode=scratch)
    (container,) = pod(objects, "decode")["containers"]
    assert container["image"] == "baton:20261225"
    assert "65532" not in str(objects)
    assert [mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/tmp"] == ["scratch"]


def test_threads_follow_the_request_only_where_nothing_else_bounds_them():
    objects = render(decode={"resources": {"limits": {"cpu": 8}}})
    assert ["BATON_THREADS" in variables(objects, name) for name in ("prefill", "decode")] == [True, False]
    assert "BATON_THREADS" not in variables(render(flags={"threads": 2}), "prefill")


def test_a_plans_values_ask_for_its_gpus(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v3", "dtype": "bfloat16"}))
    settings = PlanSettings(model=str(tmp_path), gpu="B200", num_gpus=64, slo_tpot_ms=30, quantization="fp8")
    layouts = {str(layout): layout for layout in find_layouts(read_model(settings), settings, block_size=None)}
    prefill, decode = (Pool(layouts[name], size, Estimate(1, "")) for name, size in (("TP8 EP", 3), ("DP16 EP", 2)))
    objects = render(**yaml.safe_load(helm_values(Deployment(prefill, decode), settings)))
    for key, num_replicas in ((("Deployment", "demo-baton-prefill"), 3), (("StatefulSet", "demo-baton-decode"), 2)):
        spec = objects[key]["spec"]
        assert spec["replicas"] == num_replicas
        assert spec["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 8


def test_with_existing_secrets_two_renders_are_the_same():
    secret = {"existingSecret": "mine"}
    values = EVERYTHING | {"apiKeys": secret, "model": {"token": secret}}
    first = render_text("existing-secrets", **values)
    assert first == render_text("existing-secrets", **values)
    assert "kind: Secret" not in first


def test_given_secrets_appear_only_in_the_secret_and_a_new_token_restarts_nothing():
    values = {"apiKeys": {"value": "k3y"}, "model": {"token": {"value": "hf_x"}}, "planner": {"enabled": True}}
    objects = render(**values, clusterToken={"value": "t0ken"})
    data = {key: base64.b64decode(value) for key, value in objects.pop(("Secret", "demo-baton"))["data"].items()}
    assert data["api-keys"] == b"k3y"
    assert data["cluster-token"] == b"t0ken"
    assert len(data["redis-password"]) == 40
    assert not any(secret in str(objects) for secret in ("k3y", "hf_x", "t0ken"))
    assert objects.items() <= render(**values, clusterToken={"value": "other"}).items()
    assert deployment(objects, "router") != deployment(render(**values | {"apiKeys": {"value": "new"}}), "router")


def test_an_external_redis_replaces_the_bundled_one(settings):
    objects = render(redis={"externalUrl": "rediss://cache:6380/2"})
    assert settings(objects, "decode").directory == "rediss://cache:6380/2"
    assert "redis" not in str(objects.keys())
    assert settings(objects, "decode").directory_password_file is None


def test_only_the_apis_paths_are_exposed():
    objects = render(**EVERYTHING)
    paths = {"/v1", "/tokenize", "/detokenize", "/health", "/classify", "/score", "/rerank", "/v2/rerank"}
    ingress = objects["Ingress", "demo-baton"]["spec"]
    (rule,) = objects["HTTPRoute", "demo-baton"]["spec"]["rules"]
    assert {path["path"] for path in ingress["rules"][0]["http"]["paths"]} == paths
    assert ingress["tls"] == [{"hosts": ["llm.example.com"], "secretName": "tls"}]
    assert {match["path"]["value"] for match in rule["matches"]} == paths
    assert rule["timeouts"] == {"request": "0s"}


@pytest.mark.parametrize(
    "exposure",
    [
        {"ingress": {"enabled": True}},
        {"httpRoute": {"enabled": True, "parentRefs": [{"name": "gateway"}]}},
        {"service": {"type": "LoadBalancer"}},
        {"service": {"type": "NodePort"}},
    ],
)
def test_the_api_is_exposed_only_with_a_key_or_on_purpose(exposure):
    with pytest.raises(ToolError, match="would expose the API with no key"):
        render(**exposure)
    assert "BATON_API_KEY" in variables(render(**exposure, apiKeys={"value": "k3y"}), "router")
    assert "BATON_API_KEY" not in variables(render(**exposure, allowUnauthenticated=True), "router")
    own_variable = {"env": [{"name": "VLLM_API_KEY", "value": "k3y"}]}
    assert "VLLM_API_KEY" in variables(render(**exposure, router=own_variable), "router")


@pytest.mark.parametrize("timeouts", [None, {"request": "1h"}])
def test_a_routes_timeouts_can_be_changed_or_left_out(timeouts):
    route = {"enabled": True, "parentRefs": [{"name": "gateway"}], "timeouts": timeouts}
    (rule,) = render(httpRoute=route, allowUnauthenticated=True)["HTTPRoute", "demo-baton"]["spec"]["rules"]
    assert rule.get("timeouts") == timeouts
    assert ("timeouts" in rule) == bool(timeouts)


@pytest.mark.parametrize(
    ("limit", "store_bytes"), [("1Gi", 966_367_641), ("500M", 450_000_000), (2_000_000, 1_800_000), ("1Ti", 10 << 30)]
)
def test_the_store_stays_below_the_limit_of_an_empty_dir(limit, store_bytes, settings):
    objects = render(kvStore={"volume": {"emptyDir": {"sizeLimit": limit}}})
    assert settings(objects, "decode").store_bytes == store_bytes


def test_no_dashboard_relies_on_a_label_that_collectors_replace():
    for text in dashboards.files().values():
        board = json.loads(text)
        queries = [target["expr"] for panel in board["panels"] for target in panel["targets"]]
        queries += [variable["query"] for variable in board["templating"]["list"]]
        assert [query for query in queries if re.search(r"(?<![\w$])(cluster|node)\b", query)] == []


@pytest.mark.parametrize("stem", ["a", "9." + "x" * 50])
def test_two_releases_share_no_name_dashboard_or_alert(stem):
    both = [render(release=stem + end, namespace="n" * 63, **EVERYTHING) for end in "12"]
    assert not both[0].keys() & both[1].keys()
    assert all(len(name) <= 63 and name[0].isalpha() and "." not in name for _, name in both[0])
    boards = {}
    rules = []
    for (kind, name), manifest in (both[0] | both[1]).items():
        if "dashboard" in name:
            boards |= {file_name: json.loads(text) for file_name, text in manifest["data"].items()}
        if kind == "PrometheusRule":
            rules.append(str(manifest["spec"]))
    assert len(boards) == 4
    assert len({board["uid"] for board in boards.values()}) == 4
    assert len({board["title"] for board in boards.values()}) == 4
    assert max(len(board["uid"]) for board in boards.values()) <= 40
    assert rules[0] != rules[1]
    assert "cluster!=" not in rules[0]


def test_it_works_as_a_subchart_under_an_alias(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/baton")
    needs = [{"name": "baton", "alias": "LLM", "version": "*", "condition": "LLM.enabled"}]
    (tmp_path / "Chart.yaml").write_text(
        json.dumps({"apiVersion": "v2", "name": "shop", "version": "1.0.0", "dependencies": needs})
    )
    objects = render(chart=tmp_path, LLM={"enabled": True, "decode": {"replicas": 3}}, **{"global": {"any": 1}})
    assert objects["Deployment", "demo-llm-decode"]["spec"]["replicas"] == 3
    assert ("ConfigMap", "demo-llm-dashboard-slo") in objects


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"decodes": {}}, "decodes"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"decode": {"resources": {"limit": {}}}}, "limit"),
        ({"flags": {"max-modle-len": 5}}, "max-modle-len"),
        ({"flags": {"connector": "udp"}}, "connector"),
        ({"flags": {"api-key": "in the open"}}, "api-key"),
        ({"prefill": {"flags": {"placement": "local"}}}, "placement"),
        ({"prefill": {"flags": {"connector": "nixl"}}}, "agree on connector"),
        ({"flags": {"connector": "store"}}, "needs a store"),
        ({"decode": {"replicas": 2}, "planner": {"enabled": True}}, "pins a pool"),
        ({"decode": {"autoscaling": {"enabled": True}}, "planner": {"enabled": True}}, "both scale"),
        ({"planner": {"decode": {"min": 5}}}, "above its max"),
        ({"apiKeys": {"value": "a", "existingSecret": "b"}}, "Keep one"),
        ({"redis": {"externalUrl": "redis://:secret@cache"}}, "Move it to redis.password"),
        ({"redis": {"externalUrl": "redis://cache?db=1&password=secret"}}, "Move it to redis.password"),
        ({"clusterToken": {"value": "a b"}}, "clusterToken"),
        ({"apiKeys": {"key": "cluster-token"}}, "share one key"),
        ({"flags": {"placement": "local"}, "planner": {"enabled": True}}, "get no work"),
        ({"httpRoute": {"enabled": True}}, "needs parentRefs"),
        ({"decode": {"flags": {"nnodes": 2}}}, "which nnodes of 2 does not divide"),
        ({"decode": {"flags": {"data-parallel-size": 2}}}, "needs enable-expert-parallel"),
        ({"decode": {"flags": {"node-rank": 1}}}, "node-rank"),
        ({"flags": TWO_HOSTS, "decode": {"strategy": {"type": "Recreate"}}}, "is for a Deployment"),
        ({"flags": TWO_HOSTS, "decode": {"disruptionBudget": {"maxUnavailable": "50%"}}}, "counts groups"),
        ({"flags": TWO_HOSTS, "fullnameOverride": "a" * 40}, "too long"),
    ],
)
def test_bad_values_are_named(values, message):
    with pytest.raises(ToolError, match=message):
        render(**values)


def test_each_alert_fires_when_it_should_and_says_what_to_do():
    tests = ROOT / "tests/chart/alerts.yaml"
    assert "SUCCESS" in run("sh", "-c", 'promtool test rules "$0" 2>&1', tests)
    for rule in yaml.safe_load((CHART / "rules/alerts.yaml").read_text())["groups"][0]["rules"]:
        assert rule["alert"] in tests.read_text()
        assert len(rule["annotations"]["description"]) > 80


@pytest.mark.parametrize("volume", [{}, {"persistentVolumeClaim": {"claimName": "adapters"}}])
def test_adapters_reach_both_pools_and_the_routers(volume):
    objects = render(lora={"modules": {"sql": "acme/sql", "chat": "acme/chat"}, "volume": volume, "maxLoras": 1})
    root = "/adapters/" if volume else ""
    for component in ("router", "prefill", "decode"):
        flags = yaml.safe_load(objects["ConfigMap", f"demo-baton-{component}"]["data"]["baton.yaml"])
        assert flags["lora-modules"] == [f"chat={root}acme/chat", f"sql={root}acme/sql"]
        assert flags.get("max-loras") == (None if component == "router" else 1)
        mounts = [mount["mountPath"] for mount in pod(objects, component)["containers"][0]["volumeMounts"]]
        assert ("/adapters" in mounts) == bool(volume)
    with pytest.raises(ToolError, match=r"need lora\.modules"):
        render(lora={"maxLoras": 2})
    with pytest.raises(ToolError, match=r"needs lora\.volume"):
        render(lora={"modules": {"sql": "./sql"}})


def test_a_gpu_deployment_gets_its_images_and_sizes_from_its_flags():
    def containers(**values):
        objects = render("llama-70b", **values)
        return [pod(objects, name)["containers"][0] for name in ("router", "decode")]

    router, decode = containers(image={"repository": "team/baton"})
    assert (router["image"], decode["image"]) == ("team/baton:0.1.0", "team/baton:0.1.0-cuda")
    limits = {"memory": "36Gi", "nvidia.com/gpu": 4}
    assert decode["resources"] == {"requests": {"cpu": 9, "memory": "36Gi"}, "limits": limits}
    assert pod(render("llama-70b"), "decode")["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert [each["image"] for each in containers(image={"tag": "mine"})] == ["baton:mine"] * 2
    assert [each["image"] for each in containers(image={"tag": "a"}, cudaImage={"tag": "b"})] == ["baton:a", "baton:b"]
    assert containers(flags={"swap-space": 16})[1]["resources"]["limits"]["memory"] == "52Gi"
    smaller = containers(decode={"resources": {"limits": {"cpu": "2500m", "memory": "20Gi"}}})[1]["resources"]
    assert smaller["requests"] == {"cpu": "2500m", "memory": "20Gi"}
    assert (
        containers(decode={"resources": {"requests": {"memory": "1Ti"}}})[1]["resources"]["limits"]["memory"] == "1Ti"
    )
    with pytest.raises(ToolError, match=r"70B-Instruct on CPUs with 2Gi .* about 140 GB"):
        render(model={"name": "meta-llama/Llama-3.3-70B-Instruct"})


def test_the_users_containers_labels_objects_and_account_reach_every_pod():
    own = {"initContainers": [{"name": "first", "image": "a"}], "sidecars": [{"name": "beside", "image": "b"}]}
    extra = [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "{{ .Release.Name }}-notes"}}]
    values = {"commonLabels": {"team": "ml"}, "serviceAccount": {"existingName": "ours"}, "extraObjects": extra}
    objects = render(router=own, decode=own | {"flags": TWO_HOSTS}, **values, **{"planner": {"enabled": True}})
    assert ("ConfigMap", "demo-notes") in objects
    assert [key for key, each in objects.items() if each["metadata"]["labels"].get("team") != "ml"] == []
    assert [name for kind, name in objects if kind == "ServiceAccount"] == ["demo-baton-planner"]
    assert objects["RoleBinding", "demo-baton-leader"]["subjects"][0]["name"] == "ours"
    leader = objects["StatefulSet", "demo-baton-decode"]["spec"]["template"]
    follower = json.loads(leader["metadata"]["annotations"]["baton/followers"])["spec"]["template"]
    for template in (deployment(objects, "router")["template"], leader, follower):
        spec = template["spec"]
        assert (spec["initContainers"][-1]["name"], spec["containers"][1]["name"]) == ("first", "beside")
        assert (spec["serviceAccountName"], template["metadata"]["labels"]["team"]) == ("ours", "ml")
    assert "team" not in deployment(objects, "router")["selector"]["matchLabels"]
    for wrong, message in [
        ({"commonLabels": {"app.kubernetes.io/name": "x"}}, "sets the label"),
        ({"commonLabels": {"team": "a b"}}, "does not match pattern"),
        ({"decode": {"sidecars": [{"name": "decode", "image": "a"}]}}, "has that name already"),
        ({"extraObjects": ["kind: ["]}, "not one object"),
    ]:
        with pytest.raises(ToolError, match=message):
            render(**wrong)


def test_keda_scales_a_pool_in_place_of_the_plain_autoscaler(tmp_path):
    autoscaling = {"autoscaling": {"enabled": True, "keda": {"enabled": True, "prometheusUrl": "http://prometheus"}}}
    objects = render(router=autoscaling, decode=autoscaling)
    assert not any(kind == "HorizontalPodAutoscaler" for kind, _ in objects)
    cluster = 'baton_cluster="apps.demo-baton"'
    series = {
        f'vllm:num_requests_{state}{{{cluster}, pod="{pod}"}}': 1 for state in ("running", "waiting") for pod in "ab"
    }
    for node, router, state in itertools.product(("decode-1", "prefill-1"), "ab", ("running", "waiting")):
        series[f'baton_node_{state}{{{cluster}, baton_node="demo-baton-{node}", pod="{router}"}}'] = 3
    queries = [
        {
            "expr": objects["ScaledObject", f"demo-baton-{name}"]["spec"]["triggers"][0]["metadata"]["query"],
            "exp_samples": [{"value": value}],
        }
        for name, value in (("router", 4), ("decode", 6))
    ]
    inputs = [{"series": name, "values": str(value)} for name, value in series.items()]
    (tmp_path / "test.yaml").write_text(json.dumps({"tests": [{"input_series": inputs, "promql_expr_test": queries}]}))
    assert "SUCCESS" in run("sh", "-c", 'promtool test rules "$0" 2>&1', tmp_path / "test.yaml")
    with pytest.raises(ToolError, match="needs a prometheusUrl"):
        render(decode={"autoscaling": {"enabled": True, "keda": {"enabled": True}}})


def test_the_ingress_does_not_expose_the_console():
    rules = render(**EVERYTHING)["Ingress", "demo-baton"]["spec"]["rules"][0]["http"]["paths"]
    assert [path for path in [*STATIC_FILES, STATE_PATH] for rule in rules if path.startswith(rule["path"])] == []


def test_the_workflows_pass_their_linter():
    assert run("actionlint", *(ROOT / ".github/workflows").glob("*.yml")) == ""
