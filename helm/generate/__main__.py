"""`make chart`: writes the files that are derived from others."""

import shutil

from helm.generate import dashboards, manifests, schema

shutil.rmtree("k8s/base", ignore_errors=True)
# In this order, since the manifests need the other two.
for source in (schema, dashboards, manifests):
    for path, text in source.files().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
