"""Builds the chart's values.schema.json. The schemas of the `flags` values come from Baton's settings classes."""

import dataclasses
import json
import types
import typing
from pathlib import Path
from typing import Any

from common_engine.config import NodeSettings
from common_engine.config.fields import SettingField, Settings, choices_of
from common_engine.config.model import VERSION_PATTERN
from router.autoscaler.config import PlannerSettings
from router.config import PlacementMode, RouterSettings

Schema = dict[str, Any]

# The chart derives these settings from other values, so `flags` may not set them.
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
_MANAGED |= {"api_keys_file", "state_store", "state_store_password_file"}
_MANAGED |= {"discover_models", "models_file", "model_name", "model_version"}
_MANAGED |= {"metrics_port", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_ciphers"}
_MANAGED |= {"node_rank", "master_addr", "master_port"}
_MANAGED |= {"url", "namespace", "dry_run", "prefill_deployment", "decode_deployment"}
_MANAGED |= {"min_prefill", "max_prefill", "min_decode", "max_decode"}
_MANAGED |= {"slo_ttft_ms", "slo_ttft_ms_per_1k_tokens", "slo_tpot_ms", "lora_modules", "max_loras"}
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", types.NoneType: "null"}

STRING = {"type": "string"}
BOOLEAN = {"type": "boolean"}
ANY_OBJECT = {"type": ["object", "null"]}
OBJECTS = {"type": "array", "items": {"type": "object"}}
STRINGS = {"type": "array", "items": STRING}
NAMED_OBJECTS = {"type": "array", "items": {"type": "object", "required": ["name"]}}
CONTAINERS = {"type": "array", "items": {"type": "object", "required": ["name", "image"]}}
LABEL_VALUE = STRING | {"pattern": "^([A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?)?$"}
STRING_MAP = {"type": ["object", "null"], "additionalProperties": {"type": ["string", "null"]}}
DURATION = STRING | {"pattern": "^([0-9]{1,5}(h|m|s|ms)){1,4}$"}
QUANTITY = {"type": ["string", "number"]}


def strict_object(**properties: Schema) -> Schema:
    """Describes an object that may have only these properties, so that a misspelt key is an error."""
    return {"type": "object", "additionalProperties": False, "properties": properties}


def integer(minimum: int, **more: Any) -> Schema:
    return {"type": "integer", "minimum": minimum, **more}


def flags(*settings_classes: type[Settings], exclude: str = "") -> Schema:
    properties = {}
    for settings_class in settings_classes:
        for field in dataclasses.fields(settings_class):
            if field.name not in _MANAGED and field.name != exclude:
                properties[field.name.replace("_", "-")] = _flag(field)
    return strict_object(**properties)


def _flag(field: SettingField) -> Schema:
    schema: Schema = {key: field.metadata[key] for key in ("minimum", "maximum") if field.metadata[key] is not None}
    if choices := choices_of(field):
        return {"enum": [*choices, None]}
    python_types = typing.get_args(field.type) or [field.type]
    json_types = {_JSON_TYPES.get(python_type, "array") for python_type in python_types}
    if "number" in json_types and "string" not in json_types:
        # Helm's --set passes a fraction as a string.
        schema["pattern"] = r"^[0-9]*\.[0-9]+$"
        json_types.add("string")
    if "array" in json_types:
        # A list of one may be written as that one string.
        json_types.add("string")
    return schema | {"type": sorted(json_types | {"null"})}


SECRET = strict_object(value=STRING, existingSecret=STRING, key=STRING | {"pattern": "^[-._a-zA-Z0-9]+$"})
IMAGE = strict_object(
    repository=STRING | {"minLength": 1},
    tag={"type": ["string", "integer"]},
    digest=STRING | {"pattern": "^(sha256:[0-9a-f]{64})?$"},
    pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
)
STORAGE = {"volume": ANY_OBJECT, "claim": strict_object(size=QUANTITY, storageClassName=STRING, accessModes=STRINGS)}
MILLISECONDS = {"type": ["number", "null"], "exclusiveMinimum": 0}
POD = {
    "resources": strict_object(requests=ANY_OBJECT, limits=ANY_OBJECT) | ANY_OBJECT,
    **dict.fromkeys(("nodeSelector", "podAnnotations", "podLabels"), STRING_MAP),
    **dict.fromkeys(("affinity", "podSecurityContext", "securityContext"), ANY_OBJECT),
    **dict.fromkeys(("tolerations", "topologySpreadConstraints", "envFrom"), OBJECTS),
    **dict.fromkeys(("env", "volumes", "volumeMounts"), NAMED_OBJECTS),
    **dict.fromkeys(("priorityClassName", "runtimeClassName"), STRING),
}
SERVING_COMPONENT = POD | {
    "replicas": integer(0, type=["integer", "null"]),
    **dict.fromkeys(("initContainers", "sidecars"), CONTAINERS),
    "startupSeconds": integer(2),
    "terminationGracePeriodSeconds": integer(2),
    "strategy": ANY_OBJECT,
    "disruptionBudget": strict_object(enabled=BOOLEAN, maxUnavailable={"type": ["integer", "string"]}),
    "autoscaling": strict_object(
        enabled=BOOLEAN,
        minReplicas=integer(1),
        maxReplicas=integer(1),
        targetCPUUtilizationPercentage=integer(1),
        metrics=OBJECTS,
        behavior=ANY_OBJECT,
        keda=strict_object(enabled=BOOLEAN, prometheusUrl=STRING, sequencesPerReplica=integer(1), triggers=OBJECTS),
    ),
}
POOL_VALUES = SERVING_COMPONENT | {
    "sharedMemory": {"type": [*QUANTITY["type"], "null"], "pattern": "^[0-9.]+([kMGT]|[KMGT]i)?$"},
    "gpuResource": STRING | {"pattern": "^[^/]+/.+$"},
    "flags": {"$ref": "#/definitions/nodeFlags"},
}
POOL = {"$ref": "#/definitions/pool"}
FOLDER = strict_object(volume=ANY_OBJECT, path=STRING)
SLO = strict_object(ttftMs=MILLISECONDS, ttftMsPer1kTokens=MILLISECONDS, tpotMs=MILLISECONDS)
DEFINITIONS = {
    "pool": strict_object(**POOL_VALUES),
    "encode": strict_object(**POOL_VALUES, enabled=BOOLEAN),
    "nodeFlags": flags(NodeSettings, exclude="cluster_name"),
    "lora": strict_object(
        modules=ANY_OBJECT
        | {"additionalProperties": STRING | {"minLength": 1}, "propertyNames": {"pattern": "^[^=]+$"}},
        volume=ANY_OBJECT,
        maxLoras=integer(1, type=["integer", "null"]),
    ),
    "planner": strict_object(
        **POD,
        enabled=BOOLEAN,
        dryRun=BOOLEAN,
        prefill=strict_object(min=integer(0), max=integer(0)),
        decode=strict_object(min=integer(1), max=integer(1)),
        flags=flags(PlannerSettings),
    ),
}
# The top level, an entry of `models` and one of its versions all have these.
PER_MODEL = {name: {"$ref": f"#/definitions/{name}"} for name in ("lora", "encode", "planner")}
PER_MODEL |= {"prefill": POOL, "decode": POOL}
VERSION = PER_MODEL | {"source": STRING, "revision": STRING, "folder": FOLDER, "flags": POOL_VALUES["flags"]}
MODEL = strict_object(
    **VERSION,
    slo=SLO,
    placement={"enum": list(typing.get_args(PlacementMode))},
    versions=ANY_OBJECT
    | {
        "additionalProperties": strict_object(**VERSION, share={"type": "number", "minimum": 0})
        | {"required": ["share"]},
        "propertyNames": {"pattern": f"^{VERSION_PATTERN}$"},
    },
)
VALUES = strict_object(
    # A parent chart sets these two when Baton is its subchart.
    **{"global": ANY_OBJECT, "enabled": BOOLEAN},
    nameOverride=STRING,
    fullnameOverride=STRING,
    image=IMAGE,
    cudaImage=strict_object(repository=STRING, tag=IMAGE["properties"]["tag"], digest=IMAGE["properties"]["digest"]),
    commonLabels=ANY_OBJECT | {"additionalProperties": LABEL_VALUE},
    extraObjects={"type": "array", "items": {"type": ["object", "string"]}},
    imagePullSecrets=NAMED_OBJECTS,
    model=strict_object(
        name=STRING,
        revision=STRING,
        token=SECRET,
        cache=strict_object(**STORAGE),
        folder=FOLDER,
    ),
    models=ANY_OBJECT | {"additionalProperties": MODEL | ANY_OBJECT, "propertyNames": {"minLength": 1}},
    **PER_MODEL,
    kvStore=strict_object(size=STRING, **STORAGE),
    slo=SLO,
    apiKeys=SECRET,
    apiKeysFile=SECRET,
    state=strict_object(**STORAGE, redisUrl=STRING | {"pattern": "^(rediss?://.+)?$"}, password=SECRET),
    allowUnauthenticated=BOOLEAN,
    clusterToken=strict_object(**SECRET["properties"] | {"value": STRING | {"pattern": "^[!-~]*$"}}),
    flags=flags(RouterSettings, NodeSettings),
    router=strict_object(**SERVING_COMPONENT, flags=flags(RouterSettings, exclude="cluster_name")),
    redis=strict_object(
        **POD,
        externalUrl=STRING | {"pattern": "^(rediss?://.+)?$"},
        password=SECRET,
        image=IMAGE,
        maxMemory=STRING | {"pattern": "^[0-9]+[kmgKMG][bB]?$"},
    ),
    service=strict_object(
        type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]}, port=integer(1, maximum=65535), annotations=STRING_MAP
    ),
    ingress=strict_object(enabled=BOOLEAN, className=STRING, host=STRING, tlsSecretName=STRING, annotations=STRING_MAP),
    httpRoute=strict_object(
        enabled=BOOLEAN,
        parentRefs=NAMED_OBJECTS,
        hostnames=STRINGS,
        annotations=STRING_MAP,
        timeouts=strict_object(request=DURATION, backendRequest=DURATION) | ANY_OBJECT,
    ),
    networkPolicy=strict_object(enabled=BOOLEAN, routerFrom=OBJECTS, nodeMetricsFrom=OBJECTS),
    serviceAccount=strict_object(existingName=STRING, annotations=STRING_MAP),
    monitoring=strict_object(
        scrapeAnnotations=BOOLEAN,
        dashboards=strict_object(enabled=BOOLEAN, labels=STRING_MAP, annotations=STRING_MAP),
        serviceMonitor=strict_object(enabled=BOOLEAN, interval=STRING, labels=STRING_MAP),
        prometheusRule=strict_object(enabled=BOOLEAN, labels=STRING_MAP),
    ),
)


def files() -> dict[Path, str]:
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", **VALUES, "definitions": DEFINITIONS}
    return {Path("helm/baton/values.schema.json"): json.dumps(schema, indent=1) + "\n"}
