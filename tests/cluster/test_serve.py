"""`baton serve`, with the flags that a production line has."""

import contextlib
import shutil
import ssl
import subprocess

import httpx

from tests.support.cluster import Process, run_baton, wait_until


def make_certificate(folder):
    folder.mkdir()
    files = ["-keyout", folder / "key.pem", "-out", folder / "cert.pem"]
    names = ["-subj", f"/CN={folder.name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *files, *names], check=True)
    return folder


def client_that_trusts(folder, url):
    return httpx.Client(base_url=url, verify=ssl.create_default_context(cafile=folder / "cert.pem"), trust_env=False)


@contextlib.contextmanager
def baton_serve(folder, model, *flags):
    arguments = ["serve", model, "--port", 0, "--kv-cache-memory-bytes", "16M", *flags]
    with contextlib.closing(Process(arguments, folder / "serve.log")) as process:
        yield process, process.wait_for_log(r"serving .+ at (http\S+) \(0 prefill, 1 decode")[1]
        assert "Traceback" not in process.log


def test_a_line_with_tls_cors_and_a_prefix_serves(tiny_model, tmp_path):
    first, second = make_certificate(tmp_path / "first"), make_certificate(tmp_path / "second")
    live = shutil.copytree(first, tmp_path / "live")
    flags = ["--ssl-certfile", live / "cert.pem", "--ssl_keyfile", live / "key.pem", "--root-path", "/llm/"]
    flags += ["--allowed-origins", '["https://app.example"]', "--api-key", "secret", "--enable-auto-tool-choice"]
    flags += [
        "--chat-template",
        "{{ greeting }}{{ messages[0].content }}",
        "--default-chat-template-kwargs.greeting",
        "Hi",
    ]
    with baton_serve(tmp_path, tiny_model, *flags) as (process, url), client_that_trusts(first, url) as client:
        origin = {"origin": "https://app.example"}
        preflight = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        assert client.options("/llm/v1/completions", headers=origin | preflight).status_code == 200
        assert client.options("/v1/completions", headers={"origin": "https://evil.example"} | preflight).is_error
        assert client.get("/llm/v1/models").status_code == 401
        client.headers["authorization"] = "Bearer secret"
        for prefix in ("", "/llm"):
            body = {"prompt": "Hello", "max_tokens": 300, "ignore_eos": True, "stream": True}
            response = client.post(f"{prefix}/v1/completions", json=body, headers=origin)
            assert (response.text.count("data: "), response.text[-8:]) == (301, "[DONE]\n\n")
            assert response.headers["access-control-allow-origin"] == "https://app.example"
        assert client.get("/llm").headers["location"] == "/llm/"
        assert client.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]
        assert client.get("/health", headers={"padding": "x" * 70_000}).status_code == 431
        tokens = client.post("/tokenize", json={"messages": [{"role": "user", "content": "!"}]}).json()["tokens"]
        assert client.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "Hi!"
        status = run_baton(
            "status", "--url", url, "--api-key", "secret", env={"SSL_CERT_FILE": str(first / "cert.pem")}
        )
        assert "decode-0" in status.stdout, status.stderr

        shutil.copy(second / "cert.pem", live)
        process.wait_for_log("last good content stays")
        with client_that_trusts(first, url) as new_client:
            assert new_client.get("/health").is_success
        shutil.copy(second / "key.pem", live)
        wait_until(lambda: "key.pem has changed" in process.log)
        with client_that_trusts(second, url) as new_client:
            assert new_client.get("/health").is_success


def test_a_seed_repeats_a_series_of_requests_and_cors_is_off(tiny_model, tmp_path):
    series = []
    for _ in range(2):
        with baton_serve(tmp_path, tiny_model, "--seed", 42) as (_, url), httpx.Client(base_url=url) as client:
            body = {"prompt": ["Hello"] * 2, "ignore_eos": True}
            responses = [client.post("/v1/completions", json=body, headers={"origin": "https://a"}) for _ in range(2)]
        series.append([choice["text"] for response in responses for choice in response.json()["choices"]])
        assert "access-control-allow-origin" not in responses[0].headers
    assert series[0] == series[1]
    assert len(set(series[0])) == 4


def test_a_wrong_certificate_is_reported_before_the_model_is_looked_for(tmp_path):
    result = run_baton("serve", "no/such-model", "--ssl-certfile", tmp_path / "absent.pem")
    assert "absent.pem, which is not a file" in result.stderr
