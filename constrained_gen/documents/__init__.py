"""From a file to its text: PDF, DOCX, HTML, email and plain text."""

from constrained_gen.documents.files import SUFFIXES, read_document

__all__ = ["SUFFIXES", "read_document"]
