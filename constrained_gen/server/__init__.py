"""OpenAI's Chat Completions and Responses APIs over an `LLM`. It needs the `serve` extra."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from constrained_gen.server.app import create_app

__all__ = ["create_app"]

if not TYPE_CHECKING:
    # Loaded on first use, so that the sandbox's process does without torch.
    def __getattr__(name: str) -> Any:
        if name != "create_app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            from constrained_gen.server.app import create_app
        except ModuleNotFoundError as error:
            raise ImportError(
                f"The server needs {error.name}. In a clone, run: pip install '.[serve]'"
            ) from error
        return create_app
