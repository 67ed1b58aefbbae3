"""Replies with structure around the answer: a thinking block, tool calls, free text.

`layout` turns a `ReplySpec` into a graph of `stages`, and `automaton` runs that graph over bytes.
The answer and each tool's arguments are *parts*, which a backend matches (`inner`). `matcher` joins
the two, with the masks of `tables` outside parts. Arguments in one of the `styles` other than JSON
are no part: the automaton reads them itself, through `arguments`.
"""
