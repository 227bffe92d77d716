"""`make chart`: writes the chart's schema and dashboards, and the plain manifests in k8s/base."""

import shutil
from pathlib import Path

from helm.generate import dashboards, manifests, schema


def write(files: dict[Path, str]) -> None:
    for path, text in files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


write(schema.files())
write(dashboards.files())
# The manifests come last, because they are rendered from the chart with those files in it.
rendered = manifests.files()
shutil.rmtree(manifests.FOLDER, ignore_errors=True)
write(rendered)
