"""Removes from logs and error messages what would identify the user or the machine."""

import getpass
import os
import re
import socket
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_report import ROOT

SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS?)(_|$)")
_PATTERNS = {
    r"/(?:home|Users)/[^/\s'\"]+": "~",
    r"(?<=://)[^/\s@]+@": "",
    r"\bhf_[A-Za-z0-9]{20,}": "<token>",
    r"(?<=Bearer )[^\s'\"]+": "<token>",
    r"\b(?!127\.)\d{1,3}(?:\.\d{1,3}){3}\b": "<address>",
    r"\bGPU-[0-9a-f-]{36}": "<gpu>",
}


def scrub(text: str) -> str:
    folders = {ROOT: ".", sys.prefix: "<python>", sys.base_prefix: "<python>", tempfile.gettempdir(): "<tmp>"}
    replacements = {str(folder): name for folder, name in folders.items()} | {str(Path.home()): "~"}
    for name in _user_names():
        replacements[name] = "<user>"
    host = socket.gethostname()
    replacements |= {host: "<host>", host.partition(".")[0]: "<host>"}
    # The longest goes first, because the clone may be in the home folder, whose path has the user's name.
    for private in sorted(replacements.keys() - {"", "/"}, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9<]){re.escape(private)}(?![A-Za-z0-9])", replacements[private], text)
    for pattern, replacement in _PATTERNS.items():
        text = re.sub(pattern, replacement, text)
    return text


def _user_names() -> list[str]:
    names = [os.environ.get("SUDO_USER", "")]
    try:
        return [*names, getpass.getuser()]
    except (KeyError, OSError):  # A container's user may have no name.
        return names
