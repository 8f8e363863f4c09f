"""The order of a stack's files, from the counters, positions and dates in their names."""

import datetime
import itertools
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from tilepipe.errors import RequestError
from tilepipe.storage.urls import Location

# A spelling is the names with their numbers written out in one of the ways in which they can be read.
Spelling = Sequence[str]

# A hyphen is a minus sign only after another separator.
_NUMBER = re.compile(r"((?:(?<![^_= ])[-+])?\d+(?:\.\d+)?(?:e[-+]\d\d?(?!\d))?)")
_MOMENT = "\0"  # in front of a date or a time that is spelled as one number
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_FIELDS = {
    "Y": r"(?P<year>(?:19|20)\d\d)",
    "y": r"(?P<year>\d\d)",
    "M": r"(?P<month>\d\d)",
    "m": r"(?P<month>\d\d?)",
    "N": rf"(?P<month>{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?",
    "D": r"(?P<day>\d\d)",
    "d": r"(?P<day>\d\d?)",
    "j": r"(?P<ordinal>\d{1,3})",
    "J": r"(?!(?:19|20)\d\d[0-3]\d\d)(?P<ordinal>\d{3})",  # unless the year may come first
    "-": "[-_. ]",
    " ": "[-_., ]{0,2}",
}
# Each group counts only if none before it fits.
_DATES = (("Y-M-D", "d-m-Y", "m-d-Y", "d N Y", "N d Y", "Y N d"), ("d N y", "y N d"), ("N Y", "Y N"))
# These may as well be counters, so they can only cast doubt on an order.
_POSSIBLE_DATES = ("d-m-Y", "m-d-Y", "D-M-y", "M-D-y", "DMY", "MDY", "DMy", "MDy", "M-Y", "D-M", "j-Y", "JY")
_CLOCK = re.compile(
    r"(?<![\d\0])(1[0-2]|0?[1-9])(?:[-_.:]?([0-5]\d))?(?:[-_.:]?([0-5]\d))?[-_ \u202f]?(am|pm|AM|PM)(?![a-z])"
)
_TIME = re.compile(
    r"(\0\d{8})000000(?:[T_ -]| at )\0?([0-2]\d|\d(?=[.:]))[-_.:h]?([0-5]\d)(?:[-_.:m]?([0-5]\d))?(?!\d)"
)


class Order(NamedTuple):
    names: list[str]
    gap: str | None  # where a counter jumps
    is_plain: bool  # `natural_key` gives it too


class _Run(NamedTuple):
    """The files in the order of one spelling."""

    places: tuple[int, ...]
    numbers: list[Decimal]  # the first that varies
    is_time: bool

    @property
    def steps(self) -> list[Decimal]:
        return [second - first for first, second in itertools.pairwise(self.numbers)]

    @property
    def is_even(self) -> bool:
        return len(self.numbers) > 2 and len(set(self.steps)) == 1


def order_of(path: Location, names: list[str]) -> Order:
    """Refuses names that are not one run of planes, or that give two orders. `path` is the folder or pattern."""
    names = sorted(names)
    stems = [re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), name.rpartition(".")[0]) for name in names]
    remedy = f"pick one stack with a quoted pattern, as in '{path if path.is_dir() else path.parent}/*_c1.tif'"
    runs = [run for run in _dated_runs(stems) if 0 not in run.steps]
    cause = "their dates can be read with the day or the month first"
    if not runs:
        stems = list(_on_24_hours(stems))
        alike = [run for spelling in _numeric_spellings(stems) if (run := _run(spelling))]
        if not alike:
            other = next(
                (name for name, stem in zip(names, stems, strict=True) if not _run([stems[0], stem])), names[-1]
            )
            raise RequestError(
                f"{names[0]} and {other} in {path} differ in more than their numbers; {remedy}, "
                "or filter each by itself with a pattern in `tilepipe run`"
            )
        runs = [run for run in alike if 0 not in run.steps]
        if not runs and (months := _run(_as_dates(stems, "Y-M"))) and months.is_time and 0 not in months.steps:
            runs = [months]
        if not runs:
            pair = " and ".join(names[place] for place in alike[0].places[alike[0].steps.index(Decimal(0)) :][:2])
            raise RequestError(f"the files in {path} are not numbered along one axis, as {pair} show; {remedy}")
        runs = [run for run in runs if run.is_even] or runs
        cause = "their numbers can be read as counters, or as decimals or negative numbers"
        if len({run.places for run in runs}) == 1:
            runs += [run for form in _POSSIBLE_DATES if (run := _run(_as_dates(stems, form))) and run.is_time]
            cause = "their numbers can be read as dates that do not begin with the year"
    for run in runs:
        for one, rival in zip(runs[0].places, run.places, strict=True):
            if one != rival:
                raise RequestError(
                    f"the order of {names[one]} and {names[rival]} in {path} is ambiguous: {cause}; "
                    "rename the files with a padded counter such as 007, or with dates as YYYY-MM-DD"
                )
    ordered = [names[place] for place in runs[0].places]
    return Order(ordered, _gap(runs[0], ordered), ordered == sorted(ordered, key=natural_key))


