"""The probe page: accuracy by layer."""

import altair as alt
import streamlit as st

from ..lens.display import NEGATIVE
from .widgets import View, data_name, message, table_with_download


def show(view: View) -> None:
    result = view.pick("Probe", ("probe",), "layerscope probe DATA")
    if result is None:
        return
    table = result.table()
    best = table.iloc[int(table["accuracy"].argmax())]
    st.subheader("Accuracy by layer", anchor=False)
    message(
        f"{data_name(result)}: best at layer {best['layer']}, with {best['accuracy']:.1%} of "
        f"{best['n_test']:,} held-out items right. The band is a 95% interval. The dashed line is "
        f"the majority baseline, {best['majority']:.1%}."
    )
    percent = alt.Axis(format="%", title="accuracy")
    layers = alt.Chart(table).encode(x=alt.X("layer:O", sort=None, axis=alt.Axis(labelAngle=0)))
    band = layers.mark_area(opacity=0.2, color=NEGATIVE).encode(
        y=alt.Y("low:Q", axis=percent, scale=alt.Scale(zero=False)), y2="high:Q"
    )
    line = layers.mark_line(point=True, color=NEGATIVE).encode(
        y="accuracy:Q", tooltip=["layer:O", alt.Tooltip("accuracy:Q", format=".1%")]
    )
    majority = layers.mark_line(strokeDash=[5, 5], color="gray").encode(y="majority:Q")
    st.altair_chart((band + line + majority).properties(height=380))
    table_with_download(table, result.name)
