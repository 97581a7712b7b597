"""Wraps the input between words. prompt_toolkit alone wraps at the last column."""

import re
from bisect import bisect_right
from collections.abc import Callable

from prompt_toolkit.formatted_text import fragment_list_to_text
from prompt_toolkit.layout.processors import Processor, Transformation, TransformationInput

from crucible.ui.render.lines import measure_text


class WordWrapProcessor(Processor):
    """Displays padding before a word that does not fit in its row. The buffer's text is unchanged."""

    def __init__(self, get_margin: Callable[[], int]) -> None:
        self._get_margin = get_margin

    def apply_transformation(self, transformation_input: TransformationInput) -> Transformation:
        text = fragment_list_to_text(transformation_input.fragments)
        width = max(transformation_input.width - self._get_margin(), 2)
        display_text, column = "", 0
        source_offsets, display_offsets = [0], [0]  # The start offset of each wrapped word.
        for word in re.finditer(r"[^ ]+| +", text):
            word_width = measure_text(word[0])
            if word[0][0] != " " and word_width <= width < column + word_width:
                display_text, column = display_text + " " * (width - column), 0
                source_offsets.append(word.start())
                display_offsets.append(len(display_text))
            display_text, column = display_text + word[0], (column + word_width) % width

        def build_offset_mapper(from_offsets: list[int], to_offsets: list[int]) -> Callable[[int], int]:
            return lambda offset: (
                offset + to_offsets[row := max(bisect_right(from_offsets, offset) - 1, 0)] - from_offsets[row]
            )

        return Transformation(
            [("", display_text)],
            build_offset_mapper(source_offsets, display_offsets),
            build_offset_mapper(display_offsets, source_offsets),
        )
