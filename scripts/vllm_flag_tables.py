"""Writes the tables of docs/from-vllm.md, from the table that the commands themselves use."""

import re
from pathlib import Path

from baton.vllm_flags.table import TABLE

PAGE = Path(__file__).parents[1] / "docs" / "from-vllm.md"
_START = "<!-- `make docs` writes what follows, from baton/vllm_flags/table.py. -->\n"
_HEADINGS = {
    "mapped": "Flags that are mapped",
    "accepted": "Flags that ask for what Baton does anyway",
    "refused": "Flags that are refused",
}


def current_page() -> str:
    text = PAGE.read_text().partition(_START)[0] + _START
    for treatment, heading in _HEADINGS.items():
        text += f"\n### {heading}\n\n| vLLM's flag | In Baton |\n|---|---|\n"
        for flag in TABLE:
            if flag.treatment == treatment:
                names = ", ".join(f"`{name}`" for name in re.findall(r"--[\w-]+", flag.usage))
                values = ", ".join(f"`{value}`" for value in flag.harmless_values)
                limit = f" It is accepted only as {values}." if values else ""
                text += f"| {names} | {flag.note}{limit} |\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(current_page())
