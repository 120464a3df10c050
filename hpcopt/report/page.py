"""Puts the sections into the template."""

from collections.abc import Mapping
from importlib import resources

import jinja2

from hpcopt import __version__
from hpcopt.report.benchmarks import benchmark_section
from hpcopt.report.inputs import Input, Run
from hpcopt.report.plans import plans_section
from hpcopt.report.runs import runs_section
from hpcopt.store.bench_file import Benchmark
from hpcopt.store.plan_file import StoredPlan

MARK = '<meta name="generator" content="hpcopt'


def render_page(inputs: Mapping[str, Input], title: str) -> str:
    runs = {name: item for name, item in inputs.items() if isinstance(item, Run)}
    plans = {name: item for name, item in inputs.items() if isinstance(item, StoredPlan)}
    sections = [
        *([runs_section(runs)] if runs else []),
        *([plans_section(plans)] if plans else []),
        *(benchmark_section(name, item) for name, item in inputs.items() if isinstance(item, Benchmark)),
    ]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files("hpcopt.report").joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(title=title, sections=sections, version=__version__)
