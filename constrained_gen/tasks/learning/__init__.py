"""What labelled texts teach: `evaluate`, `fit`, and `extract` with a profile."""

from importlib.util import find_spec


def require_extra(name: str) -> None:
    """An extra, since transformers takes longer to import wherever SciPy is installed."""
    if find_spec("sklearn") is None:
        raise ImportError(f"{name} needs scikit-learn. In a clone, run: pip install '.[fit]'")
