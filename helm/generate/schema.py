"""The chart's values.schema.json. The flags in it come from Baton's own settings."""

import dataclasses
import json
import types
import typing
from pathlib import Path
from typing import Any

from common_engine.config import NodeSettings
from common_engine.config.fields import Settings, choices_of
from router.autoscaler.config import PlannerSettings
from router.config import RouterSettings

Schema = dict[str, Any]

# The chart sets these, from other values.
_MANAGED = {
    "model",
    "revision",
    "directory",
    "directory_password_file",
    "cluster_token",
    "cluster_token_file",
    "api_key",
}
_MANAGED |= {"host", "port", "kv_port", "advertise_host", "node_id", "store", "store_size"}
_MANAGED |= {"url", "namespace", "dry_run", "prefill_deployment", "decode_deployment"}
_MANAGED |= {"min_prefill", "max_prefill", "min_decode", "max_decode"}
_MANAGED |= {"slo_ttft_ms", "slo_ttft_ms_per_1k_tokens", "slo_tpot_ms", "lora_modules", "max_loras"}
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", types.NoneType: "null"}

TEXT = {"type": "string"}
SWITCH = {"type": "boolean"}
ANY_OBJECT = {"type": ["object", "null"]}
OBJECTS = {"type": "array", "items": {"type": "object"}}
TEXTS = {"type": "array", "items": TEXT}
NAMED = {"type": "array", "items": {"type": "object", "required": ["name"]}}
TEXT_BY_NAME = {"type": ["object", "null"], "additionalProperties": {"type": ["string", "null"]}}
DURATION = TEXT | {"pattern": "^([0-9]{1,5}(h|m|s|ms)){1,4}$"}
QUANTITY = {"type": ["string", "number"]}


