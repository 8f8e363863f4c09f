"""The course of a verification, and its report."""

import contextlib
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilepipe.checkpoint.collection import finished_collection, member_records
from tilepipe.checkpoint.folders import joined
from tilepipe.checkpoint.manifest import Manifest, read_manifest
from tilepipe.checkpoint.record import finished_record, is_whole, refuse_newer
from tilepipe.checkpoint.run_folder import building_folder, has_leftovers, is_unfinished, progress_in, tidy
from tilepipe.errors import AccessError, InputError, RequestError, require_choice
from tilepipe.formats.collections import LABELS
from tilepipe.formats.layouts.fill import Fill
from tilepipe.formats.sinks.additions import is_carried_label
from tilepipe.formats.sinks.sink import held
from tilepipe.formats.sinks.tiff.sink import repair_folder
from tilepipe.formats.tiff.kept_file import keeping_open
from tilepipe.graph.composites.composite import COMPOSITES
from tilepipe.graph.recipes import Function, Recipe, from_stored
from tilepipe.options import JobOptions, Progress, VerifyOptions
from tilepipe.planner.job import Inputs, Job, open_inputs, open_others, recorded_job
from tilepipe.runtime.reports import Report, verification_report
from tilepipe.runtime.workers import open_workers
from tilepipe.storage.atomic_files import remove_tree
from tilepipe.storage.failures import reading_input
from tilepipe.storage.paths import is_inside, locate, locate_output
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location, Url
from tilepipe.values import PathLike
from tilepipe.verification import repair
from tilepipe.verification.samples import compare_samples
from tilepipe.verification.stored import Damage, find_damage, open_level

# Mending the metadata may be what lets the pixels be read at all.
_MOST_REPAIRS = 2
# What a stored step means by leaving a key out, whatever the defaults of the day.
_UNSAID = {"footprint": "box", "origin": 0, "anchor": "center", "mode": "reflect", "cval": 0, "even": "upper"}


class _ReadOtherwiseError(RequestError):
    def __init__(self) -> None:
        super().__init__(repair.READ_OTHERWISE)


def verify_output(
    output: PathLike, options: VerifyOptions, functions: Function | Sequence[Function], progress: Progress | None
) -> dict[str, Any]:
    started, path = time.perf_counter(), locate(output)
    if isinstance(path, Url):
        path = locate_output(path) if options.repair else path.for_writing()
    listed = [functions] if isinstance(functions, str | os.PathLike) or callable(functions) else list(functions)
    with (
        reading_input(path),
        keeping_open(),
        held(path) if options.repair and path.exists() else contextlib.nullcontext(),
        snapshot(is_fresh=True),
    ):
        reports, images = {}, list(_images_in(path))
        for number, (name, image, series) in enumerate(images):
            reports[name], tell = verification_report(image), partial(_tell, progress, number, len(images))
            _Verification(image, series, reports[name], options, listed, tell, len(images), bool(name)).run()
    report = reports[""] if reports.keys() == {""} else _summed_up(path, reports)
    return report | {"seconds": time.perf_counter() - started}


def _as_meant(step: dict[str, Any]) -> dict[str, Any]:
    is_window = "filter" in step and step["filter"] not in COMPOSITES and step.get("along") is None
    return _UNSAID | step if is_window else step


def _tell(progress: Progress | None, number: int, images: int, done: int, total: int) -> None:
    """The other images are taken to be like this one."""
    if progress is not None:
        progress(number * total + done, images * total)


def _images_in(path: Location, name: str = "") -> Iterator[tuple[str, Location, int | None]]:
    """Each with its name, and its number in a TIFF of several."""
    if (collection := None if name else finished_collection(path)) is None:
        yield name, path, None
        for label in (finished_record(path) or {}).get(LABELS, ()):
            if ".." not in label.split("/") and is_inside((path / LABELS / label).resolve(), path):
                yield joined(name, LABELS, label), path / LABELS / label, None
    elif path.is_file():
        yield from ((f"image {number}", path, number) for number in range(len(collection["images"])))
    else:
        yield from (each for member in collection["images"] for each in _images_in(path / member, member))


def _summed_up(path: Location, reports: dict[str, Report]) -> Report:
    report, statuses = verification_report(path), {each["status"] for each in reports.values()}
    for key in "tiles", "windows", "windows_undecided":
        report[key] = sum(each[key] for each in reports.values())
    for key in "problems", "repaired":
        report[key] = [f"{name}: {text}" if name else text for name, each in reports.items() for text in each[key]]
    report["unchecked"] = next(filter(None, (each["unchecked"] for each in reports.values())), None)
    report["status"] = next(
        each for each in ("damaged", "unfinished", "repaired", "intact", "verified") if each in statuses
    )
    first = next(each for each in reports.values() if each["status"] == report["status"])
    told = f"all {report['tiles']:,} tiles match their checksums, and {report['windows']:,} sampled windows are right"
    told = told if report["status"] in ("verified", "repaired") else first["summary"]
    return report | {"summary": f"{path} is {report['status']}, with {len(reports):,} images: {told}"}


