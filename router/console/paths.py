"""The console's paths."""

STATE_PATH = "/console/state"
_ASSETS = (
    *("style.css", "icon.svg"),
    *("api.js", "chat.js", "console.js", "docs.js", "dom.js", "pools.js", "requests.js"),
)
# This maps each path to its file in static/.
STATIC_FILES = {"/": "index.html", "/docs": "docs.html", **{f"/console/{name}": name for name in _ASSETS}}
