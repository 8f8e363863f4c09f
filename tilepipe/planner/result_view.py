"""A result as its output shows it: the axes that it keeps, the part that is wanted, and its metadata."""

from dataclasses import dataclass, replace

from tilepipe.errors import RequestError
from tilepipe.formats import result_metadata
from tilepipe.formats.metadata import Metadata, Scaling
from tilepipe.formats.region_metadata import cropped, with_pixel_origins
from tilepipe.formats.unscaling import of_real_values
from tilepipe.geometry.axis_names import axis_named, channel_axes, role_of
from tilepipe.geometry.regions import Region, Shape
from tilepipe.graph.builder import Value
from tilepipe.graph.graph import INPUT, Graph
from tilepipe.graph.ops import Read
from tilepipe.options import JobOptions
from tilepipe.planner.images import Images
from tilepipe.planner.layout_choice import LayoutChoice, choose_layout
from tilepipe.planner.region_choice import choose_region
from tilepipe.values import spans_in


@dataclass(frozen=True)
class ResultView:
    images: Images
    result: Value
    kept: Shape  # y and x stay, if only with length 1, since every layout has them
    region: Region
    notes: tuple[str, ...]

    @classmethod
    def of(cls, images: Images, result: Value, options: JobOptions) -> "ResultView":
        names, region = images.scene.names, Region.whole(result.shape)
        kept = tuple(axis for axis, name in enumerate(names) if axis not in result.lacks or role_of(name) in ("y", "x"))
        for span in spans_in(str(options.region)) if options.region else ():
            if span.axis and axis_named(span.axis, names) in result.lacks:
                raise RequestError(f"a region is a part of the result, which has no axis {span.axis}")
        is_on_map = not any(role_of(names[axis]) in ("y", "x") for axis in result.lacks)
        own = tuple(result.shape[axis] for axis in kept), tuple(names[axis] for axis in kept)
        part, notes = choose_region(options, *own, images.metadata.georeference if is_on_map else None)
        for axis, start, stop in zip(kept, part.start, part.stop, strict=True):
            region = region.along(axis, start, stop)
        return cls(images, result, kept, region, tuple(notes))

    def layout(self, options: JobOptions, *, is_named_ome: bool, is_tiff: bool) -> LayoutChoice:
        shape = tuple(self.region.shape[axis] for axis in self.kept)
        names = tuple(self.images.scene.names[axis] for axis in self.kept)
        metadata = self._cut(self.images.metadata)
        choice = choose_layout(options, metadata, shape, names, is_named_ome=is_named_ome, is_tiff=is_tiff)
        return replace(choice, arrangement=choice.arrangement.among(self.kept))

    def described(self, graph: Graph, choice: LayoutChoice) -> tuple[Metadata, list[str]]:
        """Along the output's axes, with notes on what is lost."""
        metadata, records = self.images.metadata, graph.steps()
        if metadata.scalings and any(each["filter"] == "unscale" for each in records):
            metadata = of_real_values(metadata, self.result.pixels.true_type)
        if not any(op.image == INPUT for op in graph.of_kind(Read).values()):
            metadata, records = replace(metadata, scalings=()), [*records, {"filter": "calc"}]
        scalings = self._cut(
            replace(metadata, scalings=tuple(Scaling(*each) for each in self.result.scalings))
        ).scalings
        metadata = self._cut(metadata)
        if choice.name == "ome":
            metadata = with_pixel_origins(metadata, self.region, self.images.scene.names)
        stated = self.images.sources[INPUT].axis_names
        return result_metadata.of_result(metadata, records, stated, choice.arrangement, scalings)

    def _cut(self, metadata: Metadata) -> Metadata:
        source, names, lacks = self.images.sources[INPUT], self.images.scene.names, self.result.lacks
        stated, region = source.axis_names, self.region
        # Along these the input says nothing of the result: it is mixed there, or was repeated.
        mixed = [
            axis for axis, own in enumerate(self.result.shape) if lacks.get(axis, 0) is None or own > source.shape[axis]
        ]
        for axis, length in enumerate(source.shape):
            if (index := lacks.get(axis)) is not None and index < length:
                region = region.along(axis, index, index + 1)
            elif axis in mixed or axis in lacks:
                region = region.along(axis, 0, length)
        metadata = cropped(metadata, region, source.shape, stated, names)
        lacked = self.images.scene.images[INPUT].lacks
        if gone := [
            axis for axis in mixed if axis not in lacked or (axis in channel_axes(names) and axis not in lacks)
        ]:
            metadata = result_metadata.without_axes(metadata, gone, stated, names)
        dropped = {stated[axis] for axis in lacks}
        return replace(
            metadata, coordinates=tuple(each for each in metadata.coordinates if dropped.isdisjoint(each.dimensions))
        )
