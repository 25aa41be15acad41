"""The configuration's [page] section."""

from typing import Annotated, Literal

from pydantic import Field, SecretStr

from berryscope.system.settings import CASE_INSENSITIVE, ConfigPath, ConfigSection, Host, NameOrPath, NonEmptyStr


class PageSection(ConfigSection):
    host: Host = "127.0.0.1"
    port: int = Field(default=8642, ge=0, le=65535)
    token: SecretStr | None = Field(default=None, min_length=16, max_length=200)
    plots: ConfigPath | None = None
    id_column: NonEmptyStr | None = None
    one_side: bool = False
    stills: Annotated[Literal["detector", "hppem"], CASE_INSENSITIVE] = "detector"
    hppem_bundle: NameOrPath | None = None
    single_cluster: bool = False
