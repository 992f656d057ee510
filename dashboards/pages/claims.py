"""The claims page: every verdict, and the evidence for one."""

import json

import streamlit as st

from layerscope.dashboards import html
from layerscope.dashboards.view import View
from layerscope.dashboards.widgets import clickable, footer, pick
from layerscope.probes.claims.reporting import FIGURES_FILE, account
from layerscope.results.report import REPORT_FILE, badge


def show(view: View) -> None:
    result = pick(view, "Report", ["claims"], "claims")
    if result is None:
        return
    table = result.table()
    rows = {str(row["claim"]): row for row in table.to_dict("records")}
    chosen = st.query_params.get("claim", "")
    chosen = chosen if chosen in rows else next(iter(rows))
    left, right = st.columns([2, 3], gap="large")
    with left:
        listed = [
            (
                number,
                html.link(row["statement"], html.address(claim=number)),
                html.Html(badge(row["verdict"])),
            )
            for number, row in rows.items()
        ]
        clickable(html.table(["", "Claim", "Verdict"], listed), "claims")
        st.download_button(
            "The whole report",
            (result.folder / REPORT_FILE).read_bytes,
            "claims.html",
            on_click="ignore",
        )
    with right:
        st.html(f'<div class="ls-account">{account(rows[chosen])}</div>')
        if figure := json.loads((result.folder / FIGURES_FILE).read_bytes())[chosen]:
            st.vega_lite_chart(figure | {"config": {}}, width="stretch")
    footer(view, table, result.name)
