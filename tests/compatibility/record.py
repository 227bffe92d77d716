"""Runs the previous release, and writes its outputs to recording.json and its KV blocks to stored_blocks/.

Run `python -m tests.compatibility.record` after adding a case. The working tree's engine takes no part in it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import baton
from tests.compatibility import cases, release
from tests.support.cluster import Cluster, wait_until


def record_stored_blocks(name, saved, folder):
    store = folder / "store"
    with Cluster(folder, saved.model) as cluster:
        cluster.start("decode", "decode", store=store.as_uri(), **saved.settings)
        api = cluster.router()
        api.wait_for_nodes("decode")
        api.complete(cases.PROMPT, max_tokens=1)
        wait_until(lambda: len(list(store.glob("**/*.kv"))) == cases.NUM_PROMPT_BLOCKS)
    shutil.rmtree(cases.STORED_BLOCKS / name, ignore_errors=True)
    shutil.copytree(store, cases.STORED_BLOCKS / name)


def record():
    lines = [f'"release": "{release.PREVIOUS_RELEASE}"', f'"torch_digest": "{cases.torch_digest()}"']
    for name, case in cases.CASES.items():
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            saved = cases.save(case, Path(folder))
            entry = {"weights_digest": saved.weights_digest, "outputs": cases.run(saved)}
            lines.append(f'"{name}": {json.dumps(entry)}')
            if name in cases.STORED_CASES:
                record_stored_blocks(name, saved, Path(folder))
    # One line for each case keeps the file short and its diffs readable.
    cases.RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    folder = release.install()
    if Path(baton.__file__).is_relative_to(folder):
        record()
    elif os.environ.get("PYTHONPATH", "").startswith(str(folder)):
        sys.exit(f"Baton was imported from {baton.__file__}, not from the previous release in {folder}.")
    else:
        subprocess.run([sys.executable, __file__], env=os.environ | release.environment(folder), check=True)


if __name__ == "__main__":
    main()
