"""Tables and figures from run directories. Start with `build_report`. Nothing imports torch."""

from fedcams.report.contents import Report, build_report
from fedcams.report.groups import Group, group_runs
from fedcams.report.runs import Run, find_runs, read_run, read_runs

__all__ = [
    "Group",
    "Report",
    "Run",
    "build_report",
    "find_runs",
    "group_runs",
    "read_run",
    "read_runs",
]
