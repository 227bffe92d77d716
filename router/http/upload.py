"""Parses the form of POST /v1/files as it arrives, and passes the file's content on without keeping it."""

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from common_engine.support.errors import RequestError, first_line
from router.state.files import FileWriter

_MAX_PARTS = 16
# This bounds all that is not the file's content: the parts' headers and the other fields.
_MAX_OTHER_BYTES = 16 << 10


class UploadForm:
    """Its calls block, like the writer's."""

    def __init__(self, content_type: str, writer: FileWriter) -> None:
        media_type, options = parse_options_header(content_type)
        if media_type != b"multipart/form-data" or not options.get(b"boundary"):
            raise RequestError("The body must be multipart/form-data, with the fields file and purpose.")
        self.filename: str | None = None
        self.is_complete = False
        self._writer = writer
        self._fields: dict[str, bytes] = {}
        self._field_name = ""
        self._header_name = b""
        self._header_value = b""
        self._num_parts = 0
        self._num_other_bytes = 0
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_part_begin": self._on_part_begin,
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_part_data": self._on_part_data,
                    "on_end": self._on_end,
                },
            )
        except FormParserError as error:
            raise _invalid_form(error) from None

    @property
    def fields(self) -> dict[str, str]:
        return {name: value.decode(errors="replace") for name, value in self._fields.items()}

    def feed(self, data: bytes) -> None:
        try:
            self._parser.write(data)
        except FormParserError as error:
            raise _invalid_form(error) from None

    def _on_part_begin(self) -> None:
        self._field_name = ""
        self._num_parts += 1
        if self._num_parts > _MAX_PARTS:
            raise RequestError(f"The form has more than the limit of {_MAX_PARTS} fields.")

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += self._counted(data[start:end])

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += self._counted(data[start:end])

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            _, options = parse_options_header(self._header_value)
            self._field_name = options.get(b"name", b"").decode(errors="replace")
            if self._field_name == "file":
                if self.filename is not None:
                    raise RequestError("The form has more than one file. Upload each by itself.", "file")
                self.filename = options.get(b"filename", b"upload").decode(errors="replace")
        self._header_name = b""
        self._header_value = b""

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._field_name == "file":
            self._writer.write(data[start:end])
        else:
            self._fields[self._field_name] = self._fields.get(self._field_name, b"") + self._counted(data[start:end])

    def _on_end(self) -> None:
        self.is_complete = True

    def _counted(self, data: bytes) -> bytes:
        self._num_other_bytes += len(data)
        if self._num_other_bytes > _MAX_OTHER_BYTES:
            raise RequestError("The form is too large for all but a file. Put the content in its field file.", "file")
        return data


def _invalid_form(error: Exception) -> RequestError:
    return RequestError(f"The body is not valid multipart/form-data: {first_line(error)}")
