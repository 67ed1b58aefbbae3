"""A response's output items, and the events that announce them, from the deltas of a choice."""

from __future__ import annotations

import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

Event = dict[str, Any]

# By the key of a delta: the type of its item, the type of its part, and the part's field.
_TEXTS = {
    "reasoning_content": ("reasoning", "reasoning_text", "text"),
    "content": ("message", "output_text", "text"),
    "refusal": ("message", "refusal", "refusal"),
}
_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}


class Output:
    """One item is open at a time, and has one part. Each event must be sent before the next."""

    def __init__(self) -> None:
        self.items: list[dict[str, Any]] = []
        self._open: str | int | None = None  # the key of a delta, or the index of a call
        self._logprobs: list[dict[str, Any]] = []  # those that no text has claimed

    def add(self, entry: dict[str, Any]) -> Iterator[Event]:
        """`entry` is one of a chat chunk's `choices`."""
        delta = entry["delta"]
        self._logprobs += (entry["logprobs"] or {}).get("content", ())
        for key in ("reasoning_content", "content"):
            if delta.get(key):
                yield from self._add_text(key, delta[key])
        # Clients run a call whose arguments parse, whatever its status. So one that the budget
        # closed is left out, or if it has begun to be streamed, stays unfinished.
        if delta.get("refusal"):
            yield from self.close("incomplete" if isinstance(self._open, int) else "completed")
            yield from self._add_text("refusal", delta["refusal"])
        else:
            for call in delta.get("tool_calls", ()):
                yield from self._add_call(call)

    def finish(self, status: str) -> Iterator[Event]:
        if status == "completed" and self._open in (None, "reasoning_content"):
            yield from self._add_text("content", "")  # clients expect a message
        yield from self.close(status)

    def close(self, status: str) -> Iterator[Event]:
        if self._open is None:
            return
        item, self._open = self.items[-1], None
        if item["type"] == "function_call":
            fields = {name: item[name] for name in ("name", "arguments")}
            yield self._event("function_call_arguments.done", **fields)
        else:
            (part,) = item["content"]
            fields = {name: part[name] for name in ("text", "refusal", "logprobs") if name in part}
            yield self._event(f"{part['type']}.done", content_index=0, **fields)
            yield self._event("content_part.done", content_index=0, part=part)
        item["status"] = status
        yield self._item_event("done")

    def _add_text(self, key: str, text: str) -> Iterator[Event]:
        kind, part_type, field = _TEXTS[key]
        if self._open != key:
            own: dict[str, Any] = {"summary": []} if kind == "reasoning" else {"role": "assistant"}
            yield from self._begin(key, {"type": kind, **own, "content": []})
            lists: dict[str, Any] = {"annotations": [], "logprobs": []} if key == "content" else {}
            self.items[-1]["content"].append(part := {"type": part_type, field: "", **lists})
            yield self._event("content_part.added", content_index=0, part=part)
        (part,), logprobs = self.items[-1]["content"], self._claim_logprobs(text)
        part[field] += text
        event = self._event(f"{part_type}.delta", content_index=0, delta=text)
        if key == "content":
            part["logprobs"] += event.setdefault("logprobs", logprobs)
        yield event

    def _add_call(self, call: dict[str, Any]) -> Iterator[Event]:
        function = call["function"]
        if self._open != call["index"]:
            fields = {"call_id": call["id"], "name": function["name"], "arguments": ""}
            yield from self._begin(call["index"], {"type": "function_call", **fields})
        self.items[-1]["arguments"] += function["arguments"]
        yield self._event("function_call_arguments.delta", delta=function["arguments"])

    def _begin(self, key: str | int, item: dict[str, Any]) -> Iterator[Event]:
        yield from self.close("completed")
        id = f"{_PREFIXES[item['type']]}_{secrets.token_hex(12)}"
        self.items.append({"id": id, "status": "in_progress", **item})
        self._open = key
        yield self._item_event("added")

    def _claim_logprobs(self, text: str) -> list[dict[str, Any]]:
        """Those of the tokens that spell `text`. Earlier ones, such as a tag's, are dropped."""
        waiting, data = self._logprobs, text.encode()
        pieces = [bytes(one["bytes"]) for one in waiting]
        if (at := b"".join(pieces).find(data)) < 0:  # it begins inside a token that is claimed
            self._logprobs = []
            return waiting
        ends = list(accumulate(map(len, pieces)))
        first, last = bisect_right(ends, at), bisect_left(ends, at + len(data)) + bool(data)
        self._logprobs = waiting[last:]
        return waiting[first:last]

    def _event(self, name: str, /, **fields: Any) -> Event:
        place = {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}
        return {"type": f"response.{name}", **place, **fields}

    def _item_event(self, name: str) -> Event:
        place = {"output_index": len(self.items) - 1, "item": self.items[-1]}
        return {"type": f"response.output_item.{name}", **place}
