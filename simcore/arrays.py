"""Array type aliases. Pydantic serializes a field of one of these types losslessly, in NumPy's .npy format."""

import base64
import io
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator


def _serialize_array(array: NDArray[Any]) -> str | list[Any]:
    if array.dtype.hasobject:
        return array.tolist()
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    return base64.b64encode(buffer.getvalue()).decode()


def _parse_array(value: object) -> NDArray[Any]:
    if isinstance(value, str):
        return np.load(io.BytesIO(base64.b64decode(value)), allow_pickle=False)
    return value if isinstance(value, np.ndarray) else np.array(value, object)


_VALIDATOR, _SERIALIZER = PlainValidator(_parse_array), PlainSerializer(_serialize_array, when_used="json")

Floats = Annotated[NDArray[np.float64], _VALIDATOR, _SERIALIZER]
Ints = Annotated[NDArray[np.int64], _VALIDATOR, _SERIALIZER]
Bools = Annotated[NDArray[np.bool_], _VALIDATOR, _SERIALIZER]
Strings = Annotated[NDArray[np.object_], _VALIDATOR, _SERIALIZER]
