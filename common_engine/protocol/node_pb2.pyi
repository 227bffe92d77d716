from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    VERDICT_UNSPECIFIED: _ClassVar[Verdict]
    VERDICT_UNDECIDED: _ClassVar[Verdict]
    VERDICT_EXCLUDED: _ClassVar[Verdict]
    VERDICT_ACCEPTED: _ClassVar[Verdict]
    VERDICT_NEEDED: _ClassVar[Verdict]

class Task(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TASK_UNSPECIFIED: _ClassVar[Task]
    TASK_GENERATE: _ClassVar[Task]
    TASK_PREFILL: _ClassVar[Task]
    TASK_ENCODE: _ClassVar[Task]
    TASK_EMBED: _ClassVar[Task]
    TASK_CLASSIFY: _ClassVar[Task]
VERDICT_UNSPECIFIED: Verdict
VERDICT_UNDECIDED: Verdict
VERDICT_EXCLUDED: Verdict
VERDICT_ACCEPTED: Verdict
VERDICT_NEEDED: Verdict
TASK_UNSPECIFIED: Task
TASK_GENERATE: Task
TASK_PREFILL: Task
TASK_ENCODE: Task
TASK_EMBED: Task
TASK_CLASSIFY: Task

class StatusRequest(_message.Message):
    __slots__ = ("cache_events_seen", "verdict", "encoder_cache_events_seen")
    CACHE_EVENTS_SEEN_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    ENCODER_CACHE_EVENTS_SEEN_FIELD_NUMBER: _ClassVar[int]
    cache_events_seen: int
    verdict: Verdict
    encoder_cache_events_seen: int
    def __init__(self, cache_events_seen: _Optional[int] = ..., verdict: _Optional[_Union[Verdict, str]] = ..., encoder_cache_events_seen: _Optional[int] = ...) -> None: ...

class ModelCardRequest(_message.Message):
    __slots__ = ("with_files",)
    WITH_FILES_FIELD_NUMBER: _ClassVar[int]
    with_files: bool
    def __init__(self, with_files: bool = ...) -> None: ...

class ModelCard(_message.Message):
    __slots__ = ("settings", "identity", "files", "weights_digest", "started_at")
    class IdentityEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    settings: str
    identity: _containers.ScalarMap[str, str]
    files: _containers.ScalarMap[str, bytes]
    weights_digest: str
    started_at: float
    def __init__(self, settings: _Optional[str] = ..., identity: _Optional[_Mapping[str, str]] = ..., files: _Optional[_Mapping[str, bytes]] = ..., weights_digest: _Optional[str] = ..., started_at: _Optional[float] = ...) -> None: ...

class AdapterEntry(_message.Message):
    __slots__ = ("name", "source", "digest", "is_unloaded", "changed_at")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    IS_UNLOADED_FIELD_NUMBER: _ClassVar[int]
    CHANGED_AT_FIELD_NUMBER: _ClassVar[int]
    name: str
    source: str
    digest: str
    is_unloaded: bool
    changed_at: float
    def __init__(self, name: _Optional[str] = ..., source: _Optional[str] = ..., digest: _Optional[str] = ..., is_unloaded: bool = ..., changed_at: _Optional[float] = ...) -> None: ...

class AdapterTable(_message.Message):
    __slots__ = ("entries", "servable", "errors")
    class ErrorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    SERVABLE_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[AdapterEntry]
    servable: _containers.RepeatedScalarFieldContainer[str]
    errors: _containers.ScalarMap[str, str]
    def __init__(self, entries: _Optional[_Iterable[_Union[AdapterEntry, _Mapping]]] = ..., servable: _Optional[_Iterable[str]] = ..., errors: _Optional[_Mapping[str, str]] = ...) -> None: ...

class NodeStatus(_message.Message):
    __slots__ = ("start_id", "state", "pid", "workers", "model", "kernels", "fingerprint", "tokenizer_digest", "limits", "block_size", "load", "connector", "transport", "cache", "step_time", "capacity", "backlog", "steps", "store_blocks", "caching_is_off", "tensor_parallel_size", "pipeline_parallel_size", "expert_parallel", "adapters", "commit", "config_digest", "weights_origin", "started_at", "in_use", "serves_while_draining", "window_groups", "kv_cache_grouping", "encoder", "data_parallel", "num_hosts", "is_shard_invariant", "experts", "lacks_live_traffic", "metrics_port")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    START_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    CONNECTOR_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    STEP_TIME_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STORE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CACHING_IS_OFF_FIELD_NUMBER: _ClassVar[int]
    TENSOR_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    EXPERT_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    CONFIG_DIGEST_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ORIGIN_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    IN_USE_FIELD_NUMBER: _ClassVar[int]
    SERVES_WHILE_DRAINING_FIELD_NUMBER: _ClassVar[int]
    WINDOW_GROUPS_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_GROUPING_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    DATA_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    NUM_HOSTS_FIELD_NUMBER: _ClassVar[int]
    IS_SHARD_INVARIANT_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    LACKS_LIVE_TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    METRICS_PORT_FIELD_NUMBER: _ClassVar[int]
    start_id: str
    state: str
    pid: int
    workers: _containers.RepeatedScalarFieldContainer[int]
    model: str
    kernels: str
    fingerprint: _containers.ScalarMap[str, str]
    tokenizer_digest: str
    limits: Limits
    block_size: int
    load: Load
    connector: str
    transport: str
    cache: CacheUpdate
    step_time: StepTime
    capacity: Capacity
    backlog: Backlog
    steps: Steps
    store_blocks: int
    caching_is_off: bool
    tensor_parallel_size: int
    pipeline_parallel_size: int
    expert_parallel: bool
    adapters: Adapters
    commit: str
    config_digest: str
    weights_origin: str
    started_at: float
    in_use: bool
    serves_while_draining: bool
    window_groups: _containers.RepeatedCompositeFieldContainer[WindowGroup]
    kv_cache_grouping: str
    encoder: Encoder
    data_parallel: DataParallel
    num_hosts: int
    is_shard_invariant: bool
    experts: Experts
    lacks_live_traffic: bool
    metrics_port: int
    def __init__(self, start_id: _Optional[str] = ..., state: _Optional[str] = ..., pid: _Optional[int] = ..., workers: _Optional[_Iterable[int]] = ..., model: _Optional[str] = ..., kernels: _Optional[str] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., tokenizer_digest: _Optional[str] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., block_size: _Optional[int] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., connector: _Optional[str] = ..., transport: _Optional[str] = ..., cache: _Optional[_Union[CacheUpdate, _Mapping]] = ..., step_time: _Optional[_Union[StepTime, _Mapping]] = ..., capacity: _Optional[_Union[Capacity, _Mapping]] = ..., backlog: _Optional[_Union[Backlog, _Mapping]] = ..., steps: _Optional[_Union[Steps, _Mapping]] = ..., store_blocks: _Optional[int] = ..., caching_is_off: bool = ..., tensor_parallel_size: _Optional[int] = ..., pipeline_parallel_size: _Optional[int] = ..., expert_parallel: bool = ..., adapters: _Optional[_Union[Adapters, _Mapping]] = ..., commit: _Optional[str] = ..., config_digest: _Optional[str] = ..., weights_origin: _Optional[str] = ..., started_at: _Optional[float] = ..., in_use: bool = ..., serves_while_draining: bool = ..., window_groups: _Optional[_Iterable[_Union[WindowGroup, _Mapping]]] = ..., kv_cache_grouping: _Optional[str] = ..., encoder: _Optional[_Union[Encoder, _Mapping]] = ..., data_parallel: _Optional[_Union[DataParallel, _Mapping]] = ..., num_hosts: _Optional[int] = ..., is_shard_invariant: bool = ..., experts: _Optional[_Union[Experts, _Mapping]] = ..., lacks_live_traffic: bool = ..., metrics_port: _Optional[int] = ...) -> None: ...

class DataParallel(_message.Message):
    __slots__ = ("group", "size", "rank")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    group: str
    size: int
    rank: int
    def __init__(self, group: _Optional[str] = ..., size: _Optional[int] = ..., rank: _Optional[int] = ...) -> None: ...

class Experts(_message.Message):
    __slots__ = ("imbalance", "moved")
    IMBALANCE_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    imbalance: float
    moved: int
    def __init__(self, imbalance: _Optional[float] = ..., moved: _Optional[int] = ...) -> None: ...

class Encoder(_message.Message):
    __slots__ = ("identity", "cache", "seconds_per_token", "queued_tokens")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    identity: str
    cache: CacheUpdate
    seconds_per_token: float
    queued_tokens: int
    def __init__(self, identity: _Optional[str] = ..., cache: _Optional[_Union[CacheUpdate, _Mapping]] = ..., seconds_per_token: _Optional[float] = ..., queued_tokens: _Optional[int] = ...) -> None: ...

class WindowGroup(_message.Message):
    __slots__ = ("index", "sliding_window", "is_chunked")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    SLIDING_WINDOW_FIELD_NUMBER: _ClassVar[int]
    IS_CHUNKED_FIELD_NUMBER: _ClassVar[int]
    index: int
    sliding_window: int
    is_chunked: bool
    def __init__(self, index: _Optional[int] = ..., sliding_window: _Optional[int] = ..., is_chunked: bool = ...) -> None: ...

class Adapters(_message.Message):
    __slots__ = ("resident", "load_seconds", "all_in_use", "table_digest", "slots")
    RESIDENT_FIELD_NUMBER: _ClassVar[int]
    LOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ALL_IN_USE_FIELD_NUMBER: _ClassVar[int]
    TABLE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    resident: _containers.RepeatedScalarFieldContainer[str]
    load_seconds: float
    all_in_use: bool
    table_digest: str
    slots: int
    def __init__(self, resident: _Optional[_Iterable[str]] = ..., load_seconds: _Optional[float] = ..., all_in_use: bool = ..., table_digest: _Optional[str] = ..., slots: _Optional[int] = ...) -> None: ...

class StepTime(_message.Message):
    __slots__ = ("base", "per_token", "per_token_past_knee", "per_draw", "per_pair", "per_context", "knee", "window_size", "window_share", "window_pair_share", "all_experts", "expert_share", "drafts_per_decode", "accepted_per_decode", "drafting_seconds", "experts_in_base")
    BASE_FIELD_NUMBER: _ClassVar[int]
    PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PER_TOKEN_PAST_KNEE_FIELD_NUMBER: _ClassVar[int]
    PER_DRAW_FIELD_NUMBER: _ClassVar[int]
    PER_PAIR_FIELD_NUMBER: _ClassVar[int]
    PER_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    KNEE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_SIZE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_SHARE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_PAIR_SHARE_FIELD_NUMBER: _ClassVar[int]
    ALL_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_SHARE_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_PER_DECODE_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_PER_DECODE_FIELD_NUMBER: _ClassVar[int]
    DRAFTING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_IN_BASE_FIELD_NUMBER: _ClassVar[int]
    base: float
    per_token: float
    per_token_past_knee: float
    per_draw: float
    per_pair: float
    per_context: float
    knee: float
    window_size: float
    window_share: float
    window_pair_share: float
    all_experts: float
    expert_share: float
    drafts_per_decode: float
    accepted_per_decode: float
    drafting_seconds: float
    experts_in_base: float
    def __init__(self, base: _Optional[float] = ..., per_token: _Optional[float] = ..., per_token_past_knee: _Optional[float] = ..., per_draw: _Optional[float] = ..., per_pair: _Optional[float] = ..., per_context: _Optional[float] = ..., knee: _Optional[float] = ..., window_size: _Optional[float] = ..., window_share: _Optional[float] = ..., window_pair_share: _Optional[float] = ..., all_experts: _Optional[float] = ..., expert_share: _Optional[float] = ..., drafts_per_decode: _Optional[float] = ..., accepted_per_decode: _Optional[float] = ..., drafting_seconds: _Optional[float] = ..., experts_in_base: _Optional[float] = ...) -> None: ...

class Capacity(_message.Message):
    __slots__ = ("block_size", "blocks", "max_num_seqs", "max_num_batched_tokens", "peer_block_seconds", "store_block_seconds", "state_blocks")
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_BATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PEER_BLOCK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STORE_BLOCK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STATE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    block_size: int
    blocks: int
    max_num_seqs: int
    max_num_batched_tokens: int
    peer_block_seconds: float
    store_block_seconds: float
    state_blocks: int
    def __init__(self, block_size: _Optional[int] = ..., blocks: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., max_num_batched_tokens: _Optional[int] = ..., peer_block_seconds: _Optional[float] = ..., store_block_seconds: _Optional[float] = ..., state_blocks: _Optional[int] = ...) -> None: ...

class QueuedPrefill(_message.Message):
    __slots__ = ("priority", "sort_time", "deadline", "seconds", "reservation_id")
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    SORT_TIME_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    RESERVATION_ID_FIELD_NUMBER: _ClassVar[int]
    priority: int
    sort_time: float
    deadline: float
    seconds: float
    reservation_id: int
    def __init__(self, priority: _Optional[int] = ..., sort_time: _Optional[float] = ..., deadline: _Optional[float] = ..., seconds: _Optional[float] = ..., reservation_id: _Optional[int] = ...) -> None: ...

class Backlog(_message.Message):
    __slots__ = ("sequences", "context", "tpot", "queue", "step_age", "total_prefill_seconds", "total_output_tokens")
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    TPOT_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    STEP_AGE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_PREFILL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    sequences: int
    context: int
    tpot: float
    queue: _containers.RepeatedCompositeFieldContainer[QueuedPrefill]
    step_age: float
    total_prefill_seconds: float
    total_output_tokens: int
    def __init__(self, sequences: _Optional[int] = ..., context: _Optional[int] = ..., tpot: _Optional[float] = ..., queue: _Optional[_Iterable[_Union[QueuedPrefill, _Mapping]]] = ..., step_age: _Optional[float] = ..., total_prefill_seconds: _Optional[float] = ..., total_output_tokens: _Optional[int] = ...) -> None: ...

class Steps(_message.Message):
    __slots__ = ("counts", "total_seconds", "total_tokens")
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    total_seconds: float
    total_tokens: int
    def __init__(self, counts: _Optional[_Iterable[int]] = ..., total_seconds: _Optional[float] = ..., total_tokens: _Optional[int] = ...) -> None: ...

class CacheUpdate(_message.Message):
    __slots__ = ("last_event", "is_snapshot", "keys", "tiers")
    LAST_EVENT_FIELD_NUMBER: _ClassVar[int]
    IS_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    last_event: int
    is_snapshot: bool
    keys: _containers.RepeatedScalarFieldContainer[int]
    tiers: bytes
    def __init__(self, last_event: _Optional[int] = ..., is_snapshot: bool = ..., keys: _Optional[_Iterable[int]] = ..., tiers: _Optional[bytes] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("vocab_size", "max_model_len", "kv_cache_tokens", "takes_priorities", "adapters", "tasks", "max_encoder_len", "supports_token_masks")
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TAKES_PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    MAX_ENCODER_LEN_FIELD_NUMBER: _ClassVar[int]
    SUPPORTS_TOKEN_MASKS_FIELD_NUMBER: _ClassVar[int]
    vocab_size: int
    max_model_len: int
    kv_cache_tokens: int
    takes_priorities: bool
    adapters: _containers.ScalarMap[str, str]
    tasks: _containers.RepeatedScalarFieldContainer[Task]
    max_encoder_len: int
    supports_token_masks: bool
    def __init__(self, vocab_size: _Optional[int] = ..., max_model_len: _Optional[int] = ..., kv_cache_tokens: _Optional[int] = ..., takes_priorities: bool = ..., adapters: _Optional[_Mapping[str, str]] = ..., tasks: _Optional[_Iterable[_Union[Task, str]]] = ..., max_encoder_len: _Optional[int] = ..., supports_token_masks: bool = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("running", "waiting", "blocks_total", "blocks_held", "blocks_cached", "prompt_tokens_computed", "preemptions", "kv_bytes_received", "kv_bytes_sent", "kv_fetch_failures", "blocks_quarantined", "blocks_swapped", "blocks_from_swap", "blocks_from_peer", "blocks_from_store", "blocks_from_prefill", "blocks_from_pool", "draft_tokens", "draft_tokens_accepted", "adapter_loads", "media_encoded", "media_from_cache", "media_from_peer", "media_fetch_failures")
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_TOTAL_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_HELD_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_CACHED_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_COMPUTED_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    KV_FETCH_FAILURES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_QUARANTINED_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_SWAPPED_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FROM_SWAP_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FROM_PEER_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FROM_STORE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FROM_PREFILL_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FROM_POOL_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_LOADS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_ENCODED_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FROM_CACHE_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FROM_PEER_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FETCH_FAILURES_FIELD_NUMBER: _ClassVar[int]
    running: int
    waiting: int
    blocks_total: int
    blocks_held: int
    blocks_cached: int
    prompt_tokens_computed: int
    preemptions: int
    kv_bytes_received: int
    kv_bytes_sent: int
    kv_fetch_failures: int
    blocks_quarantined: int
    blocks_swapped: int
    blocks_from_swap: int
    blocks_from_peer: int
    blocks_from_store: int
    blocks_from_prefill: int
    blocks_from_pool: int
    draft_tokens: int
    draft_tokens_accepted: int
    adapter_loads: int
    media_encoded: int
    media_from_cache: int
    media_from_peer: int
    media_fetch_failures: int
    def __init__(self, running: _Optional[int] = ..., waiting: _Optional[int] = ..., blocks_total: _Optional[int] = ..., blocks_held: _Optional[int] = ..., blocks_cached: _Optional[int] = ..., prompt_tokens_computed: _Optional[int] = ..., preemptions: _Optional[int] = ..., kv_bytes_received: _Optional[int] = ..., kv_bytes_sent: _Optional[int] = ..., kv_fetch_failures: _Optional[int] = ..., blocks_quarantined: _Optional[int] = ..., blocks_swapped: _Optional[int] = ..., blocks_from_swap: _Optional[int] = ..., blocks_from_peer: _Optional[int] = ..., blocks_from_store: _Optional[int] = ..., blocks_from_prefill: _Optional[int] = ..., blocks_from_pool: _Optional[int] = ..., draft_tokens: _Optional[int] = ..., draft_tokens_accepted: _Optional[int] = ..., adapter_loads: _Optional[int] = ..., media_encoded: _Optional[int] = ..., media_from_cache: _Optional[int] = ..., media_from_peer: _Optional[int] = ..., media_fetch_failures: _Optional[int] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("prompt", "params", "priority", "cache_salt", "grammar", "resumed", "output_tokens", "hints", "adapter", "task", "media", "encoder_prompt", "pooling")
    class OutputTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: TokenIds
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[TokenIds, _Mapping]] = ...) -> None: ...
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HINTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    ENCODER_PROMPT_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    prompt: _containers.RepeatedScalarFieldContainer[int]
    params: Params
    priority: int
    cache_salt: str
    grammar: str
    resumed: bool
    output_tokens: _containers.MessageMap[int, TokenIds]
    hints: SchedulingHints
    adapter: str
    task: Task
    media: _containers.RepeatedCompositeFieldContainer[MediaItem]
    encoder_prompt: _containers.RepeatedScalarFieldContainer[int]
    pooling: PoolingSpec
    def __init__(self, prompt: _Optional[_Iterable[int]] = ..., params: _Optional[_Union[Params, _Mapping]] = ..., priority: _Optional[int] = ..., cache_salt: _Optional[str] = ..., grammar: _Optional[str] = ..., resumed: bool = ..., output_tokens: _Optional[_Mapping[int, TokenIds]] = ..., hints: _Optional[_Union[SchedulingHints, _Mapping]] = ..., adapter: _Optional[str] = ..., task: _Optional[_Union[Task, str]] = ..., media: _Optional[_Iterable[_Union[MediaItem, _Mapping]]] = ..., encoder_prompt: _Optional[_Iterable[int]] = ..., pooling: _Optional[_Union[PoolingSpec, _Mapping]] = ...) -> None: ...

class MediaItem(_message.Message):
    __slots__ = ("digest", "data", "offset", "length", "num_embeddings", "is_bidirectional", "grid_width")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    NUM_EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    IS_BIDIRECTIONAL_FIELD_NUMBER: _ClassVar[int]
    GRID_WIDTH_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    data: bytes
    offset: int
    length: int
    num_embeddings: int
    is_bidirectional: bool
    grid_width: int
    def __init__(self, digest: _Optional[bytes] = ..., data: _Optional[bytes] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ..., num_embeddings: _Optional[int] = ..., is_bidirectional: bool = ..., grid_width: _Optional[int] = ...) -> None: ...

class PoolingSpec(_message.Message):
    __slots__ = ("start", "end", "is_bidirectional", "second_segment_start")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    IS_BIDIRECTIONAL_FIELD_NUMBER: _ClassVar[int]
    SECOND_SEGMENT_START_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    is_bidirectional: bool
    second_segment_start: int
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., is_bidirectional: bool = ..., second_segment_start: _Optional[int] = ...) -> None: ...

class SchedulingHints(_message.Message):
    __slots__ = ("ttft", "tpot", "sort_delay", "reservation_id", "cached_tokens", "remote_prefill", "traceparent", "tenant", "media_sources", "tenant_weight")
    TTFT_FIELD_NUMBER: _ClassVar[int]
    TPOT_FIELD_NUMBER: _ClassVar[int]
    SORT_DELAY_FIELD_NUMBER: _ClassVar[int]
    RESERVATION_ID_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REMOTE_PREFILL_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    MEDIA_SOURCES_FIELD_NUMBER: _ClassVar[int]
    TENANT_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    ttft: float
    tpot: float
    sort_delay: float
    reservation_id: int
    cached_tokens: int
    remote_prefill: bool
    traceparent: str
    tenant: str
    media_sources: _containers.RepeatedScalarFieldContainer[str]
    tenant_weight: float
    def __init__(self, ttft: _Optional[float] = ..., tpot: _Optional[float] = ..., sort_delay: _Optional[float] = ..., reservation_id: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., remote_prefill: bool = ..., traceparent: _Optional[str] = ..., tenant: _Optional[str] = ..., media_sources: _Optional[_Iterable[str]] = ..., tenant_weight: _Optional[float] = ...) -> None: ...

class TokenIds(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Params(_message.Message):
    __slots__ = ("n", "temperature", "top_k", "top_p", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "logprobs", "prompt_logprobs", "min_tokens", "max_tokens", "stop_token_ids", "allowed_token_ids", "bad_words_token_ids", "reasoning_limit")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    N_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    REASONING_LIMIT_FIELD_NUMBER: _ClassVar[int]
    n: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    logprobs: int
    prompt_logprobs: int
    min_tokens: int
    max_tokens: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    allowed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    bad_words_token_ids: _containers.RepeatedCompositeFieldContainer[TokenIds]
    reasoning_limit: ReasoningLimit
    def __init__(self, n: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., logprobs: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ..., min_tokens: _Optional[int] = ..., max_tokens: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., allowed_token_ids: _Optional[_Iterable[int]] = ..., bad_words_token_ids: _Optional[_Iterable[_Union[TokenIds, _Mapping]]] = ..., reasoning_limit: _Optional[_Union[ReasoningLimit, _Mapping]] = ...) -> None: ...

class ReasoningLimit(_message.Message):
    __slots__ = ("max_tokens", "start_token_ids", "end_token_ids", "tool_call_token_ids", "space_token_ids")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    START_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    END_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SPACE_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    start_token_ids: _containers.RepeatedScalarFieldContainer[int]
    end_token_ids: _containers.RepeatedScalarFieldContainer[int]
    tool_call_token_ids: _containers.RepeatedScalarFieldContainer[int]
    space_token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, max_tokens: _Optional[int] = ..., start_token_ids: _Optional[_Iterable[int]] = ..., end_token_ids: _Optional[_Iterable[int]] = ..., tool_call_token_ids: _Optional[_Iterable[int]] = ..., space_token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("id", "submit", "cancel")
    ID_FIELD_NUMBER: _ClassVar[int]
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    id: int
    submit: Submit
    cancel: Cancel
    def __init__(self, id: _Optional[int] = ..., submit: _Optional[_Union[Submit, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("request", "prefill_address", "peers")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    request: Request
    prefill_address: str
    peers: _containers.RepeatedCompositeFieldContainer[Peer]
    def __init__(self, request: _Optional[_Union[Request, _Mapping]] = ..., prefill_address: _Optional[str] = ..., peers: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("address", "blocks")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    address: str
    blocks: int
    def __init__(self, address: _Optional[str] = ..., blocks: _Optional[int] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("choice",)
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    choice: int
    def __init__(self, choice: _Optional[int] = ...) -> None: ...

class Outputs(_message.Message):
    __slots__ = ("tokens", "failures", "pooled")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedCompositeFieldContainer[Token]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    pooled: _containers.RepeatedCompositeFieldContainer[Pooled]
    def __init__(self, tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., pooled: _Optional[_Iterable[_Union[Pooled, _Mapping]]] = ...) -> None: ...

class Pooled(_message.Message):
    __slots__ = ("id", "values", "cached_tokens", "queue_seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    values: bytes
    cached_tokens: int
    queue_seconds: float
    def __init__(self, id: _Optional[int] = ..., values: _Optional[bytes] = ..., cached_tokens: _Optional[int] = ..., queue_seconds: _Optional[float] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "choice", "token", "logprobs", "finish_reason", "cached_tokens", "prompt_logprobs", "queue_seconds", "transfer_seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    choice: int
    token: int
    logprobs: Logprobs
    finish_reason: str
    cached_tokens: int
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    queue_seconds: float
    transfer_seconds: float
    def __init__(self, id: _Optional[int] = ..., choice: _Optional[int] = ..., token: _Optional[int] = ..., logprobs: _Optional[_Union[Logprobs, _Mapping]] = ..., finish_reason: _Optional[str] = ..., cached_tokens: _Optional[int] = ..., prompt_logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., queue_seconds: _Optional[float] = ..., transfer_seconds: _Optional[float] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("token", "logprob", "rank", "top_tokens", "top_logprobs")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    token: int
    logprob: float
    rank: int
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, token: _Optional[int] = ..., logprob: _Optional[float] = ..., rank: _Optional[int] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("id", "message", "status")
    ID_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    id: int
    message: str
    status: int
    def __init__(self, id: _Optional[int] = ..., message: _Optional[str] = ..., status: _Optional[int] = ...) -> None: ...

class LeaseCommand(_message.Message):
    __slots__ = ("start", "blocks_read")
    START_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_READ_FIELD_NUMBER: _ClassVar[int]
    start: LeaseStart
    blocks_read: int
    def __init__(self, start: _Optional[_Union[LeaseStart, _Mapping]] = ..., blocks_read: _Optional[int] = ...) -> None: ...

class LeaseStart(_message.Message):
    __slots__ = ("request", "fingerprint", "connector", "peers", "keys", "media_item", "cache_salt", "encoder_identity")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CONNECTOR_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_ITEM_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    ENCODER_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    request: Request
    fingerprint: _containers.ScalarMap[str, str]
    connector: str
    peers: _containers.RepeatedCompositeFieldContainer[Peer]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    media_item: MediaItem
    cache_salt: str
    encoder_identity: str
    def __init__(self, request: _Optional[_Union[Request, _Mapping]] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., connector: _Optional[str] = ..., peers: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ..., keys: _Optional[_Iterable[bytes]] = ..., media_item: _Optional[_Union[MediaItem, _Mapping]] = ..., cache_salt: _Optional[str] = ..., encoder_identity: _Optional[str] = ...) -> None: ...

class LeaseUpdate(_message.Message):
    __slots__ = ("offer", "blocks_confirmed")
    OFFER_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    offer: Offer
    blocks_confirmed: int
    def __init__(self, offer: _Optional[_Union[Offer, _Mapping]] = ..., blocks_confirmed: _Optional[int] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("blocks", "cached_tokens", "ticket", "last", "queue_seconds")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    cached_tokens: int
    ticket: bytes
    last: bool
    queue_seconds: float
    def __init__(self, blocks: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., ticket: _Optional[bytes] = ..., last: bool = ..., queue_seconds: _Optional[float] = ...) -> None: ...
