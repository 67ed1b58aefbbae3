"""Context-free grammars: reading Lark and GBNF, and parsing text under them."""
