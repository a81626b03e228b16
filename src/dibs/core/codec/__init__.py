"""Values to JSON and back. A value comes back equal, or is refused before it is stored.

The rest of dibs uses a `Shape`, which is the encoder and decoder for one annotation. To encode a value, it

1. checks the size and depth, and refuses what JSON cannot hold (values.py);
2. tags each member of a union that would be read as another member (forms.py, markers.py);
3. writes the JSON, reads it back and compares the two, to refuse a value that would change (roundtrip.py).

A small scalar skips all three. typeinfo.py takes annotations apart, and models.py deals with pydantic.
"""

from dibs.core.codec.failures import decode_error, describe, encode_error, message_of
from dibs.core.codec.markers import Output, Portable, substitute, with_placeholders
from dibs.core.codec.models import is_field
from dibs.core.codec.shapes import (
    JSON_FORM,
    MAX_SIZE,
    PLAIN,
    UNANNOTATED_STEP,
    LenientShape,
    Shape,
    encode_sent,
    too_large,
)
from dibs.core.codec.values import MAX_DEPTH, UNREADABLE, decode, decode_or_none, fill_outputs
from dibs.errors import printable

__all__ = [
    "JSON_FORM",
    "MAX_DEPTH",
    "MAX_SIZE",
    "PLAIN",
    "UNANNOTATED_STEP",
    "UNREADABLE",
    "LenientShape",
    "Output",
    "Portable",
    "Shape",
    "decode",
    "decode_error",
    "decode_or_none",
    "describe",
    "encode_error",
    "encode_sent",
    "fill_outputs",
    "is_field",
    "message_of",
    "printable",
    "substitute",
    "too_large",
    "with_placeholders",
]
