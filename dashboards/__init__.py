"""Streamlit pages over a workspace, and the server that shows them."""
