"""A source whose pixels are worked out from another's."""

from dataclasses import dataclass

from tilepipe.formats.source import Source
from tilepipe.storage.urls import Location


@dataclass(frozen=True, kw_only=True)
class DerivedSource(Source):
    """Its files are those of its `base`."""

    base: Source

    @property
    def parts(self) -> tuple[Location, ...]:
        return self.base.parts

    def check_unchanged(self) -> None:
        self.base.check_unchanged()

    def fingerprint(self) -> str:
        return self.base.fingerprint()

    def pixel_files(self) -> list[Location]:
        return self.base.pixel_files()

    def sidecar_content(self) -> bytes:
        return self.base.sidecar_content()
