"""Replies with structure around the answer: a thinking block, tool calls, free text.

`layout` turns a `ReplySpec` and its tool format (`formats`) into a graph of `stages`, and
`automaton` runs that graph over bytes. The answer and a call's JSON arguments are *parts*, which a
backend matches. `matcher` joins the two, with the masks of `tables` outside parts. Arguments in a
style other than JSON are no part: the automaton reads them itself, through `arguments`. `planner`,
`outputs` and `compiled` extend the classes of those names in `grammar` to such replies.
"""
