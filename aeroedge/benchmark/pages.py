"""Writing a report's three files."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from aeroedge.benchmark.charts import draw_charts
from aeroedge.benchmark.report import Report
from aeroedge.benchmark.tables import figure_rows, setting_rows
from aeroedge.benchmark.verdicts import verdicts
from aeroedge.core.files import to_json

JSON = "report.json"
MARKDOWN = "report.md"
PAGE = "report.html"
FILE_NAMES = (JSON, MARKDOWN, PAGE)


def write_report(paths: Mapping[str, Path], report: Report) -> None:
    """`paths` says where each of FILE_NAMES goes."""
    context = {
        "notes": [run.note for run in report.runs if run.note],
        "verdicts": {title: verdicts(run, result) for title, run, result in report.numbered()},
        "over_budget": report.over_budget,
        "rows": figure_rows(report),
        "charts": {title: base64.b64encode(svg).decode() for title, svg in draw_charts(report).items()},
        "settings": [(run.machine.name, setting_rows(run)) for run in report.runs],
    }
    paths[PAGE].write_text(_render(PAGE, context, autoescape=True), encoding="utf-8")
    paths[MARKDOWN].write_text(_render(MARKDOWN, context, finalize=_as_markdown_text), encoding="utf-8")
    paths[JSON].write_bytes(to_json(report))


def _render(template: str, context: Mapping[str, object], **escaping: Any) -> str:
    loader = jinja2.PackageLoader("aeroedge.benchmark")
    environment = jinja2.Environment(loader=loader, trim_blocks=True, lstrip_blocks=True, **escaping)
    return environment.get_template(template).render(context)


def _as_markdown_text(value: object) -> str:
    """On one line, with a backslash before each character that Markdown would act on."""
    one_line = " ".join(str(value).split())
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", one_line)