@dataclass
class _Verification:
    path: Location
    series: int | None
    report: dict[str, Any]
    options: VerifyOptions
    functions: list[Function]
    progress: Progress
    images: int  # in the whole output
    is_part: bool

    def run(self) -> None:
        # What differs there may be a user's painting.
        repairs = self.options.repair and not is_carried_label(self.path)
        if is_unfinished(self.path):
            earlier = progress_in(building_folder(self.path))
            done = f", with {earlier.tiles_done:,} of {earlier.tiles:,} tiles done" if earlier else ""
            return self._conclude("unfinished", f"is unfinished{done}; run the command that was making it again")
        record = (
            finished_record(self.path) if self.series is None else [*member_records(self.path).values()][self.series]
        )
        if record is None and self.is_part:
            self.report["problems"] = ["it is missing, or its root's metadata is"]
            return self._conclude("damaged", "is lost; run its command again with --update")
        if record is None:
            if not self.path.is_dir():
                self.path.stat()
            raise InputError(f"{self.path} is no output of tilepipe, or its root's metadata is lost")
        refuse_newer(record, self.path)
        if repairs and self.path.is_file():
            remove_tree(repair_folder(self.path), ignore_errors=True)
        elif repairs and has_leftovers(self.path):
            tidy(self.path)
        if not is_whole(record) or (manifest := read_manifest(self.path, record, self.series)) is None:
            part = "manifest, which holds the checksums," if is_whole(record) else "record"
            self.report["problems"] = [f"its {part} is missing or damaged"]
            return self._conclude("damaged", "cannot be checked or repaired; run its command again with --overwrite")
        self.report["tiles"] = len(manifest.grids[0])
        damage = self._examine(record, manifest)
        for _ in range(_MOST_REPAIRS * repairs):
            if damage.problems:
                job = self._job(record, manifest)
                with open_workers(self.options) as workers:
                    repair.repair(job, record, manifest, damage, workers)
                before, damage = damage.problems, self._examine(record, manifest)
                self.report["repaired"] += [each for each in before if each not in damage.problems]
        self.report["problems"] = damage.problems
        return self._sum_up(repairs)

    def _examine(self, record: dict[str, Any], manifest: Manifest) -> Damage:
        # Reading needs no GPU, and no cluster unless one is running.
        reading = replace(self.options, backend="cpu", devices=None, workers=None, streams=None)
        with open_workers(reading) as workers:
            damage = find_damage(self.path, manifest, workers, self.progress)
        if self.options.samples == 0 or damage.unread_levels:
            return damage
        try:
            job = self._job(record, manifest)
            stored = open_level(self.path, manifest, 0)
            is_alike = job.output.input.is_read_alike(record["input"])
            found = damage if is_alike else Damage(tiles=dict(damage.tiles))
            sampled = compare_samples(
                job, stored, Fill.of(record), manifest.grids[0], self.options.samples, found, self.images
            )
            if found.tiles != damage.tiles:
                raise _ReadOtherwiseError
        except (InputError, RequestError) as error:
            is_cuda = any(step.get("language") == "cuda" for step in record["steps"])
            is_expected = (
                self.options.input or self.options.with_ or (self.functions and not is_cuda)
            ) and not isinstance(error, _ReadOtherwiseError)
            if (self.options.samples or is_expected) and not damage.problems:
                raise (InputError if isinstance(error, InputError) else RequestError)(
                    f"the checksums of {self.path} match, but no window is recomputed: {error}"
                ) from error
            self.report["unchecked"] = str(error)
        else:
            self.report.update(windows=sampled.compared, windows_undecided=sampled.undecided)
        return damage

    def _job(self, record: dict[str, Any], manifest: Manifest) -> Job:
        """The job that made the output, if all that went into it is still as it was."""
        try:
            stored, made_from = manifest.content["recipe"], record["input"]
            recipe = Recipe.restored([_as_meant(step) for step in stored["steps"]], self.functions)
            options = JobOptions(**{key: from_stored(value) for key, value in stored["options"].items()})
        except (KeyError, TypeError, AttributeError, EOFError, zlib.error) as error:
            raise InputError(f"the recipe in {manifest.path} is damaged") from error
        try:
            identity = open_inputs(self.options.input or made_from["path"], options, ()).input
        except (InputError, AccessError) as error:
            raise InputError(f"{error}{'; --input names its new place' * (self.options.input is None)}") from error
        for name, path in (self.options.with_ or {}).items():
            options = replace(
                options, with_={**(known := options.with_ or {}), require_choice("with", name, known): path}
            )
        try:
            inputs = Inputs(identity, open_others(options, options.with_ or ()))
        except (InputError, AccessError) as error:
            raise InputError(f"{error}; --with NAME=PATH names its new place") from error
        is_alike = identity.is_read_alike(made_from)
        if not identity.has_same_files(made_from) and (is_alike or self.options.input):
            raise InputError(
                f"{identity.source.path} is not the input as it was read: its size, time or content differs"
            )
        if is_alike:
            return recorded_job(inputs, self.path, recipe, options, record)
        with contextlib.suppress(RequestError):
            job = recorded_job(inputs, self.path, recipe, options, record)
            if (
                identity.has_same_files(made_from)
                and job.choice.arrangement.shape(job.region.shape) == manifest.grids[0].shape
            ):
                return job
        raise _ReadOtherwiseError

    def _sum_up(self, repairs: bool) -> None:
        report = self.report
        if report["problems"]:
            remedy = "run its command again with --overwrite" if repairs else "--repair computes that again"
            if is_carried_label(self.path):
                remedy = "unless you have edited it, delete it and run its command again"
            return self._conclude("damaged", f"is damaged in {len(report['problems']):,} of its parts; {remedy}")
        tiles = f"all {report['tiles']:,} tiles match their checksums"
        if report["windows"]:
            status, windows = "verified", f"and {report['windows']:,} sampled windows equal their recomputation"
        else:
            reason = report["unchecked"] or (
                "as asked" if self.options.samples == 0 else "rounding decides all that were tried"
            )
            status, windows = "intact", f"but no window was recomputed: {reason}"
        status = "repaired" if report["repaired"] else status
        return self._conclude(status, f"is {status}: {tiles}, {windows}")

    def _conclude(self, status: str, words: str) -> None:
        self.report.update(status=status, summary=f"{self.path} {words}")
