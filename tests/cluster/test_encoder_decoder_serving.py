"""T5 and Whisper through a router and both pools."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from baton import LLM
from tests.support.cluster import Cluster, baton_up, wait_until
from tests.support.encoders import save_t5
from tests.support.models import random_prompt
from tests.support.real_model import WHISPER
from tests.support.results import undisturbed
from tests.support.speech import SAMPLE_RATE, recording, speak
from tests.support.workload import join_stream

TRANSCRIPTIONS = "/v1/audio/transcriptions"
SENTENCE = "My brother came to visit us at the end of March."
STORY = (
    "In January we moved into a small house near the station. February brought snow, and the schools were closed for a "
    f"week. {SENTENCE} The garden needed a great deal of work in April. By June the children had learned to swim. "
    "Nobody wanted to stay in the city during July. We spent most of August on an island with friends. The new teacher "
    "arrived on the first day of September. October was so wet that the river covered the road. At last, in November, "
    "we had a car of our own."
)
MONTHS = ["February", "March", "April", "June", "July", "August", "September", "October", "November"]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    with baton_up(tmp_path_factory.mktemp("whisper"), WHISPER, kv_cache_size="256MiB") as (_, api):
        yield api


@pytest.fixture
def client(whisper):
    with openai.OpenAI(base_url=f"{whisper.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def long_recording():
    samples = speak(STORY)
    assert len(samples) > 32 * SAMPLE_RATE
    return recording(samples, "FLAC")


def transcribe(api, file, headers=None, **fields):
    return api.http.post(TRANSCRIPTIONS, files={"file": ("any", file)}, data=fields, headers=headers)


def words(text):
    return re.findall(r"[a-z]+", text.lower())


def test_t5_hands_its_cross_attention_kv_over_and_outlives_its_decode_node(tmp_path):
    model = save_t5(tmp_path / "model")
    prompt = random_prompt(70)
    params = {"seed": 1, "max_tokens": 50, "ignore_eos": True}
    expected = undisturbed(LLM(model, kv_cache_size="4MiB"), prompt, **params)
    with Cluster(tmp_path, model) as cluster:
        cluster.start("prefill", "prefill")
        cluster.start("decode", "doomed", faulty=True)
        api = cluster.router(placement="remote")
        api.wait_for_nodes("prefill", "doomed")
        cluster.switch("doomed", "hold_at_100").touch()
        options = {"logprobs": 0, "return_token_ids": True, "stream_options": {"include_usage": True}}
        with api.stream(prompt=prompt, **params, **options) as response:
            wait_until(cluster.switch("doomed", "held").exists)
            cluster.processes["doomed"].kill()
            cluster.start("decode", "spare")
            events = list(response.events)
        assert join_stream(events) == expected
        assert events[-2]["usage"]["prompt_tokens"] == 70 + 1
        with api.counting() as rise:
            api.complete(random_prompt(70), max_tokens=2)
        # The encoder's 70 tokens take five blocks, and the decode node computes only the decoder's start token.
        assert (rise["spare"]["blocks_from_prefill"], rise["spare"]["prompt_tokens_computed"]) == (5, 1)


@pytest.mark.parametrize(("format", "rate", "channels"), [("WAV", 8000, 1), ("MP3", 44100, 2), ("FLAC", 96000, 2)])
def test_each_format_is_transcribed_at_any_rate(client, format, rate, channels):
    file = recording(speak(SENTENCE)[:, None].repeat(channels, axis=1), format, rate)
    assert words(client.audio.transcriptions.create(model=WHISPER, file=("any", file)).text) == words(SENTENCE)


def test_the_hand_off_moves_the_encoders_kv_and_changes_no_bit(whisper):
    file = recording(speak("Runners pass the baton to each other."))
    fields = {"language": "en", "response_format": "verbose_json"}
    with whisper.counting() as rise:
        remote = transcribe(whisper, file, {"x-baton-placement": "remote"}, **fields).json()
    assert rise["decode-0"]["blocks_from_prefill"] == 94
    assert rise["decode-0"]["prompt_tokens_computed"] == 4
    assert rise["decode-0"]["media_encoded"] == 0
    assert transcribe(whisper, file, {"x-baton-placement": "local"}, **fields).json() == remote


def test_a_long_recording_loses_no_sentence_whole_or_streamed(client, long_recording):
    whole = client.audio.transcriptions.create(model=WHISPER, file=long_recording, response_format="text")
    assert re.findall("|".join(MONTHS), whole) == MONTHS
    *deltas, done = client.audio.transcriptions.create(model=WHISPER, file=long_recording, stream=True)
    assert "".join(event.delta for event in deltas) == done.text == whole.strip()


def test_segments_and_subtitles_have_the_times_of_the_whole_recording(client, long_recording):
    create = client.audio.transcriptions.create
    verbose = create(model=WHISPER, file=long_recording, response_format="verbose_json")
    assert verbose.language == "english"
    assert re.findall("|".join(MONTHS), verbose.text) == MONTHS
    times = [time for segment in verbose.segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    assert 31 < times[-1] <= verbose.duration
    srt = create(model=WHISPER, file=long_recording, response_format="srt")
    assert srt.startswith("1\n00:00:00,000 --> 00:00:0")
    vtt = create(model=WHISPER, file=long_recording, response_format="vtt")
    assert vtt.count(" --> ") == srt.count(" --> ") == len(verbose.segments)


def test_a_window_that_fills_the_context_is_sampled_again_with_a_fixed_seed(whisper):
    # So low a penalty rewards repeating, and the long prompt leaves less room to fill.
    fields = {"language": "en", "response_format": "verbose_json", "repetition_penalty": "0.1", "prompt": "la " * 300}
    first, second = (transcribe(whisper, recording(speak(SENTENCE)), **fields).json() for _ in range(2))
    assert first["segments"][0]["temperature"] > 0
    assert first == second


def test_a_translation_is_english_and_silence_has_no_text(client):
    translation = client.audio.translations.create(model=WHISPER, file=recording(speak(SENTENCE)))
    assert "brother" in words(translation.text)
    assert client.audio.transcriptions.create(model=WHISPER, file=recording(np.zeros(SAMPLE_RATE))).text == ""


def test_killing_the_decode_node_changes_no_word(whisper, tmp_path):
    file = recording(speak(SENTENCE))
    fields = {"language": "en", "response_format": "verbose_json"}
    with Cluster(tmp_path, WHISPER) as cluster, ThreadPoolExecutor(1) as thread:
        cluster.node_settings = {"kv_cache_size": "64MiB"}
        cluster.start("decode", "doomed", faulty=True)
        api = cluster.router()
        api.wait_for_nodes("doomed")
        cluster.switch("doomed", "hold_at_1512").touch()
        response = thread.submit(transcribe, api, file, **fields)
        wait_until(cluster.switch("doomed", "held").exists)
        cluster.processes["doomed"].kill()
        cluster.start("decode", "spare")
        assert response.result().json() == transcribe(whisper, file, **fields).json()


@pytest.mark.parametrize(
    ("file", "fields", "cause"),
    [
        (b"not audio", {}, "cannot be read as WAV, MP3, FLAC, Ogg"),
        (recording(np.zeros(0)), {}, "empty"),
        (recording(np.full(100, np.nan), subtype="FLOAT"), {}, "not numbers"),
        (recording(np.full(100, 9000.0), subtype="FLOAT"), {}, "from -1 to 1"),
        (recording(np.ones(100)), {"language": "klingon"}, "not one of this model's languages"),
        (recording(np.ones(100)), {"temperature": "warm"}, "temperature"),
        (recording(np.ones(100)), {"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        (recording(np.ones(100)), {"stream": "true", "response_format": "srt"}, "json or text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400_with_the_cause(whisper, file, fields, cause):
    refusal = transcribe(whisper, file, **fields)
    assert refusal.status_code == 400
    assert cause in refusal.json()["error"]["message"]


def test_a_task_that_a_model_lacks_names_those_that_it_has(whisper, api):
    assert "It has transcription (/v1/audio/transcriptions" in whisper.post(prompt="Hello").text
    assert "multipart/form-data" in whisper.post(TRANSCRIPTIONS, file="audio").text
    for refusal in (transcribe(api, recording(np.ones(100))), api.post("/v1/embeddings", input="Hello")):
        assert refusal.status_code == 400
        assert "It has generate" in refusal.text
