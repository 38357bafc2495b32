"""The report: one HTML file with a store's findings, tables and figures."""

from farm.report.document import render_report, write_report

__all__ = ["render_report", "write_report"]
