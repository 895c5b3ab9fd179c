"""Writing a report's three files."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path

import jinja2

from aeroedge.benchmark.charts import draw_charts
from aeroedge.benchmark.report import Report
from aeroedge.benchmark.tables import figure_rows, setting_rows
from aeroedge.benchmark.verdicts import verdicts
from aeroedge.core.files import to_json

JSON, MARKDOWN, PAGE = FILE_NAMES = "report.json", "report.md", "report.html"


def write_report(paths: Mapping[str, Path], report: Report) -> None:
    """`paths` says where each of FILE_NAMES goes."""
    shown = {
        "verdicts": {title: verdicts(run, result) for title, run, result in report.numbered()},
        "over_budget": report.over_budget,
        "rows": figure_rows(report),
        "charts": {title: base64.b64encode(svg).decode() for title, svg in draw_charts(report).items()},
        "settings": [(run.machine.name, setting_rows(run)) for run in report.runs],
    }
    loader = jinja2.PackageLoader("aeroedge.benchmark")
    for name, escaping in ((PAGE, {"autoescape": True}), (MARKDOWN, {"finalize": _as_markdown_text})):
        templates = jinja2.Environment(loader=loader, trim_blocks=True, lstrip_blocks=True, **escaping)
        paths[name].write_text(templates.get_template(name).render(shown), encoding="utf-8")
    paths[JSON].write_bytes(to_json(report))


def _as_markdown_text(value: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(str(value).split()))
