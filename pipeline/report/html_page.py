"""Render blocks and charts as a self-contained HTML page."""

from collections.abc import Iterable, Sequence
from html import escape

from markupsafe import Markup

from fuzzy_core.export import markup
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.plots.chart import CHART_WIDTH, Chart
from pipeline import __version__
from pipeline.report.phrases import PAGE_DIRECTORY, PhraseFormatter

PageItem = markup.Block | list[Chart]
MAX_TABLE_RULES = 40
MAX_LISTED_NAMES = 10


def render_page(
    kicker: str, title: str, findings: Sequence[markup.Paragraph], items: Iterable[PageItem], formatter: ModelFormatter
) -> str:
    """Render a page that opens with the first of `findings` as its headline, and the others as a list."""
    headline, *others = (finding.text for finding in findings)
    style = "".join((PAGE_DIRECTORY / name).read_text("utf-8") for name in ("style.css", "check.css"))
    return f"""<!doctype html>
<html lang="{formatter.language}">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(markup.escape_controls(title))}</title>
<style>{style}</style>
</head>
<body>
<header><p class="kicker">{kicker}</p><h1>{markup.escape_wrappable(title)}</h1></header>
<main class="check">
<section id="summary">{render_blocks([markup.Paragraph(headline, others)])}</section>
{"".join(map(_render_item, items))}</main>
<footer>{PhraseFormatter(formatter)("check.footer", version=__version__)}</footer>
</body>
</html>
"""


def render_blocks(blocks: Iterable[markup.Block]) -> Markup:
    return Markup(markup.render_html(blocks, wraps_names=True))


def render_chart(chart: Chart) -> Markup:
    """Return a `figure` element that holds the chart as inline SVG."""
    from fuzzy_core.plots.figure import render_svg  # Commands that write no page must not import matplotlib.

    return Markup(f'<figure class="{"wide" if chart.width > CHART_WIDTH else "narrow"}">{render_svg(chart)}</figure>')


def _render_item(item: PageItem) -> str:
    if isinstance(item, list):
        return f'<div class="charts">{"".join(map(render_chart, item))}</div>\n'
    if isinstance(item, markup.Heading):
        return f"<h2>{markup.escape_wrappable(item.text)}</h2>\n"
    return render_blocks([item])


def format_name_list(names: Sequence[object], translate: PhraseFormatter) -> str:
    text, omitted_count = ", ".join(map(str, names[:MAX_LISTED_NAMES])), len(names) - MAX_LISTED_NAMES
    return translate("data.and_more", values=text, count=omitted_count) if omitted_count > 0 else text


def build_truncation_note(count: int, translate: PhraseFormatter) -> list[markup.Block]:
    """Return a note if a table shows only `MAX_TABLE_RULES` of its `count` rules."""
    return [markup.Paragraph(translate("check.cut", shown=MAX_TABLE_RULES, count=count))] * (count > MAX_TABLE_RULES)