def natural_key(name: str) -> list[str | Decimal]:
    """Text and numbers in turn, taken as they stand."""
    pieces = re.split(r"((?:(?<=[_= ])-)?\d+(?:\.\d+)?)", name.rpartition(".")[0])
    return [Decimal(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def _run(spelling: Spelling) -> _Run | None:
    """None unless the names differ only in numbers."""
    pieces = [_NUMBER.split(name) for name in spelling]
    if not pieces or any(each[::2] != pieces[0][::2] for each in pieces):
        return None
    columns = [list(map(Decimal, column)) for column in zip(*(each[1::2] for each in pieces), strict=True)]
    varying = next((place for place, column in enumerate(columns) if len(set(column)) > 1), None)
    numbers = [Decimal(0)] * len(pieces) if varying is None else columns[varying]
    places = tuple(sorted(range(len(numbers)), key=numbers.__getitem__))
    is_time = varying is not None and pieces[0][2 * varying].endswith(_MOMENT)
    return _Run(places, sorted(numbers), is_time)


def _dated_runs(stems: Spelling) -> list[_Run]:
    """For names that are sure to hold a date, and that it tells apart."""
    for forms in _DATES:
        spellings = (_with_times(_on_24_hours(_as_dates(stems, form))) for form in forms)
        if runs := [run for spelling in spellings if (run := _run(spelling)) and run.is_time]:
            return runs
    return []


def _as_dates(stems: Spelling, form: str) -> Spelling:
    """Empty unless each holds a date of that form."""
    pattern = re.compile(rf"(?<!\d){''.join(_FIELDS[letter] for letter in form)}(?!\d)", re.IGNORECASE)

    def spelled(found: re.Match[str]) -> str:
        fields = {"year": "2000", "month": "1", "day": "1", "ordinal": "1"} | found.groupdict()
        year, month = int(fields["year"]), fields["month"].lower()
        year += 0 if year > 99 else 2000 if year < 69 else 1900
        date = datetime.date(year, int(month) if month.isdigit() else _MONTHS.index(month) + 1, int(fields["day"]))
        date += datetime.timedelta(int(fields["ordinal"]) - 1)
        return f"{_MOMENT}{date:%Y%m%d}000000"

    try:
        return [pattern.sub(spelled, stem, 1) for stem in stems] if all(map(pattern.search, stems)) else []
    except ValueError:
        return []


def _on_24_hours(stems: Spelling) -> Spelling:
    def spelled(found: re.Match[str]) -> str:
        hour = int(found[1]) % 12 + 12 * (found[4].lower() == "pm")
        return f"{_MOMENT}{hour:02}{found[2] or '00'}{found[3] or '00'}"

    return [_CLOCK.sub(spelled, stem) for stem in stems] if all(map(_CLOCK.search, stems)) else stems


def _with_times(stems: Spelling) -> Spelling:
    return [_TIME.sub(lambda found: f"{found[1]}{found[2]:0>2}{found[3]}{found[4] or '00'}", stem) for stem in stems]


def _numeric_spellings(stems: Spelling) -> list[Spelling]:
    """A dot or a comma may begin a fraction or part two counters, and a hyphen may be a minus sign."""
    decimals = [re.sub(r"(?<=\d),(?=\d)", ".", stem) for stem in stems]
    counters = [stem.replace(".", "~") for stem in decimals]
    found = zip(*(re.findall(r"(\d+)\.(\d+)", stem) for stem in decimals), strict=False)
    pairs = next((column for column in found if len(set(column)) > 1), ())
    wholes, fractions = {whole for whole, _ in pairs}, {fraction for _, fraction in pairs}
    # Among fractions of several lengths, only a counter ends in 0, and only a decimal begins with it.
    shortest = min(map(len, fractions), default=0)
    longer = [each for each in fractions if len(each) > shortest]
    is_grid = 1 < len(wholes) < len(pairs) == len(wholes) * len(fractions) and _counts(list(map(int, fractions)))
    if any(each.endswith("0") for each in longer) or (is_grid and len(fractions) != 10):
        spellings = [counters]
    elif any(each.startswith("0") for each in longer) or (wholes == {"0"} and not _counts(list(map(int, fractions)))):
        spellings = [decimals]
    else:
        spellings = [decimals] if decimals == counters else [decimals, counters]
    # Numbers that all have a minus sign, and count from 0 or 1 without it, may have none.
    unsigned = [re.sub(r"(?<![^_ ])-(?=\d)", "~", stem) for stem in spellings[0]]
    run = _run(unsigned) if unsigned != spellings[0] else None
    return [*spellings, *[unsigned] * bool(run and run.numbers[0] in (0, 1) and _counts(run.numbers))]


def _counts(numbers: Sequence[int | Decimal]) -> bool:
    return all(second - first == 1 for first, second in itertools.pairwise(sorted(numbers)))


def _gap(run: _Run, names: list[str]) -> str | None:
    """Only in a counter, where most steps are the least. Dates and positions need not be evenly spaced."""
    steps = run.steps
    is_date = all(re.fullmatch(r"(19|20)\d{4,}", str(number)) for number in run.numbers)
    if run.is_time or is_date or not steps or any(number != int(number) for number in run.numbers):
        return None
    if all(number % 100 < 60 and f"{int(number):04}" in name for number, name in zip(run.numbers, names, strict=True)):
        seconds = [each // 10000 * 3600 + each // 100 % 100 * 60 + each % 100 for each in run.numbers]
        if run._replace(numbers=seconds).is_even:  # times of day, as HHMMSS or HHMM
            return None
    least = min(steps)
    jumps = [place for place, step in enumerate(steps) if step != least]
    is_counter = 2 * len(jumps) <= len(steps) and all(step % least == 0 for step in steps)
    return f"the numbers jump from {names[jumps[0]]} to {names[jumps[0] + 1]}" if jumps and is_counter else None
