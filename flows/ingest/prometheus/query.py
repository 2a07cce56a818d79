"""The keys of a Prometheus query, which settings accept in place of a demand trace or a meter log."""

import re
import time
from collections.abc import Mapping
from datetime import datetime
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from flows.settings import Duration, InputPath, PositiveDuration
from simcore.frozen import Frozen

MAX_STEPS = 2_000_000
_TOKEN_HINT = "Put the secret in an environment variable, and give that variable's name as token_env."


def _parse_datetime(value: object) -> object:
    return datetime.fromisoformat(value) if isinstance(value, str) else value


def _parse_address(address: object) -> str:
    """No message includes the address, which may contain a secret."""
    if re.search("[@?#]", str(address)):
        raise ValueError(f"the address must hold no user, password or parameters. {_TOKEN_HINT}")
    match = re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?(/[!-~]*)?", str(address), re.ASCII)
    if not match or int(match[2] or 0) > 65_535:
        raise ValueError('this is not an HTTP or HTTPS URL. Write it like "http://127.0.0.1:9090".')
    return re.sub(r"(/api/v1(/query(_range)?)?|/graph|/query)?/*$", "", match[0], count=1)


Address = Annotated[str, BeforeValidator(_parse_address)]


class Query(Frozen):
    """A range query. It holds no secret, so it may be logged and recorded.

    Attributes:
        prometheus: The server's base URL.
        query: The PromQL expression.
        last: The length of the range, in seconds.
        step: The resolution, in whole seconds.
        end: The end of the range. By default, the current time.
        unit: The unit of the values. By default it is inferred from `query`.
        lead: For a known covariate, the time from each sample to the time that it predicts, in seconds.
        token_env: The environment variable that holds the bearer token, or the password of `user`.
        user: The user name for basic authentication.
        timeout: The timeout of each request, in seconds.
        retries: The maximum number of retries of each request.
    """

    prometheus: Address
    query: str = Field(min_length=1, max_length=100_000)
    last: PositiveDuration
    step: PositiveDuration = 60.0
    end: Annotated[datetime | None, BeforeValidator(_parse_datetime)] = None
    unit: str | None = None
    lead: Duration = 0.0
    token_env: str | None = None
    user: str | None = None
    timeout: Annotated[PositiveDuration, Field(le=3600)] = 30.0
    retries: int = Field(default=3, ge=0, le=10)

    @model_validator(mode="before")
    @classmethod
    def _reject_secrets(cls, keys: object) -> object:
        if isinstance(keys, Mapping) and keys.keys() & {"token", "password", "bearer_token"}:
            raise ValueError(f"settings are recorded, so they accept no token or password. {_TOKEN_HINT}")
        return keys

    @field_validator("token_env", mode="before")
    @classmethod
    def _check_variable(cls, name: object) -> object:
        if name is not None and not re.fullmatch("[A-Z_][A-Z0-9_]{0,63}", str(name)):
            raise ValueError('give the name of an environment variable, in upper case, such as "PROMETHEUS_TOKEN".')
        return name

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.step % 1:
            raise ValueError(f"step is {self.step:g} s. It must be a whole number of seconds.")
        if not 2 <= self.step_count <= MAX_STEPS:
            raise ValueError(f"last is {self.step_count:,} steps. Make it 2 to {MAX_STEPS:,}, or change step.")
        if self.end and self.end.tzinfo is None:
            raise ValueError(f"end is {self.end}, which has no time zone. Write it like 2027-01-31T14:00:00Z.")
        if self.end and self.end.timestamp() > time.time() + self.step:
            raise ValueError(f"end is {self.end}, in the future. Set an earlier time, or omit it to read up to now.")
        if self.user and not self.token_env:
            raise ValueError("user requires token_env, the environment variable that holds the password.")
        if self.token_env and not (self.is_https or _is_loopback(str(urlsplit(self.prometheus).hostname))):
            raise ValueError("the token would be sent unencrypted. Use https, or a tunnel to 127.0.0.1.")
        return self

    @property
    def step_count(self) -> int:
        """The number of whole steps in the range."""
        return int(self.last // self.step)

    @property
    def is_https(self) -> bool:
        """Whether requests are encrypted."""
        return self.prometheus.startswith("https:")


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _get_union_tag(value: object) -> str:
    is_query = isinstance(value, Query) or (isinstance(value, Mapping) and "path" not in value)
    return "[query]" if is_query else "[file]"  # error messages omit tags in brackets


if TYPE_CHECKING:
    SeriesPath = Path  # `flows.sources` replaces each query with a file before a reader gets the settings
else:
    SeriesPath = Annotated[
        Annotated[InputPath, Tag("[file]")] | Annotated[Query, Tag("[query]")], Discriminator(_get_union_tag)
    ]
