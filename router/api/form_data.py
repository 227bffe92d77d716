"""Reads a body of multipart/form-data."""

import io
import math
from typing import Any

from python_multipart import create_form_parser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from common_engine.support.errors import RequestError, first_line

_MAX_PARTS = 100


def parse_form(data: bytes, content_type: str) -> dict[str, Any]:
    """Returns files as bytes and other fields as text. The values of a name that ends in [] become a list."""
    if parse_options_header(content_type)[0] != b"multipart/form-data":
        raise RequestError("The body must be multipart/form-data, with the recording in its field file.")
    parts: list[Field | File] = []

    def add_part(part: Field | File) -> None:
        if len(parts) == _MAX_PARTS:
            raise RequestError(f"The form has more than the limit of {_MAX_PARTS} fields.")
        parts.append(part)

    form: dict[str, Any] = {}
    try:
        # By default a large file would be written to disk.
        config: Any = {"MAX_MEMORY_FILE_SIZE": math.inf}
        parser = create_form_parser({"Content-Type": content_type.encode("latin-1")}, add_part, add_part, config=config)
        parser.write(bytes(data))
        parser.finalize()
        for part in parts:
            name = (part.field_name or b"").decode()
            if name.endswith("[]"):
                form[name] = [*form.get(name, ()), _value_of(part)]
            else:
                form[name] = _value_of(part)
    except (FormParserError, UnicodeError) as error:
        raise RequestError(f"The body is not valid multipart/form-data: {first_line(error)}") from None
    # As in a browser's form, an empty field is one that was not filled in.
    return {name.removesuffix("[]"): value for name, value in form.items() if value != ""}


def _value_of(part: Field | File) -> str | bytes:
    if isinstance(part, Field):
        return (part.value or b"").decode()
    assert isinstance(part.file_object, io.BytesIO)
    return part.file_object.getvalue()
