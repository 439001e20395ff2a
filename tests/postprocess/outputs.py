"""Strategies that the property tests share."""

from hypothesis import strategies as st

from weir_formats.dialects import DIALECTS

dialects = st.sampled_from(list(DIALECTS))
cuts = st.lists(st.integers(1, 12), min_size=1, max_size=5)