def closed(**properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def count(least: int, **more: Any) -> Schema:
    return {"type": "integer", "minimum": least, **more}


def flags(*kinds: type[Settings], besides: str = "") -> Schema:
    fields = (field for kind in kinds for field in dataclasses.fields(kind) if field.name not in {*_MANAGED, besides})
    return closed(**{field.name.replace("_", "-"): _flag(field) for field in fields})


def _flag(field: dataclasses.Field[Any]) -> Schema:
    schema: Schema = {key: field.metadata[key] for key in ("minimum", "maximum") if field.metadata[key] is not None}
    if choices := choices_of(field):
        return {"enum": [*choices, None]}
    kinds = {_JSON_TYPES.get(kind, "array") for kind in typing.get_args(field.type) or [field.type]}
    if "number" in kinds and "string" not in kinds:  # helm's --set takes a fraction for text
        schema = schema | {"pattern": r"^[0-9]*\.[0-9]+$"}
        kinds = kinds | {"string"}
    return schema | {"type": sorted(kinds | {"null"} | ({"string"} if "array" in kinds else set()))}


SECRET = closed(value=TEXT, existingSecret=TEXT, key=TEXT | {"pattern": "^[-._a-zA-Z0-9]+$"})
IMAGE = closed(
    repository=TEXT | {"minLength": 1},
    tag={"type": ["string", "integer"]},
    digest=TEXT | {"pattern": "^(sha256:[0-9a-f]{64})?$"},
    pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
)
STORAGE = {"volume": ANY_OBJECT, "claim": closed(size=QUANTITY, storageClassName=TEXT, accessModes=TEXTS)}
MILLISECONDS = {"type": ["number", "null"], "exclusiveMinimum": 0}
POD = {
    "resources": closed(requests=ANY_OBJECT, limits=ANY_OBJECT) | ANY_OBJECT,
    **dict.fromkeys(("nodeSelector", "podAnnotations", "podLabels"), TEXT_BY_NAME),
    **dict.fromkeys(("affinity", "podSecurityContext", "securityContext"), ANY_OBJECT),
    **dict.fromkeys(("tolerations", "topologySpreadConstraints", "envFrom"), OBJECTS),
    **dict.fromkeys(("env", "volumes", "volumeMounts"), NAMED),
    **dict.fromkeys(("priorityClassName", "runtimeClassName"), TEXT),
}
SERVING = POD | {
    "replicas": count(0, type=["integer", "null"]),
    "startupSeconds": count(2),
    "terminationGracePeriodSeconds": count(2),
    "strategy": ANY_OBJECT,
    "disruptionBudget": closed(enabled=SWITCH, maxUnavailable={"type": ["integer", "string"]}),
    "autoscaling": closed(
        enabled=SWITCH,
        minReplicas=count(1),
        maxReplicas=count(1),
        targetCPUUtilizationPercentage=count(1),
        metrics=OBJECTS,
        behavior=ANY_OBJECT,
    ),
}
POOL = {"$ref": "#/definitions/pool"}
VALUES = closed(
    # These two are for a parent chart.
    **{"global": ANY_OBJECT, "enabled": SWITCH},
    nameOverride=TEXT,
    fullnameOverride=TEXT,
    image=IMAGE,
    imagePullSecrets=NAMED,
    model=closed(
        name=TEXT | {"minLength": 1},
        revision=TEXT,
        token=SECRET,
        cache=closed(**STORAGE),
        folder=closed(volume=ANY_OBJECT, path=TEXT),
    ),
    lora=closed(
        modules=ANY_OBJECT | {"additionalProperties": TEXT | {"minLength": 1}, "propertyNames": {"pattern": "^[^=]+$"}},
        volume=ANY_OBJECT,
        maxLoras=count(1, type=["integer", "null"]),
    ),
    kvStore=closed(size=TEXT, **STORAGE),
    slo=closed(ttftMs=MILLISECONDS, ttftMsPer1kTokens=MILLISECONDS, tpotMs=MILLISECONDS),
    apiKeys=SECRET,
    allowUnauthenticated=SWITCH,
    clusterToken=closed(**SECRET["properties"] | {"value": TEXT | {"pattern": "^[!-~]*$"}}),
    flags=flags(RouterSettings, NodeSettings),
    router=closed(**SERVING, flags=flags(RouterSettings, besides="cluster_name")),
    prefill=POOL,
    decode=POOL,
    planner=closed(
        **POD,
        enabled=SWITCH,
        dryRun=SWITCH,
        prefill=closed(min=count(0), max=count(0)),
        decode=closed(min=count(1), max=count(1)),
        flags=flags(PlannerSettings),
    ),
    redis=closed(
        **POD,
        externalUrl=TEXT | {"pattern": "^(rediss?://.+)?$"},
        password=SECRET,
        image=IMAGE,
        maxMemory=TEXT | {"pattern": "^[0-9]+[kmgKMG][bB]?$"},
    ),
    service=closed(
        type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]}, port=count(1, maximum=65535), annotations=TEXT_BY_NAME
    ),
    ingress=closed(enabled=SWITCH, className=TEXT, host=TEXT, tlsSecretName=TEXT, annotations=TEXT_BY_NAME),
    httpRoute=closed(
        enabled=SWITCH,
        parentRefs=NAMED,
        hostnames=TEXTS,
        annotations=TEXT_BY_NAME,
        timeouts=closed(request=DURATION, backendRequest=DURATION) | ANY_OBJECT,
    ),
    networkPolicy=closed(enabled=SWITCH, routerFrom=OBJECTS),
    serviceAccount=closed(annotations=TEXT_BY_NAME),
    monitoring=closed(
        scrapeAnnotations=SWITCH,
        dashboards=closed(enabled=SWITCH, labels=TEXT_BY_NAME, annotations=TEXT_BY_NAME),
        serviceMonitor=closed(enabled=SWITCH, interval=TEXT, labels=TEXT_BY_NAME),
        prometheusRule=closed(enabled=SWITCH, labels=TEXT_BY_NAME),
    ),
)


def files() -> dict[Path, str]:
    pool = closed(
        **SERVING,
        sharedMemory={"type": [*QUANTITY["type"], "null"], "pattern": "^[0-9.]+([kMGT]|[KMGT]i)?$"},
        gpuResource=TEXT | {"pattern": "^[^/]+/.+$"},
        flags=flags(NodeSettings, besides="cluster_name"),
    )
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", **VALUES, "definitions": {"pool": pool}}
    return {Path("helm/baton/values.schema.json"): json.dumps(schema, indent=1) + "\n"}
