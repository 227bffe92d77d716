import openai
import pytest

from tests.support import templates
from tests.support.cluster import baton_up
from tests.support.models import save_scripted_model

SCRIPT = [
    *("<think>", "\nIt may", " rain.\n", "</think>", "\n\nLooking", " it up.\n", "<tool_call>"),
    *('\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Os', 'lo"}}\n'),
    *("</tool_call>\n<tool_call>\n", '{"name": "clock", "arguments": {}}\n', "</tool_call>"),
]


@pytest.fixture(scope="package")
def launched(tiny_model, tmp_path_factory):
    """The launcher and a client of the cluster that the API tests share: a random model, API keys and JSON logs."""
    settings = {"api_key": ["first-secret", "second-secret"], "served_model_name": ["tiny", "alias"]}
    with baton_up(tmp_path_factory.mktemp("api"), tiny_model, log_format="json", log_level="debug", **settings) as both:
        yield both


@pytest.fixture(scope="package")
def scripted(tmp_path_factory):
    """A client of a cluster whose model always writes SCRIPT: reasoning, a few words and two tool calls."""
    folder = tmp_path_factory.mktemp("scripted")
    (folder / "chat.jinja").write_text(templates.THINKING)
    model = save_scripted_model(folder / "model", SCRIPT)
    with baton_up(folder, model, chat_template=folder / "chat.jinja", served_model_name="tiny") as (_, api):
        yield api


@pytest.fixture
def api(launched):
    yield launched[1]
    launched[1].wait_until_idle()


@pytest.fixture(params=["local", "remote"])
def connect(request):
    """A function that makes an OpenAI client. A test that uses it runs once for each placement."""
    clients = []

    def connect(api, key="first-secret"):
        headers = {"x-baton-placement": request.param}
        clients.append(openai.OpenAI(base_url=f"{api.url}/v1", api_key=key, default_headers=headers, max_retries=0))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
